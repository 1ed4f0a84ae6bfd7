"""Projections: the reading side, and `StreamChannel`, which adds the writing side.

What a push does depends on who has come for the items:

    keeping     nobody yet                 it is kept for a late reader, within `Limits`
    lapsed      nobody, for too long       it is dropped, and opening raises `OpenedTooLate`
    opened      readers                    it goes to their streams (`buffer.py`)
    diverted    `interleave` or `map`      it goes to them (`derived.py`)

A channel ends in two steps, which are nearly always taken at once. `_conclude` settles its result:
pushes stop, and promises give their value or raise. `_finish` tells iterators. They come apart when
a reply or subgraph fails, and it is not yet known whether the run will (`setbacks.py`).
"""

from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from threading import local
from typing import Any, Protocol

from anyio.abc import ObjectReceiveStream
from anyio.streams.memory import MemoryObjectStreamStatistics

from anabranch._protocol.errors import OpenedTooLate
from anabranch._protocol.events import ProtocolEvent
from anabranch._stream.budget import Account
from anabranch._stream.buffer import Buffer
from anabranch._stream.flow import Blocking, Flow
from anabranch._stream.reader import Reader

type _OnEnd = Callable[[BaseException | None], None]

_ARRIVALS = count()
"""Orders the items that unopened projections keep, for `interleave`."""


class Owner(Protocol):
    def adopt(self, channel: StreamChannel[Any]) -> object: ...


current_owner: ContextVar[Owner | None] = ContextVar("anabranch_channel_owner", default=None)
"""The transformer whose task this is. A channel made in the task belongs to it."""


class _Turn:
    """The same for a plain hook, which cannot suspend, and so needs no costly context variable."""

    def __init__(self) -> None:
        self.owner: Owner | None = None


class _PerThread(local):
    def __init__(self) -> None:
        self.turn = _Turn()


this_thread = _PerThread()


class Projection[T](ObjectReceiveStream[T]):
    """One stream of a run, such as `run.tokens`. Read it with `async for`, or `for` if sync.

    A projection is opened once: by iterating it, by `aiter()` or `iter()`, or by any method here.
    Only naming it does not open it. For several readers, use `tee`.

    Until it is opened it keeps its items, within the run's `Limits`. Opening it after it has let
    them go raises `OpenedTooLate`, and opening it twice raises `RuntimeError`.
    """

    _replay = False
    _own_reader: Reader[Any] | None = None
    _opened = False
    _lapsed: str | None = None

    _label: str
    _flow: Flow | None
    _buffer: Buffer | None
    _account: Account | None
    _sync_refusal: str | None
    _kept: list[T]
    _arrivals: list[int]
    _keeping: bool
    _concluded: bool
    _finished: bool
    _failure: BaseException | None
    """What its promises raise."""
    _error: BaseException | None
    """What its iterators raise."""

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
        """Open `n` independent readers. Each gets every item, then the end or the error.

        ```python
        for_screen, for_log = run.tokens.tee(2)
        ```
        """
        if not isinstance(n, int) or n < 1:
            raise ValueError(f"tee() takes a number of readers, 1 or more, not {n!r}.")
        return self._bound_flow().on_loop(self._open, n)

    atee = tee
    """LangGraph's name for `tee`."""

    def batches(self) -> Reader[list[T]]:
        """Open it as a reader of lists, each with all the items that are ready."""
        return self.__aiter__().batches()

    async def receive(self) -> T:
        """Take the next item, as `Reader.receive` does."""
        return await self._reader().receive()

    def receive_nowait(self) -> T:
        """Take an item if one is ready, as `Reader.receive_nowait` does."""
        return self._reader().receive_nowait()

    def statistics(self) -> MemoryObjectStreamStatistics:
        """What `Reader.statistics` gives."""
        return self._reader().statistics()

    def _reader(self) -> Reader[T]:
        if self._own_reader is None:
            self._own_reader = self.__aiter__()
        return self._own_reader

    async def aclose(self) -> None:
        """Give up reading. It drops what it holds, and keeps nothing more."""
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
        cursors = self._buffered().open(n, self._kept)
        if not self._replay:
            self._mark_opened()
        return tuple([Reader(cursor, self._blocking) for cursor in cursors])

    def _mark_opened(self) -> None:
        self._opened = True
        self._let_go()

    def _lapse(self, limit: str) -> None:
        self._lapsed = limit
        self._let_go()

    def _let_go(self) -> None:
        self._keeping = False
        self._kept.clear()
        self._arrivals.clear()
        if self._account is not None:
            self._bound_flow().budget.close(self._account)
            self._account = None

    def _check_unopened(self) -> None:
        if self._lapsed:
            raise OpenedTooLate(
                f"Nobody had opened {self._label} when {self._lapsed}, so it let its "
                "items go. Open it before you read anything else, with `reader = aiter(...)` "
                "(`iter` in sync code), or keep more, with "
                "`limits=Limits(keep=..., keep_bytes=...)`."
            )
        if self._opened:
            raise RuntimeError(
                f"A projection has one reader, and {self._label} is already open. "
                "For more, call `.tee(n)` on it first and read the branches."
            )

    def _buffered(self) -> Buffer:
        if self._buffer is None:
            self._buffer = Buffer(self._bound_flow(), replay=self._replay)
            if self._finished:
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
    """A projection that a transformer pushes items to.

    A channel belongs to the transformer that made it, in any hook or scheduled task, and ends when
    that transformer's graph does. So you can push handles that hold channels of their own.

    Args:
        name: With a name, each push also enters the raw log, under the transformer's namespace. Its
            method is `custom:<name>`, or the bare name if the transformer sets `_native`.
        size_of: Estimates an item's bytes, for `Limits.keep_bytes`. By default each item that is
            kept for a late reader is weighed at every depth.
    """

    _owed: int
    """Bytes that are kept, and not yet charged to the budget."""
    _siblings: dict[StreamChannel[Any], None] | None

    def __init__(
        self, name: str | None = None, *, size_of: Callable[[T], int] | None = None
    ) -> None:
        self.name, self._label = name, "this projection"
        self._size_of = size_of
        self._flow = self._buffer = self._account = self._siblings = self._sync_refusal = None
        self._to_log: Callable[[Any], None] | None = None
        self._keeping, self._owed = True, 0
        self._concluded = self._finished = False
        self._diverted: tuple[Callable[[Any], None], _OnEnd] | None = None
        self._kept, self._arrivals = [], []
        if (owner := this_thread.turn.owner or current_owner.get()) is not None:
            owner.adopt(self)

    @property
    def wanted(self) -> bool:
        """False once no reader can get further items, so that making them can be skipped."""
        if self._keeping:
            return True
        buffer = self._buffer
        listening = self._diverted is not None or (buffer is not None and bool(buffer.cursors))
        return listening and not self._concluded

    def push(self, item: T) -> None:
        """Add an item. This never waits: it is the graph that slows down for readers.

        Raises:
            RuntimeError: The channel has ended.
        """
        if self._keeping:
            self._kept.append(item)
            if not self._replay and (flow := self._flow) is not None:
                self._charge(item, flow)
        elif self._concluded:
            raise RuntimeError(f"Cannot push to {self._label}: it has ended.")
        elif self._diverted is not None:
            self._diverted[0](item)
        buffer = self._buffer
        if buffer is not None and buffer.cursors:
            batch = buffer.batch
            batch.append(item)
            if buffer.parked:
                buffer.wake()
            if len(batch) >= buffer.flow.batch_size:
                buffer.seal()
        if self._to_log is not None:
            self._to_log(item)

    def count(self, value: Any = None, *, size: int = 0) -> None:
        """Tell `Limits.keep_bytes` that an item has grown since it was pushed, as a handle does.

        Args:
            value: What it now holds too. This is weighed.
            size: More bytes, by your own estimate.
        """
        if self._keeping and self._flow is not None:
            self._owe(self._flow, size, value)

    def close(self) -> None:
        """End the channel. Readers still get what was pushed."""
        self._end(None)

    def fail(self, err: BaseException) -> None:
        """End the channel. Readers get what was pushed, then `err`."""
        self._end(err)

    def _charge(self, item: T, flow: Flow) -> None:
        """Count an item that has just been kept."""
        self._arrivals.append(next(_ARRIVALS))
        if len(self._kept) > flow.limits.keep:
            self._lapse(f"it passed {flow.limits.keep} items")
        elif self._size_of is None:
            self._owe(flow, 0, item)
        else:
            self._owed += self._size_of(item)
            if self._owed > flow.budget.tab:
                self._owe(flow, 0, None)

    def _charge_all(self) -> None:
        """Count what was pushed before the channel belonged to a run."""
        if not self._replay:
            self._arrivals = [next(_ARRIVALS) for _ in self._kept]
            self.count(self._kept.copy())

    def _owe(self, flow: Flow, size: int, value: Any) -> None:
        if value is not None and (small := flow.budget.size_if_small(value)):
            size, value = size + small, None
        size += self._owed
        if value is None and size <= flow.budget.tab:
            self._owed = size
        else:
            self._account, self._owed = self._account or flow.budget.open(self), 0
            flow.budget.charge(self._account, size, value)

    def _divert(self, push: Callable[[T], None], end: _OnEnd) -> None:
        """Send further items and the end to these, in place of a reader."""
        self._mark_opened()
        self._diverted = push, end
        if self._finished:
            end(self._error)

    def _end(self, error: BaseException | None) -> None:
        if self._conclude(error):
            self._finish(error)

    def _conclude(self, failure: BaseException | None) -> bool:
        """False if it had ended already."""
        if self._concluded:
            return False
        self._concluded, self._keeping = True, False
        self._failure = failure
        self._to_log = None
        if self._siblings is not None:
            del self._siblings[self]
        if self._buffer is not None:
            self._buffer.wake()
        return True

    def _finish(self, error: BaseException | None) -> None:
        self._finished, self._error = True, error
        if self._buffer is not None:
            self._buffer.end(error)
        if self._diverted is not None:
            self._diverted[1](error)


class ReplayChannel[T](StreamChannel[T]):
    """A channel that keeps every item, so that any number of readers can start from the first.

    `Limits` do not apply to it, so use it for something that ends, such as one reply.
    """

    _replay = True

    @property
    def so_far(self) -> list[T]:
        """What has been pushed until now, without waiting, and even after a failure."""
        return self._kept.copy()


_ENVELOPE, _PAYLOAD = 400, 300
"""The bytes of an event without its data, and of the data of a token or a lifecycle event."""


class RawLog(StreamChannel[ProtocolEvent]):
    """Every event of a scope and of those below it."""

    def _charge(self, item: ProtocolEvent, flow: Flow) -> None:
        if len(self._kept) > flow.keep_events:
            self._lapse(f"it passed {flow.keep_events} items")
            return
        # The commonest events are not worth weighing.
        method, data = item["method"], item["params"]["data"]
        size = _PAYLOAD if method == "lifecycle" else 0
        if method == "messages":
            try:  # noqa: SIM105
                size = _PAYLOAD + len(data[0]["delta"]["text"])
            except LookupError, TypeError:
                pass  # no token
        self._owe(flow, _ENVELOPE + size, None if size else data)
