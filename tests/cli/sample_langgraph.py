"""LangGraph targets for the command's tests."""

from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from anabranch.integrations.langgraph import from_langgraph


class State(TypedDict, total=False):
    said: list


def confirm(state):
    return {"said": [interrupt("Go ahead?")]}


builder = StateGraph(State).add_node(confirm).add_edge(START, "confirm")
compiled = builder.compile()
bridged = from_langgraph(compiled)
