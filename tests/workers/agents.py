"""What each worker serves. Every step leaves the name of the worker that took it."""

import operator
import os
from itertools import count
from typing import Annotated, TypedDict

import anyio

from anabranch import START, StateGraph, get_stream_writer

WORKER = os.environ["WORKER"]


class State(TypedDict):
    steps: Annotated[list[str], operator.add]


def first(state):
    return {"steps": [f"first on {WORKER}"]}


async def slow(state, config):
    """Counts aloud until the file `gate` is there."""
    gate, write = config["configurable"].get("gate"), get_stream_writer()
    for number in count():
        write(number)
        if gate is None or await anyio.Path(gate).exists():
            return {"steps": [f"slow on {WORKER}"]}
        await anyio.sleep(0.02)


def last(state):
    return {"steps": [f"last on {WORKER}"]}


builder = StateGraph(State).add_node(first).add_node(slow).add_node(last)
graph = (
    builder.add_edge(START, "first").add_edge("first", "slow").add_edge("slow", "last").compile()
)


def app():
    """For hypercorn."""
    from anabranch.checkpoint import PostgresSaver
    from anabranch.server import create_app
    from anabranch.server.redis import RedisLog

    saver = PostgresSaver(os.environ["ANABRANCH_POSTGRES_URL"])
    log = RedisLog(os.environ["ANABRANCH_REDIS_URL"])
    return create_app({"graph": graph}, checkpointer=saver, log=log)
