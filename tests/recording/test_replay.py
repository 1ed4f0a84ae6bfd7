import io
import json
import os

import anyio
import pytest
from support import State, chain, collect
from typing_extensions import TypedDict

import anabranch as ab
from anabranch import Command, MessagesState, SourceError, StateGraph, project
from anabranch.checkpoint import InMemorySaver
from anabranch.recording import arecord, read_recording, read_runs, record
from anabranch.testing import ScriptedModel, ScriptedReply

THREAD = {"configurable": {"thread_id": "1"}}
USAGE = {"input_tokens": 3, "output_tokens": 5}
NAMES = ("values", "updates", "custom", "tokens", "lifecycle", "tasks", "checkpoints", "debug")


class Counts(ab.StreamTransformer):
    def init(self):
        self.counts = ab.StreamChannel("counts")
        return {"counts": self.counts}

    def process(self, event):
        if event["method"] == "custom":
            self.counts.push(len(event["params"]["data"]))
        return True


class Answer(TypedDict):
    n: int


ALL = [Counts, ab.TasksTransformer, ab.CheckpointsTransformer, ab.DebugTransformer]


def team(ending):
    inner = chain(MessagesState, model=ScriptedModel(ScriptedReply("Sunny é.", usage=USAGE)))

    async def ask(city: str) -> str:
        await ab.get_tool_writer().send("asking")
        return (await inner.compile(name="expert").ainvoke({"messages": city}))["messages"][-1].text

    async def last(state):
        await ab.get_stream_writer().send({"id": "x", "value": "not an interrupt"})
        if ending == "failed":
            raise ValueError("boom")
        if ending == "interrupted":
            ab.interrupt({"ok?": state["messages"][-1]})
        return {"messages": [ab.RemoveMessage(state["messages"][0].id)]}

    calls = [{"name": "ask", "args": {"city": "Oslo"}}]
    model = ScriptedModel(
        ScriptedReply("One moment.", reasoning="Hm", tool_calls=calls, usage=USAGE)
    )
    builder = chain(MessagesState, model=model, tools=ab.ToolNode([ask]), last=last)
    return builder.compile(InMemorySaver())


async def drain(stream):
    items = []
    try:
        async for item in stream:
            items.append(item)
    except Exception as error:
        items.append(str(error))
    return items


async def observe(run, file=None):
    """All that a run shows, but for times and the class of its error."""
    seen = {}

    async def read(name, reader):
        seen[name] = await drain(reader)

    async def write():
        try:
            await arecord(run, file)
        except ValueError as error:
            assert str(error) == run.error

    async with anyio.create_task_group() as group:
        for name in (*NAMES, "counts", "messages", "tool_calls", "subgraphs"):
            group.start_soon(read, name, aiter(run.extensions[name]))
        group.start_soon(write) if file else group.start_soon(drain, run)
    describers = {"messages": reply, "tool_calls": call, "subgraphs": observe_child}
    for name, describe in describers.items():
        seen[name] = [h if isinstance(h, str) else await describe(h) for h in seen[name]]
    if run.status != "failed":
        seen["end"] = await run.output, await run.usage, await run.interrupts
    return seen, run.status, run.error


async def reply(handle):
    return handle.message_id, handle.node, await handle.output, await collect(handle.text)


async def call(handle):
    return handle.name, handle.input, await handle.output, await collect(handle)


async def observe_child(run):
    return run.path, run.graph_name, run.cause, run.status, await run.output, await run.usage


@pytest.mark.parametrize("ending", ["completed", "interrupted", "failed"])
async def test_a_replay_equals_the_live_run(ending):
    file = io.BytesIO()
    async with team(ending).stream_events({"messages": "Hi"}, THREAD, transformers=ALL) as run:
        live = await observe(run, file)
    file.seek(0)
    async with project(read_recording(file), ALL) as run:
        assert await observe(run) == live
    assert live[1] == ending
    assert all(live[0].values())


def recorded(graph, *inputs, **options):
    file = io.BytesIO()
    for given in inputs:
        with graph.stream_events(given, THREAD, **options) as run:
            record(run, file)
    return file.getvalue()


def replay(data, **options):
    return project(read_recording(io.BytesIO(data)), **options)


def simple():
    return recorded(chain(a=lambda state: {"log": ["é"]}).compile(), {"n": 1})


def test_a_pause_and_its_resume_are_two_runs(tmp_path):
    path = tmp_path / "runs.jsonl"
    path.write_bytes(recorded(team("interrupted"), {"messages": "Hi"}, Command(resume="yes")))
    seen = []
    for source in read_runs(path):
        with project(source) as run:
            seen.append((len(run.output["messages"]), run.status, run.usage["total_tokens"]))
    assert seen == [(3, "interrupted", 16), (2, "completed", 0)]
    first, _ = read_runs(path)
    with pytest.raises(SourceError, match="read once"), project(first) as run:
        list(run)
    with pytest.raises(SourceError, match="read_runs"), project(read_recording(path)) as run:
        list(run)


def test_a_replay_keeps_the_name_and_the_output_keys():
    builder = StateGraph(State, output_schema=Answer).add_node("a", lambda state: {"log": [1]})
    data = recorded(builder.add_edge(ab.START, "a").compile(name="named"), {"n": 1})
    with read_recording(io.BytesIO(data)).stream_events(None) as run:
        assert (run.graph_name, run.output_keys, run.output) == ("named", ("n",), {"n": 1})


@pytest.mark.parametrize(("keep", "transformers"), [(False, [Counts]), (True, [])])
def test_named_channels_appear_once(keep, transformers):
    data = recorded(team("completed"), {"messages": "Hi"}, transformers=[Counts])
    with project(read_recording(io.BytesIO(data), named_channels=keep), transformers) as run:
        assert [e["params"]["data"] for e in run if "counts" in e["method"]] == [2]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf\n" + data.replace(b"\n", b"\n \n"),
        bytes.rstrip,
    ],
)
def test_files_as_editors_save_them(change):
    with replay(change(simple())) as run:
        assert run.output == {"n": 1, "log": ["é"]}


async def test_a_cut_anywhere_replays_up_to_there():
    data = await anyio.to_thread.run_sync(simple)
    for end in [*range(data.index(b"\n"), len(data) - 1, 13), data.index("é".encode()) + 1]:
        async with replay(data[:end]) as run:
            *values, error = await drain(run.values)
        assert "cut short" in error
        assert len(values) == data[: end + 1].rpartition(b"\n")[0].count(b'"method":"values"')


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"{oops", "not JSON"),
        (b"[1]", "not an event"),
        (b'{"method":"messages","params":{"namespace":[],"timestamp":1,"data":1}}', "not an event"),
        (b'"\xff"', "not UTF-8"),
        (b"[" * 201, "more than 200 deep"),
        (b"9" * 5000, "too many digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(line, problem):
    data = simple().replace(b"\n", b"\n\n" + line + b"\n", 1)
    with pytest.raises(SourceError, match=f"Line 3 .*{problem}"), replay(data) as run:
        list(run)


def test_an_endless_line_is_refused():
    class Endless:
        def read(self, size):
            return b"x" * size

    with pytest.raises(SourceError, match=r"Line 1 .* over 128 MiB"):
        read_recording(Endless())


def test_wrong_files_get_clear_errors():
    with pytest.raises(SourceError, match="empty"):
        read_recording(io.BytesIO(b"\n"))
    with pytest.raises(TypeError, match="binary"):
        read_recording(io.StringIO())
    with pytest.raises(TypeError, match="binary"), replay(simple()) as run:
        record(run, io.StringIO())


async def test_a_silent_pipe_does_not_hold_up_leaving():
    lines = (await anyio.to_thread.run_sync(simple)).splitlines(keepends=True)
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb", buffering=0) as sink:
        sink.write(b"".join(lines[:2]))
        async with project(read_recording(source)) as run:
            assert (await anext(aiter(run.values)))["n"] == 1
        assert run.status == "cancelled"


def test_events_run_together_are_not_taken_for_a_cut():
    with pytest.raises(SourceError, match="a line of its own"):
        replay(simple().replace(b"\n", b"\r"))


async def test_a_replay_has_the_recorded_times():
    async def long_ago():
        yield {"type": "custom", "ns": ("child:1",), "data": 1, "timestamp": 1000}
        yield {"type": "values", "ns": (), "data": {}, "timestamp": 7_200_000}

    file = io.BytesIO()
    async with project(long_ago()) as run:
        await arecord(run, file)
    recorded = [json.loads(line)["params"]["timestamp"] for line in file.getvalue().splitlines()]
    file.seek(0)
    async with project(read_recording(file)) as run:
        assert [event["params"]["timestamp"] async for event in run] == recorded
    assert recorded[1:] == [1000, 1000, 7_200_000, 7_200_000, 7_200_000]


async def test_a_payload_is_recorded_as_it_was_when_it_was_written():
    async def node(state):
        progress = {"done": 0}
        for _ in range(3):
            progress["done"] += 1
            await ab.get_stream_writer().send(progress)

    file = io.BytesIO()
    async with chain(node=node).compile().stream_events({}) as run:
        await arecord(run, file)
    events = map(json.loads, file.getvalue().splitlines())
    assert [e["params"]["data"]["done"] for e in events if e["method"] == "custom"] == [1, 2, 3]
