"""A graph that is only a `ToolNode`, and a chat that asks it for calls."""

from anabranch import START, Message, MessagesState, StateGraph, ToolNode
from anabranch.checkpoint import InMemorySaver

THREAD = {"configurable": {"thread_id": "t"}}


def agent(*tools, stored=False, **options):
    builder = StateGraph(MessagesState).add_node(ToolNode(tools, **options))
    return builder.add_edge(START, "tools").compile(InMemorySaver() if stored else None)


def asking(*names, **args):
    calls = [{"id": f"c{i}", "name": name, "args": args} for i, name in enumerate(names)]
    return {"messages": [Message("ai", tool_calls=calls)]}


def texts(state):
    return [message.text for message in state["messages"] if message.role == "tool"]
