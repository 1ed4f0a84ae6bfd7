"""A streaming response that owns its run, so that no endpoint yields inside a task group."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from anabranch import InvalidUpdateError, Run, RunContext, ThreadBusy
from anabranch.server._errors import Refused, is_outage
from anabranch.server._formats.encoder import Encoder, Ending
from anabranch.server._http.errors import as_http, refuse, unavailable
from anabranch.server._http.sse import HEARTBEAT, EventResponse, EventStream
from anabranch.server._log.interface import BUSY
from anabranch.server._runner.pump import Pump


class RunResponse(EventResponse):
    """A Starlette or FastAPI response that runs a graph, and streams it as server-sent events.

    If the client leaves, the run is cancelled. If it is slow, the run waits.

    ```python
    return RunResponse(graph.stream_events({"messages": [question]}), AiSdkEncoder())
    ```

    Args:
        run: What `graph.stream_events(...)` returns, not yet entered.
        encoder: A new `Encoder`, which chooses the wire format.
        headers: More HTTP headers for the response.
        heartbeat: Seconds between the comment lines that keep a silent stream open.

    Raises:
        TypeError: The run has been entered already, or the encoder is not an `Encoder`.
    """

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
        stream, pump = EventStream(self, receive, send), self._pump

        async def finish(ending: Ending) -> None:
            put_last(stream, pump.last_frames(ending), refused=pump.refusal is not None)

        pump.on_abort = stream.stop_holding_back
        await stream.serve(partial(pump.run, stream.write, finish), pump.abort)
        if not stream.started and not stream.left:
            await refuse(http_error(pump.refusal))(scope, receive, send)
        if self.background is not None:
            await self.background()


def put_last(stream: EventStream, frames: list[str], *, refused: bool) -> None:
    if refused and not stream.started:
        stream.closed = True  # so that no heartbeat starts it
    else:
        stream.put(frames, last=True)


def http_error(refusal: BaseException | None) -> HTTPException:
    """For a run that failed before the graph took its input."""
    if isinstance(refusal, Refused):
        return as_http(refusal)
    if isinstance(refusal, ThreadBusy):
        return HTTPException(409, BUSY)
    if isinstance(refusal, InvalidUpdateError):
        return HTTPException(422, str(refusal))
    if is_outage(refusal):
        return unavailable()
    return HTTPException(500, "The run could not start. See the server's log.")
