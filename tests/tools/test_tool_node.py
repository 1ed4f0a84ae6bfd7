import threading
from datetime import date
from functools import partial

import anyio
import pytest
from tool_graphs import agent, asking, texts

from anabranch import (
    END,
    START,
    Message,
    MessagesState,
    RunAborted,
    Send,
    StateGraph,
    ToolNode,
    get_tool_writer,
    tools_condition,
)


def graph_of(node, name=None):
    builder = StateGraph(MessagesState).add_node("n", node).add_edge(START, "n")
    return builder.compile(name=name)


async def test_calls_run_together_and_answer_in_call_order():
    second_ran, barrier = anyio.Event(), threading.Barrier(2, timeout=10)

    async def first():
        await second_ran.wait()
        return "one"

    async def second():
        second_ran.set()
        return {"é": date(2020, 1, 2)}

    def plain():
        barrier.wait()

    state = await agent(first, second, plain).ainvoke(asking("first", "second", "plain", "plain"))
    assert texts(state) == ["one", '{"é":"2020-01-02"}', "null", "null"]
    assert state["messages"][1] == Message(
        "tool", "one", tool_call_id="c0", name="first", status="success"
    )


async def test_max_concurrency_holds():
    running = []

    async def count():
        running.append(1)
        await anyio.wait_all_tasks_blocked()
        seen = len(running)
        running.pop()
        return seen

    state = await agent(count).ainvoke(asking(*["count"] * 6), {"max_concurrency": 2})
    assert max(texts(state)) == "2"


def divide(day: date, by: int = 1, secret: str = "", **rest):
    return day.year / by


@pytest.mark.parametrize(
    ("name", "args", "text"),
    [
        ("divide", {"day": "2020-01-01", "by": "0"}, "ZeroDivisionError: division by zero"),
        ("divide", {}, "Invalid arguments for 'divide'. day: Missing required"),
        ("divide", {"day": "2020-01-01", "by": "x"}, "by: Input should be a valid integer"),
        ("divide", {"day": "2020-01-01", "secret": "x"}, "secret: Unexpected"),
        ("divide", "{oops", "not valid JSON"),
        ("times", {}, "There is no tool 'times'. Choose from: divide."),
    ],
)
async def test_a_failure_is_a_result_for_the_model(name, args, text):
    call = {"id": "c", "name": name, "args": args}
    if isinstance(args, str):
        call = {"id": "c", "function": {"name": name, "arguments": args}}
    given = {"messages": [{"role": "ai", "tool_calls": [call]}]}
    assert tools_condition(given) == "tools"
    async with agent(partial(divide, secret="s")).stream_events(given) as run:
        [handle] = [handle async for handle in run.tool_calls]
        result = (await run.output)["messages"][-1]
        assert [delta async for delta in handle] == []
        with pytest.raises((ZeroDivisionError, ValueError, LookupError)) as raised:
            await handle.output
    assert (result.status, result.tool_call_id, result.name) == ("error", "c", name)
    assert text in result.text
    assert (handle.status, handle.error, handle.input) == ("failed", str(raised.value), args)


async def test_a_send_is_refused():
    def hand_off():
        return Send("tools", {})

    [text] = texts(await agent(hand_off).ainvoke(asking("hand_off")))
    assert "cannot return a Send" in text


def plain_generator():
    yield from "ab"


def returning_generator():
    yield from "ab"
    return "ab"


async def async_generator():
    yield "a"
    yield "b"


def plain_writer():
    for delta in "ab":
        get_tool_writer()(delta)
    return "ab"


async def async_writer():
    for delta in "ab":
        await get_tool_writer().send(delta)
    return "ab"


STREAMING = [plain_generator, returning_generator, async_generator, plain_writer, async_writer]


async def test_deltas_reach_their_own_call():
    names = [tool.__name__ for tool in STREAMING]
    async with agent(*STREAMING).stream_events(asking(*names)) as run:
        seen = {
            call.name: ([d async for d in call], (await call.output).text, call.status)
            async for call in run.tool_calls
        }
    assert seen == dict.fromkeys(names, (["a", "b"], "ab", "completed"))


@pytest.mark.parametrize("tool", STREAMING)
def test_a_sync_run_has_the_same_handles(tool):
    with agent(tool).stream_events(asking(tool.__name__)) as run:
        seen = [(call.tool_name, list(call), call.output.text) for call in run.tool_calls]
    assert seen == [(tool.__name__, ["a", "b"], "ab")]


async def test_calls_that_share_an_id_stay_apart():
    async def echo(word: str):
        yield word
        await anyio.wait_all_tasks_blocked()
        yield word

    builder = StateGraph(MessagesState).add_node(ToolNode([echo]))
    builder.add_conditional_edges(
        START, lambda _: [Send("tools", asking("echo", word=word)) for word in "ab"]
    )
    async with builder.compile().stream_events({"messages": []}) as run:
        seen = {
            c.input["word"]: ([d async for d in c], (await c).text) async for c in run.tool_calls
        }
    assert seen == {"a": (["a", "a"], "aa"), "b": (["b", "b"], "bb")}


@pytest.mark.parametrize("name", ["plain", "waiting"])
async def test_leaving_cancels_each_call(name):
    closed = []

    def plain():
        try:
            while True:
                yield "x"
        finally:
            closed.append(1)

    async def waiting():
        try:
            yield "x"
            await anyio.sleep_forever()
        finally:
            closed.append(1)

    async with agent(plain, waiting).stream_events(asking(name)) as run:
        call = await run.tool_calls.receive()
        assert await call.output_deltas.receive() == "x"
    assert (call.status, call.error, closed) == ("cancelled", None, [1])
    with pytest.raises(RunAborted):
        await call.output


async def test_a_timeout_around_the_node_cancels_its_calls_while_the_run_goes_on():
    scope = anyio.CancelScope()

    def endless():
        anyio.from_thread.run_sync(scope.cancel)
        while True:
            yield "x"

    async def node(state):
        with scope:
            await ToolNode([endless])(state)

    async with graph_of(node).stream_events(asking("endless")) as run:
        calls = [call async for call in run.tool_calls]
    assert ([call.status for call in calls], run.status) == (["cancelled"], "completed")


async def test_a_base_exception_passes_through_as_itself():
    class Stop(BaseException):
        pass

    def stop():
        raise Stop

    async def wait():
        await anyio.sleep_forever()

    with pytest.raises(Stop):
        await agent(stop, wait).ainvoke(asking("wait", "stop"))


@pytest.mark.parametrize("name", ["plain", "awaiting"])
async def test_a_graph_in_a_tool_has_the_call_as_its_cause(name):
    child = graph_of(graph_of(lambda state: {"messages": [("ai", "deep")]}), "child")

    def plain():
        return child.invoke({"messages": []})["messages"][-1]

    async def awaiting():
        return (await child.ainvoke({"messages": []}))["messages"][-1]

    causes = []
    async with agent(plain, awaiting).stream_events(asking(name, name)) as run:
        async for subgraph in run.subgraphs:
            causes.append(subgraph.cause)
            assert [below.cause async for below in subgraph.subgraphs] == [None]
        assert texts(await run.output) == ["deep", "deep"]
    causes.sort(key=str)
    assert causes == [{"type": "toolCall", "tool_call_id": id} for id in ("c0", "c1")]


async def test_a_graph_that_fails_in_a_tool_fails_only_the_call():
    async def ask():
        await graph_of(lambda state: 1 / 0).ainvoke({"messages": []})

    async with agent(ask).stream_events(asking("ask")) as run:
        assert texts(await run.output) == ["ZeroDivisionError: division by zero"]


def test_the_condition_and_the_writer_outside_a_call():
    assert tools_condition([Message("ai", "Done.")]) == END
    with pytest.raises(ValueError, match="no messages under 'chat'"):
        tools_condition({}, "chat")
    with pytest.raises(RuntimeError, match="only inside a tool"):
        get_tool_writer()


@pytest.mark.parametrize(
    ("errors", "raised", "text"),
    [
        ([OSError("down")], OSError, "OSError: down"),
        ([OSError("down"), ValueError("bad")], ExceptionGroup, "OSError: down\nValueError: bad"),
    ],
)
async def test_the_model_reads_the_failures_inside_a_tool_s_task_group(errors, raised, text):
    async def fetch():
        raise ExceptionGroup("outer", [ExceptionGroup("inner", errors)])

    async with agent(fetch).stream_events(asking("fetch")) as run:
        assert texts(await run.output) == [text]
        with pytest.raises(raised):
            await (await anext(aiter(run.tool_calls))).output
