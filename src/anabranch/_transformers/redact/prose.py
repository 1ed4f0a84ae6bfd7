"""Redacts the text blocks of a streaming reply, or its reasoning blocks.

A citation starts a new block in the middle of a sentence, and readers of tokens see no border
there. So the blocks are searched as one text, and each alone too. All that is let go comes in the
order in which it was written, under the index of its own block.

That takes a block to be over once the next begins. If the writer goes back to an earlier one, they
are separate texts after all, and from then on each has a pipe of its own.
"""

from collections import deque
from dataclasses import dataclass, field

from anabranch._transformers.redact.text import HeldText, Rules, Search, TextPipe

type Piece = tuple[int, str]
"""A block's index, and text for it."""


@dataclass(slots=True)
class _Block:
    index: int
    start: int
    end: int
    written: list[str] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)


class Prose:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._held = HeldText(rules)
        self._joined = self._alone = Search(rules)
        self.blocks: dict[int, _Block] = {}
        self.latest: int | None = None
        """The index of the block that was written to last."""
        self._waiting: deque[_Block] = deque()
        """The blocks that have text held back, and the latest."""
        self._apart: dict[int, TextPipe] = {}

    def feed(self, index: int, text: str) -> list[Piece]:
        """Take more text for a block, and give the pieces that are ready."""
        pieces = [] if index == self.latest else self._turn_to(index)
        block = self.blocks[index]
        if self._apart:
            return pieces + self._show(block, self._apart[index].feed(text))
        block.written.append(text)
        block.end += len(text)
        self._held.add(text, self._joined.feed(text))
        if self._alone is self._joined:
            return self._release(self._joined.decided)
        self._held.spans += self._alone.feed(text)
        return self._release(min(self._joined.decided, self._alone.decided))

    def flush(self) -> list[Piece]:
        """All that is held, as no more text will come."""
        if self._apart:
            ends = ((self.blocks[at], pipe.feed("", True)) for at, pipe in self._apart.items())
            return [piece for block, texts in ends for piece in self._show(block, texts)]
        for search in {self._joined, self._alone}:
            self._held.spans += search.rest()
        return self._release(self._held.size)

    def holds(self, index: int) -> bool:
        """Whether text of this block may still be held back."""
        return bool(self._apart) or self.blocks[index].end > self._held.released

    def _turn_to(self, index: int) -> list[Piece]:
        self.latest, size = index, self._held.size
        if index in self.blocks:
            return [] if self._apart else self._separate()
        if self._apart:
            self._apart[index] = TextPipe(self._rules)
        elif self.blocks:
            self._held.spans += self._alone.rest()
            self._alone = Search(self._rules, size)
        self.blocks[index] = block = _Block(index, size, size)
        self._waiting.append(block)
        return []

    def _separate(self) -> list[Piece]:
        pieces: list[Piece] = []
        for index, block in self.blocks.items():
            sent = max(min(self._held.released, block.end) - block.start, 0)
            pipe = self._apart[index] = TextPipe(self._rules, sent)
            pieces += self._show(block, pipe.feed("".join(block.written)))
        return pieces

    def _release(self, stop: int) -> list[Piece]:
        pieces = []
        while stop > self._held.released:
            block = self._waiting[0]
            if text := self._held.release(min(block.end, stop)):
                block.shown.append(text)
                pieces.append((block.index, text))
            if block.end < stop:
                self._waiting.popleft()
        return pieces

    def _show(self, block: _Block, texts: list[str]) -> list[Piece]:
        block.shown += texts
        return [(block.index, text) for text in texts]
