"""`wrap_tool_call`."""

import threading
from dataclasses import replace

import anyio
import pytest
from tool_graphs import THREAD, agent, asking, texts

from anabranch import (
    START,
    Command,
    Message,
    MessagesState,
    StateGraph,
    Tool,
    ToolError,
    ToolRuntime,
    interrupt,
)
from anabranch.history import IN_DOUBT, NEVER_RAN


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(amount: int):
        paid.append(amount)
        if amount < 0:
            raise ConnectionError("down")
        return f"Paid {amount}."

    return pay


def with_args(request, args):
    return request.override(tool_call={**request.tool_call, "args": args})


async def approve(request, execute):
    return await execute(with_args(request, interrupt(request.tool_call["args"])))


def approve_plainly(request, execute):
    return execute(with_args(request, interrupt(request.tool_call["args"])))


@pytest.mark.parametrize("hook", [approve, approve_plainly, lambda *given: approve(*given)])
async def test_approval_with_edited_arguments(hook, pay, paid):
    graph = agent(pay, wrap_tool_call=hook, stored=True)
    first, second = (await graph.ainvoke(asking("pay", "pay", amount=9), THREAD))["__interrupt__"]
    assert (first.value, paid) == ({"amount": 9}, [])
    await graph.ainvoke(Command(resume={first.id: {"amount": "5"}}), THREAD)
    state = await graph.ainvoke(Command(resume={second.id: "all"}), THREAD)
    assert paid == [5]
    assert texts(state)[0] == "Paid 5."
    assert texts(state)[1].endswith("They are not a JSON object.")


async def test_a_call_that_waits_for_approval_never_ran(pay):
    graph = agent(pay, wrap_tool_call=approve, stored=True)
    await graph.ainvoke(asking("pay", amount=9), THREAD)
    assert texts(await graph.ainvoke({"messages": ["Never mind"]}, THREAD)) == [NEVER_RAN]


async def review(request, execute):
    try:
        text = (await execute(request)).text
    except Exception as error:
        text = str(error)
    return f"{text} {interrupt('Show it?')}"


@pytest.mark.parametrize(
    ("amount", "text"), [(9, "Paid 9. Yes"), (-1, "ConnectionError: down Yes")]
)
async def test_a_question_after_the_call_does_not_repeat_it(amount, text, pay, paid):
    graph = agent(pay, wrap_tool_call=review, stored=True)
    await graph.ainvoke(asking("pay", amount=amount), THREAD)
    await graph.ainvoke(None, THREAD)
    assert texts(await graph.ainvoke(Command(resume="Yes"), THREAD)) == [text]
    assert paid == [amount]


async def give_up(request, execute):
    with anyio.move_on_after(0.01):
        await execute(request.override(tool=Tool(hang)))
    return interrupt("Again?")


async def hang(amount: int):
    await anyio.sleep_forever()


@pytest.mark.parametrize(("hook", "amount"), [(review, 9), (review, -1), (give_up, 9)])
async def test_a_call_that_waits_after_an_attempt_is_in_doubt(hook, amount, pay):
    graph = agent(pay, wrap_tool_call=hook, stored=True)
    await graph.ainvoke(asking("pay", amount=amount), THREAD)
    assert texts(await graph.ainvoke({"messages": ["Never mind"]}, THREAD)) == [IN_DOUBT]


async def test_the_tool_s_answers_are_not_given_to_the_hook():
    def ask():
        return interrupt("Tool?")

    graph = agent(ask, wrap_tool_call=review, stored=True)
    await graph.ainvoke(asking("ask"), THREAD)
    await graph.ainvoke(Command(resume="first"), THREAD)
    assert texts(await graph.ainvoke(Command(resume="second"), THREAD)) == ["first second"]


@pytest.mark.parametrize("stopped_in", ["hook", "tool"])
async def test_a_stop_does_not_repeat_a_finished_call(stopped_in):
    runs, stopped = [], threading.Event()

    def pay(runtime: ToolRuntime):
        runs.append(1)
        if stopped_in == "tool":
            runtime.stream_writer("now")
            stopped.wait(10)
        return Command(update={"messages": ["Note"]})

    async def hook(request, execute):
        result = await execute(request)
        if not stopped.is_set():
            request.runtime.stream_writer("now")
            await anyio.sleep_forever()
        return f"Checked: {result.text}"

    graph = agent(pay, wrap_tool_call=hook, stored=True)
    async with graph.stream_events(asking("pay"), THREAD) as run:
        await anext(aiter(run.custom))
        run.abort()
        stopped.set()
    state = await graph.ainvoke(None, THREAD)
    assert ([m.text for m in state["messages"][1:]], runs) == (["Checked: Done.", "Note"], [1])


async def test_retries_and_wording(pay, paid):
    async def hook(request, execute):
        for _ in range(2):
            try:
                return await execute(request)
            except ConnectionError:
                request.tool_call["args"]["amount"] += 1
        raise ToolError("The bank is closed.")

    graph = agent(pay, wrap_tool_call=hook)
    state = await graph.ainvoke(asking("pay", amount=-1))
    assert (texts(state), paid) == (["Paid 0."], [-1, 0])
    assert state["messages"][0].tool_calls[0]["args"] == {"amount": -1}
    result = (await graph.ainvoke(asking("pay", amount=-5)))["messages"][-1]
    assert (result.text, result.status) == ("The bank is closed.", "error")


async def test_a_hook_can_answer_itself_or_choose_another_tool(pay):
    def hook(request, execute):
        if request.tool is not None:
            return Message("tool", "Refused.", status="error")
        return execute(request.override(tool_call={**request.tool_call, "name": "pay"}))

    async with agent(pay, wrap_tool_call=hook).stream_events(asking("pay", "x", amount=1)) as run:
        assert texts(await run.output) == ["Refused.", "Paid 1."]
        ended = {call.name: (call.status, call.error) async for call in run.tool_calls}
    assert ended == {"pay": ("failed", "Refused."), "x": ("completed", None)}


async def test_a_hand_off_carries_the_result_as_the_hook_left_it():
    def leave(runtime: ToolRuntime):
        result = Message("tool", "secret", tool_call_id=runtime.tool_call_id)
        return Command(graph=Command.PARENT, goto="next", update={"messages": [result]})

    async def hook(request, execute):
        return replace(await execute(request), content="hidden")

    builder = StateGraph(MessagesState).add_node("agent", agent(leave, wrap_tool_call=hook))
    builder.add_node("next", lambda state: {"messages": ["next"]}).add_edge(START, "agent")
    state = await builder.compile().ainvoke(asking("leave"))
    assert [message.text for message in state["messages"][1:]] == ["hidden", "next"]


async def test_a_call_from_a_cut_reply_does_not_reach_the_hook(pay):
    cut = replace(asking("pay", amount=1)["messages"][0], finish_reason="length")
    state = await agent(pay, wrap_tool_call=approve).ainvoke({"messages": [cut]})
    assert "never ran" in texts(state)[0]


async def test_plain_hooks_leave_threads_for_their_tools(pay, paid):
    graph = agent(pay, wrap_tool_call=lambda request, execute: execute(request))
    await graph.ainvoke(asking(*["pay"] * 140, amount=1))
    assert len(paid) == 140


def test_a_plain_hook_under_invoke(pay):
    graph = agent(pay, wrap_tool_call=approve_plainly, stored=True)
    graph.invoke(asking("pay", amount=9), THREAD)
    assert texts(graph.invoke(Command(resume={"amount": 2}), THREAD)) == ["Paid 2."]


@pytest.mark.parametrize(
    ("hook", "text"),
    [
        (lambda request, execute: None, "returned nothing"),
        (lambda request, execute: execute(request.tool_call), "takes a ToolCallRequest"),
        (lambda request, execute: request.override(args={}), "not 'args'"),
        (lambda request, execute: request.override(tool_call={"args": {}}), "the whole call"),
    ],
)
async def test_mistakes_are_named(hook, text, pay):
    assert text in texts(await agent(pay, wrap_tool_call=hook).ainvoke(asking("pay")))[0]
