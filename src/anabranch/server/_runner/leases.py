"""Tells a client that has vanished from one that will reconnect, on whichever worker.

While a leased run lasts, its client renews the lease, which changes a record in the saver. The
run's worker cancels the run if that record stays the same for `max_absence` seconds.
"""

from secrets import token_hex

from anyio import sleep

from anabranch.checkpoint import Record, Saver
from anabranch.server._errors import logger
from anabranch.server._runner.threads import changing

_PREFIX = "lease/"


class Leases:
    def __init__(self, saver: Saver, max_absence: float) -> None:
        self.renew_every = max_absence / 4
        self._saver = saver
        self._max_absence = max_absence

    async def renew(self, run_id: str) -> None:
        async with changing(self._saver, _PREFIX + run_id) as claim:
            await claim.append(Record("", token_hex(8), base=True))

    async def wait_for_expiry(self, run_id: str) -> None:
        seen = None
        while True:
            await sleep(self._max_absence)
            try:
                records = await self._saver.read(_PREFIX + run_id)
            except Exception:  # then its client could not have renewed it either
                logger.exception("A run's lease could not be read")
                seen = ""
                continue
            if (mark := records[-1].body if records else None) == seen:
                return
            seen = mark

    async def delete(self, run_id: str) -> None:
        await self._saver.adelete_thread(_PREFIX + run_id)
