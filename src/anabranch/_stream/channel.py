"""Projections: the reading side, and `StreamChannel`, which adds the writing side."""

from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from typing import Any, Protocol

from anyio.abc import ObjectReceiveStream

from anabranch._protocol.errors import OpenedTooLate
from anabranch._stream.buffer import Buffer, Cursor
from anabranch._stream.flow import Blocking, Flow
from anabranch._stream.reader import Reader
from anabranch._stream.weight import weigh

type Ending = Callable[[BaseException | None], None]

_ARRIVALS = count()
"""Orders the items that unopened projections keep, for `interleave`."""


class Owner(Protocol):
    def adopt(self, channel: StreamChannel[Any]) -> object: ...


current_owner: ContextVar[Owner | None] = ContextVar("anabranch_channel_owner", default=None)
"""The transformer whose code is running. A channel made meanwhile belongs to it."""


class Projection[T](ObjectReceiveStream[T]):
    """One typed stream of a run. It has one reader; `tee` gives more."""

    # Most projections of most runs are never opened, so these start as defaults of the class.
    _replay = False
    _label = "this projection"
    _sync_refusal: str | None = None
    _own_reader: Reader[Any] | None = None
    _opened = False
    _lapsed: str | None = None
    _ended = False
    _error: BaseException | None = None

    _flow: Flow | None
    _buffer: Buffer | None
    _keeping: bool
    _kept: Any
    """For a late reader, in threes: a number from `_ARRIVALS`, then an item and None, or a text
    and what builds its item. No list until the first."""

    @property
    def blocks(self) -> bool:
        """Whether this belongs to a sync run, and so is read with `for`."""
        return self._flow is not None and self._flow.blocking is not None

    def __aiter__(self) -> Reader[T]:
        if self._own_reader is not None:
            reader, self._own_reader = self._own_reader, None
            return reader
        return self.tee(1)[0]

    def __iter__(self) -> Reader[T]:
        self._blocking()
        return self.__aiter__()

    def tee(self, n: int = 2) -> tuple[Reader[T], ...]:
        """Open `n` independent readers. Each gets every item, then the end or the error."""
        if not isinstance(n, int) or n < 1:
            raise ValueError(f"tee() takes a number of readers, 1 or more, not {n!r}.")
        return self._bound_flow().on_loop(self._open, n)

    atee = tee

    def batches(self) -> Reader[list[T]]:
        """Open the reader, to take lists of all that is ready."""
        return self.__aiter__().batches()

    async def receive(self) -> T:
        if self._own_reader is None:
            self._own_reader = self.__aiter__()
        item: T = await self._own_reader.receive()
        return item

    async def aclose(self) -> None:
        """Give up reading, and release all that is held for readers."""
        if not self._opened and not self._lapsed and self._own_reader is None:
            self._own_reader = self.__aiter__()
        if self._own_reader is not None:
            self._own_reader.close()
            if self._replay:
                self._own_reader = None
        if self._buffer is not None:
            for cursor in self._buffer.cursors.copy():
                cursor.close()

    def _open(self, n: int) -> tuple[Reader[T], ...]:
        self._check_unopened()
        buffer = self._buffered()
        buffer.batch = self._kept_items()
        readers: list[Reader[T]] = [Reader(Cursor(buffer), self) for _ in range(n)]
        if not self._replay:
            self._mark_opened()
        return tuple(readers)

    def _mark_opened(self) -> None:
        self._opened, self._keeping = True, False
        self._kept = ()

    def _check_unopened(self) -> None:
        if self._lapsed:
            raise OpenedTooLate(
                f"Nobody had opened {self._label} when it passed {self._lapsed}, so it let its "
                "items go. Open it before you read anything else, with `reader = aiter(...)` "
                "(`iter` in sync code), or keep more, with "
                "`limits=Limits(keep=..., keep_bytes=...)`."
            )
        if self._opened:
            raise RuntimeError(
                f"A projection has one reader, and {self._label} is already open. "
                "For more, call `.tee(n)` on it first and read the branches."
            )

    def _kept_items(self) -> list[Any]:
        pairs = zip(self._kept[1::3], self._kept[2::3], strict=True)
        return [kept if build is None else build(kept) for kept, build in pairs]

    def _buffered(self) -> Buffer:
        if self._buffer is None:
            self._buffer = Buffer(self._bound_flow(), replay=self._replay)
            if self._ended:
                self._buffer.end(self._error)
        return self._buffer

    def _bound_flow(self) -> Flow:
        if self._flow is None:
            raise RuntimeError(
                "This channel belongs to no run. Return it from a transformer's init(), "
                "or make it inside one of that transformer's hooks."
            )
        return self._flow

    def _blocking(self) -> Blocking:
        blocking = self._bound_flow().blocking
        if blocking is None:
            raise TypeError("This run is async: read it with `async for` and `await`.")
        if self._sync_refusal is not None:
            raise RuntimeError(self._sync_refusal)
        return blocking


class StreamChannel[T](Projection[T]):
    """A projection that a transformer pushes to. The mux ends it along with its scope.

    With a `name`, each push also enters the raw log as `custom:<name>`. `size_of` estimates an
    item's bytes, for `Limits.keep_bytes`.
    """

    _siblings: dict[StreamChannel[Any], None] | None = None
    _diverted: tuple[Callable[[Any], None], Ending] | None = None

    def __init__(self, name: str | None = None, *, size_of: Callable[[T], int] = weigh) -> None:
        self.name = name
        self._size_of = size_of
        self._flow = self._buffer = None
        self._to_log: Callable[[Any], None] | None = None
        self._keeping = True
        self._kept = [] if self._replay else ()
        self._kept_bytes = 0
        if (owner := current_owner.get()) is not None:
            owner.adopt(self)

    @property
    def wanted(self) -> bool:
        """False once no reader can get further items, so that making them can be skipped."""
        if self._keeping:
            return True
        buffer = self._buffer
        if buffer is not None and buffer.cursors:
            return True
        return self._diverted is not None and not self._ended

    def push(self, item: T) -> None:
        """Add an item. This never waits: flow control acts on the source."""
        buffer = self._buffer
        if buffer is not None and buffer.cursors:
            batch = buffer.batch
            batch.append(item)
            if buffer.parked:
                buffer.wake()
            if len(batch) >= buffer.batch_size:
                buffer.seal()
        elif self._keeping:
            self._keep(item)
        elif self._ended:
            raise RuntimeError(f"Cannot push to {self._label}: it has ended.")
        elif self._diverted is not None:
            self._diverted[0](item)
        if self._to_log is not None:
            self._to_log(item)

    def push_text(self, text: str, build: Callable[[str], T]) -> None:
        """Add the item `build(text)`. Until somebody opens the channel, only the text is kept."""
        if self._keeping and self._to_log is None and not self._replay:
            self._keep(text, build)
        elif self.wanted or self._to_log is not None:
            self.push(build(text))

    def close(self) -> None:
        """End the channel. Readers still get what was pushed."""
        self._end(None)

    def fail(self, err: BaseException) -> None:
        """End the channel. Readers get what was pushed, then `err`."""
        self._end(err)

    def _divert(self, push: Callable[[T], None], end: Ending) -> None:
        """Send further items and the end to these, in place of a reader."""
        self._mark_opened()
        self._diverted = push, end
        if self._ended:
            end(self._error)

    def _end(self, error: BaseException | None) -> None:
        if self._ended:
            return
        self._ended, self._keeping = True, False
        if error is not None:
            self._error = error
        self._to_log = None
        if self._siblings is not None:
            del self._siblings[self]
        if self._buffer is not None:
            self._buffer.end(error)
        if self._diverted is not None:
            self._diverted[1](error)

    def _keep(self, item: Any, build: object = None) -> None:
        if not (kept := self._kept):
            kept = self._kept = []
        kept += next(_ARRIVALS), item, build
        self._kept_bytes += self._size_of(item) if build is None else len(item)
        if self._flow is not None:
            limits = self._flow.limits
            if (count := len(kept) // 3) > limits.keep or self._kept_bytes > limits.keep_bytes:
                self._lapse(count, limits.keep, limits.keep_bytes)

    def _lapse(self, items: int, most_items: int, most_bytes: int) -> None:
        self._lapsed = f"{most_items} items" if items > most_items else f"{most_bytes} bytes"
        self._keeping = False
        self._kept = ()
