"""Feeds a run's raw log to the tree, and the tree to a renderer."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console

from anabranch import ProtocolEvent, Run, RunAborted, SyncRun
from anabranch.view._live import LiveTree
from anabranch.view._plain import PlainLines
from anabranch.view._tree import Tree

_FRAME_SECONDS = 0.1


async def show(run: Run[Any], *, console: Console | None = None) -> None:
    """Draw a run until it ends: as a live tree on a terminal, and as plain lines elsewhere.

    It reads the raw log, so call it before you await anything else of the run. It closes with a
    line of status, time and usage, and raises the run's error if there is one.

    Args:
        run: Any run, also a LangGraph graph's or a recording's.
        console: The rich `Console` to draw on. By default, standard output.
    """
    with aiter(run).batches() as batches, _watching(run, console) as feed:
        async for batch in batches:
            feed(batch)


def show_sync(run: SyncRun[Any], *, console: Console | None = None) -> None:
    """`show`, for a run that was entered with a plain `with`."""
    with iter(run).batches() as batches, _watching(run, console) as feed:
        for batch in batches:
            feed(batch)


@contextmanager
def _watching(
    run: Run[Any] | SyncRun[Any], console: Console | None
) -> Iterator[Callable[[list[ProtocolEvent]], None]]:
    console = console or Console(force_terminal=sys.stdout.isatty())
    drawable = console.is_terminal and not (console.is_dumb_terminal or console.options.ascii_only)
    renderer = LiveTree(console) if drawable else PlainLines(console)
    tree = Tree(run.graph_name or "run", run.path, renderer)
    lock, over = threading.Lock(), threading.Event()

    def feed(batch: list[ProtocolEvent]) -> None:
        with lock:
            for event in batch:
                tree.apply(event)
            renderer.changed()

    def keep_time() -> None:
        with suppress(OSError):  # the reader meets a closed pipe too, and raises there
            while not over.wait(_FRAME_SECONDS):
                with lock:
                    renderer.tick()

    # A thread serves sync and async runs alike, and draws even while a node blocks the loop.
    clock = threading.Thread(target=keep_time, name="anabranch view", daemon=True)
    status, error = "cancelled", None
    renderer.open(tree)
    clock.start()
    try:
        yield feed
        status, error = run.status, run.error
    except Exception as failure:
        if not isinstance(failure, RunAborted):
            status, error = "failed", run.error or type(failure).__name__
        raise
    finally:
        over.set()
        clock.join()
        tree.close(status, error)
        renderer.close(tree)
