"""What a turn reads, writes and encodes follows the turn, and the cache never shows through."""

import operator
import pickle
import re
from copy import copy, deepcopy
from dataclasses import asdict, dataclass, make_dataclass, replace
from typing import Annotated, Any, TypedDict

import anyio
import pytest
from checkpoint.release_samples import agent, one
from checkpoint.saver_support import FourMethods, on
from hypothesis import given, settings
from hypothesis import strategies as st
from support import chain

from anabranch import (
    CheckpointError,
    Command,
    Message,
    MessagesState,
    Overwrite,
    RemoveMessage,
    add_messages,
    interrupt,
)
from anabranch.checkpoint import InMemorySaver, _history, register_type
from anabranch.values import take_apart

T = on("t")
LONG = "word " * 1000


class Metered(InMemorySaver):
    """Keeps every body that passes, pruned ones too."""

    def __init__(self):
        super().__init__()
        self.written, self.got, self.items = [], [], []

    def _append(self, claim, record, prune):
        self.written.append(record.body)
        super()._append(claim, record, prune)

    def _read(self, *args):
        self.got += (found := super()._read(*args))
        return found

    async def read_page(self, *args):
        self.got += (found := await super().read_page(*args))
        return found

    async def read_items(self, *args):
        self.items += (found := await super().read_items(*args))
        return found


async def reply(state):
    return {"messages": [("ai", f"<re {state['messages'][-1].text.split()[0]}> {LONG}")]}


async def talk(graph, turns, start=0):
    for turn in range(start, start + turns):
        output = await graph.ainvoke({"messages": [f"<{turn}> {LONG}"]}, T)
        if "__interrupt__" in output:
            output = await graph.ainvoke(Command(resume="yes"), T)
    return output


async def history(graph, config=T, **options):
    return [state async for state in graph.aget_state_history(config, **options)]


async def trims(state):
    gone = [RemoveMessage(message.id) for message in state["messages"][1:-9]]
    return {"messages": [*gone, *(await reply(state))["messages"]]}


async def reverses(state):
    return {"messages": Overwrite([replace(m) for m in state["messages"][::-1]])}


async def approves(state):
    return {"messages": [("ai", interrupt("Go?"))]}


async def calls_agent(state):
    return await one(approves).ainvoke(state)


@pytest.mark.parametrize("node", [reply, trims, reverses, one(one(approves)), calls_agent])
async def test_each_message_is_written_once(node):
    await talk(one(node, saver := Metered()), 20)
    assert re.findall(r'"<(\d+)> word', "".join(saver.written)) == [*map(str, range(20))]


async def test_bases_and_forks_write_no_message_again_and_opening_reads_few():
    await talk(graph := one(trims, saver := Metered()), 200)
    early = (await history(graph))[-11]
    assert sum(record.base for record in await saver.read("t", history=True)) > 3
    saver.items.clear()
    assert len((await one(trims, saver).aget_state(T)).values["messages"]) == 11
    assert len(saver.items) <= 9 * 11
    await one(trims, saver).ainvoke({"messages": [f"<200> {LONG}"]}, early.config)
    assert re.findall(r'"<(\d+)> word', "".join(saver.written)) == [*map(str, range(201))]
    forked = (await one(trims, saver).aget_state(T)).values["messages"]
    assert forked[:-2] == [early.values["messages"][0], *early.values["messages"][-8:]]


async def test_a_thread_that_is_deleted_while_it_is_read_is_empty():
    class Deleting(InMemorySaver):
        async def read_items(self, thread_id, paths):
            await self.adelete_thread(thread_id)
            return await super().read_items(thread_id, paths)

    await talk(one(reply, saver := Deleting()), 1)
    assert (await one(reply, saver).aget_state(T)).values == {}


async def test_a_saver_without_read_items_gets_none_and_can_read_them():
    await talk(one(trims, FourMethods(store := InMemorySaver())), 50)
    assert {record.path for record in await store.read("t", history=True)} == {""}
    for saver in store, FourMethods(store), store:
        output = await talk(one(trims, saver), 1)
        assert (await one(trims, saver).aget_state(T)).values == output


async def test_an_entry_of_a_dict_is_written_once():
    class State(TypedDict):
        files: Annotated[dict, operator.or_]

    graph = chain(State, keep=lambda state: None).compile(saver := Metered())
    await graph.ainvoke({"files": {"a": "0", "b": LONG}}, T)
    await graph.ainvoke({"files": {"a": "1"}}, T)
    assert "".join(saver.written).count(LONG) == 1
    assert (await graph.with_checkpointer(saver).aget_state(T)).values == {
        "files": {"a": "1", "b": LONG}
    }


async def test_a_turn_reads_one_step_and_an_edit_writes_only_itself():
    graph = one(reply, saver := Metered())
    early = (await talk(graph, 60))["messages"][10]
    saver.got.clear()
    await talk(graph, 1, 60)
    assert len(saver.got) == 1
    joined = await graph.aget_state(await graph.afind_message(T, early.id))
    assert joined.values["messages"][-1].id == early.id
    assert len(await history(graph, limit=3)) == 3
    assert len(saver.got) == 4


class Counted:
    encoded = 0


def counted(value):
    Counted.encoded += 1


register_type(Counted, counted, lambda kept: Counted())


async def test_steps_do_not_encode_a_large_value_that_they_do_not_write():
    class State(TypedDict):
        n: int
        rows: list

    seen = []

    async def step(state):
        seen.append(Counted.encoded)
        return {"n": len(seen)}

    graph = chain(State, a=step, b=step, c=step).compile(InMemorySaver())
    await graph.ainvoke({"rows": [Counted(), LONG * 20]}, T)
    assert len(set(seen)) == 1


@pytest.mark.parametrize("turns", [1, 40])
async def test_the_cache_is_never_stale(turns):
    first, second = one(reply, saver := InMemorySaver()), one(reply, saver)
    await talk(first, 2)
    await talk(second, turns, 2)
    assert len((await talk(first, 1))["messages"]) == 2 * (turns + 3)
    await second.adelete_thread("t")
    assert (await first.aget_state(T)).values == {}
    await talk(first, 1)
    await second.adelete_thread("t")
    output = await talk(second, 1, 7)
    assert (await first.aget_state(T)).values == output


async def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(_history, "_MOST_CACHED", 40_000)
    graph = one(reply, saver := Metered())
    for name in "abcdef":
        await graph.ainvoke({"messages": [LONG]}, on(name))
    for name, steps in ("f", 1), ("a", 2):
        saver.got.clear()
        await graph.aget_state(on(name))
        assert len(saver.got) == steps


class Mixed(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    rows: list
    table: dict
    other: Any


@dataclass
class Cell:
    items: list


def mixed():
    return {
        "messages": [Message("ai", "a", id="m", metadata={"tags": []})],
        "rows": [{"a": []}, Cell([])],
        "table": {"a": []},
        "other": Cell([]),
    }


def spoil(values):
    values["messages"][0].blocks[0]["text"] = "spoilt"
    rows, tags = values["rows"], values["messages"][0].metadata["tags"]
    for part in tags, rows[0]["a"], rows[1].items, values["table"]["a"], values["other"].items:
        part.append(1)


async def test_edits_of_an_input_an_output_or_a_snapshot_stay_there():
    graph = chain(Mixed, keep=lambda state: None).compile(InMemorySaver())
    await graph.ainvoke(given := mixed(), T)
    spoil(given)
    for _ in range(3):
        spoil(await graph.ainvoke({}, T))
        spoil((await graph.aget_state(T)).values)
        spoil((await history(graph))[-1].values)
    assert await graph.ainvoke({}, T) == mixed() == (await graph.aget_state(T)).values


@pytest.mark.parametrize("read_first", [False, True])
async def test_an_edit_of_an_output_does_not_reach_a_later_run_under_way(read_first):
    outputs = []

    async def meanwhile(state):
        if len(outputs) == 3:
            assert not read_first or state == mixed()
            for output in outputs:
                spoil(output)
            assert state == mixed()

    graph = chain(Mixed, meanwhile=meanwhile).compile(saver := InMemorySaver())
    for turn in mixed(), {}, {}, {}:
        outputs.append(await graph.ainvoke(turn, T))
    assert outputs[-1] == mixed() == (await graph.with_checkpointer(saver).aget_state(T)).values


def pickled(message):
    return pickle.loads(pickle.dumps(message))


@pytest.mark.parametrize("use", [take_apart, copy, deepcopy, pickled, replace, asdict, repr])
async def test_a_stored_message_is_whole_before_it_is_read(use):
    graph = chain(Mixed, keep=lambda state: None).compile(InMemorySaver())
    await graph.ainvoke(mixed(), T)
    (message,) = (await graph.aget_state(T)).values["messages"]
    assert use(message) == use(mixed()["messages"][0])


@pytest.mark.parametrize("padding", ["", LONG * 20], ids=["small", "large"])
@pytest.mark.parametrize("pauses", [False, True])
async def test_an_edit_that_no_node_returns_is_stored_or_reported(padding, pauses, caplog):
    async def edit(state):
        state["rows"][0]["n"] = 1

    async def end(state):
        return {"other": pauses and interrupt("Go?")}

    graph = chain(Mixed, edit=edit, end=end).compile(saver := InMemorySaver())
    await graph.ainvoke({"rows": [{"n": 0}, padding]}, T)
    stored = (await graph.with_checkpointer(saver).aget_state(T)).values["rows"][0]["n"]
    assert stored == (0 if padding and pauses else 1)
    assert ("'rows' was edited in place" in caplog.text) == bool(padding)


@pytest.mark.parametrize("nested", [False, True])
async def test_an_edit_that_is_returned_is_stored_at_once(nested, caplog):
    async def edit(state):
        state["messages"][0].metadata["seen"] = True
        return {"messages": [state["messages"][0]]}

    await talk(one(reply, saver := InMemorySaver()), 10)
    graph = chain(MessagesState, edit=one(edit) if nested else edit, ask=approves).compile(saver)
    await graph.ainvoke({"messages": ["go"]}, T)
    assert (await one(reply, saver).aget_state(T)).values["messages"][0].metadata == {"seen": True}
    assert caplog.text == ""


items = st.sampled_from([0, 1, True, 1.0, "a", "b", [0], {"a": 1}, LONG])
rows = st.lists(items, max_size=6) | st.dictionaries(st.sampled_from("abc$"), items) | items


@settings(max_examples=40, deadline=None, database=None, derandomize=True)
@given(st.lists(st.tuples(rows, st.none() | st.integers(0, 50)), min_size=1, max_size=25))
def test_any_values_and_forks_come_back_from_the_cache_and_from_the_store(changes):
    async def check():
        graph, configs = chain(Mixed, keep=lambda state: None).compile(saver := InMemorySaver()), []
        for value, fork in changes:
            config = configs[fork % len(configs)] if configs and fork is not None else T
            configs.append(await graph.aupdate_state(config, {"other": value}))
        for reader in graph, graph.with_checkpointer(saver):
            found = [state.values["other"] for state in await history(reader)]
            assert repr(found[::-1]) == repr([value for value, _ in changes])

    anyio.run(check)


async def test_old_history_is_read_a_page_at_a_time():
    graph = chain(Mixed, keep=lambda state: None).compile(saver := Metered())
    configs = [await graph.aupdate_state(T, {"other": n}) for n in range(400)]
    saver.got.clear()
    assert [s.values["other"] for s in await history(graph, limit=40)] == [*range(399, 359, -1)]
    assert len(saver.got) <= 101
    assert [s.config for s in await history(graph)] == configs[::-1]
    for start, before, expected in (
        (T, 3, [2, 1, 0]),
        (configs[1], 99, [1, 0]),
        (configs[99], 1, [0]),
    ):
        found = await history(graph, start, before=configs[before])
        assert [state.values["other"] for state in found] == expected


@pytest.mark.parametrize("later_steps", [0, 100], ids=["recent", "before the last base"])
async def test_a_subgraph_s_old_pause_can_be_answered_again(later_steps):
    inner = chain(MessagesState, first=agent(ran := []), second=approves).compile()
    graph = one(inner, saver := InMemorySaver())
    await graph.ainvoke({"messages": ["hi"]}, T)
    paused = await graph.aget_state(T)
    await graph.ainvoke(Command(resume="yes"), T)
    await graph.ainvoke(Command(resume="yes"), T)
    for _ in range(later_steps):
        await graph.aupdate_state(T, {})
    await graph.ainvoke(Command(resume={paused.interrupts[0].id: "no"}), paused.config)
    for _ in range(later_steps):
        await graph.aupdate_state(T, {})
    output = await one(inner, saver).ainvoke(Command(resume="ok"), T)
    assert [message.text for message in output["messages"]] == ["hi", "draft of hi", "no", "ok"]
    assert ran == ["draft"]
    assert sum('"hi' in record.body for record in await saver.read("t", history=True)) == 1


@pytest.mark.parametrize("has_reducer", [False, True])
async def test_an_update_replaces_a_value_that_cannot_be_loaded(has_reducer):
    def build(kind):
        hint = Annotated[list[kind], operator.add] if has_reducer else list[kind]

        class State(TypedDict):
            items: hint
            seen: Any

        ask = chain(State, ask=lambda state: {"seen": [interrupt("Go?"), state["items"]]})
        return chain(State, inner=ask.compile()).compile(saver)

    saver, old, new = InMemorySaver(), make_dataclass("Item", "a"), make_dataclass("Item", "b")
    await build(old).ainvoke({"items": [old(1)]}, T)
    graph = build(new)
    with pytest.raises(
        CheckpointError, match=r"field 'a'.*'items', which update_state can replace"
    ):
        await graph.aupdate_state(T, {"items": []} if has_reducer else {"seen": 1})
    await graph.aupdate_state(T, {"items": Overwrite([new(2)]) if has_reducer else [new(2)]})
    output = await graph.ainvoke(Command(resume="yes"), T)
    assert output == {"items": [new(2)], "seen": ["yes", [new(2)]]}


async def test_a_dropped_key_stays_stored_and_bars_nothing():
    old, new = make_dataclass("Item", "a"), make_dataclass("Item", "b")
    before = chain(TypedDict("State", {"item": old, "name": str}), keep=lambda state: None)
    after = chain(TypedDict("State", {"other": new, "title": str}), keep=lambda state: None)
    await before.compile(saver := InMemorySaver()).ainvoke({"item": old(1), "name": "Ada"}, T)
    graph = after.compile(saver)
    await graph.aupdate_state(T, {"title": (await graph.aget_state(T)).values["name"]})
    for _ in range(30):  # past a base
        assert await graph.ainvoke({}, T) == {"title": "Ada"}
    assert (await before.compile(saver).aget_state(T)).values["item"] == old(1)
