"""Small graphs and readers that many tests share."""

import operator
from itertools import pairwise
from typing import Annotated, TypedDict

from anabranch import START, StateGraph


class State(TypedDict, total=False):
    n: int
    log: Annotated[list, operator.add]


def chain(schema=State, /, **nodes):
    """A builder whose nodes run one after another."""
    builder = StateGraph(schema)
    for name, node in nodes.items():
        builder.add_node(name, node)
    for source, target in pairwise([START, *nodes]):
        builder.add_edge(source, target)
    return builder


def parallel(schema=State, /, **nodes):
    """A builder whose nodes all run in the first step."""
    builder = StateGraph(schema)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder


async def collect(stream):
    return [item async for item in stream]
