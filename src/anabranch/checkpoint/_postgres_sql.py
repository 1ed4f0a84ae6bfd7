"""The tables in PostgreSQL, schema version 2, and the shared SQL in their terms.

Text is kept as bytea, which takes NUL and sorts by byte whatever the database's encoding and
collation. An index entry holds about 2,700 bytes, so only the start of an id or a path is indexed.
"""

import re
from functools import cache
from itertools import count

VERSION = 2
_INDEXED = 512


def _start(value: str) -> str:
    return f"substr({value}::bytea, 1, {_INDEXED})"


_VERSION_1 = f"""
CREATE TABLE anabranch_records (id bigint GENERATED ALWAYS AS IDENTITY, thread bytea NOT NULL,
    path bytea NOT NULL, base boolean NOT NULL, body bytea NOT NULL);
CREATE INDEX ON anabranch_records ({_start("thread")}, {_start("path")}, id);
CREATE TABLE anabranch_claims (thread bytea NOT NULL, token bytea NOT NULL, host bytea NOT NULL,
    pid bigint NOT NULL, expires double precision NOT NULL);
CREATE INDEX ON anabranch_claims ({_start("thread")});
ALTER TABLE anabranch_records REPLICA IDENTITY FULL;
ALTER TABLE anabranch_claims REPLICA IDENTITY FULL;
CREATE TABLE anabranch_schema (version integer PRIMARY KEY);
INSERT INTO anabranch_schema VALUES (1)
"""
NAME_ORDER = f"substr(name, 1, {4 * _INDEXED})"
_VERSION_2 = f"""
CREATE TABLE anabranch_listings (item bytea PRIMARY KEY, name bytea NOT NULL, shelf bytea NOT NULL,
    kind bytea NOT NULL, marks bytea NOT NULL, status bytea NOT NULL,
    created_at double precision NOT NULL, updated_at double precision NOT NULL);
CREATE INDEX ON anabranch_listings (shelf, {NAME_ORDER}, created_at);
CREATE INDEX ON anabranch_listings (shelf, status, created_at);
CREATE INDEX ON anabranch_listings (shelf, created_at);
CREATE INDEX ON anabranch_listings (shelf, updated_at, created_at);
CREATE TABLE anabranch_labels (mark bytea, item bytea, PRIMARY KEY (mark, item));
CREATE INDEX ON anabranch_labels (item);
UPDATE anabranch_schema SET version = 2
"""
UPGRADES = _VERSION_1, _VERSION_2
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
AT_PATHS = f"""
SELECT found.* FROM json_array_elements_text(convert_from(?, 'UTF8')::json) AS wanted (name),
LATERAL (
    SELECT path, body FROM records
    WHERE thread = ? AND {_start("path")} = convert_to(name, 'UTF8') LIMIT 1
) AS found
"""

_LOCKS = int.from_bytes(b"anab")
NOW = "date_part('epoch', clock_timestamp())"
TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({_LOCKS}, ?::integer)"
# No row if another owner has the thread. OFFSET keeps the lock from being tried before that check.
TRY_LOCK_UNLESS_HELD = f"""
{TRY_LOCK} WHERE NOT EXISTS (
    SELECT FROM claims WHERE thread = ? AND token <> ? AND expires > {NOW} OFFSET 0)
"""
LAST_DIGEST = (
    "SELECT sha256(body) FROM records WHERE thread = ? AND path = ? ORDER BY id DESC LIMIT 1"
)
# A row that is locked is being released or taken over.
RENEW = f"""
UPDATE claims SET expires = {NOW} + ? WHERE ctid = ANY (ARRAY (
    SELECT claims.ctid FROM claims, unnest(?, ?) AS held (key, mine)
    WHERE {_start("thread")} = {_start("key")} AND token = mine FOR UPDATE OF claims SKIP LOCKED))
"""
END_STALLED_HOLDER = f"""
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND database = datid AND usename = current_user
    AND classid = {_LOCKS} AND objid = ?::integer AND objsubid = 2
    AND xact_start < clock_timestamp() - make_interval(secs => ?)
"""


BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"  # see what the last holder of a lock wrote
# Settings are local, so that they hold through a pooler and reach no other client. Statistics
# lag behind a table that fills quickly, so the planner is left no way but the indexes.
SETTINGS = """
SELECT current_setting('transaction_read_only') = 'on',
    date_part('epoch', pg_postmaster_start_time()),
    set_config('idle_in_transaction_session_timeout', ?::text, true),
    set_config('lock_timeout', '1000', true), set_config('jit', 'off', true),
    set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
    set_config('enable_mergejoin', 'off', true), set_config('enable_material', 'off', true),
    set_config('enable_sort', 'off', true), set_config('enable_bitmapscan', 'off', true),
    CASE current_setting('synchronous_commit')
        WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END
"""


@cache
def translate_for_each(sql: str) -> str:
    """`sql` as one statement for many sets of values, which are given as an array for each `?`.

    Rows are inserted in order. Each row that is selected starts with its set's number, from 1.
    """
    numbers = range(1, sql.count("?") + 1)
    arrays, names = (", ".join(f"{sign}{n}" for n in numbers) for sign in "$v")
    sets = f"unnest({arrays}) WITH ORDINALITY AS sets ({names}, n)"
    sql = re.sub(r"\$(\d+)", r"v\1", translate(sql)).strip()
    if insert := re.fullmatch(r"(INSERT INTO .+) VALUES \((.+)\)(.*)", sql):
        return f"{insert[1]} SELECT {insert[2]} FROM {sets} ORDER BY n{insert[3]}"
    if insert := re.fullmatch(r"(INSERT INTO .+) (WHERE NOT EXISTS .+)", sql):
        return f"{insert[1]} FROM {sets} {insert[2]} ORDER BY n"
    if delete := re.fullmatch(r"(DELETE FROM \w+) (WHERE .+)", sql):
        return f"{delete[1]} USING {sets} {delete[2]}"
    if update := re.fullmatch(r"(UPDATE .+) (WHERE .+)", sql):
        return f"{update[1]} FROM {sets} {update[2]}"
    return f"SELECT n, found.* FROM {sets}, LATERAL ({sql} OFFSET 0) AS found"


@cache
def translate(sql: str) -> str:
    """Numbers the values, names the tables, and lets each comparison use the index."""
    numbers = count(1)
    sql = re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
    sql = re.sub(r"\b(records|claims|listings|labels)\b", r"anabranch_\1", sql)
    return re.sub(r"\b(thread|path) (=|>=|>|<) (\$\d+|'\$?')", _with_index, sql)


def _with_index(comparison: re.Match[str]) -> str:
    column, operator, value = comparison.groups()
    if value.startswith("'"):  # the start alone decides
        return f"{_start(column)} {operator} {value}"
    loosely = operator.rstrip("=") + "="
    return f"{comparison[0]} AND {_start(column)} {loosely} {_start(value)}"
