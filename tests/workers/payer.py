"""An agent that pays twice for each message, and writes down each payment that it begins."""

from pathlib import Path

import anyio

from anabranch import (
    START,
    MessagesState,
    RetryPolicy,
    StateGraph,
    ToolNode,
    stream_message,
    tools_condition,
)

WORDS = ["one ", "two ", "three"]


async def pay(order: str):
    """Pay for an order."""
    with Path("payments").open("a") as payments:
        payments.write(f"{order}\n")
    await anyio.sleep(0.1)
    return "Paid."


async def model(state):
    messages = state["messages"]
    asked = max(at for at, message in enumerate(messages) if message.role == "human")
    paid = sum(message.role == "tool" for message in messages[asked:])
    async with stream_message() as reply:
        for word in WORDS:
            await reply.text(word)
            await anyio.sleep(0.03)
        if paid < 2:
            order = f"{messages[asked].text}/{paid}"
            await reply.tool_call(f'{{"order": "{order}"}}', id=order, name="pay")
    return {"messages": [reply.message]}


builder = StateGraph(MessagesState).add_node(model, retry_policy=RetryPolicy())
builder.add_node("tools", ToolNode([pay])).add_edge(START, "model").add_edge("tools", "model")
graph = builder.add_conditional_edges("model", tools_condition).compile()


def mounted():
    """For uvicorn."""
    from starlette.applications import Starlette
    from starlette.routing import Mount

    from anabranch.checkpoint import SqliteSaver
    from anabranch.server import create_app

    agents = create_app({"graph": graph}, checkpointer=SqliteSaver("mounted.db"))
    return Starlette(routes=[Mount("/", agents)], lifespan=agents.lifespan)
