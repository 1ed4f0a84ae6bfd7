"""Ways to damage valid data, and the search that tries them under caps on time and memory.

Seeded and quick. Set ANABRANCH_FUZZ_SECONDS to search afresh, for that long in each test.
"""

import os
import time
import tracemalloc
from functools import reduce

import anyio
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SECONDS = float(os.environ.get("ANABRANCH_FUZZ_SECONDS", 0))
TIME_CAP = pytest.mark.timeout(SECONDS + 60)
MEMORY_CAP = 32 << 20


def nested(depth, key=None):
    return reduce(lambda inner, _: [inner] if key is None else {key: inner}, range(depth), 0)


ODD_VALUES = {
    **{repr(value): value for value in (None, True, 0, -1, 7, 1.5, "", "x", "\ud800", "\x1b[2J")},
    **{repr(value): value for value in ([], {}, [[]], [None], ["x"], [{}], {"x": 1}, {"x": {}})},
    "2**63": 2**63,
    "10**400": 10**400,
    "1e308": 1e308,
    "NaN": float("nan"),
    "infinity": float("inf"),
    "long text": "long " * 5000,
    "long list": [0] * 2000,
    "deep list": nested(150),
    "deep dict": nested(150, "x"),
}
"""By name, so that a failing case is short to print."""

_place = st.randoms(use_true_random=True).map(lambda random: random.randrange(1 << 20))
_NEW_KEYS = ("usage", "content", "delta", "fields", "id", "type", "error", "result", "interrupts")
_KINDS = ("replace",) * 9 + ("drop", "repeat", "swap", "delete", "graft") * 3 + _NEW_KEYS


def edits(odd=ODD_VALUES):
    """Each is (kind, which item, where in it, name of an odd value)."""
    edit = st.tuples(st.sampled_from(_KINDS), _place, _place, st.sampled_from(list(odd)))
    return st.lists(edit, min_size=1, max_size=3)


def edited(items, edits, odd=ODD_VALUES):
    """A changed copy of a list of dicts and lists."""
    items = list(items)
    for kind, which, where, name in edits:
        if not items:
            break
        at, other = which % len(items), where % len(items)
        if kind == "drop":
            del items[at]
        elif kind == "repeat":
            items.insert(other, items[at])
        elif kind == "swap":
            items[at], items[other] = items[other], items[at]
        else:
            value = _pick(_places(items[other]), which)[1] if kind == "graft" else odd[name]
            items[at] = _changed(items[at], _pick(_places(items[at]), where)[0], kind, value)
    return items


def _changed(node, path, kind, value):
    if not path:
        return {**node, kind: value} if kind in _NEW_KEYS and isinstance(node, dict) else value
    copy = dict(node) if isinstance(node, dict) else list(node)
    if kind == "delete" and len(path) == 1:
        del copy[path[0]]
    else:
        copy[path[0]] = _changed(node[path[0]], path[1:], kind, value)
    return type(node)(copy)


def _places(node, path=()):
    yield path, node
    if type(node) in (dict, list, tuple) and len(path) < 8 and len(node) < 100:
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from _places(node[key], (*path, key))


def _pick(choices, number):
    choices = list(choices)
    return choices[number % len(choices)]


_INSERTS = {
    **{repr(text): text for text in (b"\n", b"\0", b"\xff", b'"', b"\\", b"}", b"-", b"9", b"e9")},
    "digits": b"9" * 5000,
    "brackets": b"[" * 100_000,
    "text": b"x" * 100_000,
}
byte_edits = st.lists(
    st.tuples(st.sampled_from(["flip", "flip", "flip", "cut", "zero", "skip", *_INSERTS]), _place),
    min_size=1,
    max_size=3,
)


def corrupted(data, edits):
    data = bytearray(data)
    for kind, where in edits:
        at = where % (len(data) or 1)
        span = slice(at, at + 1 + where % 37)
        if kind == "flip" and data:
            data[at] ^= 1 << where % 7
        elif kind == "cut":
            del data[at:]
        elif kind == "zero":
            data[span] = bytes(len(data[span]))
        elif kind == "skip":
            del data[span]
        else:
            data[at:at] = _INSERTS.get(kind, b"")
    return bytes(data)


def search(check, *strategies, cases):
    """Await `check` with each drawn case, on one backend or the other."""
    tried = 0

    @settings(
        max_examples=cases,
        derandomize=not SECONDS,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.tuples(*strategies), st.sampled_from(["asyncio", "trio"]))
    def attempt(case, backend):
        nonlocal tried
        tried += 1
        tracemalloc.start()
        try:
            anyio.run(check, *case, backend=backend)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < MEMORY_CAP

    deadline = time.monotonic() + SECONDS
    attempt()
    while time.monotonic() < deadline:
        attempt()
    print(f"{check.__name__}: {tried} cases")
