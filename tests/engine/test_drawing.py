import re
from typing import Literal

import pytest
from support import State, chain, parallel

from anabranch import END, START, Command, InvalidGraphError, StateGraph


def idle(state):
    return None


def edges(graph):
    """Each edge, with labels in place of ids."""
    chart = graph.draw_mermaid()
    shape = r' ?[\[({]+"(.*)"[\])}]+'
    labels = dict(re.findall(rf"(n\d+){shape}", chart))
    lines = [re.sub(shape, "", line).strip() for line in chart.splitlines() if "->" in line]
    return {re.sub(r"n\d+", lambda found: labels[found[0]], line) for line in lines}


def test_joins_and_ends():
    builder = parallel(a=idle, b=idle).add_node("c", idle).add_edge(["a", "b"], "c")
    assert edges(builder.add_edge("a", END).compile()) == {
        *("START --> a", "START --> b", "a --> all", "b --> all"),
        *("all --> c", "a --> END", "c --> END"),
    }


def by_hint(state) -> list[Literal["b", "__end__"]]:
    return ["b"]


def commands(state) -> Command[Literal["b"]] | None:
    return None


@pytest.mark.parametrize(
    ("node", "router", "expected"),
    [
        ({}, (idle, {True: "b", "no": END}), {'a -.->|"True"| b', 'a -.->|"no"| END'}),
        ({}, (idle, ["b"]), {"a -.-> b"}),
        ({}, (by_hint,), {"a -.-> b", "a -.-> END"}),
        ({}, (idle,), {"a -.-> ?"}),
        ({"action": commands}, None, {"a -.-> b"}),
        ({"destinations": ["b"]}, None, {"a -.-> b"}),
        ({"destinations": {END: "done"}}, None, {'a -.->|"done"| END'}),
    ],
)
def test_choices_are_dotted(node, router, expected):
    builder = StateGraph(State).add_node("a", **{"action": idle, **node}).add_node("b", idle)
    if router:
        builder.add_conditional_edges("a", *router)
    assert edges(builder.add_edge(START, "a").compile()) == {"START --> a", "b --> END", *expected}


@pytest.mark.parametrize("destinations", [["nowhere"], "a", [1]])
def test_destinations_are_checked(destinations):
    with pytest.raises(InvalidGraphError, match=r"nowhere|destinations"):
        chain(a=idle).add_node("b", idle, destinations=destinations).compile()


def test_subgraphs_nest_and_breakpoints_show():
    inner = chain(a=idle).compile(interrupt_before=["a"])
    chart = chain(a=chain(b=inner).compile()).compile(interrupt_after=["a"]).draw_mermaid()
    assert re.search(
        r'subgraph n1 \["a \(pauses after\)"\].*subgraph.*a<br>\(pauses b', chart, re.S
    )
    declared = re.findall(r"(n\d+) ?[\[(]", chart)
    assert len(declared) == len(set(declared)) == 9


@pytest.mark.parametrize("name", ["end", '"] --> x', "<b>#1;", "`__a__`", "%%{é}", "direction LR"])
def test_a_name_stays_text(name):
    label = re.search(r'n1\["(.*)"\]', chain(**{name: idle}).compile().draw_mermaid())[1]
    assert re.fullmatch(r"(#\d+;|[^\W_]| )+", label)
    assert "direction " not in label
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == name
