"""`redact()`: a filter that keeps what matches out of every projection."""

import re
from collections.abc import Callable
from functools import partial

from anabranch._protocol.events import Namespace
from anabranch._stream.transformer import StreamTransformer

# Only a program that calls `redact()` needs the extra.
lazy from anabranch._transformers.redact.events import Redact
lazy from anabranch._transformers.redact.text import Rules


def redact(
    *patterns: str | re.Pattern[str], replacement: str = "[REDACTED]", max_length: int = 4096
) -> Callable[[Namespace], StreamTransformer]:
    """A filter that replaces each match of these patterns in all that a run's readers see.

    It leaves the graph's state alone. Matches that overlap get one replacement, and empty ones get
    none. Needs `anabranch[redact]`.

    Make it once and reuse it. It remembers where the matches are in up to 50,000 texts of over 64
    characters, by their digests, so later turns do not search a chat's history again. It keeps no
    text.

    Args:
        *patterns: Regular expressions of Python's `re`, as text or compiled. For a literal, use
            `re.escape`. One that begins with a run of characters takes linear time on a long word.
            Others can backtrack as they do in `re`.
        replacement: What stands for each match.
        max_length: The longest match that is sure to be found however the tokens split it, counting
            what the pattern looks at around it.

    Raises:
        TypeError: There is no pattern, or one is not text.
        ValueError: `max_length` is less than 1.
    """
    if not patterns:
        raise TypeError("redact() needs at least one pattern.")
    for pattern in patterns:
        source = pattern.pattern if isinstance(pattern, re.Pattern) else pattern
        if not isinstance(source, str):
            raise TypeError(
                "redact() takes regular expressions, each a str or one compiled from a str, "
                f"not {type(source).__name__}."
            )
    if not isinstance(replacement, str):
        raise TypeError(f"replacement= takes a str, not {type(replacement).__name__}.")
    if not isinstance(max_length, int) or max_length < 1:
        raise ValueError(f"max_length= takes a number of characters from 1, not {max_length!r}.")
    rules = Rules(patterns, replacement, max_length)
    return partial(Redact, rules=rules)
