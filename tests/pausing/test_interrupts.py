"""Pausing for an answer, wherever the question is asked."""

from dataclasses import dataclass

import anyio
import pytest
from support import chain, collect, parallel

from anabranch import (
    CheckpointError,
    CheckpointsTransformer,
    Command,
    DebugTransformer,
    Message,
    MessagesState,
    RetryPolicy,
    TasksTransformer,
    ToolNode,
    interrupt,
    redact,
    stream_message,
)
from anabranch.checkpoint import InMemorySaver

THREAD = {"configurable": {"thread_id": "t"}}


async def ask(state):
    return {"log": [interrupt("ok?")]}


def ask_plainly(state):
    return {"log": [interrupt("ok?")]}


def logs(name, ran=None):
    async def node(state):
        if ran is not None:
            ran.append(name)
        return {"log": [name]}

    return node


def questions(output):
    return [item.value for item in output.get("__interrupt__", ())]


def calling(*names):
    calls = [{"type": "tool_call", "id": name, "name": name, "args": {}} for name in names]
    return {"messages": [Message("ai", "", tool_calls=calls)]}


def callers(sub, after):
    """Each way to run `sub` in a node. `after` has what the node got."""

    def got(output):
        after.append(output)
        return output

    async def called(state):
        return got(await sub.ainvoke({}))

    async def streamed(state):
        async with sub.stream_events({}) as run:
            return got(await run.output)

    async def chunked(state):
        async with sub.stream({}, stream_mode="values") as chunks:
            return got((await collect(chunks))[-1])

    def sync_streamed(state):
        with sub.stream_events({}) as run:
            return got(run.output)

    def sync_chunked(state):
        with sub.stream({}, stream_mode="values") as chunks:
            return got(list(chunks)[-1])

    return {
        "node": sub,
        "deep": chain(middle=sub).compile(),
        "called": called,
        "streamed": streamed,
        "chunked": chunked,
        "sync_called": lambda state: got(sub.invoke({})),
        "sync_streamed": sync_streamed,
        "sync_chunked": sync_chunked,
    }


WAYS = list(callers(chain(a=ask).compile(), []))


@pytest.mark.parametrize("node", [ask, ask_plainly])
@pytest.mark.parametrize("answer", [False, 0, "", {}, None, {"a": (1,)}])
async def test_any_value_is_an_answer(node, answer):
    graph = chain(a=node).compile(InMemorySaver())
    assert questions(await graph.ainvoke({}, THREAD)) == ["ok?"]
    assert await graph.ainvoke(Command(resume=answer), THREAD) == {"log": [answer]}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("static", [False, True])
async def test_a_subgraph_pauses_its_callers(way, static):
    ran, after = [], []
    sub = chain(a=logs("a", ran), b=logs("yes") if static else ask)
    sub = sub.compile(interrupt_before=["b"] if static else None)
    graph = parallel(x=callers(sub, after)[way], y=logs("y", ran)).compile(InMemorySaver())
    async with graph.stream_events({}, THREAD) as run:
        ends = {event["event"] for event in await collect(run.lifecycle)}
        assert ends == {"started", "interrupted"}
        assert await run.interrupted
        assert [item.value for item in await run.interrupts] == ([] if static else ["ok?"])
        assert (await run.output)["log"] == (await collect(run.values))[-1]["log"] == ["y"]
        assert [child.status for child in await collect(run.subgraphs)] == ["interrupted"]
    assert not after
    output = await graph.ainvoke(None if static else Command(resume="yes"), THREAD)
    assert (output, sorted(ran)) == ({"log": ["a", "yes", "y"]}, ["a", "y"])


async def test_watching_a_pause_gives_what_ainvoke_gives():
    graph = parallel(a=ask, b=logs("b")).compile(InMemorySaver())
    invoked = await graph.ainvoke({}, THREAD)
    async with graph.stream_events(None, THREAD) as run:
        assert await run.output == invoked
        last = [event for event in await collect(run) if event["method"] == "values"][-1]
    assert list(last["params"]["interrupts"]) == invoked["__interrupt__"]


async def test_questions_in_parallel_and_in_sequence():
    async def twice(state):
        return {"log": [interrupt("first"), interrupt("second")]}

    graph = parallel(a=twice, b=ask).compile(InMemorySaver())
    first, other = (await graph.ainvoke({}, THREAD))["__interrupt__"]
    second, again = (await graph.ainvoke(Command(resume={first.id: 1}), THREAD))["__interrupt__"]
    assert (second.value, again) == ("second", other)
    output = await graph.ainvoke(Command(resume={other.id: 3, second.id: 2}), THREAD)
    assert output == {"log": [1, 2, 3]}


async def test_a_loop_asks_each_time():
    builder = chain(a=ask).add_conditional_edges("a", lambda s: "a" if s["log"][-1] else [])
    graph = builder.compile(InMemorySaver())
    await graph.ainvoke({}, THREAD)
    assert questions(await graph.ainvoke(Command(resume=1), THREAD)) == ["ok?"]
    assert await graph.ainvoke(Command(resume=0), THREAD) == {"log": [1, 0]}


@pytest.mark.parametrize("names", [["p", "q"], ["a" * 32, "b" * 32]])
@pytest.mark.parametrize("overlap", [True, False])
async def test_concurrent_subgraphs_keep_their_answers_in_any_order(names, overlap):
    async def asking(state):
        return {"log": [interrupt(state["log"][0])]}

    sub, order = chain(a=asking).compile(), list(names)

    async def both(state):
        results = {}

        async def call(name):
            results[name] = (await sub.ainvoke({"log": [name]}))["log"]

        order.reverse()
        async with anyio.create_task_group() as group:
            for name in order:
                group.start_soon(call, name)
                if not overlap:
                    await anyio.wait_all_tasks_blocked()
        return {"log": [results[name] for name in names]}

    graph = chain(both=both).compile(InMemorySaver())
    output = await graph.ainvoke({}, THREAD)
    for _ in range(2):
        if answers := {item.id: item.value.upper() for item in output.get("__interrupt__", ())}:
            output = await graph.ainvoke(Command(resume=answers), THREAD)
    assert output == {"log": [[name, name.upper()] for name in names]}


@pytest.mark.parametrize("way", ["called", "streamed", "plain"])
async def test_a_subgraph_whose_input_differs_each_time_carries_on(way):
    sub, numbers = chain(a=ask).compile(), iter(range(9))

    async def call(state):
        if way == "called":
            return await sub.ainvoke({"n": next(numbers)})
        async with sub.stream_events({"n": next(numbers)}) as run:
            return await run.output

    node = (lambda state: sub.invoke({"n": next(numbers)})) if way == "plain" else call
    graph = chain(a=node).compile(InMemorySaver())
    await graph.ainvoke({}, THREAD)
    assert await graph.ainvoke(Command(resume="yes"), THREAD) == {"n": 0, "log": ["yes"]}


async def test_a_subgraph_in_a_child_task_is_known_despite_new_message_ids():
    sub = chain(MessagesState, a=lambda state: {"messages": [interrupt("?")]}).compile()

    async def call(state):
        async with anyio.create_task_group() as group:
            child = group.create_task(sub.ainvoke({"messages": [Message("human", "hi")]}))
        return {"log": [message.text for message in (await child)["messages"]]}

    graph = chain(a=call).compile(InMemorySaver())
    await graph.ainvoke({}, THREAD)
    assert await graph.ainvoke(Command(resume="yes"), THREAD) == {"log": ["hi", "yes"]}


@dataclass
class Draft:
    text: str


async def test_a_called_subgraph_has_a_schema_of_its_own():
    @dataclass
    class Inner:
        draft: Draft

    sub = chain(Inner, a=lambda s: {"draft": Draft(s.draft.text + interrupt("?"))}).compile()

    async def call(state):
        return {"log": [(await sub.ainvoke({"draft": Draft("a")}))["draft"].text]}

    graph = chain(a=call).compile(InMemorySaver())
    await graph.ainvoke({}, THREAD)
    assert await graph.ainvoke(Command(resume="b"), THREAD) == {"log": ["ab"]}


async def test_a_call_that_names_another_thread_pauses_only_that():
    sub = chain(a=ask).compile(InMemorySaver())

    async def call(state):
        return {"log": questions(await sub.ainvoke({}, {"configurable": {"thread_id": "u"}}))}

    assert await chain(a=call).compile(InMemorySaver()).ainvoke({}, THREAD) == {"log": ["ok?"]}


@pytest.mark.parametrize("nested", [False, True])
async def test_a_retry_neither_repeats_a_pause_nor_loses_its_answer(nested):
    failures = [ConnectionError()]

    async def flaky(state):
        if failures:
            raise failures.pop()

    async def asks_then_fails(state):
        update = await ask(state)
        await flaky(state)
        return update

    node = chain(flaky=flaky, b=ask).compile() if nested else asks_then_fails
    builder = chain(first=logs("first")).add_edge("first", "a")
    builder.add_node("a", node, retry_policy=RetryPolicy(initial_interval=0))
    graph = builder.compile(InMemorySaver())
    assert questions(await graph.ainvoke({}, THREAD)) == ["ok?"]
    output = await graph.ainvoke(Command(resume="yes"), THREAD)
    assert (output["log"][-1], questions(output), failures) == ("yes", [], [])


async def test_a_failure_beside_a_pause_arrives_as_an_exception():
    async def node(state):
        async with anyio.create_task_group() as group:
            group.start_soon(ask, state)
            raise KeyError("real")

    with pytest.RaisesGroup(KeyError):
        await chain(a=node).compile(InMemorySaver()).ainvoke({}, THREAD)


@pytest.mark.parametrize("way", ["async", "plain", *WAYS[2:]])
async def test_a_paused_tool_lets_its_siblings_finish_once(way):
    ran = []
    inner = {**callers(chain(a=ask).compile(), []), "async": ask, "plain": ask_plainly}[way]

    def risky():
        return inner({})

    async def safe():
        ran.append("safe")
        return "fine"

    graph = chain(MessagesState, tools=ToolNode([risky, safe])).compile(InMemorySaver())
    async with graph.stream_events(calling("risky", "safe"), THREAD) as run:
        statuses = {call.name: call.status for call in await collect(run.tool_calls)}
    assert statuses == {"risky": "interrupted", "safe": "completed"}
    *_, first, second = (await graph.ainvoke(Command(resume="yes"), THREAD))["messages"]
    assert ("yes" in first.text, second.text, ran) == (True, "fine", ["safe"])


async def test_a_message_that_is_open_at_a_pause_says_so():
    async def node(state):
        async with stream_message() as reply:
            await reply.text("Hm")
            interrupt("ok?")

    async with chain(a=node).compile(InMemorySaver()).stream_events({}, THREAD) as run:
        assert [message.status for message in await collect(run.messages)] == ["interrupted"]


@pytest.mark.parametrize("nested", [False, True])
async def test_stored_messages_are_not_streamed_again(nested):
    builder = chain(
        MessagesState,
        a=lambda state: {"messages": [("ai", "old")]},
        b=lambda state: {"messages": [*state["messages"], ("ai", interrupt("?"))]},
    )
    graph = (chain(MessagesState, s=builder.compile()) if nested else builder).compile(
        InMemorySaver()
    )
    seen = []
    for given in ({"messages": ["hi"]}, Command(resume="new"), {"messages": ["more"]}):
        async with graph.stream_events(given, THREAD) as run:
            seen.append([token.text async for token in run.tokens])
    assert seen == [["old"], ["new"], ["old"]]


async def test_redact_covers_questions_checkpoints_and_stored_state():
    graph = chain(a=lambda state: interrupt({"key": "secret"})).compile(InMemorySaver())
    filters = [redact("secret"), CheckpointsTransformer, DebugTransformer, TasksTransformer]
    async with graph.stream_events({"log": ["secret"]}, THREAD, transformers=filters) as run:
        seen = [await collect(part) for part in (run, run.checkpoints, run.debug, run.tasks)]
        assert all(seen)
        assert "secret" not in repr([seen, await run.output, await run.interrupts])
        (question,) = await run.interrupts
    await graph.ainvoke(Command(resume={question.id: None}), THREAD)
    quiet = chain(a=lambda state: None).compile(graph.checkpointer)
    async with quiet.stream_events({}, THREAD, transformers=filters) as run:
        assert "secret" not in repr(await run.output)


@pytest.mark.parametrize("static", [False, True])
async def test_flat_events_end_each_paused_span_as_interrupted(static):
    sub = chain(a=ask).compile(interrupt_before="*" if static else None, name="sub")

    async def risky():
        return await sub.ainvoke({})

    graph = chain(MessagesState, tools=ToolNode([risky])).compile(InMemorySaver(), name="top")
    async with graph.stream_events(calling("risky"), THREAD, version="v2") as stream:
        events = await collect(stream)
    ends = [event for event in events if event["event"].endswith(("_end", "_error"))]
    assert [event["name"] for event in ends] == ["a", "sub", "risky", "tools", "top"][static:]
    assert all(event["data"]["interrupted"] for event in ends)
    assert questions(ends[-1]["data"]["output"]) == ([] if static else ["ok?"])


async def test_breakpoints_stop_once_each():
    builder = chain(a=logs("a"), b=logs("b"), c=logs("c"))
    graph = builder.compile(InMemorySaver(), interrupt_before=["a"], interrupt_after=["b"])
    seen = [(await graph.ainvoke(given, THREAD))["log"] for given in ({}, None, None)]
    assert seen == [[], ["a", "b"], ["a", "b", "c"]]


async def test_pausing_needs_a_checkpointer():
    for graph in (chain(a=ask).compile(), chain(a=logs("a")).compile(interrupt_before="*")):
        for given in ({}, None, Command(resume=1)):
            with pytest.raises(CheckpointError, match="checkpointer"):
                await graph.ainvoke(given, THREAD)


def test_sync_code_pauses_looks_edits_and_resumes():
    graph = chain(a=ask_plainly).compile(InMemorySaver())
    with graph.stream_events({}, THREAD, transformers=[CheckpointsTransformer]) as run:
        assert [checkpoint["next"] for checkpoint in run.checkpoints] == [["a"]]
        assert run.interrupted
        assert tuple(run.interrupts) == graph.get_state(THREAD).interrupts
    graph.update_state(THREAD, {"n": 1})
    assert graph.invoke(Command(resume="yes"), THREAD) == {"n": 1, "log": ["yes"]}
    assert [state.next for state in graph.get_state_history(THREAD)] == [(), ("a",), ("a",)]
