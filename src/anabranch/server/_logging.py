"""Says, in each log record, which run it is about."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_run: ContextVar[tuple[str | None, ...]] = ContextVar("anabranch_run", default=(None, None, None))


@contextmanager
def about_run(graph: str, thread_id: str | None, run_id: str) -> Iterator[None]:
    token = _run.set((graph, thread_id, run_id))
    try:
        yield
    finally:
        _run.reset(token)


def add_run_fields(record: logging.LogRecord) -> bool:
    """A logging filter that gives a record `graph`, `thread_id` and `run_id`, or None for each.

    Add it to a handler, and whatever a served graph's nodes and tools log has them too. A client
    chooses its thread's id, so format that with `%(thread_id)r`.
    """
    record.__dict__.update(zip(("graph", "thread_id", "run_id"), _run.get(), strict=True))
    return True
