"""What can be read from a reply's events: its growing JSON, its citations and its files.

Each view is worked out by its reader, from the events that the handle keeps anyway. So it costs a
run nothing until someone reads it, and it can be read any number of times.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from anabranch._protocol.assembler import MessageAssembler
from anabranch._protocol.structured import is_call_of, opens_json, read_partial
from anabranch._stream.reader import Reader

_ENDS = ("message-finish", "error")
_FILES = ("image", "audio", "video", "file")
_EVERY_PIECE = 4096
"""Up to this many characters, JSON is parsed again at each piece."""
_GROWTH = 64
"""After that, only once it has grown by this fraction, which keeps the total time linear."""


class MessageView[T]:
    """An iterator of a reply's `citations`, `files` or `partials()`.

    It starts from the reply's beginning, however late you ask for it. Read it with `async for`, or
    with `for` in a sync run.
    """

    def __init__(self, events: Reader[Any], read: Callable[[Any], Iterable[T]]) -> None:
        self._events = events
        self._read = read
        self._ready: deque[T] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._ready:
            self._ready += self._read(await anext(self._events))
        return self._ready.popleft()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._ready:
            self._ready += self._read(next(self._events))
        return self._ready.popleft()


class _Following:
    """Keeps the blocks of a reply as its events build them."""

    def __init__(self) -> None:
        self._assembler = MessageAssembler("")
        self.blocks = self._assembler.blocks

    def follow(self, payload: Mapping[str, Any]) -> str | None:
        """Take an event. Returns the field that it appended to, if it did."""
        if payload["event"] == "content-block-delta":
            return self._assembler.add(payload["index"], payload["delta"])
        self._assembler.mark(payload)
        return None


class GrowingJson(_Following):
    def __init__(self, tool: str | None) -> None:
        super().__init__()
        self._tool = tool
        self._taken: dict[int, int] = {}
        """By index, how many pieces are in `_text` of each block that holds the JSON."""
        self._spoken: set[int] = set()
        """The text blocks that began with something else."""
        self._text: list[str] = []
        self._size = self._parsed = 0
        self._last: Any = None

    def __call__(self, payload: Mapping[str, Any]) -> Iterator[Any]:
        field = self.follow(payload)
        index = payload.get("index", -1)
        if index in self.blocks and self._holds_json(index, field):
            block = self.blocks[index]
            new = block.pieces[self._taken.get(index, 0) :]
            self._taken[index] = len(block.pieces)
            self._text += new
            self._size += sum(map(len, new))
            if not block.pieces and block.fields.get("type") == "tool_call":  # it came whole
                yield from self._if_new(block.fields.get("args"))
        grown = self._size - self._parsed
        is_due = self._size <= _EVERY_PIECE or grown * _GROWTH >= self._size
        if grown and (is_due or payload["event"] in _ENDS):
            self._text, self._parsed = ["".join(self._text)], self._size
            yield from self._if_new(read_partial(self._text[0]))

    def _holds_json(self, index: int, field: str | None) -> bool:
        block = self.blocks[index]
        if self._tool is not None:
            return index in self._taken or (
                not self._taken and is_call_of(block.fields, self._tool)
            )
        if field != "text" or index in self._spoken:
            return False
        if self._taken or opens_json(block.pieces[-1]):
            return True
        if block.pieces[-1].strip():
            self._spoken.add(index)
        return False

    def _if_new(self, value: Any) -> Iterator[Any]:
        if value is not None and value != self._last:
            self._last = value
            yield value


class Citations:
    def __init__(self) -> None:
        self._counts: dict[int, int] = {}

    def __call__(self, payload: Mapping[str, Any]) -> list[Any]:
        fields = payload.get("content") or payload.get("delta", {}).get("fields", {})
        if not isinstance(notes := fields.get("annotations"), list):
            return []
        # An event that sets a block's annotations repeats those that it had.
        cited = [
            note for note in notes if isinstance(note, dict) and note.get("type") == "citation"
        ]
        seen = self._counts.get(payload["index"], 0)
        self._counts[payload["index"]] = max(seen, len(cited))
        return cited[seen:]


class Files(_Following):
    def __init__(self) -> None:
        super().__init__()
        self._given: dict[int, list[Any]] = {}

    def __call__(self, payload: Mapping[str, Any]) -> Iterator[Any]:
        if self.follow(payload) or (index := payload.get("index", -1)) not in self.blocks:
            return
        block = self.blocks[index]
        if block.fields.get("type") in _FILES:
            file = block.whole()
            source = [file.get(name) for name in ("url", "base64", "file_id", "data")]
            if any(source) and source != self._given.get(index):
                self._given[index] = source
                yield file
