"""Whatever a store holds, a thread loads or gives a clear error, and a refusal changes nothing."""

import json
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, TypedDict

import anyio
import pytest
from checkpoint.format_samples import V1_VALUES, exactly
from fuzz.mutations import ODD_VALUES, TIME_CAP, byte_edits, corrupted, edited, edits, search
from hypothesis import strategies as st

import anabranch as ab
from anabranch import START, AnabranchError, CheckpointError, Command, Message, Send, StateGraph
from anabranch.checkpoint import InMemorySaver, Record, SqliteSaver

pytestmark = TIME_CAP

CONFIG = {"configurable": {"thread_id": "t"}}
TAGGED = [
    {"$range": [0, 10**18, 1]},
    {"$tuple": {"$range": [0, 10**18, 1]}},
    {"$set": [{"$decimal": "1e999999999"}]},
    {"$int": "f" * 20_000},
    {"$deque": [10**18, []]},
    {"$message": {"role": 7, "content": 7, "id": []}},
    {"$interrupt": {"value": 1, "id": []}},
    {"$send": {"node": [], "arg": 1}},
    {"$dataclass": ["os:stat_result", {}]},
]
ODD = {**ODD_VALUES, **{repr(value)[:40]: value for value in TAGGED}}


class State(TypedDict, total=False):
    """Neither the reducer nor the nodes mind what they are given: any error is the library's."""

    log: Annotated[list, lambda old, new: [*old, new] if type(old) is list else [new]]
    chat: Any
    kept: Any


def returns(**update):
    async def node(state):
        return update

    return node


async def ask_twice(state):
    return {"log": [ab.interrupt("first?"), ab.interrupt("second?")]}


def build(saver):
    """Pauses in a subgraph, beside a finished task, a finished Send and a waiting join."""

    async def steer(state):
        return Command(update={"log": "steered"}, goto=["early", Send("sent", {"n": 2})])

    inner = StateGraph(State).add_node("draft", returns(log="draft")).add_node("ask", ask_twice)
    inner.add_edge(START, "draft").add_edge("draft", "ask")
    builder = StateGraph(State).add_node("review", inner.compile()).add_node("steer", steer)
    for name in ("early", "sent", "last"):
        builder.add_node(name, returns(log=name))
    builder.add_node("open", returns(log="open", chat=[Message("ai", "hi", id="m")]))
    builder.add_edge(START, "open").add_edge("open", "review").add_edge("open", "steer")
    builder.add_conditional_edges("open", lambda state: [Send("sent", {"n": 1})])
    return builder.add_edge(["open", "review"], "last").compile(checkpointer=saver)


@pytest.fixture(scope="module")
def records():
    async def pause():
        graph = build(saver := InMemorySaver())
        kept = [V1_VALUES[kind] for kind in ("collections", "datetimes", "enums", "dataclasses")]
        await graph.ainvoke({"log": "input", "kept": kept}, CONFIG)
        await graph.aupdate_state(CONFIG, {"log": "edit"})
        await graph.ainvoke(Command(resume="yes"), CONFIG)
        return await saver.read("t", history=True)

    return anyio.run(pause)


async def holding(records, saver=None):
    saver = saver or InMemorySaver()
    async with saver.claim("t") as claim:
        for record in records:
            await claim.append(record)
    return saver


async def look(graph):
    state = await graph.aget_state(CONFIG)
    return state.values, state.next, state.interrupts


async def look_back(graph):
    return [state.values async for state in graph.aget_state_history(CONFIG)]


async def resume(graph):
    async with graph.stream_events(Command(resume="no"), CONFIG) as run:
        return await run.output


async def start_again(graph):
    return (await graph.ainvoke({"log": "again"}, CONFIG))["log"]


uses = st.sampled_from([look, look_back, resume, resume, start_again])


async def outcome(use, saver):
    """What `use` gives, or None if it is refused."""
    before = await saver.read("t", history=True)
    try:
        return await use(build(saver))
    except AnabranchError as error:
        # A well-formed record may hold a value that fails only once a running node needs it.
        if str(error).startswith(("A stored record", "This thread")) and "task's '" not in str(
            error
        ):
            assert await saver.read("t", history=True) == before
        return None


def opened(record):
    """Without its checksum, which would catch every change before the form is looked at."""
    body = json.loads(record.body)
    del body["crc"]
    return {"path": record.path, "base": record.base, "body": body}


def closed(item):
    return Record(item["path"], json.dumps(item["body"]), item["base"])


async def test_the_undamaged_thread_resumes(records):
    output = await resume(build(await holding(map(closed, map(opened, records)))))
    assert output["log"][-3:] == ["early", "last", "sent"]
    assert exactly(output["kept"][0]) == exactly(V1_VALUES["collections"])


def test_damaged_bytes_are_never_taken_for_data(records):
    async def record_bytes(use, which, changes):
        damaged = list(records)
        body = corrupted(records[which].body.encode(), changes).decode("latin-1")
        damaged[which] = records[which]._replace(body=body)
        saver = await holding(damaged)
        before = await saver.read("t", history=True)
        try:
            got = await use(build(saver))
        except CheckpointError:
            assert await saver.read("t", history=True) == before
        else:
            assert got == await use(build(await holding(records)))

    search(record_bytes, uses, st.integers(0, len(records) - 1), byte_edits, cases=60)


def test_records_of_the_wrong_form(records):
    items = [opened(record) for record in records]

    async def record_forms(use, changes):
        damaged = [
            closed(item)
            for item in edited(items, changes, ODD)
            if type(item) is dict and "body" in item
            if (type(item.get("path")), type(item.get("base"))) == (str, bool)
        ]
        await outcome(use, await holding(damaged))

    search(record_forms, uses, edits(ODD), cases=120)


def texts_in(node, path=()):
    """The place of each whole JSON text in a body, and what it says."""
    if type(node) is str:
        with suppress(ValueError):
            yield path, json.loads(node)
    elif type(node) in (dict, list):
        for key in node if type(node) is dict else range(len(node)):
            yield from texts_in(node[key], (*path, key))


def test_values_of_the_wrong_form(records):
    places, values = zip(*texts_in([opened(record) for record in records]), strict=True)

    async def value_forms(use, changes):
        items = [opened(record) for record in records]
        for (*path, last), value in zip(places, edited(values, changes, ODD), strict=False):
            holder = items
            for key in path:
                holder = holder[key]
            holder[last] = json.dumps(value, separators=(",", ":"))
        await outcome(use, await holding(map(closed, items)))

    search(value_forms, uses, edits(ODD), cases=100)


async def as_file(records, path):
    async with SqliteSaver(path) as saver:
        await holding(records, saver)
    return path


def test_a_damaged_file(records, tmp_path):
    async def true_states():
        """Lost rows cannot be seen, but what is shown must be a state that the thread had."""
        states = []
        for lost in range(2 ** len(tasks := [r for r in records if '"writes"' in r.body])):
            kept = [r for r in records if r not in tasks or lost >> tasks.index(r) & 1]
            for end in range(len(kept) + 1):
                with suppress(CheckpointError):
                    states.append((await look(build(await holding(kept[:end]))))[0])
        return states

    whole = anyio.run(as_file, records, tmp_path / "whole.sqlite").read_bytes()
    truths = anyio.run(true_states)

    async def file_bytes(changes):
        with TemporaryDirectory(dir=tmp_path) as folder:
            (path := Path(folder, "damaged.sqlite")).write_bytes(corrupted(whole, changes))
            async with SqliteSaver(path, timeout=0) as saver:
                graph = build(saver)
                with suppress(CheckpointError):
                    assert (await look(graph))[0] in truths
                with suppress(CheckpointError):
                    assert all(values in truths for values in await look_back(graph))
                with suppress(CheckpointError):
                    await resume(graph)

    search(file_bytes, byte_edits, cases=30)


def with_fields(records, having, **fields):
    items = [opened(record) for record in records]
    *_, last = (item for item in items if having in item["body"])
    last["body"] |= fields
    return map(closed, items)


@pytest.mark.parametrize(
    ("having", "fields", "problem"),
    [
        ("plan", {"at": 1e308}, "'at' has the wrong form"),
        ("plan", {"next": [[]]}, "'next' has the wrong form"),
        ("plan", {"joins": [[["a"], "b", ["c"]]]}, "'joins' has the wrong form"),
        ("plan", {"values": {"log": [10**18, ""]}}, "does not fit"),
        ("plan", {"parent": "another"}, "missing or out of place"),
        ("plan", {"extra": 1}, "unknown field 'extra'"),
        ("plan", {"v": None}, "no format version"),
        ("answers", {"answers": 7}, "answers has the wrong fields"),
        ("writes", {"writes": 7}, "task's record has the wrong fields"),
        ("writes", {"writes": "7"}, "'writes' has the wrong form"),
        ("writes", {"goto": "[[]]"}, "'goto' has the wrong form"),
        ("interrupts", {"interrupts": "[7]"}, "'interrupts' has the wrong form"),
        ("writes", {"writes": '{"chat":{"$message":{"role":7}}}'}, "bad role"),
        ("writes", {"writes": '{"chat":{"$message":{"role":"ai","content":[[]]}}}'}, "a dict"),
        (
            "writes",
            {"writes": '{"chat":{"$message":{"role":"ai","id":{"$tuple":[[]]}}}}'},
            "unhashable",
        ),
    ],
)
async def test_the_error_names_the_cause(records, having, fields, problem):
    saver = await holding(with_fields(records, having, **fields))
    before = await saver.read("t", history=True)
    with pytest.raises(CheckpointError, match=problem):
        await resume(build(saver))
    assert await saver.read("t", history=True) == before


async def test_a_message_that_could_not_be_loaded_is_not_stored():
    message = Message("ai", [])
    message.blocks.append("no block")
    builder = StateGraph(State).add_node("spoil", returns(chat=message)).add_edge(START, "spoil")
    graph = builder.compile(checkpointer=InMemorySaver())
    with pytest.raises(CheckpointError, match="A content block is a dict"):
        await graph.ainvoke({"kept": 1}, CONFIG)
    assert (await graph.aget_state(CONFIG)).values["kept"] == 1


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("UPDATE records SET body = replace(body, 'edit', 'exit')", "checksum"),
        ("UPDATE records SET base = 1 WHERE path = ''", "checksum"),
        ("UPDATE records SET path = path || 'x' WHERE body LIKE '%writes%'", "checksum"),
        ("UPDATE records SET body = CAST(body AS BLOB)", "not text"),
        ("UPDATE records SET path = CAST(path AS BLOB)", "not text"),
        ("DELETE FROM records WHERE path = '' AND base", "missing or out of place"),
        ("DELETE FROM records WHERE path LIKE '#%'", "an item that a step refers to is missing"),
        ("UPDATE records SET body = replace(body, 'm', 'n') WHERE path LIKE '#%'", "checksum"),
        ("DELETE FROM records WHERE path = ''", "no step"),
    ],
)
async def test_damaged_rows(records, tmp_path, change, problem):
    path = await as_file(records, tmp_path / "threads.sqlite")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(change)
    async with SqliteSaver(path) as saver:
        with pytest.raises(CheckpointError, match=problem):
            await look(build(saver))


@pytest.mark.parametrize("kind", [set, frozenset, dict])
async def test_keys_that_share_a_hash_are_neither_saved_nor_loaded(records, kind):
    keys = [n * sys.hash_info.modulus for n in range(1001)]
    with pytest.raises(CheckpointError, match="same hash"):
        await build(InMemorySaver()).ainvoke({"kept": kind(dict.fromkeys(keys))}, CONFIG)
    text = json.dumps({f"${kind.__name__}": [[key, 0] for key in keys] if kind is dict else keys})
    saver = await holding(with_fields(records[:1], "plan", values={"kept": [0, text]}))
    with pytest.raises(CheckpointError, match="same hash"):
        await look(build(saver))


async def test_a_thread_carries_on_from_before_its_damage(records):
    graph = build(await holding(records))
    *_, first = [state async for state in graph.aget_state_history(CONFIG)]
    graph = build(await holding([records[0], *(r._replace(body="{") for r in records[1:])]))
    await graph.ainvoke(None, first.config)
    assert (await graph.aget_state(CONFIG)).interrupts[0].value == "first?"
