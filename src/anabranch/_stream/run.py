"""The run: what a user holds of a scope."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from anabranch._protocol.events import Cause, Namespace, ProtocolEvent, Status
from anabranch._protocol.messages import Usage
from anabranch._stream.channel import Projection, StreamChannel
from anabranch._stream.derived import interleave, mapped
from anabranch._stream.promise import Promise
from anabranch._stream.reader import Reader
from anabranch._stream.scope import Scope


class UsagePromise(Promise[Usage]):
    """Await it for the tokens of a whole run. `so_far` has them at any time."""

    __slots__ = ("_scope",)

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.ended, lambda: deepcopy(scope.usage))
        self._scope = scope

    @property
    def so_far(self) -> Usage:
        """The total of the replies that have ended, without waiting, even after a stop or failure.

        A reply that was cut counts with what its provider had reported by then.
        """
        return self._scope.flow.on_loop(self._result)


class BaseRun[StateT, NameT = Any]:
    """The part of `Run` that needs no transformer: results, status, the raw log and `abort`.

    Derive from it to give `Emitter.subgraph` a handle class of your own.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def extensions(self) -> Mapping[str, Any]:
        """Every transformer's projections, by key."""
        return MappingProxyType(self._scope.extensions)

    @property
    def output(self) -> Promise[StateT]:
        """The final state, or the state at a pause.

        Awaiting it raises the run's error, or `RunAborted` if the run was stopped early.
        """
        return Promise(self._scope.ended, self._scope.output)

    @property
    def output_keys(self) -> tuple[str, ...] | None:
        """The keys of the state that `output` keeps, or None if it keeps whatever there is."""
        keys = self._scope.info.output_keys
        return None if keys is None else tuple(keys)

    @property
    def interrupted(self) -> Promise[bool]:
        """Whether the run ended by pausing."""
        return Promise(self._scope.ended, lambda: self.status == "interrupted")

    @property
    def interrupts(self) -> Promise[list[Any]]:
        """The `Interrupt`s that the run paused with: its questions. Empty if it asked none."""
        return Promise(self._scope.ended, lambda: list(self._scope.interrupts.values()))

    @property
    def usage(self) -> UsagePromise:
        """The total `Usage` of every model call here and below, hidden ones included.

        Await it for the final total. `usage.so_far` totals the replies that have ended. It never
        waits, and works after a stop or a failure. A reply that was cut short counts with what its
        provider had reported.
        """
        return UsagePromise(self._scope)

    @property
    def status(self) -> Status:
        """`started`, and at the end `completed`, `failed`, `interrupted` or `cancelled`."""
        return self._scope.status

    @property
    def error(self) -> str | None:
        """The text of the error, once `status` is `failed`."""
        return self._scope.error_text

    @property
    def path(self) -> Namespace:
        """The namespace: `()` for the root, and one more `node:task_id` for each level down."""
        return self._scope.namespace

    @property
    def graph_name(self) -> str | None:
        """The name given to `compile`. Failing that, a subgraph has the name of its node."""
        return self._scope.info.graph_name

    @property
    def name(self) -> str | None:
        """The name of a subagent. None for any other run."""
        return self._scope.info.agent_name

    @property
    def cause(self) -> Cause | None:
        """`{"type": "toolCall", "tool_call_id": ...}`, if a tool call started this subgraph."""
        return self._scope.info.cause

    def __aiter__(self) -> Reader[ProtocolEvent]:
        """Open the raw log: every event of this graph and of those below it."""
        return aiter(self._scope.raw_log)

    def map[T](self, function: Callable[[ProtocolEvent], T]) -> Reader[T]:
        """Open the raw log as a reader of `function(event)`.

        Use it to copy or encode each event before a node can change the payload.

        Args:
            function: Called on the event loop as each event is emitted. It must not block or emit.
                If it raises, only this reader gets the exception, and the run goes on.
        """
        flow = self._scope.flow
        return flow.on_loop(mapped, flow, self._scope.raw_log, function)

    def interleave(self, *names: NameT | Projection[Any]) -> Reader[tuple[str, Any]]:
        """Open several projections as one reader of `(name, item)`, in the order of arrival.

        ```python
        async for name, item in run.interleave("tokens", "updates"):
            print(name, item)
        ```

        Args:
            *names: Each is a projection's name, or the projection itself, such as `run.tokens`.

        Raises:
            ValueError: One is unknown, or is a `ReplayChannel`.
            RuntimeError: One is already open.
            OpenedTooLate: One has let its items go.
        """
        projections = self._scope.extensions.items()
        channels = {key: value for key, value in projections if isinstance(value, StreamChannel)}
        chosen = {}
        for name in names or [""]:
            key = next((key for key, value in channels.items() if name in (key, value)), None)
            if key is None:
                raise ValueError(
                    f"interleave() takes names of projections, and {name!r} is none of: "
                    f"{', '.join(channels)}."
                )
            chosen[key] = channels[key]
        flow = self._scope.flow
        return flow.on_loop(interleave, flow, chosen)

    def abort(self, *, discard: bool = False) -> Promise[None]:
        """Stop the whole run now, even when called on a subgraph.

        Readers get the items that are waiting for them, and then `RunAborted`.

        Args:
            discard: Drop the waiting items, so that every reader raises at its next read. That
                holds even if the run had completed.

        Returns:
            A promise that you may await, to wait until the run has stopped.
        """
        scope = self._scope
        scope.flow.on_loop(scope.control.abort, discard)
        return Promise(scope.run_ended, lambda: None, quiet=True)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {'|'.join(self.path) or 'root'} {self.status}>"

    if not TYPE_CHECKING:  # so that a misspelt projection fails the type checker

        def __getattr__(self, name):
            if name == "_scope":
                raise AttributeError(name)
            if name in (natives := self._scope.natives):
                return natives[name]
            raise AttributeError(
                f"The run has no projection {name!r}. It has: {', '.join(natives)}. Others come "
                "from `transformers=[...]`, and are in `run.extensions` unless they are native."
            )
