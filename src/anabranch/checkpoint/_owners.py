"""Who holds a claim, and whether that owner is known to be gone."""

import os
import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

in_use: set[str] = set()
"""The tokens of this process's claims, in any saver."""


class Owner(NamedTuple):
    token: str
    host: str
    pid: int

    @classmethod
    def new(cls) -> Owner:
        return cls(os.urandom(16).hex(), _this_host(), os.getpid())

    def is_gone(self) -> bool:
        """False if there is no telling, which leaves it to the lease."""
        if self.host != _this_host():
            return False
        if self.pid == os.getpid():  # its release may have met a full disk or a locked file
            return self.token not in in_use
        return _has_ended(self.pid)


@cache
def _this_host() -> str:
    """Machines and containers can share a host name and still not see each other's processes."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{platform.node()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return platform.node()


if sys.platform == "win32":
    import _winapi

    _NO_SUCH_PROCESS = 87  # ERROR_INVALID_PARAMETER

    def _has_ended(pid: int) -> bool:
        """`os.kill` is no probe here: signal 0 is Ctrl-C."""
        try:
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        except OSError as error:
            return error.winerror == _NO_SUCH_PROCESS
        try:
            return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_OBJECT_0
        finally:
            _winapi.CloseHandle(handle)

else:

    def _has_ended(pid: int) -> bool:
        with suppress(OSError):  # a zombie still takes signals
            if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z"):
                return True
        try:
            os.kill(pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False
