"""Redacts text: whole, or as it streams, with the same result."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from heapq import heappop, heappush

from anabranch._transformers.redact.pattern import Pattern, Span

_SHORT = 64
_LOOKBEHIND = 4096
_REMEMBERED = 50_000
"""How many texts and matches `Rules` remembers before it starts afresh: a few megabytes."""


class Rules:
    """What one call of `redact()` was given. All its runs share it, on any thread."""

    def __init__(
        self, patterns: Iterable[str | re.Pattern[str]], replacement: str, max_length: int
    ) -> None:
        self.patterns = [Pattern(pattern) for pattern in patterns]
        self.replacement = replacement
        self.max_length = max_length
        looks_behind = any(pattern.looks_behind for pattern in self.patterns)
        self.context = max(max_length, _LOOKBEHIND) if looks_behind else 1
        """How many characters before a match can bear on it."""
        self._found: dict[bytes, Sequence[Span]] = {}
        """The matches in texts of earlier turns. The key is a digest, so that no text is kept."""
        self._room = _REMEMBERED

    def apply(self, text: str) -> str:
        """The text itself, if nothing matches."""
        spans = self._find(text)
        return self.cover(text, spans, 0, len(text))[0] if spans else text

    def replaced(self, text: str) -> list[Span]:
        """What each replacement stands for, in order."""
        merged: list[Span] = []
        for begin, end in sorted(self._find(text)):
            if merged and begin < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((begin, end))
        return merged

    def apply_across(self, pieces: list[str]) -> list[str]:
        """Redact pieces both joined and alone. A replacement goes where its match began."""
        text = "".join(pieces)
        spans = sorted(self._find(text))
        results, start, sent = [], 0, 0
        for piece in pieces:
            stop = start + len(piece)
            due = spans[bisect_left(spans, (start, 0)) : bisect_left(spans, (stop, 0))]
            due += [(start + begin, start + end) for begin, end in self._find(piece)]
            result, sent = self.cover(text, due, sent, stop)
            results.append(result)
            start = stop
        return results

    def _find(self, text: str) -> Sequence[Span]:
        if len(text) <= _SHORT:
            return self._search(text)
        digest = blake2b(text.encode("utf-8", "surrogatepass"), digest_size=32).digest()
        if (spans := self._found.get(digest)) is None:
            spans = self._found[digest] = self._search(text)
            self._room -= 1 + len(spans)
            if self._room < 0:
                self._found, self._room = {}, _REMEMBERED
        return spans

    def _search(self, text: str) -> Sequence[Span]:
        return tuple([span for pattern in self.patterns for span in pattern.find(text)])

    def cover(self, text: str, spans: Sequence[Span], start: int, stop: int) -> tuple[str, int]:
        """`text[start:stop]` redacted, and how far that reached. Overlapping spans become one."""
        pieces: list[str] = []
        for begin, end in sorted(spans):
            if begin >= start:
                pieces += text[start:begin], self.replacement
            start = max(start, end)
        return "".join(pieces) + text[start:stop], max(start, stop)


class Matcher:
    """Finds the matches in a text that grows."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.decided = 0
        """Every match that begins before this has been given."""
        self._text = ""
        self._offset = 0
        self._starts = [0] * len(rules.patterns)
        """Where in `_text` each pattern's search goes on."""
        self._unread: list[str] = []
        self._patience = 0

    def feed(self, text: str) -> list[Span]:
        """Take more text, and give the matches that have become certain."""
        if self._patience:
            self._unread.append(text)
            if self._patience > len(text):
                self._patience -= len(text)
                return []
            text, self._unread, self._patience = "".join(self._unread), [], 0
        self._text = text = self._text + text
        starts, offset = self._starts, self._offset
        spans: list[Span] = []
        for number, pattern in enumerate(self._rules.patterns):
            starts[number] = self._search(pattern, text, starts[number], spans)
        decided = min(starts)
        self.decided = offset + decided
        if len(text) - decided > _SHORT:
            # A long tail is searched again only as it grows by a share, which keeps time linear.
            self._patience = (len(text) - decided) // 8
        if (done := decided - self._rules.context) > _SHORT:
            self._text, self._offset = text[done:], offset + done
            self._starts = [start - done for start in starts]
        return spans and [(begin + offset, end + offset) for begin, end in spans]

    def rest(self) -> list[Span]:
        """The other matches, if the text ends here."""
        text = self._text + "".join(self._unread)
        return [
            (begin + self._offset, end + self._offset)
            for pattern, start in zip(self._rules.patterns, self._starts, strict=True)
            for begin, end in pattern.find(text, start)
        ]

    def _search(self, pattern: Pattern, text: str, start: int, spans: list[Span]) -> int:
        """Note the matches that are certain, and give the position of the first that is not."""
        size = len(text)
        oldest = size - self._rules.max_length
        while (start := pattern.settle(text, start, spans)) < oldest:
            # Undecided for longer than any match may be: go by the text so far.
            found, start = pattern.find(text, start), oldest
            for begin, end in found:
                if begin < oldest:
                    if end == size:
                        return begin  # it matches and still grows, so none of it may go
                    spans.append((begin, end))
                    start = max(start, end)
        return start


class Matches:
    """The matches in one growing text, which are taken as that text is let go."""

    def __init__(self, rules: Rules) -> None:
        self._search = Matcher(rules)
        self._spans: list[Span] = []
        self._covered = 0
        self.size = self.taken = 0
        self.ended = False

    @property
    def ready(self) -> int:
        """For how many more characters every match is known."""
        return (self.size if self.ended else self._search.decided) - self.taken

    def add(self, text: str) -> None:
        self.size += len(text)
        self.ended = False
        for span in self._search.feed(text):
            heappush(self._spans, span)

    def end(self) -> None:
        for span in () if self.ended else self._search.rest():
            heappush(self._spans, span)
        self.ended = True

    def take(self, count: int) -> tuple[list[Span], int]:
        """The matches that begin in the next characters, and how many an earlier match covers."""
        start, covered, due = self.taken, self._covered, []
        self.taken += count
        while self._spans and self._spans[0][0] < self.taken:
            begin, end = heappop(self._spans)
            due.append((begin - start, end - start))
            self._covered = max(self._covered, end)
        return due, max(covered - start, 0)


class TextPipe:
    """Holds back only the tail that could still become a match."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._matches = Matches(rules)
        self._held: list[str] = []

    def feed(self, text: str, final: bool = False) -> list[str]:
        self._held.append(text)
        self._matches.add(text)
        if final:
            self._matches.end()
        if (count := self._matches.ready) <= 0:
            return []
        text = "".join(self._held)
        self._held = [text[count:]]
        ready = self._rules.cover(text, *self._matches.take(count), count)[0]
        return [ready] if ready else []


class BytesPipe:
    """For bytes, read as UTF-8. Those that are not text pass as they are."""

    def __init__(self, rules: Rules) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._pipe = TextPipe(rules)

    def feed(self, data: bytes, final: bool = False) -> list[bytes]:
        pieces = self._pipe.feed(self._decoder.decode(data, final), final)
        return [piece.encode("utf-8", "surrogateescape") for piece in pieces]
