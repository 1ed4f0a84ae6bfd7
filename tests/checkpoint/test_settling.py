"""A thread goes on after a step that did not finish, and remembers what that step did."""

import copy
import pickle
import shutil
import threading
from dataclasses import replace
from operator import add
from pathlib import Path
from typing import Annotated, TypedDict

import anyio
import pytest

from anabranch import (
    START,
    CheckpointError,
    Command,
    InvalidResume,
    Message,
    MessagesState,
    RemoveMessage,
    RetryPolicy,
    StateGraph,
    Tool,
    ToolNode,
    get_tool_writer,
    interrupt,
    stream_message,
    tools_condition,
)
from anabranch.checkpoint import InMemorySaver, SqliteSaver
from anabranch.history import CUT_SHORT, IN_DOUBT, NEVER_RAN
from anabranch.testing import ScriptedModel, ScriptedReply

THREAD = {"configurable": {"thread_id": "chat"}}
HI = {"messages": ["hi"]}
NEXT = {"messages": ["next"]}


def calling(*names):
    calls = [{"id": f"call_{name}", "name": name, "args": {"amount": 5}} for name in names]
    return ScriptedReply(tool_calls=calls)


def only(node, state=MessagesState, **options):
    return StateGraph(state).add_node("only", node, **options).add_edge(START, "only")


def called(builder):
    inner = builder.compile()

    async def caller(state):
        return await inner.ainvoke(state)

    return only(caller)


PLACES = {
    "root": lambda builder: builder,
    "node": lambda builder: only(builder.compile()),
    "deep": lambda builder: only(only(builder.compile()).compile()),
    "called": called,
}


@pytest.fixture(params=PLACES)
def place(request):
    return PLACES[request.param]


class Shop:
    def __init__(self, *replies):
        self.effects = []
        self.model = ScriptedModel(*replies, "Fine.", "Fine.", "Fine.")

    def builder(self, state=MessagesState):
        async def charge(amount: int):
            """Needs no approval."""
            self.effects.append(f"charge {amount}")
            return "receipt"

        async def refund(amount: int):
            """Needs approval."""
            if not interrupt(f"Refund {amount}?"):
                return "declined"
            self.effects.append(f"refund {amount}")
            return "refunded"

        async def search(amount: int):
            """Never ends."""
            await get_tool_writer().send("searching")
            await anyio.sleep_forever()

        async def model(state):
            return {"messages": [await self.model.ainvoke(state["messages"])]}

        builder = StateGraph(state).add_node(model).add_node(ToolNode([charge, refund, search]))
        builder.add_edge(START, "model").add_edge("tools", "model")
        return builder.add_conditional_edges("model", tools_condition)


def texts(state):
    return [message.text for message in state.values["messages"]]


def said(output):
    return [message.text for message in output["messages"]]


async def stop_in_search(graph, config=THREAD):
    async with graph.stream_events(HI, config) as run:
        async for event in run:
            if event["method"] == "tools" and event["params"]["data"].get("delta"):
                break


ONE_AT_A_TIME = {**THREAD, "max_concurrency": 1}


async def test_each_call_of_a_stopped_step_is_told_truthfully(place):
    shop = Shop(calling("charge", "search", "refund"))
    graph = place(shop.builder()).compile(InMemorySaver())
    await stop_in_search(graph, ONE_AT_A_TIME)
    assert texts(await graph.aget_state(THREAD)) == ["hi", "", "receipt"]
    output = await graph.ainvoke(NEXT, THREAD)
    assert said(output) == ["hi", "", "receipt", IN_DOUBT, NEVER_RAN, "next", "Fine."]
    assert [m.status for m in output["messages"][2:5]] == ["success", "error", "error"]
    assert shop.effects == ["charge 5"]


async def test_a_question_passed_over_never_ran(place):
    shop = Shop(calling("refund", "charge"))
    graph = place(shop.builder()).compile(InMemorySaver())
    await graph.ainvoke(HI, THREAD)
    output = await graph.ainvoke(NEXT, THREAD)
    assert said(output) == ["hi", "", "receipt", NEVER_RAN, "next", "Fine."]


async def test_editing_the_new_message_keeps_what_was_settled():
    graph = Shop(calling("refund", "charge")).builder().compile(InMemorySaver())
    await graph.ainvoke(HI, THREAD)
    await graph.ainvoke(NEXT, THREAD)
    history = [state async for state in graph.aget_state_history(THREAD)]
    before_next = next(s for s in history if s.metadata["source"] == "input").parent_config
    output = await graph.ainvoke({"messages": ["other"]}, before_next)
    assert said(output) == ["hi", "", "receipt", NEVER_RAN, "other", "Fine."]


async def test_an_input_may_answer_or_remove_the_open_calls(place):
    graph = place(Shop(calling("refund"), "Fine.", calling("refund")).builder()).compile(
        InMemorySaver()
    )
    await graph.ainvoke(HI, THREAD)
    mine = Message("tool", "by hand", tool_call_id="call_refund")
    assert said(await graph.ainvoke({"messages": [mine]}, THREAD)) == ["hi", "", "by hand", "Fine."]
    await graph.ainvoke(NEXT, THREAD)
    reply = (await graph.aget_state(THREAD)).values["messages"][-1]
    output = await graph.ainvoke({"messages": [RemoveMessage(reply.id)]}, THREAD)
    assert said(output)[4:] == ["next", "Fine."]


@pytest.mark.parametrize(
    "bad", [[RemoveMessage("none")], [3], [Message("human", [{"type": "x", "x": object()}])]]
)
async def test_a_bad_input_leaves_the_question_open(bad):
    shop = Shop(calling("refund"))
    graph = shop.builder().compile(InMemorySaver())
    await graph.ainvoke(HI, THREAD)
    with pytest.raises((TypeError, ValueError, CheckpointError), match=r"remove|read|save"):
        await graph.ainvoke({"messages": bad}, THREAD)
    await graph.ainvoke(Command(resume=True), THREAD)
    assert shop.effects == ["refund 5"]


async def test_a_chat_with_another_reducer_is_settled():
    class Chat(TypedDict):
        messages: Annotated[list, add]

    graph = Shop(calling("refund", "charge")).builder(Chat).compile(InMemorySaver())
    await graph.ainvoke({"messages": [Message("human", "hi")]}, THREAD)
    output = await graph.ainvoke({"messages": [Message("human", "next")]}, THREAD)
    assert said(output) == ["hi", "", "receipt", NEVER_RAN, "next", "Fine."]


@pytest.mark.parametrize(("goes_on", "fate"), [(False, NEVER_RAN), (True, IN_DOUBT)])
@pytest.mark.parametrize("held_by", ["breakpoint", "question"])
async def test_a_node_that_runs_calls_itself_is_in_doubt_once_it_goes_on(held_by, goes_on, fate):
    def act(state):
        if held_by == "question":
            interrupt("May I?")
        raise OSError("The line dropped.")

    model = ScriptedModel(calling("charge"), "Fine.")

    async def ask(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    builder = only(ask).add_node(act)
    builder.add_conditional_edges("only", tools_condition, {"tools": "act"})
    before = ["act"] if held_by == "breakpoint" else []
    graph = builder.compile(InMemorySaver(), interrupt_before=before)
    await graph.ainvoke(HI, THREAD)
    if goes_on:
        with pytest.raises(OSError, match="dropped"):
            await graph.ainvoke(None if before else Command(resume=True), THREAD)
    assert said(await graph.ainvoke(NEXT, THREAD))[2] == fate


async def checks(request, execute):
    return (await execute(request)).text.replace("secret", "receipt")


def checks_plainly(request, execute):
    return execute(request).text.replace("secret", "receipt")


@pytest.mark.parametrize("kind", ["tool", "node", checks, checks_plainly])
async def test_plain_code_that_ends_after_a_stop_keeps_its_result(kind):
    began, release, runs = threading.Event(), threading.Event(), []

    def charge(amount: int):
        """Cannot be stopped."""
        began.set()
        release.wait()
        runs.append(amount)
        return "secret" if hook else "receipt"

    hook = kind if callable(kind) else None
    tools = ToolNode([charge], wrap_tool_call=hook)
    node = tools if kind != "node" else lambda _: {"messages": [("ai", charge(5))]}
    graph = only(node).compile(InMemorySaver())
    asked = Message("ai", tool_calls=list(calling("charge").tool_calls))
    async with anyio.create_task_group() as group:
        group.start_soon(graph.ainvoke, {"messages": [asked]}, THREAD)
        await anyio.to_thread.run_sync(began.wait)
        group.cancel_scope.cancel()
        release.set()
    assert texts(await graph.aget_state(THREAD)) == ["", "receipt"]
    assert said(await graph.ainvoke(None, THREAD)) == ["", "receipt"]
    assert runs == [5]


async def test_a_retry_does_not_repeat_a_finished_call():
    runs = []

    def charge(amount: int):
        """Charge."""
        runs.append(amount)

    tools, failures = ToolNode([charge]), [ConnectionError()]

    async def flaky(state):
        results = await tools(state)
        if failures:
            raise failures.pop()
        return results

    graph = only(flaky, retry_policy=RetryPolicy(initial_interval=0)).compile(InMemorySaver())
    twice = Message("ai", tool_calls=list(calling("charge", "charge").tool_calls))
    assert len((await graph.ainvoke({"messages": [twice]}, THREAD))["messages"]) == 3
    assert runs == [5, 5]


async def test_a_tool_node_runs_no_call_of_a_reply_that_was_cut_off():
    ran = []
    tools = ToolNode([Tool(lambda amount: ran.append(amount), name="charge", description="Pay.")])
    cut = Message("ai", tool_calls=list(calling("charge").tool_calls), finish_reason="length")
    output = await only(tools).compile().ainvoke({"messages": [cut]})
    assert ran == []
    assert "token limit" in output["messages"][1].text


# Edits


async def paused_reply(graph):
    await graph.ainvoke(HI, THREAD)
    return (await graph.aget_state(THREAD)).values["messages"][1]


async def test_an_answer_applies_to_the_call_as_edited_with_it(place):
    shop = Shop(calling("refund", "charge"))
    graph = place(shop.builder()).compile(InMemorySaver())
    reply = await paused_reply(graph)
    refund, charge = reply.tool_calls
    calls = [{**charge, "args": {"amount": 5.0}}, {**refund, "args": {"amount": 2}}]
    edit = {"messages": [replace(reply, tool_calls=calls)]}
    output = await graph.ainvoke(Command(update=edit, resume=True), THREAD)
    assert shop.effects == ["charge 5", "refund 2"]
    assert said(output) == ["hi", "", "receipt", "refunded", "Fine."]


async def test_striking_a_call_out_does_not_repeat_its_sibling(place):
    shop = Shop(calling("refund", "charge"))
    graph = place(shop.builder()).compile(InMemorySaver())
    reply = await paused_reply(graph)
    await graph.aupdate_state(
        THREAD, {"messages": [replace(reply, tool_calls=reply.tool_calls[1:])]}
    )
    assert said(await graph.ainvoke(None, THREAD)) == ["hi", "", "receipt", "Fine."]
    assert shop.effects == ["charge 5"]


class Till(MessagesState):
    paid: Annotated[list, add]


def without_charge(reply, result):
    return [[replace(reply, tool_calls=reply.tool_calls[:1])]]


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize(
    ("updates", "paid", "results"),
    [
        (without_charge, [], ["yes"]),
        (lambda reply, result: [*without_charge(reply, result), [reply]], [5], ["Done.", "yes"]),
        (lambda reply, result: [[replace(result, content="Paid")]], [5], ["Paid", "yes"]),
        (lambda reply, result: [[replace(result, content="No", id="own")]], [], ["No", "yes"]),
    ],
    ids=["struck out", "put back", "result edited", "answered by hand"],
)
async def test_a_finished_call_s_update_is_shown_only_if_a_resume_keeps_it(
    depth, updates, paid, results
):
    runs = []

    async def ask(amount: int):
        """Waits."""
        return interrupt("Go?")

    async def charge(amount: int):
        """Finishes."""
        runs.append(amount)
        return Command(update={"paid": [amount]})

    builder = only(ToolNode([ask, charge]), Till)
    for _ in range(depth):
        builder = only(builder.compile(), Till)
    graph = builder.compile(InMemorySaver())
    asked = Message("ai", tool_calls=list(calling("ask", "charge").tool_calls))
    await graph.ainvoke({"messages": [asked]}, THREAD)
    for messages in updates(*(await graph.aget_state(THREAD)).values["messages"]):
        await graph.aupdate_state(THREAD, {"messages": messages})
    assert (await graph.aget_state(THREAD)).values["paid"] == paid
    output = await graph.ainvoke(Command(resume="yes"), THREAD)
    assert (output["paid"], sorted(said(output)[1:]), runs) == (paid, results, [5])


async def test_the_state_as_shown_can_be_written_back(place):
    shop = Shop(calling("refund", "charge"))
    graph = place(shop.builder()).compile(InMemorySaver())
    await graph.ainvoke(HI, THREAD)
    await graph.aupdate_state(THREAD, (await graph.aget_state(THREAD)).values)
    output = await graph.ainvoke(Command(resume=True), THREAD)
    assert said(output) == ["hi", "", "refunded", "receipt", "Fine."]


async def test_a_result_given_by_hand_stands_for_its_call(place):
    shop = Shop(calling("refund", "charge"))
    graph = place(shop.builder()).compile(InMemorySaver())
    await graph.ainvoke(HI, THREAD)
    mine = Message("tool", "by hand", tool_call_id="call_refund")
    output = await graph.ainvoke(Command(update={"messages": [mine]}), THREAD)
    assert said(output) == ["hi", "", "by hand", "receipt", "Fine."]
    assert shop.effects == ["charge 5"]


async def test_an_update_as_a_node_keeps_finished_results():
    shop = Shop(calling("refund", "charge"))
    graph = shop.builder().compile(InMemorySaver())
    reply = await paused_reply(graph)
    await graph.aupdate_state(THREAD, {"messages": [reply]}, as_node="model")
    await graph.ainvoke(None, THREAD)
    mine = Message("tool", "by hand", tool_call_id="call_refund")
    await graph.aupdate_state(THREAD, {"messages": [mine]}, as_node="tools")
    assert said(await graph.ainvoke(None, THREAD)) == ["hi", "", "receipt", "by hand", "Fine."]
    assert shop.effects == ["charge 5"]


# Old pauses


async def test_an_old_pause_is_answered_again_without_repeating_what_came_before(place):
    shop = Shop(calling("refund", "charge"))
    graph = place(shop.builder()).compile(InMemorySaver())
    await graph.ainvoke(HI, THREAD)
    paused = await graph.aget_state(THREAD)
    await graph.ainvoke(Command(resume=False), THREAD)
    assert (await graph.aget_state(paused.config)).interrupts == paused.interrupts
    for answer, result in [(True, "refunded"), (False, "declined")]:
        output = await graph.ainvoke(Command(resume=answer), paused.config)
        assert said(output) == ["hi", "", result, "receipt", "Fine."]
    assert shop.effects == ["charge 5", "refund 5"]


async def test_an_id_chooses_among_the_pauses_of_one_checkpoint():
    graph = only(lambda _: {"messages": [interrupt(1), interrupt(2)]}).compile(InMemorySaver())
    (first,) = (await graph.ainvoke(HI, THREAD))["__interrupt__"]
    paused = (await graph.aget_state(THREAD)).config
    await graph.ainvoke(Command(resume="a"), THREAD)
    await graph.ainvoke(Command(resume="b"), THREAD)
    assert said(await graph.ainvoke(Command(resume="c"), paused)) == ["hi", "a", "c"]
    await graph.ainvoke(Command(resume={first.id: "x"}), paused)
    assert said(await graph.ainvoke(Command(resume="y"), THREAD)) == ["hi", "x", "y"]
    with pytest.raises(InvalidResume, match="No pending interrupt has the id"):
        await graph.ainvoke(Command(resume={"0" * 32: "z"}), paused)


async def test_a_pause_that_was_left_for_a_fork_can_still_be_answered():
    shop = Shop("Hello.", calling("refund"))
    graph = shop.builder().compile(InMemorySaver())
    await graph.ainvoke(HI, THREAD)
    greeted = (await graph.aget_state(THREAD)).config
    await graph.ainvoke(NEXT, THREAD)
    paused = (await graph.aget_state(THREAD)).config
    await graph.ainvoke({"messages": ["other"]}, greeted)
    assert said(await graph.ainvoke(Command(resume=True), paused))[2:5] == ["next", "", "refunded"]


def test_a_copied_command_has_no_answer():
    assert copy.deepcopy(Command()) == pickle.loads(pickle.dumps(Command())) == Command()


async def test_a_call_paused_by_format_1_is_known_after_an_edit(tmp_path):
    """The fixture is `Shop(calling("refund", "charge"))` at its pause, as 0.1.0 stored it."""
    path = shutil.copy(Path(__file__).parent / "fixtures" / "v1_paused_tools.sqlite", tmp_path)
    shop = Shop()
    async with SqliteSaver(path) as saver:
        graph = shop.builder().compile(saver)
        state = await graph.aget_state(THREAD)
        assert texts(state) == ["hi", "", "receipt"]
        reply = state.values["messages"][1]
        edit = {"messages": [replace(reply, tool_calls=reply.tool_calls[::-1])]}
        output = await graph.ainvoke(Command(update=edit, resume=True), THREAD)
    assert said(output) == ["hi", "", "receipt", "refunded", "Fine."]
    assert shop.effects == ["refund 5"]


# Replies that were cut short


def talker(*endings):
    """A node that streams some text and half a call, and then ends in each way in turn."""
    queue = list(endings)

    async def talk(state):
        async with stream_message(hidden=True) as aside:
            await aside.text("Not for the user.")
        async with stream_message() as reply:
            await reply.reasoning("Hm.")
            await reply.text(f"Take {len(endings) - len(queue) + 1}")
            if queue:
                await reply.tool_call('{"am', id="call_1", name="charge")
                if (ending := queue.pop(0)) is None:
                    await anyio.sleep_forever()
                raise ending
        return {"messages": [reply.message]}

    return talk


async def stop_at_first_token(graph):
    async with graph.stream_events(HI, THREAD) as run:
        return await anext(aiter(run.tokens))


async def test_streamed_text_stays_as_a_reply_that_was_cut_short(place):
    graph = place(only(talker(None))).compile(InMemorySaver())
    token = await stop_at_first_token(graph)
    _, cut = (await graph.aget_state(THREAD)).values["messages"]
    assert cut == Message("ai", "Take 1", finish_reason=CUT_SHORT, normalized_finish_reason="error")
    assert cut.id == token.message_id
    assert said(await graph.ainvoke(NEXT, THREAD)) == ["hi", "Take 1", "next", "Take 2"]


async def test_a_cut_reply_gives_way_when_the_step_carries_on(place):
    graph = place(only(talker(None))).compile(InMemorySaver())
    await stop_at_first_token(graph)
    assert said(await graph.ainvoke(None, THREAD)) == ["hi", "Take 2"]


async def test_only_the_last_attempt_stays_though_nobody_watched():
    node = talker(ConnectionError(), ValueError("broken"))
    graph = only(node, retry_policy=RetryPolicy(initial_interval=0)).compile(InMemorySaver())
    with pytest.raises(ValueError, match="broken"):
        await graph.ainvoke(HI, THREAD)
    assert texts(await graph.aget_state(THREAD)) == ["hi", "Take 2"]


@pytest.mark.parametrize("edited", [False, True])
async def test_a_cut_reply_can_be_removed_or_edited(edited):
    graph = only(talker(None)).compile(InMemorySaver())
    cut = (await stop_at_first_token(graph)).message_id
    change = Message("ai", "Take", id=cut) if edited else RemoveMessage(cut)
    await graph.aupdate_state(THREAD, {"messages": [change]})
    assert texts(await graph.aget_state(THREAD)) == ["hi", "Take"][: 1 + edited]


async def test_text_is_stored_while_it_streams_in_case_of_a_kill():
    graph = only(talker(None)).compile(InMemorySaver())
    async with graph.stream_events(HI, THREAD) as run:
        await anext(aiter(run.tokens))
        while texts(await graph.aget_state(THREAD)) != ["hi", "Take 1"]:
            await anyio.lowlevel.checkpoint()
