"""Readers that take over projections, and are fed at each push: `interleave` and `map`."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

from anabranch._stream.channel import StreamChannel
from anabranch._stream.flow import Flow
from anabranch._stream.reader import Reader


def interleave(flow: Flow, sources: dict[str, StreamChannel[Any]]) -> Reader[tuple[str, Any]]:
    """Merge projections into one, in the order in which their items arrived."""
    merged: StreamChannel[tuple[str, Any]] = StreamChannel()
    merged._flow = flow
    if len(set(sources.values())) < len(sources):
        raise ValueError(f"interleave() got one projection under two of: {', '.join(sources)}.")
    for name, source in sources.items():
        if source._replay:
            raise ValueError(
                f"interleave() cannot take {name!r}: a ReplayChannel keeps no arrival order."
            )
        source._check_unopened()
        merged._sync_refusal = merged._sync_refusal or source._sync_refusal
    kept = [
        (arrival, (name, item))
        for name, source in sources.items()
        for arrival, item in zip(source._arrivals, source._kept, strict=True)
    ]
    merged._kept = [named for _, named in sorted(kept, key=itemgetter(0))]
    endings: list[BaseException | None] = []

    def forward(name: str, item: Any) -> None:
        merged.push((name, item))

    def end(error: BaseException | None) -> None:
        endings.append(error)
        if len(endings) == len(sources):
            merged._end(next((error for error in endings if error is not None), None))

    reader = aiter(merged)
    for name, source in sources.items():
        source._divert(partial(forward, name), end)
    return reader


def mapped[T](flow: Flow, source: StreamChannel[Any], function: Callable[[Any], T]) -> Reader[T]:
    source._check_unopened()
    results: StreamChannel[T] = StreamChannel()

    def forward(item: Any) -> None:
        if not results.wanted:
            source._diverted = None
            return
        try:
            results.push(function(item))
        except Exception as error:  # the reader's own, so the run goes on
            results.fail(error)

    for item in source._kept:  # first, as a channel with no flow has no limits
        forward(item)
    results._flow = flow
    source._divert(forward, results._end)
    return aiter(results)
