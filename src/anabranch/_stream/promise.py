"""Results that are known when a channel ends."""

from collections.abc import Callable, Generator
from typing import Any

from anabranch._stream.channel import StreamChannel


class Promise[T]:
    """Waits for `channel` to end, then gives `result()` or raises the channel's error.

    It can be awaited any number of times, and waiting counts as demand. A `quiet` one
    gives its result after an error too.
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
        buffer = self._channel._buffered()
        while not buffer.ended:
            await buffer.park()
        if not self._quiet:
            await buffer.raise_error()
        return self._result()


class ReplayChannel[T](StreamChannel[T]):
    """A channel that keeps every item, so that any number of readers can start from the first."""

    _replay = True
    _kept: list[T]

    @property
    def so_far(self) -> list[T]:
        """What has been pushed until now, without waiting, and even after a failure."""
        return self._kept.copy()

    def _keep(self, item: T, build: object = None) -> None:
        self._kept.append(item)

    def _kept_items(self) -> list[T]:
        return self._kept  # the one batch, which readers share and pushes extend
