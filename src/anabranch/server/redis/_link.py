"""The thread that sends operations to Redis. All that are waiting share one round trip."""

import json
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from hashlib import sha1
from importlib.resources import files
from threading import Condition, Thread
from time import monotonic, sleep
from typing import Any

from redis import exceptions

from anabranch.server.redis._address import Address, is_failover
from anabranch.server.redis._errors import LogUnavailable
from anabranch.waking import Signal, send

RETRY_AFTER = 0.05
CLOSED = "The Redis log is closed."
_SCRIPT = files(__package__).joinpath("operations.lua").read_text(encoding="utf-8")
_SHA = sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()
_CALLS_PER_TRIP, _BYTES_PER_TRIP = 512, 4 * 2**20

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def to_bytes(text: str) -> bytes:
    """With hiredis installed, redis-py would refuse a lone surrogate, and so the whole trip."""
    return text.encode("utf-8", "surrogatepass")


@dataclass(slots=True)
class RedisCall:
    operation: tuple[Any, ...]
    """The name of a function in operations.lua, and its arguments."""
    then: Callable[[RedisCall], Iterable[Signal]] | None = None
    """Runs in the link's thread once there is a result or an error. Returns whom to wake."""
    retry: Callable[[], bool] | None = None
    """Whether to try again while Redis is away."""
    size: int = 0
    signal: Signal | None = None
    result: Any = None
    error: str | None = None


class Link:
    """Calls reach Redis in order. `chore` runs every `tick` seconds, and may submit more."""

    def __init__(
        self, address: Address, settings: list[Any], chore: Callable[[], None], tick: float
    ) -> None:
        self._address = address
        self._settings = to_bytes(to_json(settings))
        self._chore = chore
        self._tick = tick
        self._calls: deque[RedisCall] = deque()
        self._changed = Condition()
        self._closed = False
        self._thread: Thread | None = None

    def submit(self, call: RedisCall) -> bool:
        """False if the link is closed."""
        with self._changed:
            if self._closed:
                return False
            if self._thread is None or not self._thread.is_alive():  # as after a fork
                self._thread = Thread(target=self._serve, name="anabranch redis", daemon=True)
                self._thread.start()
            self._calls.append(call)
            self._changed.notify_all()
        return True

    async def ask(self, call: RedisCall) -> Any:
        call.signal = Signal()
        if not self.submit(call):
            raise LogUnavailable(CLOSED)
        await call.signal.event.wait()
        if call.error is not None:
            raise LogUnavailable(call.error)
        return call.result

    def close(self) -> None:
        """Send what was submitted, and disconnect."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None:
            self._thread.join()

    def _serve(self) -> None:
        connection, due = self._address.connection(), monotonic() + self._tick
        while not self._closed or self._calls:
            if monotonic() >= due:
                due = monotonic() + self._tick
                self._chore()
            if calls := self._take(due):
                self._send(connection, calls)
        connection.disconnect()

    def _take(self, until: float) -> list[RedisCall]:
        calls: list[RedisCall] = []
        size = 0
        with self._changed:
            if not self._calls and not self._closed:
                self._changed.wait(until - monotonic())
            while self._calls and len(calls) < _CALLS_PER_TRIP and size < _BYTES_PER_TRIP:
                calls.append(self._calls.popleft())
                size += calls[-1].size
        return calls

    def _send(self, connection: Any, calls: list[RedisCall]) -> None:
        try:
            operations = to_bytes(to_json([call.operation for call in calls]))
            results = self._evaluate(connection, operations)
        except Exception as error:
            connection.disconnect()
            with self._changed:  # or each trip's worth would wait out its own timeout
                calls += self._calls
                self._calls.clear()
            self._retry_or_fail(calls, self._address.explain(error))
            return
        answered, refused, refusal = [], [], ""
        for call, result in zip(calls, results, strict=True):
            if isinstance(result, dict):
                connection.disconnect()  # after a failover, the address leads to another server
                if is_failover(result["error"]):
                    refused.append(call)
                    refusal = self._address.explain(result["error"])
                    continue
                call.error = self._address.explain(result["error"])
            else:
                call.result = result
            answered.append(call)
        _settle(answered)
        if refused:
            self._retry_or_fail(refused, refusal)

    def _evaluate(self, connection: Any, operations: bytes) -> Any:
        try:
            return self._call(connection, "EVALSHA", _SHA, operations)
        except exceptions.NoScriptError, exceptions.ConnectionError:  # as after any restart
            return self._call(connection, "EVAL", _SCRIPT, operations)

    def _call(self, connection: Any, command: str, script: str, operations: bytes) -> Any:
        connection.connect()
        connection.send_command(command, script, 0, self._settings, operations)
        return json.loads(connection.read_response())

    def _retry_or_fail(self, calls: list[RedisCall], error: str) -> None:
        again, failed = [], []
        for call in calls:
            if call.retry is not None and call.retry() and not self._closed:
                again.append(call)
            else:
                call.error = error
                failed.append(call)
        with self._changed:
            self._calls.extendleft(reversed(again))
        _settle(failed)
        sleep(RETRY_AFTER)


def _settle(calls: list[RedisCall]) -> None:
    signals: list[Signal] = []
    for call in calls:
        if call.then is not None:
            signals += call.then(call)
        if call.signal is not None:
            signals.append(call.signal)
    send(signals)
