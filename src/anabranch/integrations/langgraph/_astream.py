"""The one call of `astream`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import is_dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import merge_configs
from pydantic import BaseModel


def with_handler(config: Any, handler: BaseCallbackHandler) -> Any:
    merged = merge_configs({"callbacks": config.get("callbacks")}, {"callbacks": [handler]})
    return {**config, "callbacks": merged["callbacks"]}


def astream(
    graph: Any,
    input: Any,
    config: Any,
    handler: BaseCallbackHandler,
    *,
    subgraphs: bool,
    **options: Any,
) -> AsyncGenerator[Any]:
    """The v2 parts of a run, with each snapshot as a dict."""
    config = with_handler(config, handler)
    # v2 forces every snapshot, a subgraph's too, into the root's schema class, and so raises or
    # drops keys. No option turns that off. v1, public and the default, has the same parts intact.
    version = "v1" if _has_class_schema(graph) else "v2"
    stream = graph.astream(input, config, version=version, subgraphs=subgraphs, **options)
    return _from_v1(stream, subgraphs) if version == "v1" else stream


def _has_class_schema(graph: object) -> bool:
    builder = getattr(graph, "builder", None)
    schemas = (getattr(builder, name, None) for name in ("state_schema", "output_schema"))
    return any(
        isinstance(schema, type) and (is_dataclass(schema) or BaseModel in schema.__mro__)
        for schema in schemas
    )


async def _from_v1(stream: AsyncGenerator[Any], subgraphs: bool) -> AsyncGenerator[Any]:
    async with aclosing(stream):
        async for chunk in stream:
            namespace, mode, data = chunk if subgraphs else ((), *chunk)
            part = {"type": mode, "ns": namespace, "data": data}
            if mode == "values" and isinstance(data, dict):
                part["interrupts"] = data.pop("__interrupt__", ())
            yield part
