"""A thread's states, a few at a time. LangGraph reads all that it is asked for at once."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from sys import maxsize
from typing import Any, Self

from anabranch.integrations.langgraph._loop import call

_PAGE = 2
"""Small, as each state is decoded whole, and a saver may do that on the event loop."""


class History(AsyncIterator[Any]):
    """`read` gives up to so many of the states before a config, newest first."""

    def __init__(
        self, read: Callable[[Any, int], Awaitable[list[Any]]], before: Any, limit: int | None
    ) -> None:
        self._read = read
        self._before = before
        self._unread = maxsize if limit is None else limit
        self._page: list[Any] = []

    async def begun(self) -> Self:
        """With its next page read, so that a bad config fails at once."""
        if not self._page and (size := min(_PAGE, self._unread)) > 0:
            self._page = (await call(partial(self._read, self._before, size)))[::-1]
            self._unread = self._unread - size if len(self._page) == size else 0
            self._before = self._page[0].config if self._page else None
        return self

    async def __anext__(self) -> Any:
        if not (await self.begun())._page:
            raise StopAsyncIteration
        return self._page.pop()
