"""For code that reads or repairs a chat: its calls with their results, and our fixed wordings."""

from anabranch._protocol.endings import CUT_SHORT
from anabranch._protocol.history import (
    FIXED_RESULTS,
    IN_DOUBT,
    NEVER_RAN,
    NO_RESULT,
    TIMED_OUT,
    Exchange,
    pair_calls,
)

__all__ = [
    "CUT_SHORT",
    "FIXED_RESULTS",
    "IN_DOUBT",
    "NEVER_RAN",
    "NO_RESULT",
    "TIMED_OUT",
    "Exchange",
    "pair_calls",
]
