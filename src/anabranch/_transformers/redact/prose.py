"""Redacts the text blocks of a streaming reply, or its reasoning blocks.

A citation starts a new block in the middle of a sentence, and readers of tokens see no border
there. A writer may also go back to an earlier block. So each block is searched alone, and all are
searched as one text, in the order in which they were written.

Text is let go in that same order, under the index of its own block, once both searches are sure of
it. So an open block whose tail could still become a match holds back all that is written after it.
"""

from collections import deque
from copy import deepcopy
from dataclasses import dataclass, field

from anabranch._transformers.redact.text import Matches, Rules

type Piece = tuple[int, str]
"""A block's index, and text for it."""


@dataclass(slots=True)
class _ProseBlock:
    index: int
    alone: Matches
    shown: list[str] = field(default_factory=list)
    intact: int = 0
    """How many characters had been shown when the first was replaced."""
    edited: bool = False


class Prose:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._joined = Matches(rules)
        self.blocks: dict[int, _ProseBlock] = {}
        self.latest: int | None = None
        """The index of the block that was written to last."""
        self._held: deque[tuple[_ProseBlock, list[str]]] = deque()
        """What readers have not had, of each turn that a block was given."""

    @property
    def finished(self) -> bool:
        """Whether every block has had its finish."""
        return all(block.alone.ended for block in self.blocks.values())

    def feed(self, index: int, text: str) -> list[Piece]:
        """Take more text for a block, and give the pieces that are ready."""
        block = self.blocks.get(index) or self._begin(index)
        self.latest = index
        if self._held and self._held[-1][0] is block:
            self._held[-1][1].append(text)
        else:
            self._held.append((block, [text]))
        self._joined.add(text)
        if block.alone is not self._joined:
            block.alone.add(text)
        return self._release()

    def finish(self, index: int) -> list[Piece]:
        """The pieces that are ready now that this block will have no more text."""
        self._stop_sharing()
        self.blocks[index].alone.end()
        return self._release()

    def flush(self) -> list[Piece]:
        """All that is held, as no more text will come."""
        self._joined.end()
        for block in self.blocks.values():
            block.alone.end()
        return self._release()

    def holds(self, index: int) -> bool:
        """Whether text of this block is held back."""
        alone = self.blocks[index].alone
        return alone.size > alone.taken

    def _begin(self, index: int) -> _ProseBlock:
        self._stop_sharing()
        self.blocks[index] = _ProseBlock(
            index, Matches(self._rules) if self.blocks else self._joined
        )
        return self.blocks[index]

    def _stop_sharing(self) -> None:
        """Most replies have one block, and until it ends or another begins, one search does."""
        first = next(iter(self.blocks.values()), None)
        if first and first.alone is self._joined:
            first.alone = deepcopy(self._joined, {id(self._rules): self._rules})

    def _release(self) -> list[Piece]:
        pieces = []
        while self._held:
            block, held = self._held[0]
            if (ready := min(self._joined.ready, block.alone.ready)) <= 0:
                break
            text = "".join(held)
            if ready < len(text):
                text, held[:] = text[:ready], [text[ready:]]
            else:
                self._held.popleft()
            spans, covered = self._joined.take(len(text))
            if block.alone is not self._joined:
                own, covered_alone = block.alone.take(len(text))
                spans, covered = spans + own, max(covered, covered_alone)
            if spans or covered:
                text = self._rules.cover(text, spans, covered, len(text))[0]
                block.edited = True
            elif not block.edited:
                block.intact += len(text)
            if text:
                block.shown.append(text)
                pieces.append((block.index, text))
        return pieces
