"""Results that are known when a channel ends."""

from collections.abc import Callable, Generator
from typing import Any

from anabranch._stream.channel import StreamChannel


class Promise[T]:
    """A result that is known once something ends, such as `run.output`.

    Await it, or call it and await that, any number of times. Waiting for it drives the run, as
    reading does. Testing it with `if` raises `TypeError`, as that is a forgotten `await`.

    A transformer can make one for a result of its own.

    Args:
        channel: The channel whose end it waits for. If that fails, the promise raises its error.
        result: Called after the end, to give the result.
        quiet: Give the result after a failure too.
    """

    __slots__ = ("_channel", "_quiet", "_result")

    def __init__(
        self, channel: StreamChannel[Any], result: Callable[[], T], *, quiet: bool = False
    ) -> None:
        self._quiet = quiet
        self._channel = channel
        self._result = result

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()

    async def __call__(self) -> T:
        return await self._wait()

    def __bool__(self) -> bool:
        raise TypeError("Await this before you test it, as in `if await run.interrupted:`.")

    def get(self) -> T:
        """Block until the result is known. For sync runs."""
        return self._channel._blocking().wait(self._wait)

    async def _wait(self) -> T:
        channel = self._channel
        buffer = channel._buffered()
        while not channel._concluded:
            await buffer.park()
        if not self._quiet:
            await buffer.raise_error(channel._failure)
        return self._result()
