"""Redacts JSON text by what its strings and numbers say, so that it stays valid JSON."""

import json
import re
from json.decoder import scanstring  # type: ignore[attr-defined]

from anabranch._transformers.redact.text import Rules, TextPipe

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_STRING = re.compile(r'"((?:[^"\\]|\\.)*+\\?)("|\Z)', re.DOTALL)
_IN_STRING = re.compile(
    r"""(?: [^"\\]++
          | \\[^u]
          # An escape waits until it is whole, and the first of a surrogate pair for the second.
          | (?! \\u (?:[dD][89abAB][0-9a-fA-F]{2} (?:\\u?)? )? [0-9a-fA-F]{0,3} \Z ) \\u
        )*""",
    re.VERBOSE,
)
_PUNCTUATION = re.compile(r"[\s{}\[\],:]*")
_BARE = re.compile(r'[^\s{}\[\],:"]*')
_NUMBER = re.compile(r"-?\d[\d.eE+-]*")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def _decode(body: str) -> str:
    return _ESCAPES.sub(lambda escapes: scanstring(escapes[0] + '"', 0)[0], body)


def _encode(text: str) -> str:
    return json.dumps(text, ensure_ascii=bool(_SURROGATE.search(text)))[1:-1]


def redact_escaped(rules: Rules, text: str) -> str:
    """Redact the matches that escapes hide in the strings of a JSON text. Other text stays."""
    if "\\" not in text or not text.lstrip().startswith(("{", "[", '"')):
        return text

    def replace(string: re.Match[str]) -> str:
        if "\\" not in string[1]:
            return string[0]
        decoded = _decode(string[1])
        redacted = rules.apply(decoded)
        return string[0] if redacted == decoded else f'"{_encode(redacted)}{string[2]}'

    return _STRING.sub(replace, text)


class JsonPipe:
    """For a tool call's arguments, as they stream."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._rest = ""
        self._string: TextPipe | None = None
        self._not_json: TextPipe | None = None
        """Once the text proves not to be JSON, it is redacted as plain text as well."""

    def feed(self, text: str, final: bool = False) -> list[str]:
        text, at = self._rest + text, 0
        pieces: list[str] = []
        more = True
        while more:
            if self._string is None:
                at, more = self._between_strings(text, at, final, pieces)
            else:
                at, more = self._in_string(self._string, text, at, final, pieces)
        self._rest = text[at:]
        ready = "".join(pieces)
        if self._not_json is not None:
            return self._not_json.feed(ready, final)
        return [ready] if ready else []

    def _in_string(
        self, pipe: TextPipe, text: str, at: int, final: bool, pieces: list[str]
    ) -> tuple[int, bool]:
        end = _end_of(_IN_STRING, text, at)
        closed = text.startswith('"', end)
        if final and not closed:
            end = len(text)
        pieces += map(_encode, pipe.feed(_decode(text[at:end]), final or closed))
        if closed:
            pieces.append('"')
            self._string = None
        return end + closed, closed

    def _between_strings(
        self, text: str, at: int, final: bool, pieces: list[str]
    ) -> tuple[int, bool]:
        start = _end_of(_PUNCTUATION, text, at)
        pieces.append(text[at:start])
        if text.startswith('"', start):
            pieces.append('"')
            self._string = TextPipe(self._rules)
            return start + 1, True
        end = _end_of(_BARE, text, start)
        bare = text[start:end]
        if not bare or (end == len(text) and not final and len(bare) <= self._rules.max_length):
            return start, False
        if self._not_json is None and bare not in ("true", "false", "null"):
            if not _NUMBER.fullmatch(bare) or (end == len(text) and not final):
                self._not_json = TextPipe(self._rules)
            elif (redacted := self._rules.apply(bare)) != bare:
                bare = f'"{_encode(redacted)}"'
        pieces.append(bare)
        return end, True


def _end_of(run: re.Pattern[str], text: str, start: int) -> int:
    match = run.match(text, start)
    return match.end() if match else start
