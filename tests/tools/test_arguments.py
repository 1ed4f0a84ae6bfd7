"""What a model sets, what the run supplies, and how long a call may take."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import anyio
import pytest
from pydantic import BaseModel, Field
from tool_graphs import agent, asking, texts

from anabranch import Limits, Runtime, Tool, ToolRuntime, ToolTimeoutError
from anabranch.history import TIMED_OUT

if TYPE_CHECKING:
    from decimal import Context

SCHEMA = {
    "type": "object",
    "required": ["city"],
    "properties": {"city": {"type": "string"}, "days": {"type": "array", "items": {"maximum": 7}}},
}


def annotated(n: int, runtime: ToolRuntime[str, dict]):
    return [runtime.context, runtime.tool_call_id, len(runtime.state["messages"])]


async def bare(n: int, runtime):
    return annotated(n, runtime)


def optional(n: int, run: ToolRuntime[Context] | None = None):
    return annotated(n, run)


def quoted(n: int, runtime: "Runtime[Context]", **more: int):  # noqa: UP037
    return annotated(n, runtime)


@pytest.mark.parametrize("function", [annotated, bare, optional, quoted])
async def test_the_model_neither_sees_nor_sets_the_runtime(function):
    name = function.__name__
    assert list(Tool(function).parameters["properties"]) == ["n"]
    assert texts(await agent(function).ainvoke(asking(name, n=1), context="ada")) == [
        '["ada","c0",1]'
    ]
    forged = {"run" if function is optional else "runtime": 1}
    (text,) = texts(await agent(function).ainvoke(asking(name, n=1, **forged)))
    assert text.endswith("Unexpected keyword argument")


def test_a_runtime_of_another_type_is_an_argument():
    def film(runtime: int): ...

    assert list(Tool(film).parameters["properties"]) == ["runtime"]


async def test_arguments_are_checked_against_a_json_schema():
    def weather(runtime: ToolRuntime, key, **args):
        args["days"].append(0)
        return [runtime.context, key, args]

    graph = agent(Tool(partial(weather, key="k"), parameters=SCHEMA))
    state = await graph.ainvoke(asking("weather", city="Oslo", days=[1]), context="ada")
    assert texts(state) == ['["ada","k",{"city":"Oslo","days":[1,0]}]']
    assert state["messages"][0].tool_calls[0]["args"]["days"] == [1]
    assert texts(await graph.ainvoke(asking("weather", days=[1, 9], key="mine"))) == [
        "ValueError: Invalid arguments for 'weather'. key: Unexpected keyword argument; "
        "days.1: 9 is greater than the maximum of 7; 'city' is a required property"
    ]


async def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    tool = Tool(lambda a: a, name="t", parameters={"properties": {"a": {"$ref": other.as_uri()}}})
    assert "Unresolvable" in texts(await agent(tool).ainvoke(asking("t", a=1)))[0]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"parameters": {"type": "string"}}, TypeError, "schema of an object"),
        ({"parameters": {"required": "city"}}, ValueError, r"wrong at \$.required"),
        ({"parameters": {"properties": {"runtime": {}}}}, ValueError, "a model cannot set"),
        ({"timeout": 0}, ValueError, "seconds above 0"),
        ({"timeout": 1}, ValueError, "plain function, which nothing can stop"),
    ],
)
def test_bad_options_are_refused(options, error, text):
    with pytest.raises(error, match=text):
        Tool(annotated, **options)


async def test_a_class_is_described_only_by_what_its_author_wrote():
    class Answer(BaseModel):
        city: str = Field(description="Where.")
        tags: list[str] = Field(default_factory=list)

    class Described(Answer):
        """Give the answer."""

    @dataclass
    class Point:
        x: int

    assert [Tool(c).description for c in (Answer, Described, Point)] == ["", "Give the answer.", ""]
    assert Tool(Answer).parameters["properties"]["city"]["description"] == "Where."
    state = await agent(Answer).ainvoke(asking("Answer", city="Oslo"))
    assert texts(state) == ['{"city":"Oslo","tags":[]}']


async def test_a_call_that_times_out_is_cancelled_and_the_model_is_told():
    async def slow():
        await anyio.sleep_forever()

    async def own():
        raise TimeoutError("own")

    graph = agent(Tool(slow, timeout=0.01), Tool(own, timeout=60))
    async with graph.stream_events(asking("slow", "own")) as run:
        assert texts(await run.output) == [TIMED_OUT, "TimeoutError: own"]
        calls = {call.name: call async for call in run.tool_calls}
        with pytest.raises(ToolTimeoutError):
            await calls["slow"].output


async def test_waiting_for_a_reader_is_off_the_clock():
    async def chatty():
        for _ in range(200):
            yield "."

    graph = agent(Tool(chatty, timeout=0.3))
    async with graph.stream_events(asking("chatty"), limits=Limits(read_ahead=2)) as run:
        call = await anext(aiter(run.tool_calls))
        await anyio.sleep(0.4)
        assert call.status == "started"
        assert (await call.output).text == "." * 200
