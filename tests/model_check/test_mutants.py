"""Proof that the model can fail: break each promise in turn, and see it caught.

These alone reach into private code, as they must in order to break it.
"""

import anyio
import pytest
from hypothesis import HealthCheck, Phase, given, settings

from anabranch import Limits
from anabranch._engine import state
from anabranch._stream import control
from anabranch._stream.buffer import Buffer, Cursor
from anabranch._stream.channel import StreamChannel
from anabranch._stream.flow import Flow
from anabranch._stream.mux import StreamMux
from anabranch._stream.scope import Scope
from model_check.cases import Case, Node, cases
from model_check.promises import check


def keeps_nothing(patch):
    patch(
        StreamChannel,
        "_charge",
        lambda self, item, flow: self._kept.clear() or self._arrivals.clear(),
    )


def never_cuts_off(patch):
    patch(Cursor, "close", lambda self, refusal=None, real=Cursor.close: refusal or real(self))


def ignores_demand(patch):
    patch(Flow, "ready", lambda self: self.checkpoint())


def leaves_without_joining(patch):
    async def leave(self, raised=None):
        self._control.abort()
        self._flow.group._tasks, tasks = set(), self._flow.group._tasks
        self._flow.group.cancel_scope.__exit__(None, None, None)
        self._flow.group._tasks = tasks

    patch(StreamMux, "_leave", leave)


def skips_an_item_on_cancel(patch):
    async def park(self, real=Buffer.park):
        try:
            await real(self)
        except anyio.get_cancelled_exc_class():
            for cursor in self.cursors:
                cursor.index += 1
            raise

    patch(Buffer, "park", park)


def calls_a_cancelled_run_complete(patch):
    def settle(scope, reported, real=Scope._settle):
        outcome = real(scope, reported)
        cancelled = outcome.status == "cancelled"
        return outcome._replace(status="completed", error=None) if cancelled else outcome

    patch(Scope, "_settle", settle)


def hides_unseen_failures(patch):
    patch(StreamMux, "_raise_unseen", lambda self, raised: None)


def wraps_a_lone_error(patch):
    patch(control, "as_one", lambda errors: BaseExceptionGroup("wrapped", errors))


def shares_snapshots(patch):
    patch(state, "snapshot", dict)


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("mutate", "promise"),
    [
        (keeps_nothing, "promise 1"),
        (never_cuts_off, "promise 2"),
        (ignores_demand, "promise 3"),
        (skips_an_item_on_cancel, "promise (1 or )?5"),
        (calls_a_cancelled_run_complete, "promise 6"),
        (wraps_a_lone_error, "promise 7"),
        (hides_unseen_failures, "promise 7"),
        (shares_snapshots, "promise 8"),
    ],
)
def test_a_broken_promise_is_caught(mutate, promise, monkeypatch):
    mutate(monkeypatch.setattr)
    monkeypatch.setattr(check, "patience", 0.5 if promise == "promise 2" else check.patience)

    @settings(
        max_examples=3000,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases)
    def search(case):
        # Hypothesis replays a failure, and threads may then run in an order that passes.
        if not caught:
            try:
                anyio.run(check, case)
            except AssertionError as error:
                caught.append(error)
        if caught:
            raise caught[0]

    caught = []
    with pytest.raises(AssertionError, match=promise):
        search()


def test_leaving_without_joining_is_caught(monkeypatch):
    # A search will not do. This mutant breaks later promises too, and which one shows first depends
    # on the modules that are loaded, as Hypothesis draws on their constants.
    leaves_without_joining(monkeypatch.setattr)
    busy = Node(plain=False, actions=[("send", 1), ("turns", 40)])
    case = Case([[busy]], [], Limits(), [("open", "custom", 1), ("take", 0, 1)], "break")
    with pytest.raises(AssertionError, match="promise 4"):
        anyio.run(check, case)
