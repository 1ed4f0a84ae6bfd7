"""The durable runs that have not ended, with all that another worker needs to carry one on.

A ticket is in the saver, under `queue/RUN`, and its worker holds the saver's claim on it. So a
ticket that can be claimed has no worker, and a worker that has lost one cannot write to it.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from anabranch import ThreadBusy
from anabranch.checkpoint import Claim, Record, Saver
from anabranch.recording import from_json, to_json
from anabranch.server._log.interface import RunStatus
from anabranch.server._runner.spec import RunSpec
from anabranch.server._runner.threads import keys_under

_PREFIX = "queue/"


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a run has come."""

    spec: RunSpec
    """Its `input` is that of the latest attempt."""
    created_at: float
    started_at: float | None = None
    """When it got its turn on the thread."""
    before: str | None = None
    """While an attempt is under way, the `mark` of the thread as that attempt found it."""
    crashes: int = 0
    logs: int = 1
    """How many event logs it has had."""
    entries: Sequence[str] = ()
    """Its events, at a hand-over from a log that ends with its process."""
    ending: tuple[RunStatus, Sequence[str]] | None = None
    """Its status and its last entries, once it has only those left to log."""


class Ticket:
    def __init__(self, claim: Claim) -> None:
        self._claim = claim

    async def save(self, progress: Progress) -> None:
        body = to_json({**vars(progress), "spec": progress.spec.to_dict()})
        await self._claim.append(Record("", body, base=True))


class Tickets:
    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    @asynccontextmanager
    async def hold(self, run_id: str) -> AsyncIterator[Ticket]:
        """Raises `ThreadBusy` while another worker has it."""
        async with self._saver.claim(_PREFIX + run_id) as claim:
            yield Ticket(claim)

    async def read(self, run_id: str) -> Progress | None:
        if not (records := await self._saver.read(_PREFIX + run_id)):
            return None
        stored: dict[str, Any] = from_json(records[-1].body)
        return replace(Progress(**stored), spec=RunSpec.from_dict(stored["spec"]))

    async def run_ids(self) -> list[str]:
        return [key.removeprefix(_PREFIX) async for key in keys_under(self._saver, _PREFIX)]

    async def delete(self, run_id: str) -> None:
        with suppress(ThreadBusy):  # its new holder finds the run ended, and deletes it
            await self._saver.adelete_thread(_PREFIX + run_id)
