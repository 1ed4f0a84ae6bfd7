"""The threads in fixtures/v1_release.*, which 0.1.0 wrote by running this file.

    git archive 7c95158 src | tar -x -C old
    PYTHONPATH=old/src python release_samples.py FILE_OR_POSTGRES_URL

The SQL file is that database's `pg_dump --inserts --no-owner`, without its psql commands.
"""

import sys

import anyio
import httpx

from anabranch import START, Message, MessagesState, RemoveMessage, StateGraph, interrupt
from anabranch.checkpoint import PostgresSaver, SqliteSaver
from anabranch.server import create_app

TURNS, WINDOW = 12, 6


def on(thread):
    return {"configurable": {"thread_id": thread}}


def one(node, saver=None):
    return StateGraph(MessagesState).add_node("turn", node).add_edge(START, "turn").compile(saver)


def answer(state):
    chat = state["messages"]
    reply = Message("ai", f"re: {chat[-1].text} " + "word " * 40)
    return {"messages": [*(RemoveMessage(m.id) for m in chat[: 1 - WINDOW]), reply]}


def agent(ran):
    def draft(state):
        ran.append("draft")
        return {"messages": [Message("ai", f"draft of {state['messages'][-1].text}")]}

    def ask(state):
        return {"messages": [Message("ai", interrupt(state["messages"][-1].text))]}

    builder = StateGraph(MessagesState).add_node(draft).add_node(ask)
    return builder.add_edge(START, "draft").add_edge("draft", "ask").compile()


def two_calls(ran):
    """A node whose calls overlap, so that each is known by its input alone."""
    inner = agent(ran)

    async def call_both(state):
        said = {}

        async def call(topic):
            with anyio.CancelScope(shield=True):
                output = await inner.ainvoke({"messages": [*state["messages"], topic]})
                said[topic] = output["messages"][-1]

        async with anyio.create_task_group() as group:
            for topic in "ab":
                group.start_soon(call, topic)
        return {"messages": [said["a"], said["b"]]}

    return call_both


def client(saver):
    app = create_app({"g": one(agent([]))}, checkpointer=saver)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


async def write(saver):
    for turn in range(TURNS):
        await one(answer, saver).ainvoke({"messages": [Message("human", str(turn))]}, on("chat"))
    await one(agent([]), saver).ainvoke({"messages": ["hi"]}, on("paused"))
    await one(two_calls([]), saver).ainvoke({"messages": ["hi"]}, on("calls"))
    async with client(saver) as http:
        await http.post("/threads", json={"thread_id": "served", "metadata": {"topic": "tea"}})
        body = {"assistant_id": "g", "input": {"messages": [{"role": "user", "content": "hi"}]}}
        (await http.post("/threads/served/runs/stream", json=body)).raise_for_status()


if __name__ == "__main__":
    with (PostgresSaver if "://" in sys.argv[1] else SqliteSaver)(sys.argv[1]) as store:
        anyio.run(write, store)
