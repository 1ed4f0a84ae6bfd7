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
    """A filter that replaces each match of these regular expressions.

    A match of up to `max_length` characters is found however the tokens split it.
    Needs `anabranch[redact]`.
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
