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
