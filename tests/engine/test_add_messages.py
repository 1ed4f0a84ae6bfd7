import pytest
from support import chain, collect, parallel

from anabranch import (
    END,
    InvalidUpdateError,
    Message,
    MessagesState,
    RemoveMessage,
    add_messages,
)

A, B = Message("human", "a", id="a"), Message("ai", "b", id="b")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("hi", Message("human", "hi")),
        (("assistant", "hi"), Message("ai", "hi")),
        ({"role": "developer", "content": "hi"}, Message("system", "hi")),
        ({"type": "ai", "content": None}, Message("ai", "")),
        (
            {"role": "tool", "content": "4", "tool_call_id": "c"},
            Message("tool", "4", tool_call_id="c"),
        ),
    ],
)
def test_each_form_of_a_message_is_read(given, expected):
    assert add_messages([A], given) == add_messages([A], [given]) == [A, expected]


def test_tool_calls_in_the_chat_completions_form_are_read():
    calls = [
        {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}},
        {"id": "2", "type": "function", "function": {"name": "add", "arguments": '{"a'}},
    ]
    [message] = add_messages([], {"role": "assistant", "content": None, "tool_calls": calls})
    assert message.tool_calls == [{"type": "tool_call", "id": "1", "name": "add", "args": {"a": 1}}]
    assert [(call["id"], call["args"]) for call in message.invalid_tool_calls] == [("2", '{"a')]


@pytest.mark.parametrize(
    ("update", "texts"),
    [
        (Message("ai", "new", id="a"), ["new", "b"]),
        (["same", "same"], ["a", "b", "same", "same"]),
        (RemoveMessage("a"), ["b"]),
        ([RemoveMessage("a"), Message("ai", "back", id="a")], ["back", "b"]),
    ],
)
def test_ids_decide_what_is_appended_replaced_or_removed(update, texts):
    left = [A, B]
    assert [message.text for message in add_messages(left, update)] == texts
    assert left == [A, B]


@pytest.mark.parametrize(
    ("update", "kind", "words"),
    [
        (3, TypeError, "Cannot read 3 as a message"),
        (("robot", "hi"), ValueError, "Unknown message role 'robot'"),
        (("ai", 3), TypeError, "not int"),
        (("ai", ["bare text"]), TypeError, "A content block is a dict"),
        (RemoveMessage("gone"), InvalidUpdateError, "no message 'gone'"),
    ],
)
async def test_a_bad_message_names_the_key_and_the_node(update, kind, words):
    graph = chain(MessagesState, chat=lambda _: {"messages": [update]}).compile()
    with pytest.raises(kind, match=f"(?s){words}.*'messages'.*'chat'"):
        await graph.ainvoke({"messages": []})


async def test_a_message_keeps_one_id_throughout():
    graph = chain(MessagesState, chat=lambda _: {"messages": ("ai", "b")}).compile()
    async with graph.stream_events({"messages": ["a"]}) as run:
        first, last = await collect(run.values)
        [reply] = await collect(run.messages)
    assert [m.id for m in last["messages"]] == [first["messages"][0].id, reply.message_id]


async def test_a_message_can_give_way_to_an_equal_one_beside_a_router():
    twin = Message("human", "a", id="twin")
    builder = parallel(
        MessagesState, swap=lambda _: {"messages": [RemoveMessage("a"), twin]}, idle=lambda _: None
    )
    graph = builder.add_conditional_edges("swap", lambda _: END).compile()
    assert [m.id for m in (await graph.ainvoke({"messages": [A]}))["messages"]] == ["twin"]
