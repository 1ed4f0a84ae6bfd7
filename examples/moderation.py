"""Moderation beside the stream: tokens keep flowing, and a flagged sentence stops the run.

Text is checked after it has been streamed, so a reader may see some of what is flagged.
Run it with `python examples/moderation.py`.
"""

import re

import anyio

from anabranch import START, MessagesState, StateGraph, StreamTransformer
from anabranch.testing import ScriptedModel


class Flagged(Exception):
    pass


async def check(sentence):
    """Stands in for a call to a moderation service."""
    await anyio.lowlevel.checkpoint()
    if "password" in sentence.lower():
        raise Flagged("the reply gives away a password")


class Moderation(StreamTransformer):
    """Checks each sentence of each reply in a task of its own."""

    routed_methods = ("messages",)
    routed_depth = 0  # each subgraph has its own instance

    def init(self):
        self.unchecked = {}
        return {}

    def process(self, event):
        payload, metadata = event["params"]["data"]
        reply = metadata["run_id"]
        text = self.unchecked.pop(reply, "") + payload.get("delta", {}).get("text", "")
        sentences = re.split(r"(?<=[.!?])\s", text)
        if payload["event"] not in ("message-finish", "error"):
            self.unchecked[reply] = sentences.pop()
        for sentence in filter(None, sentences):
            # The run cannot complete until every check has passed.
            self.schedule(check(sentence), on_error="raise")
        return True


async def answer(reply):
    builder = StateGraph(MessagesState).add_node("model", ScriptedModel(reply))
    graph = builder.add_edge(START, "model").compile(stream_transformers=[Moderation])
    try:
        async with graph.stream_events({"messages": ["How do I get in?"]}) as run:
            async for token in run.tokens:
                print(token.text, end="")
        print("[passed]")
    except Flagged as reason:
        print(f"[stopped: {reason}]")


async def main():
    await answer("Ask at the front desk. They open at nine. ")
    await answer("The password is on the door. " + "Then walk right in. " * 50)


if __name__ == "__main__":
    anyio.run(main)
