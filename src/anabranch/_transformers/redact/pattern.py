"""A regular expression that can also tell where more text could change its matches.

Partial matching in `regex` looks for a whole match first, and reports the end of the text only if
it finds none. That is not enough for a stream: `a(bc)?` matches in "ab", yet the match may grow.
So each whole match is checked by a twin that makes the same search and then always fails. The twin
can only give a partial match, and gives one just when the search read up to the end of the text.
"""

import re

from anabranch._transformers.redact.dialect import translate

try:
    import regex
except ImportError as error:
    raise ImportError("redact() needs regex: pip install 'anabranch[redact]'") from error

type Span = tuple[int, int]


class Pattern:
    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        exact = re.compile(pattern)
        source = translate(exact) + r"(?!\G)"  # so that a search from an empty match moves on
        self._search = regex.compile(source, regex.V1).search
        self._twin = regex.compile(rf"(?>(?s:.*?)\K{source})(*FAIL)", regex.V1).match
        self.looks_behind = "(?<=" in exact.pattern or "(?<!" in exact.pattern

    def find(self, text: str, start: int = 0) -> list[Span]:
        """The matches that are not empty, in a text that is complete."""
        spans = []
        while match := self._search(text, start):
            begin, start = match.span()
            if begin < start:
                spans.append((begin, start))
        return spans

    def settle(self, text: str, start: int, spans: list[Span]) -> int:
        """Add to `spans` the matches that no more text can change. Give where others may begin."""
        while match := self._search(text, start, None, False, True):
            if undecided := match if match.partial else self._twin(text, start, partial=True):
                return undecided.start()
            begin, start = match.span()
            if begin < start:
                spans.append((begin, start))
        return len(text)
