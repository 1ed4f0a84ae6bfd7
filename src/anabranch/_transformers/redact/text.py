"""Redacts text: whole, or as it streams, with the same result."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterable

from anabranch._transformers.redact.pattern import Pattern

Span = tuple[int, int]
_SHORT = 64


class Rules:
    def __init__(
        self, patterns: Iterable[str | re.Pattern[str]], replacement: str, max_length: int
    ) -> None:
        self.patterns = [Pattern(pattern) for pattern in patterns]
        self.replacement = replacement
        self.max_length = max_length
        self.context = max(pattern.context for pattern in self.patterns)

    def apply(self, text: str) -> str:
        """The text itself, if nothing matches."""
        spans = self._find(text)
        return self.cover(text, spans, 0, len(text))[0] if spans else text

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

    def _find(self, text: str) -> list[Span]:
        spans: list[Span] = []
        for pattern in self.patterns:
            if pattern.needle in text:
                spans += _matches(pattern, text, 0)
        return spans

    def cover(self, text: str, spans: list[Span], start: int, stop: int) -> tuple[str, int]:
        """`text[start:stop]` redacted, and how far that reached. Overlapping spans become one."""
        pieces: list[str] = []
        for begin, end in sorted(spans):
            if begin >= start:
                pieces += text[start:begin], self.replacement
            start = max(start, end)
        return "".join(pieces) + text[start:stop], max(start, stop)


def _matches(pattern: Pattern, text: str, start: int) -> list[Span]:
    return [match.span() for match in pattern.exact.finditer(text, start) if match[0]]


class TextPipe:
    """Holds back only the tail that could still become a match."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._text = ""
        self._sent = 0
        self._starts = [0] * len(rules.patterns)
        """Where each pattern's search goes on."""
        self._spans: list[Span] = []
        """Matches that wait for another pattern to be decided."""
        self._unread: list[str] = []
        self._patience = 0

    def feed(self, text: str, final: bool = False) -> list[str]:
        if self._patience:
            self._unread.append(text)
            if self._patience > len(text) and not final:
                self._patience -= len(text)
                return []
            text, self._unread, self._patience = "".join(self._unread), [], 0
        text = self._text + text
        rules, starts, size = self._rules, self._starts, len(text)
        for number, pattern in enumerate(rules.patterns):
            if final:
                if pattern.needle in text:
                    self._spans += _matches(pattern, text, starts[number])
                starts[number] = size
            else:
                starts[number] = self._search(pattern, text, starts[number])
        decided = min(starts)
        if self._spans or self._sent > decided:
            due = [span for span in self._spans if span[0] < decided]
            self._spans = [span for span in self._spans if span[0] >= decided]
            ready, self._sent = rules.cover(text, due, self._sent, decided)
        else:
            ready, self._sent = text[self._sent : decided], decided
        if size - decided > _SHORT:
            # A long tail is searched again only as it grows by a share, which keeps time linear.
            self._patience = (size - decided) // 8
        self._text = text
        if decided - rules.context > _SHORT:
            self._forget(decided - rules.context)
        return [ready] if ready else []

    def _search(self, pattern: Pattern, text: str, start: int) -> int:
        """Note the matches that are certain, and give the position of the first that is not."""
        size = len(text)
        oldest = size - self._rules.max_length
        while True:
            for match in pattern.partial.finditer(text, start):
                start, end = match.span()
                if end == size:
                    break
                if end > start:
                    self._spans.append((start, end))
            if start >= oldest:
                return start
            # Undecided for longer than any match may be: go by the text so far.
            found = _matches(pattern, text, start) if pattern.needle in text else []
            start = oldest
            for begin, end in found:
                if begin < oldest:
                    if end == size:
                        return begin  # it matches and still grows, so none of it may go
                    self._spans.append((begin, end))
                    start = max(start, end)

    def _forget(self, count: int) -> None:
        self._text = self._text[count:]
        self._sent -= count
        self._starts = [start - count for start in self._starts]
        self._spans = [(begin - count, end - count) for begin, end in self._spans]


class BytesPipe:
    """For bytes, read as UTF-8. Those that are not text pass as they are."""

    def __init__(self, rules: Rules) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._pipe = TextPipe(rules)

    def feed(self, data: bytes, final: bool = False) -> list[bytes]:
        pieces = self._pipe.feed(self._decoder.decode(data, final), final)
        return [piece.encode("utf-8", "surrogateescape") for piece in pieces]
