"""Targets for the command's tests."""

from __future__ import annotations

import operator
import os
import threading
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

import anyio
from sample_sibling import GREETING

from anabranch import START, StateGraph, get_stream_writer, interrupt, redact, stream_message

print("noise on import")


@dataclass
class Order:
    amount: int


class State(TypedDict, total=False):
    name: str
    held: Any
    said: Annotated[list, operator.add]


def build(*nodes):
    builder = StateGraph(State)
    for node in nodes:
        builder.add_node(node).add_edge(START, node.__name__)
    return builder


async def greet(state, config):
    print("noise from print")
    os.write(1, b"noise from a child\n")
    async with stream_message() as reply:
        await reply.text(config["configurable"].get("greeting", GREETING))
        await reply.text(f" {state.get('name', 'nobody')}")
    return {"said": [reply.message.text]}


def order(state):
    return {"held": Order(40)}


def review(state):
    answer = interrupt("Refund?\x1b[2J")
    return {"said": [answer, isinstance(state["held"], Order)]}


def left(state):
    return {"said": [["left", interrupt("Left?")]]}


def right(state):
    return {"said": [["right", interrupt({"side": "right"})]]}


def explode(state):
    key = "sk-" + "123"
    raise ValueError(f"bad {key} \x1b[2J")


def lose_pipe(state):
    raise BrokenPipeError("the node's own")


def leave(state):
    raise SystemExit(0)


def hold_lock(state):
    return {"held": threading.Lock()}


async def wait(state):
    get_stream_writer()("waiting")
    await anyio.sleep_forever()


async def chatter(state):
    async with stream_message() as reply:
        while True:
            await reply.text("more\n")


builder = build(greet)
hello = builder.compile()
stepped = builder.compile(interrupt_before="*")
approval = build(order).add_node(review).add_edge("order", "review")
both = build(left, right)
failing = build(explode)
redacted = failing.compile(stream_transformers=[redact(r"sk-\w+")])


def fail_by_cause(state):
    raise ValueError("lookup failed") from ExceptionGroup("all", [KeyError("sk-123")])


caused = build(fail_by_cause).compile(stream_transformers=[redact(r"sk-\w+")])
piping, leaving, locking = build(lose_pipe), build(leave), build(hold_lock)
waiting, endless = build(wait), build(chatter)
unwired = StateGraph(State)
