"""Follows one run on a server, over as many connections as it takes.

Joining is safe to repeat, as each frame has a number. Starting is not. So a request to start is
sent again only if the server says that it did nothing. If its answer is lost, the client looks for
the run by its id, which it knows beforehand.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from random import uniform
from secrets import token_urlsafe

from anyio import Event, create_task_group, current_time, move_on_after, sleep

from anabranch import AnabranchError, PartFeeder, ThreadBusy
from anabranch._wire.naming import RENEW_EVERY, run_id_of
from anabranch._wire.states import Held
from anabranch.client._errors import Refused, RunFailed, Unreachable, decoding, run_failed
from anabranch.client._http import NotSent, Session, Unavailable, chunks_of, expect, segment
from anabranch.client._reading import PartReader

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_TO_APPEAR = 3.0
"""Seconds to look for a run that a worker may yet accept, or take over."""
_TO_STOP = 5.0
"""Seconds to wait for a cancelled run to end. If the request is lost, its lease ends it."""
_EVENTS_GONE = "Events of this run are lost: its server has crashed, or its log has let them go."
_PASSING = (408, 429, 500, 502, 503, 504)


class Follower:
    def __init__(
        self, session: Session, thread: str, feeder: PartFeeder, held: Held, *, timed: bool = False
    ) -> None:
        """`thread` is its path, or empty."""
        self.reader = PartReader(held, session.server.max_bytes, timed=timed)
        self._session = session
        self._runs = f"{thread}/runs"
        self._feeder = feeder
        self._query = {"modes": sorted(feeder.modes), "held": held.offer}
        self._run = ""
        """Its path, once it may exist."""
        self._accepted = Event()
        self._renew_every = inf
        self._patience = _Patience()

    async def own(self, body: Callable[[str], str]) -> None:
        """Start a run with `body(key)`, and read it to its end. Leaving early cancels it."""
        failure = None
        try:
            async with create_task_group() as group:
                group.start_soon(self._keep_renewing)
                try:
                    await self._start(body)
                    await self._read_on()
                except Exception as error:  # which comes out as it is, in no group
                    failure = error
                group.cancel_scope.cancel()
        finally:
            if self._run and not self.reader.has_seen_the_end:
                with move_on_after(_TO_STOP, shield=True):
                    failed = await self._cancel(patiently=failure is None)
                    if failed is not None and failure is None:
                        raise failed  # as a local run does, for a failure that no reader saw
        if failure is not None:
            raise failure

    async def join(self, run_id: str) -> None:
        """Read another's run from its start. Leaving early leaves it running."""
        self._run = f"{self._runs}/{segment(run_id)}"
        self._accepted.set()
        await self._read_on()

    async def _start(self, body: Callable[[str], str]) -> None:
        while True:
            request = body(key := token_urlsafe(32))
            self._run = f"{self._runs}/{run_id_of(key)}"
            try:
                return await self._read("POST", f"{self._runs}/stream", request, {})
            except NotSent, ThreadBusy:
                self._run = ""
                raise
            except Unreachable:
                return
            except Refused as error:
                if error.status > 500 and not isinstance(error, Unavailable):
                    return  # a proxy's, which may have passed the request on
                self._run = ""
                within = self._session.server.reconnect_for
                if not (isinstance(error, Unavailable) and await self._patience.pause(within)):
                    raise

    async def _read_on(self) -> None:
        server, reader = self._session.server, self.reader
        while reader.ending is None:
            within = server.reconnect_for
            try:
                cursor = {"last-event-id": str(reader.cursor)}
                await self._read("GET", f"{self._run}/stream", None, cursor)
                problem: Exception = Unreachable("The stream stopped before the run's end.")
            except Unreachable as error:
                problem = error
            except Refused as error:
                if error.status == 410:
                    raise Unreachable(f"{_EVENTS_GONE} {error}") from None
                if error.status == 404:
                    within = min(within, _TO_APPEAR)
                elif error.status not in _PASSING:
                    raise
                problem = error
            if reader.ending is None and not await self._patience.pause(within):
                raise Unreachable(self._giving_up(problem)) from problem
        for part in reader.last_parts():
            self._feeder.feed(part)

    def _giving_up(self, problem: Exception) -> str:
        if self._accepted.is_set():
            return f"The run's stream broke, and could not be joined again. {problem}"
        return (
            "The request to start a run got no answer, and the run cannot be found. It was not "
            f"sent again, in case it has taken effect. {problem}"
        )

    async def _read(
        self, method: str, path: str, body: str | None, headers: Mapping[str, str]
    ) -> None:
        reader, feed, ready = self.reader, self._feeder.feed, self._feeder.ready
        reader.reconnect()
        async with self._session.open(method, path, body, self._query, headers) as response:
            expect(response, "text/event-stream")
            with decoding():
                self._renew_every = max(0.1, float(response.headers.get(RENEW_EVERY, inf)))
            self._accepted.set()
            async with chunks_of(response) as chunks:
                async for chunk in chunks:
                    if reader.ending is not None:
                        break
                    cursor = reader.cursor
                    for part in reader.read(chunk):
                        if feed(part):
                            await ready()
                    if reader.cursor > cursor or reader.is_between_frames:  # as after a heartbeat
                        self._patience.reset()

    async def _keep_renewing(self) -> None:
        await self._accepted.wait()
        while True:
            await sleep(self._renew_every)
            with move_on_after(self._renew_every), suppress(AnabranchError):
                await self._session.call("POST", f"{self._run}/renew")

    async def _cancel(self, *, patiently: bool) -> RunFailed | None:
        """Gives the run's failure, if it has ended in one.

        A stop can overtake the request that starts the run, or meet a worker that is leaving.
        """
        patience = _Patience()
        with suppress(AnabranchError):
            while True:
                try:
                    failed = await self._session.call("POST", f"{self._run}/cancel")
                except Refused as error:
                    early = error.status == 404 and not self._accepted.is_set()
                    passing = early or error.status in _PASSING
                    if not (patiently and passing and await patience.pause(1)):
                        raise
                else:
                    with decoding():
                        return run_failed(failed["error"], failed["message"]) if failed else None
        return None


class _Patience:
    """Ever longer pauses between tries, counted from the first of a row of failures."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None
        self._pause = _FIRST_PAUSE

    async def pause(self, within: float) -> bool:
        """False, at once, if the failures have lasted for `within` seconds."""
        if self._since is None:
            self._since = current_time()
        if (left := self._since + within - current_time()) <= 0:
            return False
        await sleep(min(left, uniform(self._pause / 2, self._pause)))  # not all clients at once
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return True
