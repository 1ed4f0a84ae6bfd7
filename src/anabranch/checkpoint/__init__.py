"""Stores for the threads of a graph: `compile(checkpointer=...)`."""

from anabranch.checkpoint._catalog import Catalog, Listing, MemoryCatalog, Search
from anabranch.checkpoint._codec_libraries import register_type
from anabranch.checkpoint._conformance import check_saver
from anabranch.checkpoint._memory import InMemorySaver
from anabranch.checkpoint._saver import Claim, ListedRecord, Record, Saver

# psycopg is an extra, and some builds of Python have no sqlite3. `PostgresSaver` is not in
# `__all__`, so that `import *` needs no extra.
lazy from anabranch.checkpoint._postgres import PostgresSaver as PostgresSaver
lazy from anabranch.checkpoint._sqlite import SqliteSaver

__all__ = [
    "Catalog",
    "Claim",
    "InMemorySaver",
    "ListedRecord",
    "Listing",
    "MemoryCatalog",
    "Record",
    "Saver",
    "Search",
    "SqliteSaver",
    "check_saver",
    "register_type",
]
