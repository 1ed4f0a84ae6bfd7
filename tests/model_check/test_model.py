"""Seeded and quick. Set ANABRANCH_MODEL_SECONDS to search afresh, for that long on each loop."""

import asyncio
import os
import time

import anyio
import pytest
import trio
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from anabranch import Limits
from model_check.cases import Case, Node, cases
from model_check.promises import check
from model_check.session import Async, FromThreads

SECONDS = float(os.environ.get("ANABRANCH_MODEL_SECONDS", 0))

ENDS_AS_THE_RUN_STOPS = Case(
    [[Node(False, []), Node(False, [("call", [[Node(True, [])]])])]], [], Limits(), [], "linger"
)
FAILS_AS_AN_OUTER_SCOPE_CANCELS = Case(
    [[Node(False, []), Node(False, [])], [Node(True, [("send", 1), ("write", 1), ("send", 5)])]],
    [("hold_back", None, 8), ("watch", "process", 17)],
    Limits(read_ahead=4),
    [("open", "custom", 3), ("take", 3, 6)],
    "cancel",
)
EDITS_WHAT_IS_STILL_ON_ITS_WAY = Case(
    [[Node(False, [])]],
    [("await", None, 0), ("hold_back", None, 0)],
    Limits(read_ahead=1),
    [("open", "values", 1), ("take", 0, 2)],
    "output",
)


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


LOOPS = {
    "asyncio": ("asyncio", {}, Async),
    "uvloop": ("asyncio", {"use_uvloop": True}, Async),
    "eager": ("asyncio", {"loop_factory": eager_loop}, Async),
    "trio": ("trio", {}, Async),
    "sync": ("asyncio", {}, FromThreads),
}


@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.parametrize("loop", LOOPS)
def test_the_promises_hold(loop, monkeypatch):
    if loop == "uvloop":
        pytest.importorskip("uvloop")
    backend, options, way = LOOPS[loop]
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    played = 0

    @settings(
        max_examples=40 if loop == "sync" else 120,
        derandomize=not SECONDS,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases, st.integers(0, 255))
    @example(ENDS_AS_THE_RUN_STOPS, 0)
    @example(FAILS_AS_AN_OUTER_SCOPE_CANCELS, 0)
    @example(EDITS_WHAT_IS_STILL_ON_ITS_WAY, 0)
    def search(case, schedule):
        nonlocal played
        played += 1
        trio._core._run._r.seed(schedule)
        anyio.run(check, case, way, backend=backend, backend_options=options)

    deadline = time.monotonic() + SECONDS
    search()
    while time.monotonic() < deadline:
        search()
    print(f"{loop}: {played} cases")
