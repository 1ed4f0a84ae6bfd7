"""Merges projections into one, in the order in which their items arrived."""

from functools import partial
from operator import itemgetter
from typing import Any

from anabranch._stream.channel import StreamChannel
from anabranch._stream.flow import Flow
from anabranch._stream.reader import Reader


def interleave(flow: Flow, sources: dict[str, StreamChannel[Any]]) -> Reader[tuple[str, Any]]:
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
    merged._kept += [pair for _, pair in sorted(kept, key=itemgetter(0))]
    endings: list[BaseException | None] = []

    def forward(name: str, item: Any) -> None:
        merged.push((name, item))

    def end(error: BaseException | None) -> None:
        endings.append(error)
        if len(endings) == len(sources):
            merged._end(next((error for error in endings if error is not None), None))

    reader = aiter(merged)
    for name, source in sources.items():
        source._mark_opened()
        source._merge = partial(forward, name), end
        if source._ended:
            end(source._error)
    return reader
