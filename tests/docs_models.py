"""What the models say on each page of the docs that calls a real SDK."""

import json
import os
from contextlib import contextmanager

from model_server import (
    DROP,
    Hold,
    anthropic_reply,
    chat_call,
    chat_chunk,
    chat_reply,
    model_server,
)
from provider_rules import RULES


def says(text):
    first, *rest = text.split()
    return "chat", chat_reply(first, *(f" {word}" for word in rest))


def calls(name, **args):
    start, _, usage = chat_reply()
    call = chat_call(json.dumps(args), f"call_{name}", name)
    return "chat", [start, call, chat_chunk(finish_reason="tool_calls"), usage]


def begins(word, then):
    return "chat", [*chat_reply(word)[:2], then]


TRACKS = [calls("track", order="A17"), says("Order A17 is in Oslo, and arrives on Friday.")]
REFUNDS = [calls("refund", order="A17"), says("I have refunded it.")]

SCRIPTS = {
    "3-models-and-tools.md": TRACKS,
    "4-conversations.md": [
        says("Hello, Ada."),
        says("You are Ada."),
        *REFUNDS,
        begins("Once", then=Hold()),
        says("You are welcome."),
    ],
    "5-growing.md": [calls("ask_courier", question="Where is A17?"), *TRACKS, says("In Oslo.")],
    "6-serving.md": [*REFUNDS, says("Hello, Ada."), says("I do not know.")],
    "fallback.md": [begins("Hel", then=DROP), ("anthropic", anthropic_reply("Hello", " there."))],
    "long-histories.md": [says("Gladly."), says("A1 to A3 are in Oslo."), says("Gladly.")],
}
"""For each page, the API that each request must be valid for, and the reply to it."""


def checked(api, events):
    def reply(body):
        RULES[api](body)
        return events

    return reply


@contextmanager
def models_of(page):
    """Gives an environment that points the SDKs at a mock. The page must use up its script."""
    script, requests = SCRIPTS.get(page.name, []), []
    with model_server(*(checked(*turn) for turn in script), 400, requests=requests) as url:
        yield os.environ | {
            "OPENAI_BASE_URL": url,
            "OPENAI_API_KEY": "unused",
            "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": "unused",
        }
    assert len(requests) == len(script)
