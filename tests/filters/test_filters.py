import json
import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath
from types import SimpleNamespace

import anyio
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from support import chain, collect

from anabranch import (
    CheckpointsTransformer,
    DebugTransformer,
    Message,
    MessagesState,
    MessageWriter,
    ToolNode,
    get_tool_writer,
    interrupt,
    project,
    redact,
    smooth,
    stream_message,
)
from anabranch.checkpoint import InMemorySaver

KEY, X = r"sk-\d+", "[REDACTED]"
PATTERNS = [
    "ab", "aba", "a+", "a*", "b*?", "|a", r"\bab\b", r"\Ba", "^a", "a$", "(?m)^b+$", r"a\Z",
    "(?<=ab)a+", "(?<!a)b", "a(?=b1)", "a(?!b+1)", "(a|ab)(1|b1)", "(?s)a.*?1", r"(\w)\1",
    r"(a+)b\1", "(?:ab){2,3}", "(a)?(?(1)b|1)", "(?>a|ab)1", "a++b", "(?<=a(?=b1))b", "[^a]{3}",
    r"(?:a\s?)+1", "a(?=b$)", re.compile("A B", re.IGNORECASE),
    "ab1|b", "a(b1)?", "([ab])++(?<!b)", r"\w+ 1|b+1", "(a+1)?b", "ab|a+1",
]  # fmt: skip


def part(mode, data, **more):
    return {"type": mode, "ns": (), "data": data, **more}


async def source(parts):
    for item in parts:
        yield item


def delta(text, kind="text", field="text", run_id="m", index=0):
    payload = {"type": f"{kind}-delta", field: text}
    event = {"event": "content-block-delta", "index": index, "delta": payload}
    return part("messages", (event, {"run_id": run_id}))


def opening(run_id="m"):
    return part("messages", ({"event": "message-start"}, {"run_id": run_id}))


def through(parts, *filters):
    """The data that comes out for these parts. Their messages are opened here."""
    starts = [*map(opening, {p["data"][1]["run_id"] for p in parts if p["type"] == "messages"})]
    with project(source([*starts, *parts]), transformers=list(filters)) as run:
        return [e["params"]["data"] for e in run if e["method"] != "lifecycle"][len(starts) :]


def streamed(chunks, *filters, kind="text", field="text"):
    events = through([delta(chunk, kind, field) for chunk in chunks], *filters)
    return [payload["delta"][field] for payload, _ in events]


def covered(text, patterns):
    spans = sorted(m.span() for p in patterns for m in re.finditer(p, text) if m[0])
    result, done = "", 0
    for start, end in spans:
        result += text[done:start] + X if start >= done else ""
        done = max(done, end)
    return result + text[done:]


def split(text, cuts):
    return [text[a:b] for a, b in pairwise([0, *sorted(cuts), len(text)])]


CUTS = st.lists(st.integers(0, 40), max_size=30)


@settings(max_examples=500, deadline=None)
@given(st.text("ab1 \n"), st.lists(st.sampled_from(PATTERNS), min_size=1, max_size=3), CUTS)
def test_any_split_gives_the_redacted_whole(text, patterns, cuts):
    for whole, chunks in ((text, split(text, cuts)), (text * 12, text * 12)):
        assert "".join(streamed(chunks, redact(*patterns))) == covered(whole, patterns)


@settings(deadline=None)
@given(st.lists(st.sampled_from([*'a"\\\n😀é', 'a"\n😀'])).map("".join), st.booleans(), st.data())
def test_arguments_stay_valid_json(text, escaped, data):
    patterns = ['a"\n😀', "é+", "4242"]
    raw = json.dumps({"k": [text, 4242, 1.5, None], "é": True}, ensure_ascii=escaped)
    expected = {"k": [covered(text, patterns), X, 1.5, None], X: True}
    for chunks in (raw, split(raw, data.draw(CUTS))):
        pieces = streamed(chunks, redact(*patterns), kind="tool-call", field="args")
        assert json.loads("".join(pieces)) == expected


def test_arguments_that_are_not_json():
    pieces = streamed("{my key: 1", redact("my key"), kind="tool-call", field="args")
    assert "".join(pieces) == "{[REDACTED]: 1"


def test_only_a_possible_match_is_held():
    assert streamed(["a b ", "as", "k me"], redact(KEY)) == ["a b ", "a", "sk me"]


def test_past_max_length():
    assert "".join(streamed(f"sk-{'1' * 500}!", redact(KEY, max_length=8))) == X + "!"
    assert streamed("<123456>", redact("<.*>", max_length=4))[0] == "<1234"
    assert "".join(streamed("<<<<<<12>", redact(r"<\d+>", max_length=4))) == "<<<<<" + X


def test_parallel_streams_stay_apart():
    parts = []
    for text in ("s", "k-", "1"):
        for name in "ab":
            output = {"event": "tool-output-delta", "tool_call_id": "c", "run_id": name}
            parts += delta(text, run_id=name), part("tools", {**output, "delta": text})
    events = through(parts, redact(KEY))
    assert [e[0]["delta"]["text"] for e in events[:2]] == [X, X]
    assert [(e["run_id"], e["delta"]) for e in events[2:]] == [("a", X), ("b", X)]


def test_a_match_that_begins_in_the_block_start():
    start = {"event": "content-block-start", "index": 0, "content": {"type": "text", "text": "sk"}}
    events = through([part("messages", (start, {"run_id": "m"})), delta("-1")], redact(KEY))
    assert (events[0][0]["content"]["text"], events[1][0]["delta"]["text"]) == ("", X)


@dataclass(frozen=True, slots=True)
class Note:
    text: object


class Model(BaseModel, extra="allow", frozen=True):
    text: str


@pytest.mark.parametrize(
    "make",
    [
        lambda s: {s: [(s,), {s}, s.encode()], "n": 1},
        lambda s: Note(Model(text=s, other=s)),
        lambda s: SimpleNamespace(text=s),
        lambda s: Message("ai", s, tool_calls=[{"id": "sk-2", "name": "f", "args": {"a": s}}]),
    ],
)
async def test_a_stored_state_is_redacted_in_a_copy(make):
    state = {"value": make("sk-1")}
    parts = source([part("values", state, interrupts=(Note("sk-1"),))])
    async with project(parts, transformers=[redact(KEY)]) as run:
        assert await run.output == {"value": make(X), "__interrupt__": [Note(X)]}
        assert list(await run.interrupts) == [Note(X)]
    assert state == {"value": make("sk-1")}


def test_awkward_values():
    cycle, deep = ["sk-1"], "sk-1"
    cycle.append(cycle)
    for _ in range(5000):
        deep = [deep]
    values = [deep, cycle, {"sk-1": 1, "sk-2": 2}, PurePosixPath("/sk-1"), OSError("sk-1")]
    values.append('{"a": "\\u0073k-1"}')
    deep, *rest = through([part("custom", value) for value in values], redact(KEY))
    assert X in repr(deep)
    assert rest == [[X, X], {X: 1, f"{X} (2)": 2}, PurePosixPath(f"/{X}"), X, f'{{"a": "{X}"}}']


async def model(state):
    async with stream_message() as reply:
        for letter in "my sk-1 and sk-2":
            await reply.reasoning(letter)
            await reply.text(letter)
        await reply.tool_call({"key": "sk-3"}, id="c", name="f")
        if state["messages"][0].text == "fail":
            raise ValueError("bad sk-4")
        if state["messages"][0].text == "hang":
            await anyio.sleep_forever()
    return {"messages": [reply.message]}


INNER = chain(MessagesState, model=model).compile()


@pytest.mark.parametrize("filters", [[redact(KEY), smooth()], [smooth(), redact(KEY)]])
async def test_nothing_shows_at_any_depth(filters):
    graph = chain(MessagesState, inner=INNER).compile(stream_transformers=filters)
    async with graph.stream_events({"messages": ["sk-0"]}) as run:
        assert "sk-" not in repr(await collect(run))
        assert "".join(token.text for token in await collect(run.tokens)) == f"my {X} and {X}"
        (inner,) = await collect(run.subgraphs)
        assert "sk-" not in repr([await inner.output, await run.output])
    async with graph.stream({"messages": ["sk-0"]}) as chunks:
        assert X in (seen := repr(await collect(chunks))) and "sk-" not in seen


async def test_a_failure_flushes_the_tail_and_arrives_as_itself():
    events = []
    async with INNER.stream_events({"messages": ["fail"]}, transformers=[redact(KEY)]) as run:
        with pytest.raises(ValueError, match="bad sk-4"):
            async for event in run:
                events.append(event)
        message = await anext(aiter(run.messages))
        with pytest.raises(ValueError, match="bad sk-4"):
            await message.output
    assert str(message.text) == f"my {X} and {X}"
    assert "sk-" not in repr(events)
    assert events[-1]["params"]["data"]["error"] == f"bad {X}"


async def test_a_cancel_flushes_the_tail():
    async with INNER.stream_events({"messages": ["hang"]}, transformers=[redact(KEY)]) as run:
        message = await anext(aiter(run.messages))
        await anyio.wait_all_tasks_blocked()
    assert str(message.text) == f"my {X} and {X}"


async def test_a_failing_filter_lets_nothing_through():
    class Unprintable:
        def __repr__(self):
            raise KeyError("no")

    events = []
    parts = [delta("sk-"), part("custom", ["sk-1", Unprintable()]), part("values", {"a": "sk-1"})]
    with pytest.raises(KeyError):
        async with project(source([opening(), *parts]), transformers=[redact(KEY)]) as run:
            async for event in run:
                events.append(event)
    assert [event["method"] for event in events] == ["lifecycle", "messages", "lifecycle"]
    assert "sk-" not in repr(events)


@pytest.mark.parametrize(
    ("by", "pieces"),
    [
        ("word", ["One ", " two,\n", "three"]),
        ("word", ["你", "好，", "世", "界"]),  # noqa: RUF001
        ("word", ["ที่", "นี่"]),
        ("word", ["x" * 1000, "x"]),
        ("line", ["a b\n", "\n", "c"]),
    ],
)
@settings(max_examples=20, deadline=None)
@given(cuts=CUTS)
def test_smooth_cuts_the_same_for_any_split(by, pieces, cuts):
    assert streamed(split("".join(pieces), cuts), smooth(by)) == pieces


@pytest.mark.parametrize(
    "call",
    [redact, lambda: redact(b"a"), lambda: redact("a", max_length=0), lambda: smooth("page")],
)
def test_bad_arguments(call):
    with pytest.raises((TypeError, ValueError), match=r"redact|max_length|smooth"):
        call()


def test_tool_bytes_split_inside_a_character():
    output = {"event": "tool-output-delta", "tool_call_id": "c"}
    parts = [part("tools", {**output, "delta": data}) for data in (b"\xffa\xc3", b"\xa9")]
    assert b"".join(e["delta"] for e in through(parts, redact("aé"))) == b"\xff[REDACTED]"


async def test_a_later_edit_does_not_show_in_an_earlier_event():
    note = Note([SimpleNamespace(text="")])

    async def parts():
        yield part("custom", note)
        note.text[0].text = "sk-1"

    async with project(parts(), transformers=[redact(KEY)]) as run:
        await run.output
        assert await collect(run.custom) == [Note([SimpleNamespace(text="")])]


async def test_a_tool_call_from_end_to_end():
    async def look_up(key: str) -> str:
        """Look a key up."""
        for piece in ("found s", "k-", "7"):
            await get_tool_writer().send(piece)
        return f"{key} is sk-7"

    graph = chain(MessagesState, model=asking, tools=ToolNode([look_up])).compile()
    async with graph.stream_events({"messages": []}, transformers=[redact(KEY)]) as run:
        assert "sk-" not in repr(await collect(run))
        (call,) = await collect(run.tool_calls)
        assert call.input == {"key": X}
        assert "".join(await collect(call.output_deltas)) == f"found {X}"
        assert (await run.output)["messages"][-1].text == f"{X} is {X}"


def asking(state):
    call = {"id": "c", "name": "look_up", "args": {"key": "sk-1"}}
    return {"messages": [Message("ai", tool_calls=[call])]}


@settings(deadline=None)
@example("b aa1 a1", "a+1", [3, 4, 7])
@example("aba", "(?<=ab)a", [2])
@given(st.text("ab1", min_size=20), st.sampled_from(["aba", "a+1", "(?<=ab)a", "(?s)a.{3}1"]), CUTS)
def test_a_match_can_span_the_blocks_of_a_stored_message(text, pattern, cuts):
    pieces = split(text, cuts)
    content = [{"type": "text", "text": piece} for piece in pieces]
    message = Message("ai", content, reasoning_blocks=[{"reasoning": piece} for piece in pieces])
    (seen,) = through([part("custom", message)], redact(pattern))
    assert not re.search(pattern, seen.text) and seen.reasoning == seen.text
    if pattern == "a+1":  # no piece of a match can match where the whole does not
        assert seen.text == covered(text, [pattern])


async def test_ids_stay_in_every_mode():
    async def look_up(key: str):
        interrupt("Sure?")

    builder = chain(MessagesState, model=asking, tools=ToolNode([look_up]))
    transformers = [redact(r"\d+"), CheckpointsTransformer, DebugTransformer]
    graph = builder.compile(InMemorySaver(), stream_transformers=transformers)
    async with graph.stream_events({}, {"configurable": {"thread_id": "1"}}) as run:
        events = await collect(run)
    assert {"debug", "checkpoints", "tasks", "tools", "messages"} <= {e["method"] for e in events}
    assert X not in repr(events).replace(f"sk-{X}", "")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "source",
    [
        r"\w+", r"[^\W\d]+", r"\s", r"(?a)\s\w", r"\b.", r".\B", r"(?a)\W(?u:\w)", "a{e}", "a{}",
        "a{,2}", "[[:alpha:]]", "[a&&b]", "[+--]", "[]a]", r"[\b\x61-\143]", r"\141\N{DIGIT ONE}",
        "(?i)ss", "(?i)[é-ë]", "(?ai)é|a", "(?i)a(?-i:b)", "(?x) a [ ] # (b\n | \\# +", "a(?#[)+",
        r"(?P<x>a+)(?P=x)", r"(?m)^.|.$", r"(?s:.)\z", "(?i)i", "(?i)[^a-z]",
    ],
)  # fmt: skip
def test_a_pattern_means_what_it_does_in_re(source):
    text = "aaa{e}a{} ## a1 Ab AB a] b&,\x08 x² e\u0301é\x1c_ É ß SS İ\u0131\n[:] 中\n"
    expected = covered(text, [pattern := re.compile(source)])
    assert through([part("custom", text)], redact(pattern)) == [expected]
    assert "".join(streamed(text, redact(pattern))) == expected


def test_one_long_word_takes_no_quadratic_time():
    """At this size, a search from every character would outlast the suite's timeout."""
    word, email = "0f" * 75_000, redact(r"([\w.+-]+)@[\w-]+\.[\w.-]+", r"sk-\w+")
    text = f"{word} a@example.org sk-{word} {word}@"
    expected = f"{word} {X} {X} {word}@"
    assert through([part("custom", text)], email) == [expected]
    for size in (50, len(text)):
        assert "".join(streamed(split(text, range(0, len(text), size)), email)) == expected


def test_each_filter_remembers_its_own_matches_across_runs():
    text, keys, dots = "sk-1" + "." * 100, redact(KEY), redact(r"\.+")
    for _ in range(2):
        assert through([part("custom", text)], keys) == [X + "." * 100]
        assert through([part("custom", text)], dots) == ["sk-1" + X]


async def test_a_message_that_is_edited_in_place_is_searched_again():
    message = Message("ai", "my ")

    async def parts():
        for _ in range(2):
            yield part("values", {"messages": [message]})
        message.blocks[0]["text"] += "sk-1"
        yield part("values", {"messages": [message]})

    async with project(parts(), transformers=[redact(KEY)]) as run:
        first, second, third = [state["messages"][0] for state in await collect(run.values)]
    assert first is second and (second.text, third.text) == ("my ", f"my {X}")


def test_only_calling_redact_needs_the_extra():
    code = "import sys; sys.modules['regex'] = None; from anabranch import *; print(1); redact('a')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "1\n" and "pip install 'anabranch[redact]'" in done.stderr


def every_kind(s, kept="sk-9"):
    citation = {"type": "citation", "url": f"https://a/{s}", "title": s, "cited_text": s}
    page = {"title": s, s: {"signature": s}, "encrypted_content": kept, "base64": f"not {s}"}
    blocks = [
        {"type": "reasoning", "reasoning": s, "id": kept, "extras": {"signature": kept, "a": s}},
        {"type": "server_tool_call", "id": kept, "name": "find", "args": {"id": s, "base64": s}},
        {"type": "server_tool_result", "tool_call_id": kept, "status": "success", "output": [page]},
        {"type": "text", "text": s, "annotations": [{**citation, "extras": {"file_id": kept}}]},
        {"type": "image", "base64": kept, "mime_type": "image/png"},
        {"type": "file", "url": f"https://a/{s}", "filename": s, "file_id": kept},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{kept}"}},
        {"type": "document", "source": {"type": "base64", "data": kept}, "data": s},
        {"type": "redacted_thinking", "data": kept},
        {"type": "unheard_of", "nested": [{"id": s}], "signature": f"Yours, {s}"},
        {"type": "tool_call", "id": kept, "name": "f", "args": {"file_id": s}},
    ]
    return Message("ai", blocks=blocks, id=kept, name=s, metadata={"response_id": kept, s: [s]})


async def test_every_kind_of_block_is_redacted_and_stays_usable():
    graph = chain(MessagesState, model=lambda _: {"messages": [every_kind("sk-1")]}).compile()
    async with graph.stream_events({"messages": []}, transformers=[redact(KEY)]) as run:
        assert "sk-1" not in repr(await collect(run))
        (handle,) = await collect(run.messages)
        assert await handle.output == every_kind(X)
        assert (await run.output)["messages"] == [every_kind(X)]


def citing(text, *parts):
    spans = [(text.index(part), text.index(part) + len(part)) for part in parts]
    return [{"type": "citation", "start_index": start, "end_index": end} for start, end in spans]


async def cited_parts(model):
    """Each way to read a reply's citations, with the part of the reply's text that each cites."""
    graph = chain(MessagesState, model=model).compile()
    async with graph.stream_events({"messages": []}, transformers=[redact(KEY)]) as run:
        (handle,) = await collect(run.messages)
        whole, (stored,) = await handle.output, (await run.output)["messages"]
        ways = [await collect(handle.citations)]
    ways += [message.blocks[-1]["annotations"] for message in (whole, stored)]
    text = whole.blocks[-1]["text"]
    return [[text[note.get("start_index") : note.get("end_index")] for note in way] for way in ways]


@pytest.mark.parametrize("streamed", [True, False])
async def test_citations_cite_the_same_words_after_redaction(streamed):
    text = "Use sk-1 or sk-123456789012345 for otters"
    notes = citing(text, "Use", "sk-1 or", "or sk-12", "45 for", "otters")

    async def model(state):
        if not streamed:
            block = {"type": "text", "text": text, "annotations": notes}
            return {"messages": [Message("ai", blocks=[block])]}
        async with stream_message() as reply:
            for letter in text:
                await reply.text(letter)
            await reply.text(annotations=notes)
        return {"messages": [reply.message]}

    assert await cited_parts(model) == [["Use", f"{X} or", f"or {X}", f"{X} for", "otters"]] * 3
    assert notes[-1]["end_index"] == len(text)


async def test_a_citation_stands_for_its_block_if_a_match_spans_blocks():
    async def model(state):
        async with stream_message() as reply:
            await reply.text("Use sk-")
            await reply.text("12 for otters", index=1)
            await reply.text(index=1, annotations=citing("12 for otters", "otters"))
        return {"messages": [reply.message]}

    assert await cited_parts(model) == [[" for otters"]] * 3


async def test_a_citation_of_unchanged_text_does_not_wait():
    async def model(state):
        async with stream_message() as reply:
            await reply.text("Otter", annotations=citing("Otter", "Otter"))
            await anyio.sleep_forever()

    graph = chain(MessagesState, model=model).compile()
    async with graph.stream_events({"messages": []}, transformers=[redact(KEY)]) as run:
        handle = await anext(aiter(run.messages))
        assert (await anext(handle.citations))["end_index"] == 5


def test_streamed_base64_stays_whole():
    start = {"event": "content-block-start", "index": 0, "content": {"type": "audio"}}
    parts = [part("messages", (start, {"run_id": "m"})), delta("sk-1", "data", "data")]
    events = through([*parts, delta("sk-1", "data", "data", index=1)], redact(KEY))
    assert [payload["delta"]["data"] for payload, _ in events[1:]] == ["sk-1", X]


@settings(max_examples=200, deadline=None)
@given(st.text("ab1 \n"), st.sampled_from(PATTERNS), CUTS, st.booleans())
def test_a_match_can_span_the_blocks_of_a_streaming_reply(text, pattern, cuts, finish_at_once):
    texts, writer = [piece for piece in split(text, cuts) if piece], MessageWriter()
    for index, piece in enumerate(texts):
        for letter in piece:
            writer.text(letter, index=index)
    writer.finish()
    stored, written = writer.message, writer.take()[1:]
    if finish_at_once:
        written.sort(key=lambda data: data[0].get("index", len(texts)))
    parts = [*(part("messages", data) for data in written), part("custom", stored)]
    *events, stored = through(parts, redact(pattern))
    tokens = [payload["delta"]["text"] for payload, _ in events if "delta" in payload]
    finished = [p["content"]["text"] for p, _ in events if p["event"] == "content-block-finish"]
    assert "".join(tokens) == stored.text
    assert finished == [block["text"] for block in stored.blocks]


def test_blocks_that_are_written_in_turns_stay_apart():
    parts = [delta(letter, index=index) for letter in "my sk-12 is" for index in (0, 1)]
    shown = ["", ""]
    for payload, _ in through(parts, redact(KEY)):
        shown[payload["index"]] += payload["delta"]["text"]
    assert shown == [f"my {X} is"] * 2


@pytest.mark.parametrize("kind", ["text", "reasoning"])
@pytest.mark.parametrize("cut", range(1, 8))
def test_a_match_that_another_block_interrupts_is_hidden_in_order(kind, cut):
    writer, text = MessageWriter(), "my sk-12 is"
    write = getattr(writer, kind)
    write(text[:cut], index=0)
    write(" (aside) ", index=1)
    write(text[cut:], index=0)
    writer.finish()
    events = [p for p, _ in through([part("messages", d) for d in writer.take()[1:]], redact(KEY))]
    tokens = "".join(payload["delta"][kind] for payload in events if "delta" in payload)
    assert tokens == (
        f"my {X} (aside)  is" if cut > 3 else f"{text[:cut]} (aside) {text[cut:3]}{X} is"
    )
    finished = [p["content"][kind] for p in events if p["event"] == "content-block-finish"]
    assert sorted(finished) == [" (aside) ", f"my {X} is"]


def test_the_finish_of_one_block_lets_go_of_no_other():
    def mark(event, index, **content):
        payload = {"event": f"content-block-{event}", "index": index, "content": content}
        return part("messages", (payload, {"run_id": "m"}))

    aside = [delta(" s", index=1), mark("finish", 1, type="text", text=" s")]
    parts = [delta("sk-"), *aside, mark("start", 2, type="image"), delta("12 ")]
    pieces = [p["delta"]["text"] for p, _ in through(parts, redact(KEY)) if "delta" in p]
    assert "".join(pieces) == f"{X} s "


@settings(max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.text("ab1 ", min_size=1))), st.sampled_from(PATTERNS)
)
def test_blocks_in_any_turns_hide_each_match_alone_and_joined(turns, pattern):
    letters = [(index, letter) for index, text in turns for letter in text]
    hidden = set()
    for indexes in ({0}, {1}, {2}, {0, 1, 2}):
        places = [at for at, (index, _) in enumerate(letters) if index in indexes]
        for match in re.finditer(pattern, "".join(letters[at][1] for at in places)):
            hidden.update(places[match.start() : match.end()])
    parts = [delta(text, index=index) for index, text in turns]
    events = through(parts, redact(pattern, replacement=""))
    shown = [(p["index"], letter) for p, _ in events for letter in p["delta"]["text"]]
    assert shown == [letter for at, letter in enumerate(letters) if at not in hidden]
