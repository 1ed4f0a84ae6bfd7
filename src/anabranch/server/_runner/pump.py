"""Owns one run: reads its raw log, and hands the encoded frames on in batches."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from anyio import CancelScope, current_time, get_cancelled_exc_class, sleep

from anabranch import (
    ErrorText,
    InvalidUpdateError,
    ProtocolEvent,
    Run,
    RunAborted,
    ThreadBusy,
)
from anabranch.server._errors import Invalid, logger
from anabranch.server._formats.encoder import Encoder, Ending
from anabranch.server._privacy.events import Privacy
from anabranch.server._privacy.tool_errors import FAILURE, without_tool_errors
from anabranch.server._runner.metrics import RunMeter

Write = Callable[[list[str]], Awaitable[None]]
Finish = Callable[[Ending], Awaitable[None]]

# How a reducer turns an input down. Its own words could show private state.
MISFITS = (ValueError, TypeError, KeyError, AttributeError)
_MISFIT = (
    "The input does not fit the graph's state: a reducer or the schema turned a value down. "
    "The details are in the server's log."
)
_FULL_BATCH = 32
_PAUSE, _LONGEST_PAUSE = 0.001, 0.05


class Pump:
    def __init__(
        self,
        context: AbstractAsyncContextManager[Run[Any]],
        encoder: Encoder,
        *,
        show_errors: bool = False,
        meter: RunMeter | None = None,
    ) -> None:
        self._context = context
        self._show_errors = show_errors
        self._encoder = encoder
        self._meter = meter
        self._run: Run[Any] | None = None
        self._aborted = False
        self.unsent: list[str] = []
        self._began = False
        self.on_abort: Callable[[], None] | None = None
        self.refusal: BaseException | None = None
        """A failure from before the graph took its input, which can still refuse the run."""

    def abort(self) -> None:
        self._aborted = True
        if self._run is not None:
            self._run.abort()
            if self.on_abort is not None:
                self.on_abort()

    async def run(self, write: Write, finish: Finish) -> None:
        """`finish` is called once, shielded, after the run has let go of its thread."""
        ending = Ending("cancelled")
        try:
            async with self._context as run:
                self._run = run
                if self._aborted:
                    self.abort()
                ending = await self._read(run, write)
        except get_cancelled_exc_class():
            raise
        except BaseException as error:
            in_graph = self._run is not None and self._run.status == "failed"
            if in_graph or not isinstance(error, RunAborted):
                ending = self._failed(error, in_graph=in_graph)
            if not isinstance(error, Exception):
                raise
        finally:
            self._run = None
            if self._meter is not None:
                self._meter.close()
            with CancelScope(shield=True):
                await finish(ending)

    async def _read(self, run: Run[Any], write: Write) -> Ending:
        shown, encode, meter = Privacy(run.output_keys).event, self._encoder.encode, self._meter

        # At once, before a node can change the payload. And text that waits for a send, unlike
        # an event, costs the garbage collector nothing.
        def encode_now(event: ProtocolEvent) -> None:
            self._began = self._began or event["method"] != "lifecycle"
            self.unsent += encode(shown(event))
            if meter is not None:
                meter.feed(event)

        self.unsent += self._encoder.start()
        batches = run.map(encode_now).batches()
        idle_since = current_time()
        async for encoded in batches:
            if self._began and self.unsent:
                # After a lone event of a slow stream, a pause would gather nothing.
                is_slow = len(encoded) == 1 and current_time() > idle_since + _LONGEST_PAUSE / 2
                frames, self.unsent = self.unsent, []
                try:
                    await write(frames)
                except Exception:  # only the ending may follow frames that were lost
                    batches.close()
                    self.unsent = []
                    raise
                if len(encoded) < _FULL_BATCH and not is_slow:
                    await _let_events_gather()
                idle_since = current_time()
        status: Any = run.status
        output, interrupts = without_tool_errors((await run.output, await run.interrupts))
        return Ending(status, output, interrupts, await run.usage)

    def _failed(self, error: BaseException, *, in_graph: bool) -> Ending:
        """`in_graph`: as against in the encoder or the log."""
        if not self._began:
            misfit = in_graph and type(error) in MISFITS
            self.refusal = Invalid(_MISFIT) if misfit else error
        if not isinstance(error, Invalid) and not isinstance(
            self.refusal, ThreadBusy | InvalidUpdateError
        ):  # the client's to fix
            logger.error("A run failed", exc_info=error)
        message = ErrorText.of(error) if self._show_errors else FAILURE
        return Ending("failed", error=type(error).__name__, message=str(message))

    def last_frames(self, ending: Ending) -> list[str]:
        try:
            return [*self.unsent, *self._encoder.end(ending)]
        except Exception as error:
            logger.exception("An encoder could not end its stream")
            return self.unsent + broken(self._encoder, type(error).__name__, FAILURE)


async def _let_events_gather() -> None:
    """A send costs many events' worth, so pause after one: for longer if the loop is overloaded."""
    due = current_time() + _PAUSE
    await sleep(_PAUSE)
    if (lateness := current_time() - due) > 5 * _PAUSE:
        await sleep(min(4 * lateness, _LONGEST_PAUSE))


def broken(encoder: Encoder, error: str, message: str) -> list[str]:
    try:
        return list(encoder.broken(error, message))
    except Exception:
        logger.exception("An encoder could not report an error")
        return []
