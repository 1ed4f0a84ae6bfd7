"""Run a transformer over a list of events, in a real mux."""

import sys
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from anabranch import Limits, Projection, ProtocolEvent, StreamPart, StreamTransformer, project

Factory = Callable[[tuple[str, ...]], StreamTransformer]

_KEEP_ALL = Limits(max_backlog=sys.maxsize, keep=sys.maxsize, keep_bytes=sys.maxsize)


@dataclass(frozen=True)
class Transformed:
    """All that a run gave. `result[key]` is a projection's items, as a list."""

    projections: dict[str, Any]
    events: list[ProtocolEvent]
    """The raw log."""
    output: Any

    def __getitem__(self, key: str) -> Any:
        return self.projections[key]


def event(method: str, data: Any, namespace: Sequence[str] = ()) -> ProtocolEvent:
    """An event, as a transformer sees it."""
    if isinstance(namespace, str):
        raise TypeError(f"A namespace is a list of segments: write [{namespace!r}].")
    return {
        "type": "event",
        "method": method,
        "params": {"namespace": list(namespace), "timestamp": 0, "data": data},
    }


async def atransform(transformer: Factory, events: Iterable[ProtocolEvent]) -> Transformed:
    """Run to the end, with scheduled work joined. A failure of the run is raised."""
    async with project(_parts(events), [transformer], _KEEP_ALL) as run:
        log = [logged async for logged in run]
        projections = {
            key: [item async for item in value] if isinstance(value, Projection) else value
            for key, value in run.extensions.items()
        }
        return Transformed(projections, log, await run.output)


def transform(transformer: Factory, events: Iterable[ProtocolEvent]) -> Transformed:
    """`atransform`, for a sync test. The transformer need not support sync runs."""
    return anyio.run(atransform, transformer, events)


async def _parts(events: Iterable[ProtocolEvent]) -> AsyncIterator[StreamPart]:
    for given in events:
        params = given["params"]
        yield {
            "type": given["method"],
            "ns": tuple(params["namespace"]),
            "data": params["data"],
            "interrupts": params.get("interrupts", ()),
        }
