"""A streaming response that owns its run, so that no endpoint yields inside a task group."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from anabranch import InvalidUpdateError, Run, RunContext, ThreadBusy
from anabranch.server._formats.encoder import Encoder, Ending
from anabranch.server._http.errors import is_outage, refuse, unavailable
from anabranch.server._http.sse import HEARTBEAT, EventResponse, EventStream
from anabranch.server._log.interface import BUSY
from anabranch.server._streaming.pump import Pump

# How a reducer turns an input down. Its own words could show private state.
_MISFITS = (ValueError, TypeError, KeyError, AttributeError)


class RunResponse(EventResponse):
    """Streams `graph.stream_events(...)`, not yet entered. If the client leaves, the run stops."""

    def __init__(
        self,
        run: RunContext[Run[Any], Any],
        encoder: Encoder,
        *,
        headers: Mapping[str, str] | None = None,
        heartbeat: float = HEARTBEAT,
    ) -> None:
        if not isinstance(run, RunContext):
            raise TypeError(
                "RunResponse takes `graph.stream_events(...)`, not yet entered, "
                f"and not {type(run).__name__}."
            )
        if not isinstance(encoder, Encoder):
            raise TypeError(f"RunResponse takes an instance of an Encoder, not {encoder!r}.")
        super().__init__({**encoder.headers, **(headers or {})}, heartbeat)
        self._pump = Pump(run, encoder)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(self, receive, send)
        await stream.serve(partial(self._produce, stream), self._on_leaving)
        if not stream.started and not stream.left:
            await refuse(self._refusal())(scope, receive, send)
        if self.background is not None:
            await self.background()

    def _on_leaving(self) -> None:
        self._pump.abort()

    async def _produce(self, stream: EventStream) -> None:
        self._pump.on_abort = stream.stop_holding_back
        await self._pump.run(stream.write, partial(self._finish, stream))

    async def _finish(self, stream: EventStream, ending: Ending, frames: list[str]) -> None:
        if self._refused(stream):
            stream.closed = True  # so that no heartbeat starts it
        else:
            stream.put(frames, last=True)

    def _refused(self, stream: EventStream) -> bool:
        return self._pump.refusal is not None and not stream.started

    def _refusal(self) -> HTTPException:
        error = self._pump.refusal
        if isinstance(error, ThreadBusy):
            return HTTPException(409, BUSY)
        if isinstance(error, InvalidUpdateError):
            return HTTPException(422, str(error))
        if self._pump.graph_failed and type(error) in _MISFITS:
            return HTTPException(422, "The input does not fit the graph's state.")
        if is_outage(error):
            return unavailable()
        return HTTPException(500, "The run could not start. See the server's log.")
