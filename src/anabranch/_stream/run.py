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
    """The part of a run's interface that needs no transformer."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def extensions(self) -> Mapping[str, Any]:
        """Every transformer's projections, by key."""
        return MappingProxyType(self._scope.extensions)

    @property
    def output(self) -> Promise[StateT]:
        """The final state. Raises the run's error, or `RunAborted` after an early exit."""
        return Promise(self._scope.ended, self._scope.output)

    @property
    def output_keys(self) -> tuple[str, ...] | None:
        """The keys of the state that `output` keeps. None if the source does not say: then all."""
        keys = self._scope.info.output_keys
        return None if keys is None else tuple(keys)

    @property
    def interrupted(self) -> Promise[bool]:
        return Promise(self._scope.ended, lambda: self.status == "interrupted")

    @property
    def interrupts(self) -> Promise[list[Any]]:
        return Promise(self._scope.ended, lambda: list(self._scope.interrupts.values()))

    @property
    def usage(self) -> UsagePromise:
        """The tokens of every model call here and below, hidden ones included."""
        return UsagePromise(self._scope)

    @property
    def status(self) -> Status:
        """`started`, until the end."""
        return self._scope.status

    @property
    def error(self) -> str | None:
        """The text of the error, once `status` is `failed`."""
        return self._scope.error_text

    @property
    def path(self) -> Namespace:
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
        """The tool call that started this subgraph, if one did."""
        return self._scope.info.cause

    def __aiter__(self) -> Reader[ProtocolEvent]:
        return aiter(self._scope.raw_log)

    def map[T](self, function: Callable[[ProtocolEvent], T]) -> Reader[T]:
        """Open the raw log as a reader of `function(event)`, which is called as each is emitted."""
        flow = self._scope.flow
        return flow.on_loop(mapped, flow, self._scope.raw_log, function)

    def interleave(self, *names: NameT | Projection[Any]) -> Reader[tuple[str, Any]]:
        """Open several projections as one reader of `(name, item)`, in arrival order.

        Give each by its name, or as itself, as in `run.messages`, which a type checker can check.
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
        """Stop the whole run now. Awaiting the result is optional, and waits until it has.

        Readers get the items that wait for them, then `RunAborted`. With `discard`, they get
        it at their next read, even if the run had completed.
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
