"""Whatever a server answers, the client reads it or gives a clear error."""

import json
from contextlib import suppress
from functools import partial

import httpx2
import pytest
from fuzz.mutations import TIME_CAP, byte_edits, corrupted, edited, edits, search
from fuzz.reading import QUESTION, READERS, REPLY, VALID
from hypothesis import strategies as st

from anabranch import StateSnapshot, TaskSnapshot, convert_to_protocol_event
from anabranch._wire.entries import Ending, EntryWriter
from anabranch._wire.snapshots import write_snapshot
from anabranch._wire.states import StatePacker
from anabranch.client import BadReply, Refused, RemoteError, connect

pytestmark = TIME_CAP

T = {"configurable": {"thread_id": "t", "checkpoint_id": "c"}}
STREAM, JSON = {"content-type": "text/event-stream"}, {"content-type": "application/json"}


def entries():
    writer = EntryWriter()
    for part in VALID:
        yield from writer.encode(convert_to_protocol_event(part))
    yield from writer.end(Ending("interrupted", interrupts=[QUESTION]))


ENTRIES = [*map(json.loads, entries())]
BELOW = StateSnapshot({"n": 1}, ("b",), T)
TASK = TaskSnapshot("1", "a", {"n": 1}, None, (QUESTION,), state=BELOW)
STATE = StateSnapshot(
    {"messages": [REPLY], "s": "text"}, ("a",), T, {}, "", T, (TASK,), (QUESTION,)
)
SNAPSHOT = json.loads(write_snapshot(STATE, StatePacker()))
OUTLINE = {"nodes": ["a"], "edges": [["a", "b", False]], "subgraphs": {}}


async def history(graph):
    return [state async for state in graph.aget_state_history({"configurable": {"thread_id": 1}})]


CALLS = {
    "state": (lambda graph: graph.aget_state(T), SNAPSHOT),
    "history": (history, [[SNAPSHOT], False]),
    "update": (lambda graph: graph.aupdate_state(T, {}), T),
    "outline": (lambda graph: graph.aoutline(), OUTLINE),
    "join": (
        lambda graph: graph.ajoin("t"),
        {"run_id": "r", "graph": "g", "created_at": 1.5, "is_live": True},
    ),
}


def answering(data, headers=STREAM, status=200, **options):
    """A graph whose server answers once, in small chunks, and then knows nothing."""

    class Chunks(httpx2.AsyncByteStream):
        def __aiter__(self):
            self.chunks = (data[at : at + 4096] for at in range(0, len(data), 4096))
            return self

        async def __anext__(self):
            if (chunk := next(self.chunks, None)) is None:
                raise StopAsyncIteration
            return chunk

    answers = [httpx2.Response(status, headers=headers, stream=Chunks())]
    transport = httpx2.MockTransport(lambda _: answers.pop() if answers else httpx2.Response(404))
    http = httpx2.AsyncClient(transport=transport, trust_env=False)
    return connect("http://127.0.0.1", "g", http_client=http, reconnect_for=0, **options)


def framed(entries):
    return "".join(f"data: {json.dumps(e)}\nid: {n}\n\n" for n, e in enumerate(entries, 1)).encode()


async def read(reader, data):
    with suppress(RemoteError):
        await READERS[reader](answering(data))


readers = st.sampled_from(list(READERS))


async def test_the_undamaged_replies_are_valid():
    assert await answering(framed(ENTRIES)).ainvoke({}) == {"n": 1, "__interrupt__": [QUESTION]}
    for call, reply in CALLS.values():
        assert await call(answering(json.dumps(reply).encode(), JSON))
    assert await answering(json.dumps(SNAPSHOT).encode(), JSON).aget_state(T) == STATE


def test_damaged_entries():
    async def check(reader, changes):
        await read(reader, framed(edited(ENTRIES, changes)))

    search(check, readers, edits(), cases=60)


def test_damaged_bytes():
    async def check(reader, changes):
        await read(reader, corrupted(framed(ENTRIES), changes))

    search(check, readers, byte_edits, cases=30)


def test_damaged_answers():
    async def check(name, changes):
        call, reply = CALLS[name]
        for damaged in edited([reply], changes):
            with suppress(RemoteError):
                await call(answering(json.dumps(damaged).encode(), JSON))

    search(check, st.sampled_from(list(CALLS)), edits(), cases=60)


def values(*fields):
    return framed([["values", [], 0, None, {}, [[None, *fields]]]])


small = partial(answering, max_bytes=100_000)
BAD = {
    "text/html.*anabranch server": partial(answering, b"<html>", {"content-type": "text/html"}),
    "compressed": partial(answering, b"", {**STREAM, "content-encoding": "gzip"}),
    "over 100000 bytes": partial(small, b"data: " + b"x" * 200_000),
    "larger than 100000": partial(small, values(["k", "text", 0, ["x" * 1000], *[1] * 200])),
    "never sent": partial(answering, values(["k", "list", 1, [0]])),
    "skipped or repeated": partial(answering, framed(ENTRIES).replace(b"id: 3\n", b"id: 2\n")),
    "RecursionError": partial(answering, b"data: " + b"[" * 500_000 + b"\nid: 1\n\n"),
    "status 'odd'": partial(answering, framed([[None, "end", ["odd"]]])),
}


@pytest.mark.parametrize("problem", BAD)
async def test_the_error_names_the_cause(problem):
    with pytest.raises(BadReply, match=problem):
        await BAD[problem]().ainvoke({})


async def test_a_huge_answer_and_a_redirect():
    with pytest.raises(BadReply, match="over 100000 bytes"):
        await small(b" " * 200_000, JSON).aget_state(T)
    with pytest.raises(Refused, match="redirects to /login"):
        await answering(b"", {"location": "/login"}, 302).aget_state(T)
