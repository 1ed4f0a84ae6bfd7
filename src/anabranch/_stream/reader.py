"""Readers. They are classes, as an async generator would die of one cancelled read."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self
from weakref import ref

from anyio import EndOfStream
from anyio.abc import ObjectReceiveStream
from anyio.streams.memory import MemoryObjectStreamStatistics

from anabranch._stream.buffer import Cursor, not_the_end
from anabranch._stream.flow import Blocking


class Reader[T](ObjectReceiveStream[T]):
    """An open projection: it gives every item, and then ends or raises the run's error.

    Read it with `async for`, or with `for` in a sync run, where it belongs to one thread at a time.
    It is also an anyio `ObjectReceiveStream`, and a context manager that closes it.

    Cancelling a read loses nothing. A reader that falls far behind and stops reading is cut off
    with `ReaderLagged`: see `Limits`.
    """

    def __init__(self, cursor: Cursor, blocking: Callable[[], Blocking]) -> None:
        self._cursor = cursor
        self._blocking = blocking
        cursor.reader = ref(self)

    async def __anext__(self) -> T:
        cursor = self._cursor
        if cursor.index >= len(cursor.batch) and not await cursor.fill():
            raise StopAsyncIteration
        index = cursor.index
        cursor.index = index + 1
        return cursor.batch[index]  # type: ignore[no-any-return]

    async def receive(self) -> T:
        """Wait for the next item.

        Raises:
            anyio.EndOfStream: There are no more. If the run failed, it raises that error instead.
            anyio.ClosedResourceError: This reader was closed.
        """
        try:
            return await self.__anext__()
        except StopAsyncIteration:
            raise EndOfStream from None
        except EndOfStream as error:
            raise not_the_end(error) from error

    def receive_nowait(self) -> T:
        """Take the next item if it is ready. At the end it raises as `receive` does.

        Raises:
            anyio.WouldBlock: No item is ready. Having asked lets the run take its next step.
        """
        flow = self._cursor.buffer.flow
        item: T = flow.on_loop(self._take_nowait)
        return item if flow.blocking is None else self._for_sync(item)

    def _take_nowait(self) -> Any:
        cursor = self._cursor
        cursor.fill_nowait()
        cursor.index += 1
        return cursor.batch[cursor.index - 1]

    def _for_sync(self, item: T) -> T:
        return self._crossing.wrap(item)  # type: ignore[no-any-return]

    def statistics(self) -> MemoryObjectStreamStatistics:
        """As for a memory object stream. `current_buffer_used` is the items not yet read.

        `tasks_waiting_receive` counts the tasks that wait on any branch of the projection.
        """
        return self._cursor.buffer.flow.on_loop(self._cursor.statistics)

    def batches(self) -> Reader[list[T]]:
        """Read on in lists, each with all that is ready."""
        return _BatchReader(self)

    def close(self) -> None:
        """Give up reading, and drop the items that have not been read. The run goes on."""
        self._cursor.buffer.flow.on_loop(self._cursor.close)

    async def aclose(self) -> None:
        """The same as `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @cached_property
    def _crossing(self) -> Blocking:
        return self._blocking()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        # A thread reads the shared batch in place, and crosses to the loop only for the next.
        blocking, cursor = self._crossing, self._cursor
        while (index := cursor.index) >= len(batch := cursor.batch):
            if not blocking.wait(cursor.fill):
                raise StopIteration
        item = batch[index]  # first: the loop may clear a batch that all have read
        cursor.index = index + 1
        return blocking.wrap(item)  # type: ignore[no-any-return]


class _BatchReader(Reader[list[Any]]):
    def __init__(self, items: Reader[Any]) -> None:
        self._items = items  # the cursor lives as long as this reader of items does
        self._cursor = items._cursor
        self._blocking = items._blocking

    def _take_nowait(self) -> list[Any]:
        cursor = self._cursor
        cursor.fill_nowait()
        items: list[Any] = []
        while not items or cursor.next_batch():
            items += cursor.batch[cursor.index :]
            cursor.index = len(cursor.batch)
        return items

    def _for_sync(self, item: list[Any]) -> list[Any]:
        return list(map(self._crossing.wrap, item))

    async def _take_all(self) -> list[Any]:
        return self._take_nowait() if await self._cursor.fill() else []

    async def __anext__(self) -> list[Any]:
        if items := await self._take_all():
            return items
        raise StopAsyncIteration

    def __next__(self) -> list[Any]:
        if items := self._crossing.wait(self._take_all):
            return self._for_sync(items)
        raise StopIteration
