"""Stores for the threads of a graph: `compile(checkpointer=...)`."""

from typing import TYPE_CHECKING, Any

from anabranch.checkpoint._conformance import check_saver
from anabranch.checkpoint._memory import InMemorySaver
from anabranch.checkpoint._saver import Claim, Record, Saver

if TYPE_CHECKING:
    from anabranch.checkpoint._postgres import PostgresSaver as PostgresSaver
    from anabranch.checkpoint._sqlite import SqliteSaver
else:

    def __getattr__(name: str) -> Any:
        """psycopg is an extra, some builds of Python have no sqlite3, and most need neither."""
        if name == "PostgresSaver":  # not in `__all__`, so that `import *` needs no extra
            from anabranch.checkpoint._postgres import PostgresSaver

            return PostgresSaver
        if name != "SqliteSaver":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from anabranch.checkpoint._sqlite import SqliteSaver

        return SqliteSaver


__all__ = ["Claim", "InMemorySaver", "Record", "Saver", "SqliteSaver", "check_saver"]
