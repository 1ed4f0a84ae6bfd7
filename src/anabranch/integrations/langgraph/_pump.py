"""Reads `astream` on LangGraph's loop, and hands the parts over in batches, on demand."""

import asyncio  # noqa: TID251
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing
from dataclasses import is_dataclass
from typing import Any

from langchain_core.runnables.config import merge_configs
from langgraph.pregel import Pregel
from pydantic import BaseModel

from anabranch import StreamPart
from anabranch.integrations.langgraph._loop import Job, on_loop
from anabranch.integrations.langgraph._translator import Translator
from anabranch.integrations.langgraph._watcher import Watcher

MAX_BATCH = 1024
# The output, the pauses, the steps and the watcher's notes come by these, asked for or not.
_NEEDED_MODES = ("values", "updates", "tasks", "custom")
_DEMAND: StreamPart = {"type": "demand", "ns": (), "data": None}


class Pump:
    """One run. LangGraph starts a step only when `astream` is read, so that is where it waits."""

    def __init__(
        self,
        graph: Pregel[Any, Any, Any, Any],
        input: Any,
        config: Any,
        modes: Collection[str],
        options: dict[str, Any],
    ) -> None:
        self._graph, self._input, self._config = graph, input, config
        self._options = {**options, "stream_mode": [*{*_NEEDED_MODES, *modes}], "subgraphs": True}
        self._batch: list[StreamPart] = []
        self._watcher = Watcher()
        self._translator = Translator(self._batch, self._watcher, modes)
        self._job = Job(self._pump)
        self._filled, self._wanted = asyncio.Event(), asyncio.Event()
        self._ended = False

    async def parts(self) -> AsyncIterator[StreamPart]:
        try:
            while batch := await on_loop(self._take()):
                for part in batch:
                    yield part
        finally:
            await self._job.stop()
        self._job.result()

    async def _take(self) -> list[StreamPart]:
        """All that is ready, once the batch before it has been used. Empty at the end."""
        self._job.start()
        if not self._batch and not self._ended:
            self._wanted.set()
            self._filled.clear()
            await self._filled.wait()
        batch = self._batch.copy()
        self._batch.clear()
        return batch

    async def _pump(self) -> None:
        translator, batch, filled = self._translator, self._batch, self._filled
        try:
            async with aclosing(self._astream()) as stream:
                async for part in stream:
                    if type(part) is tuple:
                        part = _from_v1(*part)
                    if part["type"] == "tasks" and translator.starts_step(part):
                        batch.append(_DEMAND)
                        await self._hand_over()
                    translator.feed(part)
                    if len(batch) >= MAX_BATCH:
                        await self._hand_over()
                    elif batch:
                        filled.set()
            translator.finish(None)
        except Exception as error:
            translator.finish(error)
            raise
        finally:
            self._ended = True
            filled.set()

    async def _hand_over(self) -> None:
        self._wanted.clear()
        self._filled.set()
        await self._wanted.wait()

    def _astream(self) -> Any:
        watching = merge_configs(
            {"callbacks": self._config.get("callbacks")}, {"callbacks": [self._watcher]}
        )
        version: Any = "v1" if _has_class_schema(self._graph) else "v2"
        config = {**self._config, "callbacks": watching["callbacks"]}
        astream: Any = self._graph.astream
        return astream(self._input, config, version=version, **self._options)


def _has_class_schema(graph: object) -> bool:
    """v2 forces every snapshot, a subgraph's too, into such a class: it raises or drops keys."""
    builder = getattr(graph, "builder", None)
    schemas = (getattr(builder, name, None) for name in ("state_schema", "output_schema"))
    return any(
        isinstance(schema, type) and (is_dataclass(schema) or BaseModel in schema.__mro__)
        for schema in schemas
    )


def _from_v1(namespace: tuple[str, ...], mode: str, data: Any) -> dict[str, Any]:
    part = {"type": mode, "ns": namespace, "data": data}
    if mode == "values" and isinstance(data, dict):
        part["interrupts"] = data.pop("__interrupt__", ())
    return part
