"""Each mistake gets an error that names its cause and says what to do."""

import pytest
from support import State, chain, collect, parallel

from anabranch import (
    END,
    START,
    Command,
    GraphRecursionError,
    InvalidGraphError,
    InvalidUpdateError,
    Send,
    StateGraph,
    TasksTransformer,
)


async def idle(state):
    return None


GRAPH = chain(a=idle).compile()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda b: b.add_edge("a", "ghost"), "leads to 'ghost'.*add_node"),
        (lambda b: b.add_edge("ghost", "a"), "starts at 'ghost'.*add_node"),
        (lambda b: b.add_edge(["a", "ghost"], END), "starts at 'ghost'"),
        (lambda b: b.add_edge("a", START), "leads to '__start__'"),
        (lambda b: b.add_edge(END, "a"), "starts at '__end__'"),
        (lambda b: b.add_edge("a", ["a"]), "one edge for each"),
        (lambda b: b.add_edge([], "a"), "edge to 'a'.*list of names"),
        (lambda b: b.add_conditional_edges("ghost", idle), "starts at 'ghost'"),
        (lambda b: b.add_conditional_edges("a", idle, {1: "ghost"}), "leads to 'ghost'"),
        (lambda b: b.add_conditional_edges("a", "a"), "router of 'a' is a function"),
        (lambda b: b.add_node("a", idle), "already a node 'a'.*new name"),
        (lambda b: b.add_node(END, idle), "'__end__' cannot name a node.*Rename"),
        (lambda b: b.add_node("x:y", idle), "'x:y' cannot name a node"),
        (lambda b: b.add_node(lambda _: None), "no name.*add_node"),
        (lambda b: b.add_node("b", 3), "'b' needs a function"),
        (lambda b: b.add_node("b", chain(a=idle)), r"'b'.*\.compile\(\)"),
        (lambda b: b.add_node("b", idle, retry_policy=3), "retry_policy of 'b'.*RetryPolicy"),
        (lambda _: StateGraph(State).add_node(idle), r"no entry.*add_edge\(START, 'idle'\)"),
        (lambda _: StateGraph(int), "TypedDict, dataclass or pydantic.*int"),
    ],
)
def test_a_bad_graph(mistake, words):
    with pytest.raises(InvalidGraphError, match=words):
        mistake(chain(a=idle)).compile()


def returning(result):
    return chain(a=lambda _: result)


def routing(route, paths=None):
    return chain(a=idle).add_conditional_edges("a", lambda _: route, paths)


@pytest.mark.parametrize(
    ("builder", "kind", "words"),
    [
        (returning("text"), InvalidUpdateError, "'a' returned str.*Return a dict"),
        (returning([]), InvalidUpdateError, "'a' returned list"),
        (returning(Command(update=0)), InvalidUpdateError, "'a' returned int"),
        (returning({"m": 1}), InvalidUpdateError, "'a' returned the key 'm'.*one of: n, log"),
        (returning({"log": 1}), TypeError, "reducer of 'log'.*from 'a'"),
        (returning(Command(goto="ghost")), InvalidGraphError, "Command of 'a' chose 'ghost'"),
        (routing("ghost"), InvalidGraphError, "router of 'a' chose 'ghost'.*Use END"),
        (routing(None), InvalidGraphError, "router of 'a' chose None"),
        (routing(Send("ghost", 1)), InvalidGraphError, "router of 'a' chose 'ghost'"),
        (routing(2, {1: END}), InvalidGraphError, "chose 2.*path map: 1"),
        (routing("a"), GraphRecursionError, "10000 steps.*'a'.*recursion_limit"),
        (
            parallel(a=lambda _: {"n": 1}, b=lambda _: {"n": 2}),
            InvalidUpdateError,
            "'a' and 'b' both wrote 'n'.*reducer",
        ),
    ],
)
async def test_a_bad_run(builder, kind, words):
    graph = builder.compile()
    with pytest.raises(kind, match=words):
        await graph.ainvoke({})
    async with graph.stream_events({}) as run:
        with pytest.raises(kind, match=words):
            await collect(run.values)


@pytest.mark.parametrize("given", ["text", [("n", 1)]])
async def test_a_bad_input(given):
    with pytest.raises(InvalidUpdateError, match="input is a dict with keys from: n, log"):
        await GRAPH.ainvoke(given)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: GRAPH.stream({}, stream_mode="value"), "'value'.*values"),
        (lambda: GRAPH.stream({}, stream_mode=["values", "x"]), "'x'.*updates"),
        (lambda: GRAPH.stream({}, stream_mode=[]), "stream_mode"),
        (lambda: GRAPH.stream({}, stream_mode={"values"}), "stream_mode"),
        (lambda: GRAPH.stream({}, version="v3"), "'v1' or 'v2', not 'v3'"),
        (lambda: GRAPH.stream_events({}, version="v4"), "not 'v4'"),
        (lambda: GRAPH.stream_events({}, stream_mode="values"), "no stream_mode"),
        (lambda: GRAPH.stream_events({}, subgraphs=False), "subgraphs"),
        (lambda: GRAPH.stream_events({}, limits={}), r"Limits\(\.\.\.\)"),
        (lambda: GRAPH.stream_events({}, transformers=[TasksTransformer(())]), "TasksTransformer"),
        (lambda: chain(a=idle).compile(stream_transformers=[TasksTransformer(())]), "class"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


@pytest.mark.parametrize("method", ["stream", "stream_events"])
async def test_a_run_must_be_entered_and_only_once(method):
    context = getattr(GRAPH, method)({})
    with pytest.raises(TypeError, match=rf"`async with graph\.{method}\("):
        await collect(context)
    with pytest.raises(TypeError, match=rf"`async with graph\.{method}\("):
        await context
    with pytest.raises(TypeError, match=rf"`with graph\.{method}\("):
        list(context)
    async with context:
        with pytest.raises(RuntimeError, match="entered once"):
            await context.__aenter__()
