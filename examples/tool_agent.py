"""A tool-calling agent that streams its text, its tool calls and their output.

    python examples/tool_agent.py MODEL "What time is it in Oslo and in Tokyo?"

It needs `anabranch[openai,tools]` and OPENAI_API_KEY. OPENAI_BASE_URL selects another server.
"""

import re
import sys
from datetime import datetime
from zoneinfo import ZoneInfo

import anyio
from openai import AsyncOpenAI

from anabranch import START, MessagesState, StateGraph, ToolNode, tools_condition
from anabranch.integrations.openai import chat_request, relay


def local_time(zones: list[str]):
    """Get the current time in IANA time zones, such as Europe/Oslo."""
    for zone in zones:
        yield f"{zone}: {datetime.now(ZoneInfo(zone)):%A %H:%M}\n"


def show(text):  # a model's text must not control the terminal
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text), end="", flush=True)


async def main(model_name, question):
    async def model(state):
        request = chat_request(state["messages"], [local_time])
        stream = client.chat.completions.create(
            model=model_name, stream=True, messages=[], extra_body=request
        )
        return {"messages": [await relay(stream)]}

    graph = StateGraph(MessagesState).add_node(model).add_node(ToolNode([local_time]))
    graph.add_edge(START, "model").add_edge("tools", "model")
    agent = graph.add_conditional_edges("model", tools_condition).compile()
    events = agent.stream_events({"messages": [question]}, {"recursion_limit": 25})
    async with AsyncOpenAI() as client, events as run:
        async for kind, item in run.interleave("messages", "tool_calls"):
            if kind == "messages":
                async for delta in item.text:
                    show(delta)
            else:
                show(f"\n[{item.name} {item.input}]\n")
                async for delta in item:
                    show(delta)
                show(f"[{item.error or item.status}]\n")
        show(f"\n{(await run.usage)['total_tokens']} tokens\n")


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
