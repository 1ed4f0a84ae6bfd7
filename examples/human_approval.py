"""An agent that waits for a person before it sends money. Each command is a new process.

    python examples/human_approval.py approvals.db          # runs until it needs an answer
    python examples/human_approval.py approvals.db yes      # or: no

It needs `anabranch[tools]`. A plain function stands in for the model.
"""

import sys

import anyio

from anabranch import (
    START,
    Command,
    Message,
    MessagesState,
    StateGraph,
    ToolNode,
    interrupt,
    tools_condition,
)
from anabranch.checkpoint import SqliteSaver

THREAD = {"configurable": {"thread_id": "order-17"}}


def look_up(order: int):
    """Find an order."""
    return f"Order {order} arrived broken."


def refund(order: int, amount: int):
    """Send money back, if a person agrees."""
    # The tool starts again from here once it has its answer, so it acts only after asking.
    if not interrupt(f"Refund {amount} EUR for order {order}?"):
        return "The refund was declined."
    return f"Refunded {amount} EUR."


def model(state):
    if state["messages"][-1].role == "tool":
        results = " ".join(message.text for message in state["messages"][-2:])
        return {"messages": [Message("ai", results)]}
    calls = [
        {"type": "tool_call", "id": "1", "name": "look_up", "args": {"order": 17}},
        {"type": "tool_call", "id": "2", "name": "refund", "args": {"order": 17, "amount": 40}},
    ]
    return {"messages": [Message("ai", "", tool_calls=calls)]}


async def main(path, answer=None):
    builder = StateGraph(MessagesState).add_node(model).add_node(ToolNode([look_up, refund]))
    builder.add_edge(START, "model").add_edge("tools", "model")
    agent = builder.add_conditional_edges("model", tools_condition).compile(SqliteSaver(path))
    given = Command(resume=answer == "yes") if answer else {"messages": ["Refund order 17."]}
    async with agent.stream_events(given, THREAD) as run:
        async for call in run.tool_calls:
            await call.output
            print(f"[{call.name} {call.status}]")
        for question in await run.interrupts:
            print(question.value, "Run this again with yes or no.")
        if not await run.interrupted:
            print((await run.output)["messages"][-1].text)


if __name__ == "__main__":
    valid = len(sys.argv) > 1 and sys.argv[2:] in ([], ["yes"], ["no"])
    anyio.run(main, *sys.argv[1:]) if valid else sys.exit(__doc__)
