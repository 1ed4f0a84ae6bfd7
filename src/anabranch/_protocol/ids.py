"""Unique ids, several times cheaper than `uuid4`. They are not secrets."""

import itertools
import os

_counter = itertools.count()
_prefix = ""


def _draw_prefix() -> None:
    global _prefix
    _prefix = os.urandom(10).hex()


def new_id() -> str:
    return f"{_prefix}{next(_counter):06x}"


_draw_prefix()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_draw_prefix)
