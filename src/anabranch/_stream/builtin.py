"""Built-in transformers, which a scope makes when it first needs each.

Most subgraphs use few of them, and a thousand open subgraphs would otherwise keep the garbage
collector busy with the rest.
"""

import sys
from typing import NamedTuple

from anabranch._stream.transformer import TransformerFactory

OWN_SCOPE, CHILDREN, EVERY_DEPTH = range(1), range(1, 2), range(sys.maxsize)


class Builtin(NamedTuple):
    """It is needed once its projection is asked for, or `method` comes from `depths` below.

    No other event may matter to it until then.
    """

    factory: TransformerFactory
    key: str
    method: str | None = None
    depths: range = OWN_SCOPE


class Builtins:
    """Those of one kind of run, in the order in which they see an event."""

    def __init__(self, *builtins: Builtin) -> None:
        self.factories = [builtin.factory for builtin in builtins]
        self.by_key = {builtin.key: builtin for builtin in builtins}
        self.by_method: dict[str | None, list[Builtin]] = {}
        for builtin in builtins:
            self.by_method.setdefault(builtin.method, []).append(builtin)
