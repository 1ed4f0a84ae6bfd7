"""A chat with tokens, tools and an approval, on the server's own page.

    anabranch serve examples/chat/app.py:agent        # then open http://127.0.0.1:8000

Reload the page in mid-answer, or restart the server, and the chat carries on.
It needs `anabranch[server,tools]`, and no API key: a script stands in for the model.
"""

import anyio

from anabranch import (
    START,
    MessagesState,
    StateGraph,
    ToolNode,
    interrupt,
    stream_message,
    tools_condition,
)


def look_up(order: int):
    """Find an order."""
    return f"Order {order} arrived broken."


def refund(order: int, amount: int):
    """Send money back, if a person agrees."""
    if interrupt(f"Refund {amount} EUR for order {order}?") is not True:
        return "The refund was declined."
    return f"Refunded {amount} EUR."


def script(last):
    """What to say after a message, and which tool to call."""
    if last.role == "human":
        return f"You wrote: {last.text} Let me find your order.", "look_up", '{"order": 17}'
    if last.name == "look_up":
        return "That calls for a refund.", "refund", '{"order": 17, "amount": 40}'
    return f"{last.text} Is there anything else that I can do for you today?", None, None


def build_agent(before_word=lambda word: anyio.sleep(0.15)):
    async def model(state):
        text, tool, arguments = script(state["messages"][-1])
        async with stream_message() as reply:
            for word in text.split():
                await before_word(word)
                await reply.text(word + " ")
            if tool:
                await reply.tool_call(arguments, name=tool)
        return {"messages": [reply.message]}

    builder = StateGraph(MessagesState).add_node(model).add_node(ToolNode([look_up, refund]))
    builder.add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition).compile()


agent = build_agent()
