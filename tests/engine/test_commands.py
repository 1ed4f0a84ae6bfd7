"""Several commands, commands from tools, hand-offs to the parent, and `Overwrite`."""

from operator import add
from typing import Annotated

import anyio
import pytest

from anabranch import (
    END,
    START,
    Command,
    InvalidGraphError,
    InvalidUpdateError,
    Message,
    MessagesState,
    Overwrite,
    RemoveMessage,
    RetryPolicy,
    StateGraph,
    Tool,
    ToolNode,
    interrupt,
)
from anabranch.checkpoint import InMemorySaver

THREAD = {"configurable": {"thread_id": "t"}}


class Desk(MessagesState, total=False):
    log: Annotated[list, add]
    total: Annotated[int, add]
    owner: str


def starting(**nodes):
    builder = StateGraph(Desk)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder


def logs(name):
    return lambda _: {"log": [name]}


def asking(*names):
    return {
        "messages": [Message("ai", tool_calls=[{"id": n, "name": n, "args": {}} for n in names])]
    }


async def test_a_node_can_return_several_commands():
    commands = [Command(update={"total": 1}, goto="b"), {"total": 2}, Command(goto="c")]
    builder = starting(a=lambda _: commands).add_node("b", logs("b")).add_node("c", logs("c"))
    output = await builder.compile().ainvoke({"total": 10})
    assert (output["total"], output["log"]) == (13, ["b", "c"])


async def test_two_commands_cannot_write_one_plain_key():
    graph = starting(a=lambda _: [Command(update={"owner": name}) for name in "xy"]).compile()
    with pytest.raises(InvalidUpdateError, match="Two commands of 'a' both wrote 'owner'"):
        await graph.ainvoke({"total": 0})


async def test_an_overwrite_goes_around_the_reducer_and_loses_no_siblings_write():
    writes = {"log": Overwrite(["z"]), "owner": Overwrite("z"), "messages": Overwrite(["new"])}
    graph = starting(a=logs("a"), z=lambda _: writes).compile(InMemorySaver())
    output = await graph.ainvoke({"log": ["old"], "messages": ["old"]}, THREAD)
    assert (output["log"], output["owner"]) == (["z", "a"], "z")
    assert output["messages"] == [Message("human", "new")]
    await graph.aupdate_state(THREAD, {"log": Overwrite([]), "messages": Overwrite([])})
    assert (await graph.aget_state(THREAD)).values == {
        "log": [],
        "messages": [],
        "owner": "z",
        "total": 0,
    }


async def test_two_overwrites_of_one_key_collide():
    graph = starting(a=lambda _: {"log": Overwrite([])}, b=lambda _: {"log": Overwrite([])})
    with pytest.raises(InvalidUpdateError, match="'a' and 'b' both gave 'log' an Overwrite"):
        await graph.compile().ainvoke({"total": 0})


def ask():
    """Waits for a person."""
    return interrupt("?")


@pytest.mark.parametrize("then", [Command(resume="yes"), {"total": 0}])
async def test_a_tools_command_survives_a_siblings_pause(then):
    runs = []

    def pay():
        """Pays."""
        runs.append(1)
        receipt = Message("tool", "receipt", tool_call_id="pay")
        return Command(update={"total": 5, "messages": [receipt]}, goto="after")

    builder = starting(tools=ToolNode([pay, ask])).add_node("after", logs("after"))
    graph = builder.compile(InMemorySaver())
    await graph.ainvoke(asking("pay", "ask"), THREAD)
    output = await graph.ainvoke(then, THREAD)
    assert (runs, output["total"], output["messages"][1].text) == ([1], 5, "receipt")
    assert len(output["messages"]) == 3
    assert output["log"] == (["after"] if isinstance(then, Command) else [])


def transfer():
    """Hands the customer over."""
    return Command(graph=Command.PARENT, goto="billing", update={"owner": "billing"})


def as_node(agent):
    return agent


def as_call(agent):
    async def node(state):
        output = await agent.ainvoke(state)
        return Command(update={"messages": output["messages"]}, goto=END)

    return node


@pytest.mark.parametrize("place", [as_node, as_call])
async def test_a_tool_hands_off_to_the_parent(place):
    agent = starting(tools=ToolNode([transfer, ask])).add_node("model", logs("model"))
    agent = agent.add_edge("tools", "model").compile()
    builder = starting(triage=place(agent)).add_node("billing", logs("billing"))
    graph = builder.compile(InMemorySaver())
    await graph.ainvoke(asking("transfer", "ask"), THREAD)
    output = await graph.ainvoke(Command(resume="yes"), THREAD)
    assert (output["owner"], output["log"]) == ("billing", ["billing"])
    assert [message.text for message in output["messages"]] == ["", "Done.", "yes"]


async def test_a_hand_off_survives_a_pause_beside_it_and_after_it():
    agent = starting(hand=lambda _: transfer(), wait=lambda _: {"log": [ask()]}).compile()

    async def triage(state):
        output = await agent.ainvoke({"total": 0})
        return {"log": [*output["log"], ask()]}

    graph = starting(triage=triage).add_node("billing", logs("billing")).compile(InMemorySaver())
    await graph.ainvoke({"total": 0}, THREAD)
    await graph.ainvoke(Command(resume="one"), THREAD)
    assert (await graph.ainvoke(Command(resume="two"), THREAD))["log"] == ["one", "two", "billing"]


async def test_a_graph_called_in_a_tool_hands_off_to_the_tools_graph():
    agent = starting(hand=lambda _: transfer()).compile()

    async def delegate():
        """Asks a subagent."""
        await agent.ainvoke({"total": 0})
        return "delegated"

    builder = starting(tools=ToolNode([delegate])).add_node("billing", logs("billing"))
    output = await builder.compile().ainvoke(asking("delegate"))
    assert (output["messages"][-1].text, output["log"]) == ("delegated", ["billing"])


async def test_the_outermost_graph_has_no_parent():
    with pytest.raises(InvalidGraphError, match="only in a subgraph"):
        await starting(a=lambda _: transfer()).compile().ainvoke({"total": 0})


@pytest.mark.parametrize("order", [("note", "clear"), ("clear", "note")])
async def test_a_tools_overwrite_loses_no_other_calls_write(order):
    def note():
        return Command(update={"log": ["noted"]})

    def clear():
        return Command(update={"log": Overwrite([])})

    graph = starting(tools=ToolNode([note, clear])).compile()
    assert (await graph.ainvoke({"log": ["old"], **asking(*order)}))["log"] == ["noted"]


async def test_two_commands_cannot_overwrite_one_key():
    graph = starting(a=lambda _: [Command(update={"log": Overwrite([n])}) for n in "xy"]).compile()
    with pytest.raises(InvalidUpdateError, match="Two commands of 'a' both gave 'log' an Over"):
        await graph.ainvoke({"total": 0})


@pytest.mark.parametrize(
    "in_place_of_all", [Overwrite, lambda kept: [RemoveMessage("__remove_all__"), *kept]]
)
async def test_a_tool_that_replaces_the_chat_leaves_each_call_one_result(in_place_of_all):
    def pay():
        return "Paid."

    def trim(runtime):
        kept = [runtime.state["messages"][-1], Message("tool", "Trimmed.", tool_call_id="trim")]
        return Command(update={"messages": in_place_of_all(kept)})

    graph = starting(tools=ToolNode([pay, trim])).compile()
    output = await graph.ainvoke({"messages": ["old", *asking("pay", "trim")["messages"]]})
    assert [message.text for message in output["messages"]] == ["", "Paid.", "Trimmed."]


@pytest.mark.parametrize("saver", [lambda: None, InMemorySaver])
async def test_a_retry_makes_no_finished_call_again(saver):
    paid, failures = [], [ConnectionError()]

    def pay():
        paid.append(True)
        return "Paid."

    async def node(state):
        update = await ToolNode([pay])(state)
        if failures:
            raise failures.pop()
        return update

    builder = StateGraph(Desk).add_node(node, retry_policy=RetryPolicy(0, jitter=False))
    output = await builder.add_edge(START, "node").compile(saver()).ainvoke(asking("pay"), THREAD)
    assert (paid, output["messages"][-1].text) == ([True], "Paid.")


async def test_an_overwrite_in_a_subgraph_loses_no_siblings_write():
    inner = starting(a=logs("a"), z=lambda _: {"log": Overwrite(["z"])}).compile()
    assert (await starting(inner=inner).compile().ainvoke({"log": ["old"]}))["log"] == ["z", "a"]


def confirm():
    return interrupt("Sure?")


def assign():
    return Command(update={"owner": "billing", "log": ["done"]})


def hand_off():
    return Command(graph=Command.PARENT, update=assign().update)


def within(builder):
    return starting(inner=builder.compile())


HALF_DONE = {
    "a call": lambda: starting(tools=ToolNode([assign, confirm])),
    "a call in a subgraph": lambda: within(starting(tools=ToolNode([assign, confirm]))),
    "a call that hands off": lambda: within(
        starting(tools=ToolNode([Tool(hand_off, name="assign"), confirm]))
    ),
    "a node that hands off": lambda: within(
        starting(a=lambda _: hand_off(), tools=ToolNode([confirm]))
    ),
    "a step two graphs down": lambda: within(
        within(starting(a=lambda _: assign()).add_node(ToolNode([confirm])).add_edge("a", "tools"))
    ),
}


@pytest.fixture(params=HALF_DONE)
async def half_done(request):
    graph = HALF_DONE[request.param]().compile(InMemorySaver())
    await graph.ainvoke({"log": ["old"], **asking("assign", "confirm")}, THREAD)
    return graph


async def test_what_finished_work_wrote_is_shown_and_settled(half_done):
    shown = (await half_done.aget_state(THREAD)).values
    await half_done.asettle(THREAD)
    for values in shown, (await half_done.aget_state(THREAD)).values:
        assert (values["owner"], values["log"]) == ("billing", ["old", "done"])


@pytest.mark.parametrize("with_the_answer", [False, True])
async def test_finished_work_does_not_undo_a_later_update(half_done, with_the_answer):
    edit = {"owner": "me", "log": Overwrite(["mine"])}
    if not with_the_answer:
        await half_done.aupdate_state(THREAD, edit)
        assert (await half_done.aget_state(THREAD)).values["log"] == ["mine"]
    answer = Command(resume=True, update=edit if with_the_answer else None)
    output = await half_done.ainvoke(answer, THREAD)
    assert (output["owner"], output["log"]) == ("me", ["mine"])


async def test_a_router_that_chooses_again_can_drop_a_deferred_node():
    builder = StateGraph(Desk).add_node("a", logs("a")).add_node("late", logs("late"), defer=True)
    builder.add_conditional_edges(START, lambda state: ["a", "late"][: state["total"]])
    graph = builder.compile(InMemorySaver(), interrupt_before=["a"])
    await graph.ainvoke({"total": 2}, THREAD)
    await graph.aupdate_state(THREAD, {"total": -1})
    assert (await graph.ainvoke(None, THREAD))["log"] == ["a"]


async def test_an_update_as_the_waiting_node_keeps_its_finished_work(half_done):
    [node] = (await half_done.aget_state(THREAD)).next
    await half_done.aupdate_state(THREAD, {"log": ["declined"]}, as_node=node)
    values = (await half_done.aget_state(THREAD)).values
    assert (values["owner"], values["log"]) == ("billing", ["old", "done", "declined"])


async def test_a_call_that_is_cancelled_under_a_plain_hook_stays_open():
    stop = anyio.CancelScope()

    async def slow():
        if not stop.cancel_called:
            stop.cancel()
            await anyio.sleep_forever()
        return "Done at last."

    tools = ToolNode([slow], wrap_tool_call=lambda request, execute: execute(request))
    graph = starting(tools=tools).compile(InMemorySaver())
    with stop:
        await graph.ainvoke(asking("slow"), THREAD)
    assert (await graph.ainvoke(None, THREAD))["messages"][-1].text == "Done at last."


async def test_the_messages_of_a_tools_command_stay_when_the_step_is_passed_over():
    def pay():
        """Pays."""
        return "receipt", Command(update={"messages": [("system", "The customer has paid.")]})

    graph = starting(tools=ToolNode([pay, ask])).compile(InMemorySaver())
    await graph.ainvoke(asking("pay", "ask"), THREAD)
    chat = (await graph.ainvoke({"messages": ["next"]}, THREAD))["messages"]
    assert [message.role for message in chat] == ["ai", "tool", "tool", "system", "human"]
