"""A run that is on the server already, whichever client began it."""

from collections.abc import Sequence
from typing import Any

from anabranch import (
    ExternalGraph,
    Limits,
    PartFeeder,
    Run,
    RunContext,
    SyncRun,
    TransformerFactory,
)
from anabranch._wire.states import Held
from anabranch.client._errors import decoding
from anabranch.client._following import Follower
from anabranch.client._http import Server, segment


class RemoteRun:
    """A run on a server, as `RemoteGraph.join` finds it."""

    id: str
    """The run's id."""
    live: bool
    """Whether it was running, or waiting for its thread, when it was found."""

    def __init__(self, server: Server, thread: str, about: Any) -> None:
        with decoding():
            self.id = about["run_id"]
            self.live = bool(about["is_live"])
            self._path = f"{thread}/runs/{segment(self.id)}"
            started_at = round(float(about["created_at"]) * 1000)
            self._graph = _Joined(name=str(about["graph"]), started_at=started_at)
        self._server = server
        self._thread = thread

    def stream_events(
        self,
        *,
        transformers: Sequence[TransformerFactory] | None = None,
        limits: Limits | None = None,
    ) -> RunContext[Run[Any], SyncRun[Any]]:
        """Read the run from its start, with the server's times. Leaving the block does not stop it.

        It takes `transformers` and `limits`, and is entered, as `Graph.stream_events` is.
        """
        place = self._server, self._thread, self.id
        return self._graph.stream_events(place, transformers=transformers, limits=limits)

    async def acancel(self) -> None:
        """Stop the run for all its clients, and wait until it has ended."""
        await self._server.call("POST", f"{self._path}/cancel")

    def cancel(self) -> None:
        """`acancel`, for sync code."""
        _Joined.run_sync(self.acancel)

    def __repr__(self) -> str:
        return f"<RemoteRun {self.id} at {self._server}>"


class _Joined(ExternalGraph[Any]):
    """Its input says where the run is."""

    async def produce(self, input: Any, config: Any, feeder: PartFeeder) -> None:
        server, thread, run_id = input
        async with server.session() as session:
            await Follower(session, thread, feeder, Held(), timed=True).join(run_id)
