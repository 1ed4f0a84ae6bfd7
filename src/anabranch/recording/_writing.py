"""A run's raw log as JSON Lines."""

from collections.abc import Collection
from typing import IO, Any

from anyio import CancelScope, to_thread

from anabranch import ProtocolEvent, Reader, Run, SyncRun
from anabranch.recording._encoding import to_json


def to_line(event: ProtocolEvent, output_keys: Collection[str] | None = None) -> str:
    """Encode an event as one line of a recording, with its line end.

    Args:
        event: An event of the raw log.
        output_keys: Pass `run.output_keys`. They go on the first line, so that a replay has the
            same output.
    """
    if event["method"] == "lifecycle" and output_keys is not None:
        params = event["params"]
        if not params["namespace"] and params["data"]["event"] == "started":
            return to_json({**event, "output_keys": list(output_keys)}) + "\n"
    return to_json(event) + "\n"


async def arecord(run: Run[Any], file: IO[bytes]) -> None:
    """Write a run's raw log to a file as it comes, until the run ends.

    Call it before you await anything else of the run. If the run fails, this records the failure
    and then raises it.

    Args:
        run: A whole run, not one of its subgraphs.
        file: A file that is open for writing bytes. It is flushed, and left open.

    Raises:
        TypeError: `file` is not a binary file.
        ValueError: `run` is a subgraph.
    """
    _check(run, file)
    async with _lines(run) as batches:
        async for batch in batches:
            with CancelScope(shield=True):  # events that have been taken are written
                await to_thread.run_sync(_write, file, batch)


def record(run: SyncRun[Any], file: IO[bytes]) -> None:
    """`arecord`, for a run that was entered with a plain `with`."""
    if isinstance(run, Run):
        raise TypeError("In async code, write `await arecord(run, file)`.")
    _check(run, file)
    with _lines(run) as batches:
        for batch in batches:
            _write(file, batch)


def _check(run: Run[Any] | SyncRun[Any], file: IO[bytes]) -> None:
    if run.path:
        raise ValueError("A recording is of a whole run. Pass the run, not one of its subgraphs.")
    try:
        file.write(b"")
    except AttributeError, TypeError:
        raise TypeError("A recording goes to a binary file: pass open(path, 'wb').") from None


def _lines(run: Run[Any] | SyncRun[Any]) -> Reader[list[str]]:
    """Each is made at once, before a node can change the payload."""
    output_keys = run.output_keys
    return run.map(lambda event: to_line(event, output_keys)).batches()


def _write(file: IO[bytes], lines: list[str]) -> None:
    file.write("".join(lines).encode())
    file.flush()
