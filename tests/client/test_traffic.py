"""A turn sends what it adds, and what the client holds is never stale."""

from dataclasses import replace
from typing import TypedDict

import pytest
from client.remote_support import ECHO, HI, T, on, served
from support import chain

from anabranch import Message, MessagesState, RemoveMessage

CHAT = [Message(("human", "ai")[n % 2], f"Turn {n}. " * 40) for n in range(400)]


async def traffic(reach, remote, given=HI, config=T):
    wire = reach.wire
    wire.sent = wire.received = 0
    async with remote.stream_events(given, config) as run:
        output = await run.output
    sent, received = wire.sent, wire.received
    assert config is None or output == (await reach().aget_state(config)).values
    return sent, received


async def test_a_turn_at_200_turns_resends_nothing():
    async with served(ECHO) as reach:
        await (remote := reach()).aupdate_state(T, {"messages": CHAT}, "echo")
        assert (await traffic(reach, remote))[1] > 150_000
        for _ in range(2):
            sent, received = await traffic(reach, remote)
            assert sent < 1000 and received < 4000
        assert (await traffic(reach, remote, {"messages": CHAT}, None))[1] < 4000


EDITS = {
    "a turn": (Message("human", "From elsewhere"), 5000),
    "a late edit": (replace(CHAT[37], content="Edited"), 8000),
    "an early edit": (replace(CHAT[0], content="Edited"), 30_000),
    "a removal": (RemoveMessage(CHAT[20].id), 30_000),
}


@pytest.mark.parametrize(("change", "most"), EDITS.values(), ids=EDITS)
async def test_what_another_client_changes_arrives(change, most):
    async with served(ECHO) as reach:
        await (remote := reach()).ainvoke({"messages": CHAT[:39]}, T)
        await reach().aupdate_state(T, {"messages": [change]}, "echo")
        assert (await traffic(reach, remote))[1] < most


async def test_editing_an_output_does_not_reach_the_next_turn():
    async with served(ECHO) as reach:
        output = await (remote := reach()).ainvoke({"messages": CHAT[:9]}, T)
        output["messages"][0].blocks[0]["text"] = "Scribbled"
        output["messages"].clear()
        await traffic(reach, remote)


async def test_the_least_recent_thread_gives_way(monkeypatch):
    monkeypatch.setattr("anabranch.client._holdings._MOST_BYTES", 100_000)
    async with served(ECHO) as reach:
        remote = reach()
        for thread in "abc":
            await remote.ainvoke({"messages": CHAT[:41]}, on(thread))
        assert (await traffic(reach, remote, config=on("c")))[1] < 4000
        assert (await traffic(reach, remote, config=on("a")))[1] > 15_000


async def test_a_message_that_a_node_edits_in_place_arrives_edited():
    def propose(state):
        call = {"id": "c", "name": "pay", "args": {"sum": 900}}
        return {"messages": [Message("ai", "", tool_calls=[call])]}

    def review(state):
        proposal = state["messages"][-1]
        proposal.tool_calls[0]["args"]["sum"] = 9
        proposal.metadata["reviewed"] = True
        return {"messages": [proposal]}

    async with served(chain(MessagesState, propose=propose, review=review).compile()) as reach:
        proposal = (await reach().ainvoke(HI, T))["messages"][-1]
    assert (proposal.tool_calls[0]["args"], proposal.metadata) == ({"sum": 9}, {"reviewed": True})


async def test_equal_parts_of_an_output_are_separate_objects():
    class Board(TypedDict):
        rows: list
        spare: list
        ann: dict
        bob: dict

    def fresh(state=None):
        return {"rows": [[0], [0]], "spare": [[0]], "ann": {"cards": []}, "bob": {"cards": []}}

    async with served(chain(Board, deal=fresh).compile()) as reach:
        output = await reach().ainvoke({}, T)
        for board in (output, (await reach().aget_state(T)).values):
            board["rows"][0].append(1)
            board["ann"]["cards"].append("ace")
            assert board == fresh() | {"rows": [[0, 1], [0]], "ann": {"cards": ["ace"]}}
