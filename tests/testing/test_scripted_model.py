import pytest
from support import chain, collect

from anabranch import Message, MessagesState
from anabranch.testing import ScriptedModel, ScriptedReply

HI = {"messages": ["hi"]}


async def test_a_reply_streams_all_its_parts():
    calls = [{"name": "add", "args": {"a": 1, "b": 2}}, {"name": "add", "args": "{", "id": "c"}]
    usage = {"input_tokens": 3, "output_tokens": 4}
    model = ScriptedModel(
        ScriptedReply(" One  two", reasoning=["h", "m"], tool_calls=calls, usage=usage)
    )
    async with chain(MessagesState, model=model).compile().stream_events(HI) as run:
        [message] = await collect(run.messages)
        assert await collect(message.text) == [" ", "One  ", "two"]
        assert await collect(message.reasoning) == ["h", "m"]
        whole = await message.output
        assert (await run.output)["messages"][-1] == whole
    assert [call["args"] for call in whole.tool_calls] == [{"a": 1, "b": 2}]
    assert [call["id"] for call in whole.invalid_tool_calls] == ["c"]
    assert (whole.usage["total_tokens"], whole.finish_reason) == (7, "tool_call")
    assert model.requests == [[Message("human", "hi")]]


async def test_a_reply_fails_after_its_text():
    model = ScriptedModel(ScriptedReply("so far", error=ConnectionError("lost")))
    async with chain(MessagesState, model=model).compile().stream_events(HI) as run:
        message = await anext(run.messages)
        with pytest.raises(ConnectionError, match="lost"):
            await run.output
    assert (str(message.text), message.status) == ("so far", "failed")


def test_inside_a_node_until_the_script_ends():
    model = ScriptedModel("a", "b")

    async def ask(state):
        return {"log": [(await model.ainvoke("why?")).text]}

    graph = chain(first=ask, second=ask).compile()
    assert graph.invoke({}) == {"log": ["a", "b"]}
    assert model.requests == [[Message("human", "why?")]] * 2
    with pytest.raises(AssertionError, match="no reply for call 3"):
        graph.invoke({})


def test_a_list_is_no_reply():
    with pytest.raises(TypeError, match="str or a ScriptedReply"):
        ScriptedModel(["a", "b"])
