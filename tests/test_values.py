from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from anabranch import Message
from anabranch.values import Scale, Walker, weigh

Pair = namedtuple("Pair", "left right")
BIG = 100_000


@dataclass(frozen=True, slots=True)
class Note:
    text: object


class Model(BaseModel, extra="allow", frozen=True):
    text: str = ""


class Renaming(Walker):
    def scalar(self, value):
        return self.edit("new") if value == "old" else value


HOLDERS = pytest.mark.parametrize(
    "make",
    [
        lambda s: [({"a": {s}},)],
        lambda s: frozendict(a=frozenset({s})),
        lambda s: OrderedDict(a=deque([s])),
        lambda s: defaultdict(list, a=s),
        lambda s: Pair(1, s),
        lambda s: Note(SimpleNamespace(_text=[s])),
        lambda s: Model(text=s),
        lambda s: Model(undeclared=s),
        lambda s: Message("ai", tool_calls=[{"id": "c", "name": "f", "args": {"a": s}}]),
    ],
)


@HOLDERS
def test_an_edit_gives_a_copy_of_the_same_type(make):
    value, other = make("old"), make("other")
    first, second, untouched = Renaming().walk([value, value, other])
    assert first == second == make("new") and type(first) is type(value)
    assert value == make("old") and untouched is other


def test_an_edit_shows_in_each_holder_of_a_shared_part():
    shared = ["old"]
    assert Renaming().walk([Note(shared), Note(shared)]) == [Note(["new"])] * 2


def test_cycles_and_deep_nesting_are_cut():
    cycle = ["old"]
    cycle.append(cycle)
    assert Renaming().walk(cycle) == ["new", "<cycle>"]
    doubling = reduce(lambda inner, _: [inner, inner], range(5000), "old")
    assert reduce(lambda outer, _: outer[1], range(100), Renaming().walk(doubling)) == "<too deep>"
    assert weigh(doubling) < BIG


@HOLDERS
def test_weight_is_found_at_any_depth(make):
    assert BIG < weigh(make("x" * BIG)) < BIG + 3000


def test_a_private_reference_to_an_object_is_not_followed():
    assert weigh(SimpleNamespace(_run=Note("x" * BIG))) < 1000


def test_a_scale_counts_what_is_shared_once():
    shared = [Note("x" * BIG)]
    shared.append(shared)
    scale, first, second = Scale(), {"a": shared}, {"a": list(shared)}
    assert scale.add(first) > BIG and scale.add(second) < 1000
    first["b"] = "added later"
    assert scale.remove(first) < 1000 and scale.remove(second) > BIG
    assert scale.total == 0
