import enum
import json
import shutil
import subprocess
import sys
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime, tzinfo
from pathlib import Path
from types import ModuleType
from typing import Any

import anyio
import pytest
from checkpoint.format_samples import V1_VALUES, Box, Page, approval, chat, exactly, holder, thread
from checkpoint.saver_support import FourMethods
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model, field_validator

from anabranch import CheckpointError, Command, Message
from anabranch.checkpoint import InMemorySaver, Record, SqliteSaver

HERE = Path(__file__).parent


async def saved(value, kind=Any):
    saver = InMemorySaver()
    await holder(saver, kind).ainvoke({"value": value}, thread())
    return saver


async def loaded(saver, kind=Any):
    return (await holder(saver, kind).aget_state(thread())).values["value"]


async def round_trip(value):
    return await loaded(await saved(value))


async def stored_text(value):
    await holder(saver := FourMethods(), Any).ainvoke({"value": value}, thread())
    first, *_ = await saver.read("t")
    return json.loads(first.body)["values"]["value"]


async def holding(text, **changes):
    """A saver whose thread has `text` as its stored value."""
    saver = await saved(None)
    body = json.loads((await saver.read("t"))[-1].body)
    del body["crc"]
    body |= {"values": {"value": [0, text]}, **changes}
    async with saver.claim("t") as claim:
        await claim.append(Record("", json.dumps(body), True))
    return saver


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("name", V1_VALUES)
async def test_a_value_comes_back_exactly(name):
    assert exactly(await round_trip(V1_VALUES[name])) == exactly(V1_VALUES[name])


texts = st.text(st.characters() | st.sampled_from('$"\\\ud83d\ude00'), max_size=5)
zones = st.none() | st.timezones()
keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    texts,
    st.sampled_from(["$dict", "$tuple", "$message"]),
    st.binary(max_size=5),
    st.decimals(allow_nan=False),
    st.datetimes(timezones=zones),
    st.times(),
    st.timedeltas(),
    st.uuids(),
)
anything = st.recursive(
    keys | st.sets(keys) | st.frozensets(st.tuples(keys)),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=10,
)


@settings(max_examples=50, deadline=None, database=None, derandomize=True)
@given(st.lists(anything, min_size=1, max_size=3))
def test_any_values_come_back_one_after_another(values):
    async def check():
        graph = holder(saver := InMemorySaver())
        for value in values:
            await graph.ainvoke({"value": value}, thread())
            assert exactly(await loaded(saver)) == exactly(value)

    anyio.run(check)


async def test_an_int_too_long_to_print_comes_back():
    assert await round_trip(10**5000) == 10**5000


async def test_the_text_is_compact_and_the_same_each_time():
    text = await stored_text([Message("ai", "é", id="m"), set("cab")])
    message = '{"$message":{"role":"ai","content":"\\u00e9","id":"m"}}'
    assert text == {"list": [message, '{"$set":["a","b","c"]}']}


class Text(str):
    def __init__(self, text):
        self.source = "a plain str would lose this"


class Zone(tzinfo):
    pass


@dataclass
class Table(dict):
    pass


@dataclass
class Owner:
    def __del__(self):
        pass


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"handle": [len]}, r"builtin_function_or_method at \['handle'\]\[0\] "),
        (Box((1, object())), r"object at \.item\[1\] "),
        (Message("ai", [{"a": Box}]), r"type at \.content\[0\]\['a'\] "),
        ({Text("a"): 1}, "Text at {a key} "),
        ({Text("a")}, "Text at {a member} "),
        (datetime(2024, 1, 1, tzinfo=Zone()), r"Zone at \.tzinfo "),
        (defaultdict(lambda: 1), "its factory"),
        (Table(), "extends a built-in type"),
        (Owner(), "__del__"),
        (Page.model_construct(), "'items' is not set"),
        ([namedtuple("Row", "a")(1), namedtuple("Row", "b")(1)], "a different class named"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
async def test_a_value_that_cannot_come_back_is_refused_with_its_place(value, message):
    with pytest.raises(CheckpointError, match=f"'value'.*{message}"):
        await saved(value)


async def test_a_cycle_is_refused():
    value = {"a": []}
    value["a"].append(value)
    with pytest.raises(CheckpointError, match=r"dict at \[0\]\['a'\]\[0\] .* contains itself"):
        await saved([value])


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: defaultdict(int, {1: v}), Box])
async def test_nesting_stops_at_the_limit(wrap):
    assert await round_trip(nested(100, wrap)) == nested(100, wrap)
    with pytest.raises(CheckpointError, match="more than 100 deep"):
        await saved(nested(101, wrap))


async def test_loading_runs_none_of_the_class_s_code():
    calls = []

    @dataclass
    class Watched:
        a: int

        def __new__(cls, *args):
            calls.append("new")
            return super().__new__(cls)

        def __setattr__(self, name, value):
            calls.append("set")
            super().__setattr__(name, value)

    class Checked(BaseModel):
        a: int

        @field_validator("a")
        @classmethod
        def check(cls, a):
            calls.append("validate")
            return a

    value = [Watched(1), Checked(a=1)]
    saver = await saved(value)
    calls.clear()
    assert await loaded(saver) == value
    assert calls == []


def dataclass_with(**fields):
    made = [(k, Any) if v is ... else (k, Any, field(default=v)) for k, v in fields.items()]
    return make_dataclass("Item", made, slots=True)


def model_with(**fields):
    return create_model("Item", **{name: (Any, default) for name, default in fields.items()})


def tuple_with(**fields):
    return namedtuple("Item", fields, defaults=[v for v in fields.values() if v is not ...])


@pytest.mark.parametrize("make", [dataclass_with, model_with, tuple_with])
async def test_a_class_that_has_changed(make):
    saver = await saved([make(a=...)(a=1)])
    grown = make(a=..., b=2)
    assert await loaded(saver, list[grown] | None) == [grown(a=1)]
    with pytest.raises(CheckpointError, match="'b' was not stored, and has no default"):
        await loaded(saver, list[make(a=..., b=...)])
    with pytest.raises(CheckpointError, match="no longer has the field 'a'"):
        await loaded(saver, list[make(b=2)])


class Stamped(BaseModel):
    stamp: int = Field(default_factory=lambda: 7)


async def test_a_default_factory_runs_only_for_a_class_that_the_graph_mentions():
    saver = await holding(f'{{"$model":["{__name__}:Stamped",{{}}]}}')
    with pytest.raises(CheckpointError, match="default factory"):
        await loaded(saver)
    assert (await loaded(saver, Box[Stamped])).stamp == 7


async def test_a_class_that_the_graph_mentions_may_have_moved():
    mood = enum.Enum("Mood", "GLAD")
    saver = await holding('{"$enum":["__main__:Mood","GLAD"]}')
    assert await loaded(saver, make_dataclass("Outer", [("mood", mood)])) is mood.GLAD


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"$dataclass":["this:Zen",{}]}', "no such class"),
        ('{"$dataclass":["hooked:Thing",{}]}', "no such class"),
        ('{"$dataclass":["builtins:print",{}]}', "no such class"),
        ('{"$dataclass":["argparse:Namespace",{}]}', "only plain data"),
        ('{"$model":["checkpoint.format_samples:Box",{"item":1}]}', "stored as model"),
        ('{"$enum":["checkpoint.format_samples:Color","__class__"]}', "no member"),
        ('{"$enum":["checkpoint.format_samples:Access",64]}', "damaged"),
        ('{"$zone":"../UTC"}', "time zone database"),
        ('{"$defaultdict":["print",{}]}', "damaged"),
        ('{"$bytearray":99999999999}', "damaged"),
        ('{"$tuple":{"$range":[0,99999999999,1]}}', "damaged"),
        ('{"$deque":[null,{"$range":[0,99999999999,1]}]}', "damaged"),
        ('{"$dict":[{"$range":[0,99999999999,1]}]}', "damaged"),
        ('{"$defaultdict":[null,[{"$range":[0,99999999999,1]}]]}', "damaged"),
        ('{"$message":{}}', "'role'"),
        ('{"$set":[[]]}', "damaged"),
        ('{"$tuple":[],"a":1}', "damaged"),
        ('{"$pickle":""}', "no tag"),
        ("[1,", "damaged"),
        pytest.param("[" * 200_000, "damaged", id="deep"),
    ],
)
async def test_hostile_text_is_an_error_and_imports_nothing(text, message, monkeypatch):
    asked = []
    monkeypatch.setitem(sys.modules, "hooked", hooked := ModuleType("hooked"))
    hooked.__getattr__ = asked.append
    with pytest.raises(CheckpointError, match=message):
        await loaded(await holding(text))
    assert "this" not in sys.modules
    assert "Thing" not in asked


async def test_a_newer_format_is_refused():
    with pytest.raises(CheckpointError, match=r"format version 3.*Upgrade"):
        await loaded(await holding("1", v=3))


def test_a_fresh_process_reads_every_type(tmp_path):
    path = tmp_path / "threads.sqlite"
    with SqliteSaver(path) as saver:
        holder(saver).invoke({"value": V1_VALUES}, thread())
    script = (
        "import sys; from checkpoint.format_samples import *\n"
        "from anabranch.checkpoint import SqliteSaver\n"
        "value = holder(SqliteSaver(sys.argv[1])).get_state(thread()).values['value']\n"
        "assert exactly(value) == exactly(V1_VALUES)"
    )
    subprocess.run([sys.executable, "-c", script, path], cwd=HERE.parent, check=True)


def test_storing_does_not_import_pydantic():
    script = (
        "import sys; from anabranch import *; from anabranch.checkpoint import InMemorySaver\n"
        "b = StateGraph(MessagesState); b.add_node('a', lambda s: None); b.add_edge(START, 'a')\n"
        "graph = b.compile(checkpointer=InMemorySaver())\n"
        "graph.invoke({'messages': ['hi']}, {'configurable': {'thread_id': 't'}})\n"
        "assert 'pydantic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def v1(tmp_path):
    with SqliteSaver(shutil.copy(HERE / "fixtures" / "v1.sqlite", tmp_path)) as saver:
        yield saver


async def test_version_1_has_every_type(v1):
    state = await holder(v1).aget_state(thread("types"))
    assert exactly(state.values["value"]) == exactly(V1_VALUES)
    assert state.next == ()


async def test_version_1_has_a_chat_s_history_and_carries_it_on(v1):
    graph = chat(v1)
    history = [state async for state in graph.aget_state_history(thread("chat"))]
    assert [len(state.values["messages"]) for state in history] == [6, 5, 4, 3, 2, 1]
    output = await graph.ainvoke({"messages": ["3"]}, thread("chat"))
    expected = [text for turn in "0123" for text in (turn, f"re: {turn}")]
    assert [message.text for message in output["messages"]] == expected


async def test_version_1_resumes_inside_a_subgraph(v1):
    graph = approval(v1, ran := [])
    (question,) = (await graph.aget_state(thread("paused"))).interrupts
    assert question.value == Box("send?")
    output = await graph.ainvoke(Command(resume={question.id: "yes"}), thread("paused"))
    assert output == {"log": ["draft", "yes", "sibling"]}
    assert ran == []
