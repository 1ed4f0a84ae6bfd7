"""Looking at, editing and deleting the threads of a graph that has a checkpointer."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from anabranch._engine.commands import RunConfig, merge_config
from anabranch._engine.execution import Graph
from anabranch._engine.snapshots import StateSnapshot
from anabranch._protocol.errors import CheckpointError
from anabranch._sync.handles import run_sync

if TYPE_CHECKING:
    from anabranch._engine.store import Threads


class _History(AsyncIterator[StateSnapshot]):
    """A class, so that leaving a loop over it early needs no cleaning up."""

    def __init__(self, load: Callable[[], Awaitable[Iterator[StateSnapshot]]]) -> None:
        self._load = load
        self._states: Iterator[StateSnapshot] | None = None

    async def __anext__(self) -> StateSnapshot:
        if self._states is None:
            self._states = await self._load()
        for state in self._states:
            return state
        raise StopAsyncIteration


class ThreadMethods(Graph):
    async def aget_state(self, config: RunConfig) -> StateSnapshot:
        """The thread's latest checkpoint, or the one that `checkpoint_id` names."""
        return await self._stored().state(merge_config(None, config))

    def aget_state_history(
        self, config: RunConfig, *, before: RunConfig | None = None, limit: int | None = None
    ) -> AsyncIterator[StateSnapshot]:
        """The thread's checkpoints, newest first."""
        return _History(lambda: self._history(config, before, limit))

    async def aupdate_state(
        self, config: RunConfig, values: Any, as_node: str | None = None
    ) -> RunConfig:
        """Write `values` through the reducers, as a new checkpoint. Returns its config."""
        return await self._stored().update(merge_config(None, config), values, as_node)

    def get_state(self, config: RunConfig) -> StateSnapshot:
        return run_sync(self.aget_state, config)

    def get_state_history(
        self, config: RunConfig, *, before: RunConfig | None = None, limit: int | None = None
    ) -> Iterator[StateSnapshot]:
        return run_sync(self._history, config, before, limit)

    def update_state(self, config: RunConfig, values: Any, as_node: str | None = None) -> RunConfig:
        return run_sync(self.aupdate_state, config, values, as_node)

    async def _history(
        self, config: RunConfig, before: RunConfig | None, limit: int | None
    ) -> Iterator[StateSnapshot]:
        return islice(await self._stored().history(merge_config(None, config), before), limit)

    def _stored(self) -> Threads:
        if self._threads is None:
            raise CheckpointError("This graph has no threads: give compile() a checkpointer.")
        return self._threads
