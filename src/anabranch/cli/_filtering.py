"""Puts a traceback through a graph's filters. They have seen only the exception's own text."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from anabranch import Graph, StreamPart, project


async def filtered(text: str, graph: Graph[Any]) -> str:
    """`text` as readers would get it, were it the text of the run's error."""

    async def failing() -> AsyncIterator[StreamPart]:
        yield {"type": "lifecycle", "ns": (), "data": {"event": "failed", "error": text}}

    filters: list[Any] = [made for made in graph.stream_transformers if made(()).before_builtins]
    if not filters:
        return text
    async with project(failing(), filters) as run:
        with suppress(Exception):
            await run.output
        return run.error or ""
