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
    """What `transform` returns. `result[key]` is short for `result.projections[key]`."""

    projections: dict[str, Any]
    """The items of each projection as a list, by name. The built-in ones are there too."""
    events: list[ProtocolEvent]
    """Every event that the run let through, in order."""
    output: Any
    """The last `values` event's state."""

    def __getitem__(self, key: str) -> Any:
        return self.projections[key]


def event(method: str, data: Any, namespace: Sequence[str] = ()) -> ProtocolEvent:
    """Make an event to give to `transform`, such as `event("custom", {"done": 3})`.

    Args:
        method: The kind of event, such as `custom` or `values`.
        data: Its payload.
        namespace: The path of the subgraph that it comes from. By default, the outermost graph.
    """
    if isinstance(namespace, str):
        raise TypeError(f"A namespace is a list of segments: write [{namespace!r}].")
    return {
        "type": "event",
        "method": method,
        "params": {"namespace": list(namespace), "timestamp": 0, "data": data},
    }


async def atransform(transformer: Factory, events: Iterable[ProtocolEvent]) -> Transformed:
    """`transform`, for an async test."""
    async with project(_parts(events), [transformer], _KEEP_ALL) as run:
        log = [logged async for logged in run]
        projections = {
            key: [item async for item in value] if isinstance(value, Projection) else value
            for key, value in run.extensions.items()
        }
        return Transformed(projections, log, await run.output)


def transform(transformer: Factory, events: Iterable[ProtocolEvent]) -> Transformed:
    """Run a transformer over a list of events, with no graph, and return all that came out.

    It waits for the work that the transformer schedules, and raises any failure of the run. The
    transformer need not support sync runs.

    Args:
        transformer: A transformer class or factory.
        events: Events from `event()`, or those of a real run.
    """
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
