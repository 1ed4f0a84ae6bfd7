"""`smooth()`: text and reasoning deltas, cut again by word or by line."""

import re
import unicodedata
from functools import partial
from typing import Any, Literal

from anabranch._protocol.events import Namespace, ProtocolEvent
from anabranch._stream.transformer import TransformerFactory
from anabranch._transformers.rechunk import HeldBack, Pipe, Rechunker

MAX_PIECE = 1000

# Thai, Lao, Tibetan, Myanmar and Khmer, without the marks that attach to the letter before.
_SOUTH_EAST_ASIAN = "".join(
    letter
    for letter in map(chr, [*range(0x0E00, 0x10A0), *range(0x1780, 0x1800)])
    if unicodedata.category(letter) == "Lo"
)
_KANA_AND_HAN = "\u3041-\u3096\u30a1-\u30fa\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_BORDERS = {
    "word": re.compile(rf"(?<=\S\s)|(?<=\S)(?=[{_SOUTH_EAST_ASIAN}{_KANA_AND_HAN}])"),
    "line": re.compile(r"(?<=\n)"),
}


def smooth(by: Literal["word", "line"] = "word") -> TransformerFactory:
    """A filter that makes each piece of a reply's text and reasoning one word, or one line.

    It adds no delay, so pace the display where you read. A piece is cut at 1,000 characters.

    Args:
        by: `"word"`, which has the space after it, or `"line"`. In Chinese, Japanese, Thai, Lao,
            Khmer, Burmese and Tibetan, a word is one character with its marks.
    """
    if by not in ("word", "line"):
        raise ValueError(f"Pass smooth(), smooth('word') or smooth('line'), not by={by!r}.")
    return partial(Smooth, border=_BORDERS[by])


class _Cutter:
    def __init__(self, border: re.Pattern[str]) -> None:
        self._border = border
        self._held = ""

    def feed(self, text: str, final: bool = False) -> list[str]:
        searched, text = len(self._held), self._held + text
        ends = [match.end() for match in self._border.finditer(text, searched)]
        pieces, start = [], 0
        for end in [*ends, len(text)] if final else ends:
            pieces += [text[at : min(at + MAX_PIECE, end)] for at in range(start, end, MAX_PIECE)]
            start = end
        while len(text) - start > MAX_PIECE:
            pieces.append(text[start : start + MAX_PIECE])
            start += MAX_PIECE
        self._held = text[start:]
        return pieces


class Smooth(Rechunker[HeldBack]):
    routed_methods = ("messages",)

    def __init__(self, scope: Namespace, border: re.Pattern[str]) -> None:
        super().__init__(scope)
        self._border = border

    def hold(self, metadata: Any) -> HeldBack:
        return HeldBack(metadata)

    def pipe_for(self, delta_type: str) -> Pipe | None:
        return _Cutter(self._border) if delta_type in ("text-delta", "reasoning-delta") else None

    def process(self, event: ProtocolEvent) -> bool:
        payload, held = event["params"]["data"][0], self.follow(event)
        if payload["event"] == "content-block-delta":
            return self.rechunk(event, held)
        if payload["event"] == "content-block-start":
            # Blocks may all finish at the end. The last word of one must not wait for that.
            self.flush(held)
        elif payload["event"] == "content-block-finish":
            self.flush_block(held, payload["index"])
        return True
