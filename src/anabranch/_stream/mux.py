"""The mux: owns the task group in which a run's source and all its scheduled work run.

    StreamMux ── Control     how the run stops, and what it failed with
        │           └ Flow   demand, and the budget for what is kept
        └─ Scope ── Stages   one graph, and its transformers
             └─ Scope ...    a subgraph

The source runs in a task of that group, never in a reader's, so cancelling a read cannot cancel
the run.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from math import inf
from types import MappingProxyType, TracebackType
from typing import Any, NamedTuple, Self

from anyio import (
    Event,
    create_task_group,
    current_effective_deadline,
    get_cancelled_exc_class,
)

from anabranch._protocol.errors import as_one
from anabranch._protocol.events import DEFAULT_MODES, ProtocolEvent, as_part
from anabranch._protocol.interrupts import Paused
from anabranch._protocol.sink import Outcome, ScopeInfo, Source
from anabranch._stream.channel import StreamChannel, current_owner
from anabranch._stream.control import Control
from anabranch._stream.flow import Blocking, Flow
from anabranch._stream.limits import Limits, check_limits
from anabranch._stream.parts import PartFeeder, run_producer
from anabranch._stream.promise import Promise
from anabranch._stream.reader import Reader
from anabranch._stream.scope import Scope, Tree
from anabranch._stream.transformer import TransformerFactory, check_factories


class Plan(NamedTuple):
    """All that a run is made from."""

    source: Source
    info: ScopeInfo
    builtins: Collection[TransformerFactory]
    modes: frozenset[str]
    limits: Limits
    full: bool = True
    """False if only the built-ins can be read. Then there is no raw log."""
    discard: Callable[[], Awaitable[None]] | None = None
    """Called in place of the source, if the run stops before its first read."""


class StreamMux:
    """Passes events through transformers, and owns their tasks. Every run has one.

    Enter one yourself to push events by hand. Iterate it for the raw log. Leaving the block before
    `aclose()` or `afail()` aborts it, as it does a run.

    ```python
    async with StreamMux([ValuesTransformer]) as mux:
        await mux.apush(convert_to_protocol_event({"type": "values", "ns": (), "data": 1}))
        await mux.aclose()
        assert [value async for value in mux.extensions["values"]] == [1]
    ```

    Args:
        transformers: Classes or factories. It has only these, so name any built-in that you need.
        limits: How far pushes may get ahead of readers, and how much is kept.
        plan: Internal. A graph's run gives it in place of the other arguments.
    """

    def __init__(
        self,
        transformers: Sequence[TransformerFactory] | None = None,
        limits: Limits | None = None,
        *,
        plan: Plan | None = None,
    ) -> None:
        if plan is None:
            info = ScopeInfo(transformers=check_factories(transformers, "transformers"))
            source = partial(run_producer, self._take_pushes)
            plan = Plan(source, info, (), DEFAULT_MODES, check_limits(limits))
        self._plan = plan
        self._root: Scope | None = None
        self._feeder: PartFeeder | None = None
        self._pause: Paused | None = None

    # The two halves of the user's block, in the user's task

    async def _start(self, blocking: Blocking | None = None) -> Scope:
        if self._root is not None:
            raise RuntimeError("A StreamMux is entered once.")
        plan = self._plan
        self._flow = flow = Flow(plan.limits, create_task_group(), blocking)
        self._control = control = Control(flow)
        tree = Tree(control, plan.builtins, full=plan.full)
        tree.source_time = plan.info.started_at
        await flow.group.__aenter__()
        token = current_owner.set(None)
        try:
            self._root = root = Scope(tree, None, plan.info, plan.modes)
            control.on_stop += root.cancel_work, control.setbacks.settle
            try:
                root.register_all()
            except BaseException as error:
                await self._leave(error)
                raise
            flow.group.create_task(self._drive(root), name="anabranch source")
        finally:
            current_owner.reset(token)
        return root

    async def _leave(self, raised: BaseException | None = None) -> None:
        """Stop what still runs, and join it. `raised` is the block's own exception."""
        control, group = self._control, self._flow.group
        control.abort()
        # No task of the group raises, and the block's own exception stays out of it, so
        # nothing is wrapped. The shield keeps an outer cancellation from replacing an error.
        group.cancel_scope.shield = True
        try:
            await group.__aexit__(None, None, None)
        except get_cancelled_exc_class():
            # On asyncio one can pass the shield, and must not hide a failure. The block's own
            # error outranks only a cancel scope's, which will come again.
            comes_again = current_effective_deadline() == -inf
            outranked = comes_again and raised is not None and control.is_real(raised)
            if control.unseen(raised) is None and not outranked:
                raise

    def _raise_unseen(self, raised: BaseException | None) -> None:
        """After `_leave()`, raise a failure that no reader saw."""
        control = self._control
        if control.failure is None and raised is None and self._pause is not None:
            raise self._pause
        if (failure := control.unseen(raised)) is None:
            return
        parts = failure.exceptions if isinstance(failure, BaseExceptionGroup) else ()
        if raised is None or raised in parts or not control.is_real(raised):
            raise failure
        raise as_one([raised, failure]) from None

    async def _drive(self, root: Scope) -> None:
        flow, plan = self._flow, self._plan
        outcome, started = None, False
        try:
            with self._control.source_scope:
                if not flow.waiting:
                    await flow.ready()
                # Not before the first read, or a sync caller would race it to open its readers.
                flow.running_ahead = flow.limits.run_ahead
                if flow.stop_reason is None:
                    root.announce()
                    started = True
                    outcome = await plan.source(root)
        except get_cancelled_exc_class():
            self._control.abort()  # from outside the block; this task has nothing to wait for
        except Paused as pause:  # a node streams this run, and must pause with it
            self._pause = pause
            outcome = Outcome("interrupted", pause.state, pause)  # its readers unwind too
        except BaseException as error:
            outcome = Outcome("failed", error=error)
        if not started and plan.discard is not None:
            try:
                await plan.discard()
            except Exception as error:
                outcome = Outcome("failed", error=error)
        outcome = outcome or Outcome("cancelled", error=flow.stop_reason)
        if outcome.status == "failed" and outcome.error is not None:
            self._control.record(outcome.error)
        root.close(outcome)

    # Pushing by hand

    async def __aenter__(self) -> Self:
        root = await self._start()
        self._closing = Event()
        self._error: BaseException | None = None
        self._began: StreamChannel[None] = StreamChannel()
        root.adopt(self._began)
        try:
            await Promise(self._began, lambda: None)  # this demand starts the source
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._leave(error)
        self._raise_unseen(error)

    async def _take_pushes(self, feeder: PartFeeder) -> None:
        self._feeder = feeder
        self._began.close()
        try:
            await self._closing.wait()
        finally:
            self._feeder = None
        if self._error is not None:
            raise self._error

    def _entered(self) -> Scope:
        if self._root is None:
            raise RuntimeError("Enter the mux first: `async with StreamMux(...) as mux:`.")
        return self._root

    @property
    def extensions(self) -> Mapping[str, Any]:
        """The transformers' projections, by key."""
        return MappingProxyType(self._entered().extensions)

    def __aiter__(self) -> Reader[ProtocolEvent]:
        return aiter(self._entered().raw_log)

    def push(self, event: ProtocolEvent) -> None:
        """Check an event as `project()` checks a part, and pass it on. This never waits.

        Raises:
            SourceError: The event is malformed.
            RuntimeError: The mux has not been entered, or has been closed.
        """
        if (reason := self._entered().stop_reason) is not None:
            self._flow.errors_seen.append(reason)
            raise reason
        if self._feeder is None or self._closing.is_set():
            raise RuntimeError("Cannot push to a StreamMux that has been closed.")
        self._feeder.feed({**as_part(event), "timestamp": event["params"]["timestamp"]})

    async def apush(self, event: ProtocolEvent) -> None:
        """`push`, then wait for a reader in another task once it is `read_ahead` events ahead."""
        self.push(event)
        await (self._flow.ready() if self._flow.credit <= 0 else self._flow.checkpoint())

    async def aclose(self) -> None:
        """There are no more events. Wait for scheduled work, and end every projection."""
        await self._end(None)

    async def afail(self, err: BaseException) -> None:
        """End every projection with `err`. If no reader gets it, leaving the block raises it."""
        await self._end(err)

    async def _end(self, error: BaseException | None) -> None:
        root = self._entered()
        self._error = self._error or error
        self._closing.set()
        await Promise(root.ended, lambda: None, quiet=True)
