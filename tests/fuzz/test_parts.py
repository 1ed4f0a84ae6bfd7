"""Whatever parts a source gives, readers get their items or a clear error."""

import pytest
from fuzz.mutations import ODD_VALUES, TIME_CAP, edited, edits, nested, search
from fuzz.reading import CALL, READERS, TASK, VALID, delta, finish, part, said, start, tool
from hypothesis import strategies as st

from anabranch import ExternalGraph, Interrupt, SourceError, project

pytestmark = TIME_CAP

UNPRINTABLE = {"deeper list": nested(5000), "deeper dict": nested(5000, "x"), "10**5000": 10**5000}
ODD = {**ODD_VALUES, **UNPRINTABLE, "bytes": b"x", "set": {1}, "object": object()}


class Parts(ExternalGraph):
    def __init__(self, *parts):
        super().__init__()
        self.given = parts

    async def parts(self, input=None, config=None, modes=()):
        for item in self.given:
            yield item


async def test_the_undamaged_parts_are_valid():
    async with project(Parts(*VALID).parts()) as run:
        assert [await message.text async for message in run.messages] == ["the secret is out"]
        assert ((await run.usage)["total_tokens"], run.status) == (14, "interrupted")


def test_damaged_parts():
    async def parts(reader, changes):
        await READERS[reader](Parts(*edited(VALID, changes, ODD)))

    search(parts, st.sampled_from(list(READERS)), edits(ODD), cases=200)


TEXT = start(0, type="text", text="")
TOKEN = delta(0, type="text-delta", text="a")
BAD = {
    "has no 'index'": [said("content-block-delta", delta={"type": "text-delta", "text": "a"})],
    "wrong type of 'text': 7": [TOKEN, delta(0, type="text-delta", text=7)],
    "unknown type: 'x'": [delta(0, type="x")],
    "has no 'fields'": [delta(0, type="block-delta")],
    "wrong type of 'content'": [said("content-block-start", index=0, content="x")],
    "wrong type of 'args'": [finish(0, type="tool_call", args="{", **CALL)],
    "block of another type": [start(0, type="reasoning"), TOKEN],
    "changed its type": [TOKEN, finish(0, type="reasoning")],
    "had begun": [TOKEN, TEXT],
    "had finished": [TOKEN, finish(0, type="text"), TOKEN],
    "no open message": [said("message-finish"), TOKEN],
    "A role is one of": [said("message-start", role="robot")],
    "A message event is one of": [said("message-finnish")],
    "wrong type of 'run_id'": [part("messages", ({"event": "message-start"}, {"run_id": []}))],
    "bad count: {'input_tokens': '3'}": [said("message-finish", usage={"input_tokens": "3"})],
    "bad count: {'x': nan}": [said("message-finish", usage={"x": float("nan")})],
    "dicts of counts: {'x': 1}": [said("message-finish", usage={"total_tokens": {"x": 1}})],
    "dicts of counts: {'x': {": [said("message-finish", usage=nested(5000, "x"))],
    "has no 'output'": [tool("tool-finished")],
    "wrong type of 'tool_call_id'": [tool("tool-started", tool_call_id=[])],
    "has no 'id'": [part("tasks", {"name": "a"})],
    "dict with a 'value'": [part("tasks", {**TASK, "result": {}, "interrupts": [7]})],
    "'error' must be text": [part("lifecycle", {"event": "failed", "error": nested(5000)})],
    "'interrupts' must be a list": [part("values", {}, interrupts="why?")],
    "id must be text": [part("values", {}, interrupts=[Interrupt(1, [])])],
    "integer of 16610 bits": [part("custom", 1, timestamp=10**5000)],
    "version='v2'": [nested(5000)],
    "after the end of the run": [part("lifecycle", {"event": "completed"}), part("values", {})],
}


@pytest.mark.parametrize("problem", BAD)
async def test_the_error_names_the_cause(problem):
    async with project(Parts(said("message-start"), *BAD[problem]).parts()) as run:
        with pytest.raises(SourceError) as caught:
            await run.output
    assert problem in str(caught.value)


@pytest.mark.parametrize(
    ("blocks", "text"),
    [([start(0, type="text", text="Oh, "), TOKEN], "Oh, a"), ([start(0, type="text")], "")],
)
async def test_a_block_may_start_with_text_or_have_none(blocks, text):
    parts = Parts(said("message-start"), *blocks, said("message-finish"))
    async with project(parts.parts()) as run:
        assert [await message.text async for message in run.messages] == [text]


async def test_a_message_that_outlasts_its_subgraph_fails_alone():
    ending = part("tasks", {**TASK, "result": {}})
    parts = Parts(said("message-start", "agent:1"), ending, said("message-finish", "agent:1"))
    async with project(parts.parts()) as run:
        message = await (await run.subgraphs.receive()).messages.receive()
        await run.output
    assert (message.status, run.status) == ("failed", "completed")
