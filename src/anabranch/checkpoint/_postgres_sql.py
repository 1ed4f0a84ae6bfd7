"""The tables in PostgreSQL, schema version 1, and the shared SQL in their terms.

Text is kept as bytea, which takes NUL and sorts by byte whatever the database's encoding and
collation. An index entry holds about 2,700 bytes, so only the start of an id or a path is indexed.
"""

import re
from functools import cache
from itertools import count

VERSION = 1
_INDEXED = 512


def _start(value: str) -> str:
    return f"substr({value}::bytea, 1, {_INDEXED})"


SCHEMA = f"""
CREATE TABLE anabranch_records (id bigint GENERATED ALWAYS AS IDENTITY, thread bytea NOT NULL,
    path bytea NOT NULL, base boolean NOT NULL, body bytea NOT NULL);
CREATE INDEX ON anabranch_records ({_start("thread")}, {_start("path")}, id);
CREATE TABLE anabranch_claims (thread bytea NOT NULL, token bytea NOT NULL, host bytea NOT NULL,
    pid bigint NOT NULL, expires double precision NOT NULL);
CREATE INDEX ON anabranch_claims ({_start("thread")});
ALTER TABLE anabranch_records REPLICA IDENTITY FULL;
ALTER TABLE anabranch_claims REPLICA IDENTITY FULL;
CREATE TABLE anabranch_schema (version integer PRIMARY KEY);
INSERT INTO anabranch_schema VALUES ({VERSION})
"""
HAS_SCHEMA = (
    "SELECT 1 FROM pg_tables "
    "WHERE tablename = 'anabranch_schema' AND schemaname = ANY (current_schemas(false))"
)
# The index cannot order ids that start alike, so those are sorted.
NEXT_THREAD = f"""
SELECT CASE WHEN length(thread) < {_INDEXED} THEN thread ELSE (
    SELECT thread FROM records WHERE thread >= $1 AND {_start("thread")} = {_start("near.thread")}
    ORDER BY thread LIMIT 1
) END AS thread
FROM (SELECT thread FROM records WHERE thread >= $1 ORDER BY {_start("thread")} LIMIT 1) AS near
"""

_LOCKS = int.from_bytes(b"anab")
TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({_LOCKS}, ?::integer)"
END_STALLED_HOLDER = f"""
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND database = datid AND usename = current_user
    AND classid = {_LOCKS} AND objid = ?::integer AND objsubid = 2
    AND xact_start < clock_timestamp() - make_interval(secs => ?)
"""


def begin(idle_limit: float) -> str:
    """Settings are local, so that they hold through a pooler and reach no other client."""
    return (
        "BEGIN ISOLATION LEVEL READ COMMITTED;"  # see what the last holder of a lock wrote
        f"SET LOCAL idle_in_transaction_session_timeout = {round(idle_limit * 1000)};"
        "SET LOCAL lock_timeout = 1000;"
        "SET LOCAL enable_seqscan = off;"  # a plan made for an empty table is kept as it fills
        "SELECT set_config('synchronous_commit', 'on', true) "
        "WHERE current_setting('synchronous_commit') = 'off'"
    )


@cache
def translate(sql: str) -> str:
    """Numbers the values, names the tables, and lets each comparison use the index."""
    numbers = count(1)
    sql = re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
    sql = re.sub(r"\b(records|claims)\b", r"anabranch_\1", sql)
    return re.sub(r"\b(thread|path) (=|>=|>|<) (\$\d+|'')", _with_index, sql)


def _with_index(comparison: re.Match[str]) -> str:
    column, operator, value = comparison.groups()
    if value == "''":  # the start alone decides
        return f"{_start(column)} {operator} ''"
    loosely = operator.rstrip("=") + "="
    return f"{comparison[0]} AND {_start(column)} {loosely} {_start(value)}"
