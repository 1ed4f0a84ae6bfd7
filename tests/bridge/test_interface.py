"""What `Graph` promises, asked of both engines in the same words."""

import operator
from typing import Annotated, TypedDict

import pytest
from langgraph import graph as lg
from langgraph import types

import anabranch as ab
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations import as_graph
from anabranch.integrations.langgraph import from_langgraph

THREAD = {"configurable": {"thread_id": "1"}}


class State(TypedDict):
    log: Annotated[list, operator.add]


def one_node(library, node):
    return library.StateGraph(State).add_node("n", node).add_edge(library.START, "n").compile()


@pytest.fixture(params=[(ab, ab.interrupt), (lg, types.interrupt)], ids=["native", "bridged"])
def graph(request):
    library, ask = request.param
    return as_graph(one_node(library, lambda state: {"log": [ask("sure?")]}))


def test_it_describes_itself(graph):
    assert isinstance(graph, ab.Graph)
    assert (graph.input_keys, graph.output_keys, graph.storage) == (("log",), ("log",), "none")
    assert graph.with_checkpointer(InMemorySaver()).storage == "memory"
    assert "-->" in graph.draw_mermaid()
    assert as_graph(State) is None


def test_a_thread_is_read_updated_and_deleted(graph, tmp_path):
    with graph.with_database(str(tmp_path / "db")) as stored:
        assert stored.storage == "lasting"
        [question] = stored.invoke({"log": ["in"]}, THREAD)["__interrupt__"]
    with graph.with_database(str(tmp_path / "db")) as stored:
        assert stored.get_state(THREAD).interrupts == (question,)
        stored.invoke(ab.Command(resume="yes"), THREAD)
        stored.update_state(THREAD, {"log": ["more"]})
        logs = [state.values["log"] for state in stored.get_state_history(THREAD, limit=2)]
        assert logs == [["in", "yes", "more"], ["in", "yes"]]
        stored.delete_thread("1")
        assert stored.get_state(THREAD).values == {}


async def test_a_run_without_threads_pauses_and_leaves_nothing(graph):
    stored = graph.with_checkpointer(InMemorySaver())
    assert "__interrupt__" in await stored.without_threads().ainvoke({"log": []}, THREAD)
    assert (await stored.aget_state(THREAD)).created_at is None
    with pytest.raises(ab.CheckpointError, match="no threads"):
        await graph.adelete_thread("1")


async def test_the_bridges_transformers_run_everywhere_but_do_not_filter_invoke():
    seen = []

    class Watch(ab.StreamTransformer):
        def init(self):
            return {}

        def process(self, event):
            seen.append(event["method"])
            return True

    theirs = one_node(lg, lambda state: {"log": ["secret"]})
    graph = from_langgraph(theirs, [ab.redact("secret"), Watch])
    assert await graph.ainvoke({"log": []}) == {"log": ["secret"]}
    assert "values" in seen
    async with graph.stream({"log": []}) as chunks:
        [chunk] = [chunk async for chunk in chunks]
    assert "secret" not in str(chunk["n"])
