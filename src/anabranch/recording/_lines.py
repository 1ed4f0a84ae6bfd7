"""The numbered lines of a file, read a block at a time."""

from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from io import TextIOBase
from os import PathLike
from typing import IO, NamedTuple

from anyio import to_thread

from anabranch import SourceError


class RecordingError(SourceError):
    """A recording is damaged or cut short. A failure that it recorded is a plain `SourceError`."""


type File = str | PathLike[str] | IO[bytes]

_MAX_LINE_MIB = 128
_BLOCK = 256 * 1024


class Line(NamedTuple):
    number: int
    data: bytes
    ended: bool
    """False for a last line that has no line end."""


class Lines:
    """Take from `ready`, and fill it when it is empty. If it is empty then, the file has ended."""

    def __init__(self, file: File) -> None:
        if isinstance(file, TextIOBase):
            raise TypeError("A recording is read from a path or a binary file: open it with 'rb'.")
        self.ready: deque[Line] = deque()
        self._blocks = _blocks(file)

    def fill(self) -> bool:
        if not self.ready:
            self.ready.extend(next(self._blocks, ()))
        return bool(self.ready)

    async def afill(self) -> bool:
        # A pipe may stay silent for ever, and must not hold up a cancellation.
        return bool(self.ready) or await to_thread.run_sync(self.fill, abandon_on_cancel=True)

    def close(self) -> None:
        """Dropping the generator closes its file, once no abandoned read is left in it."""
        self._blocks = iter(())


def _blocks(file: File) -> Iterator[list[Line]]:
    with open(file, "rb") if isinstance(file, str | PathLike) else nullcontext(file) as stream:
        read = getattr(stream, "read1", stream.read)  # `read1` gives what a pipe has so far
        number, rest = 1, bytearray()
        while block := read(_BLOCK):
            first, *others = block.split(b"\n")
            rest += first
            if len(rest) > _MAX_LINE_MIB << 20:
                raise RecordingError(f"Line {number} of the recording is over {_MAX_LINE_MIB} MiB.")
            if others:
                whole, rest = [bytes(rest), *others[:-1]], bytearray(others[-1])
                if lines := _numbered(whole, number, ended=True):
                    yield lines
                number += len(whole)
    yield _numbered([bytes(rest)], number, ended=False)


def _numbered(lines: list[bytes], first: int, *, ended: bool) -> list[Line]:
    numbered = enumerate(lines, first)
    return [Line(n, data, ended) for n, data in numbered if data.strip(b" \t\r\xef\xbb\xbf")]
