"""The ways in which a reply can end badly."""

from typing import Final

CUT_SHORT: Final = "cut_short"
"""The `finish_reason` of a reply that was stopped while it streamed."""

_TOO_LONG = "was cut off by the token limit"
_BROKE_OFF = "broke off before its end"
FLAWS = {
    "length": _TOO_LONG,
    "context_exceeded": _TOO_LONG,
    "content_filter": "was stopped by a content filter",
    "refusal": "was refused",
    "schema_enforcement_failed": "did not fit the tool's schema",
    "error": _BROKE_OFF,
    "incomplete": _BROKE_OFF,
}


def flaw_of_ending(finish_reason: str | None, normalized: str | None) -> str | None:
    """What went wrong with a reply that ended so, such as "was refused". None if nothing did."""
    return FLAWS.get(finish_reason or "") or FLAWS.get(normalized or "")
