"""The interface of a store. It keeps text, and knows nothing of graphs or of state."""

from abc import ABC, abstractmethod
from collections.abc import Set
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from anyio.from_thread import start_blocking_portal

from anabranch._protocol.errors import ThreadBusy
from anabranch.checkpoint._catalog import Catalog, Listing

ITEM = "#"
"""Starts the path of a record that holds one item, such as a message, for steps to refer to."""


class Record(NamedTuple):
    """One entry in the log of a thread."""

    path: str
    """`""` for the graph's own steps. Work within a step is at `"|a"`, `"|a|b"` and so on.

    A saver that defines `read_items` also gets paths that start with `"#"`.
    """
    body: str
    """The record's text. A saver stores it as it is."""
    base: bool = False
    """Whether it stands alone, so that earlier records at its path are only history."""


class ListedRecord(Record):
    """A record that is the whole of its thread, and that enters the thread in the catalog.

    A saver with a catalog stores the `listing` in the same transaction, and drops the thread's
    earlier records. Any other saver treats it as a plain `Record`.
    """

    listing: Listing
    """What the catalog is to know of the thread."""

    @classmethod
    def of(cls, body: str, listing: Listing) -> ListedRecord:
        """Make a base record at the path `""`, with this listing."""
        record = cls("", body, base=True)
        record.listing = listing
        return record


class Claim(Protocol):
    """The right to write to one thread, as `Saver.claim` gives it."""

    async def append(self, record: Record, *, prune: bool = False) -> None:
        """Store `record` durably. Cancellation does not interrupt this.

        With `prune`, also delete, in the same transaction, every record whose path starts with
        `record.path + "|"`. Raises `ThreadBusy` if the claim has been lost. Several tasks may
        call this at once.
        """


class Saver(ABC):
    """The base class of a checkpointer. It keeps a log of `Record`s for each thread.

    One saver serves any number of graphs, event loops and Python threads at once. To write your
    own, define `claim`, `read`, `alist_threads` and `adelete_thread`, and test it with
    `check_saver`. The other `read_` methods have defaults that call `read`.
    """

    @property
    def catalog(self) -> Catalog | None:
        """The index by which a server finds threads, or None if it keeps none."""
        return None

    @abstractmethod
    def claim(self, thread_id: str) -> AbstractAsyncContextManager[Claim]:
        """Hold a thread for a block. Entering raises `ThreadBusy` if someone else holds it."""

    @abstractmethod
    async def read(self, thread_id: str, *, history: bool = False) -> list[Record]:
        """The records of a thread, oldest first.

        Without `history`, leave out those at path `""` that come before its last base.
        """

    async def read_latest(self, thread_id: str, steps: int) -> list[Record]:
        """Like `read`, but of the records at path `""`, only the last `steps` are needed.

        Define it so that a turn reads one record, and not the whole state again.
        """
        return await self.read(thread_id)

    async def read_page(
        self, thread_id: str, before: int | None, limit: int
    ) -> list[tuple[int, Record]]:
        """The last `limit` or more records at path `""`, oldest first, each with its position.

        Positions are any numbers that grow along the log. With `before`, give only records at
        lower ones. Define it so that old history is not read all at once.
        """
        steps = [record for record in await self.read(thread_id, history=True) if not record.path]
        return [*enumerate(steps)][:before]

    async def read_items(self, thread_id: str, paths: Set[str]) -> list[Record]:
        """The records at those of `paths` that the thread has, in any order.

        Define it so that each message or other large item is stored once. It then comes as a
        record whose path starts with `"#"`, just before the step that refers to it. For these:

        - keep only the first at each path;
        - `append` may put off storing one until the next record at path `""`, and no longer;
        - `read` gives them only with `history`, and `read_latest` never.
        """
        records = await self.read(thread_id, history=True)
        return [record for record in records if record.path in paths]

    @abstractmethod
    async def alist_threads(self, *, after: str | None = None, limit: int = 100) -> list[str]:
        """List the ids of the threads that have records, in sorted order.

        Args:
            after: Give only ids that sort after this. For the next page, pass the last id.
            limit: The most ids to give.
        """

    @abstractmethod
    async def adelete_thread(self, thread_id: str) -> None:
        """Delete every record of a thread. Raises `ThreadBusy` while someone holds it."""

    def delete_thread(self, thread_id: str) -> None:
        """`adelete_thread`, for sync code."""
        with start_blocking_portal() as portal:  # this thread may have a loop, as in a notebook
            portal.call(self.adelete_thread, thread_id)


def keeps_items(saver: Saver) -> bool:
    return type(saver).read_items is not Saver.read_items


def thread_busy(thread_id: str) -> ThreadBusy:
    return ThreadBusy(f"Thread {thread_id!r} is in use by another run. Wait for it, or stop it.")


def claim_lost(thread_id: str) -> ThreadBusy:
    return ThreadBusy(
        f"This run no longer holds thread {thread_id!r}, so it cannot write to it: "
        "its claim has ended, or it expired and another run took the thread over."
    )


def check_limit(limit: int) -> None:
    if limit < 0:
        raise ValueError(f"limit must be 0 or more, not {limit!r}.")
