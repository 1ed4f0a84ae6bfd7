"""Makes served threads of those that a LangGraph checkpointer has."""

from collections.abc import Callable, Mapping
from typing import Any

from anabranch.server._errors import Refused
from anabranch.server._runner.setup import Setup
from anabranch.server._runner.threads import state_key
lazy from anabranch.integrations.langgraph._copying import ThreadCopier

type Owner = str | Callable[[str, Mapping[str, Any]], str | None] | None


async def adopt(setup: Setup, name: str, source: Any, owner: Owner) -> int:
    graph: Any = setup.graphs.get(name)
    if graph is None or graph.storage_format != "LangGraph":
        raise ValueError(f"{name!r} is not a LangGraph graph that this app serves.")
    threads, found = ThreadCopier(graph.graph, source), []
    for thread_id, metadata in (await threads.metadata()).items():
        is_served = thread_id.startswith("thread/") and thread_id.count("/") > 1
        if not is_served and metadata.get("graph_id", name) == name:
            identity = owner(thread_id, metadata) if callable(owner) else owner
            try:
                found.append((identity, thread_id, state_key(identity, thread_id)))
            except Refused as error:
                raise ValueError(f"Thread {thread_id!r:.80} cannot be adopted. {error}") from None
    count = 0
    for identity, thread_id, key in found:
        if await setup.threads.get(identity, thread_id) is None:
            await threads.copy(thread_id, key)
            # Last, so that a copy that was cut short is made again.
            await setup.threads.ensure(identity, thread_id, {}, name)
            count += 1
    return count
