"""What a client may put into a run's config."""

import re
from typing import Any

from anabranch import Graph
from anabranch.server._http.fields import Fields
from anabranch.server._limits import ServerLimits

_RESERVED = re.compile(r"(thread_id|run_id|identity|checkpoint_(id|ns|map))$|__|langgraph_auth_")


def safe_config(given: Fields, graph: Graph[Any], limits: ServerLimits) -> dict[str, Any]:
    """Reserved keys are dropped and limits capped, as a calling graph sends its own along."""
    config: dict[str, Any] = {"configurable": _unreserved(given.object("configurable"))}
    if metadata := _unreserved(given.object("metadata")):
        config["metadata"] = metadata
    if tags := given.get("tags", list):
        config["tags"] = [str(tag) for tag in tags]
    for name in ("recursion_limit", "max_concurrency"):
        if (asked := given.get(name, int)) is not None and asked < 1:
            raise given.invalid(name, "must be 1 or more")
        if bounds := [n for n in (asked, getattr(limits, name), graph.config.get(name)) if n]:
            config[name] = min(bounds)
    return config


def _unreserved(given: Fields) -> dict[str, Any]:
    return {key: value for key, value in given.values.items() if not _RESERVED.match(key)}
