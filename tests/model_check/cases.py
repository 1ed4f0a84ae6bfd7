"""What Hypothesis generates: plain data."""

from typing import NamedTuple

from hypothesis import strategies as st

from anabranch import Limits


class Node(NamedTuple):
    plain: bool
    actions: list
    """("send" | "write" | "say" | "turns", count), ("call", steps) or ("fail", None)."""


class Case(NamedTuple):
    steps: list
    """Each is a list of nodes that run in parallel."""
    transformers: list
    limits: Limits
    program: list
    leave: str


def graphs(depth):
    counted = st.tuples(
        st.sampled_from(["send", "send", "write", "say", "turns"]), st.sampled_from([1, 2, 5, 40])
    )
    kinds = [counted] * 8 + ([st.tuples(st.just("call"), graphs(depth - 1))] * 3 if depth else [])
    action = st.sampled_from([*kinds * 2, st.just(("fail", None))]).flatmap(lambda kind: kind)
    node = st.builds(Node, st.sampled_from([False] * 4 + [True]), st.lists(action, max_size=3))
    return st.lists(
        st.lists(node, min_size=1, max_size=3), min_size=1, max_size=3 if depth == 2 else 2
    )


PROJECTIONS = ["custom", "custom", "values", "tokens", "messages", "subgraphs", "lifecycle"]
which = st.integers(0, 5)

operations = st.one_of(
    st.tuples(st.just("open"), st.sampled_from(PROJECTIONS), st.integers(1, 3)),
    st.tuples(st.just("interleave")),
    st.tuples(st.sampled_from(["take", "time_out"]), which, st.sampled_from([1, 2, 6])),
    st.tuples(st.sampled_from(["take", "time_out"]), which, st.sampled_from([1, 2, 6])),
    st.tuples(st.sampled_from(["drain", "drain_aside", "close"]), which),
    st.tuples(st.just("stall"), st.sampled_from([3, 60])),
)

transformers = st.tuples(
    st.sampled_from(["watch", "await", "schedule", "hold_back"]),
    st.sampled_from([None] * 9 + ["process", "finalize", "scheduled"]),
    st.integers(0, 20),
)

limits = st.builds(
    Limits,
    read_ahead=st.sampled_from([1, 4, 1024]),
    max_backlog=st.sampled_from([2, 16, 100_000]),
    stall_timeout=st.just(0.005),
    keep=st.sampled_from([3, 30, 10_000, 10_000]),
)

cases = st.builds(
    Case,
    graphs(2),
    st.lists(transformers, max_size=2),
    limits,
    st.lists(operations, max_size=10),
    st.sampled_from(["output", "output", "output", "break", "linger", "abort", "raise", "cancel"]),
)
