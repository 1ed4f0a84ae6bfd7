from support import chain

from anabranch import Message, MessagesState
from anabranch.checkpoint import InMemorySaver


async def test_a_message_edited_in_place_and_returned_is_stored():
    async def ask(state):
        call = {"id": "c", "name": "pay", "args": {"amount": 100}}
        return {"messages": [Message("ai", tool_calls=[call])]}

    async def cap(state):
        message = state["messages"][-1]
        message.tool_calls[0]["args"]["amount"] = 5
        return {"messages": [message]}

    graph = chain(MessagesState, ask=ask, cap=cap).compile(InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    await graph.ainvoke({"messages": ["hi"]}, config)
    stored = (await graph.aget_state(config)).values["messages"][-1]
    assert stored.tool_calls[0]["args"] == {"amount": 5}
