"""A graph that a function builds anew for each run."""

from annotationlib import Format
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from copy import copy
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable, iscoroutinefunction, signature
from typing import Any, Self

from anyio import to_thread
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.memory import InMemoryStore

from anabranch import PartFeeder
from anabranch.integrations.langgraph import LangGraphBridge


@dataclass(frozen=True, kw_only=True)
class _Runtime:
    """What `langgraph_sdk.runtime.ServerRuntime` describes. The SDK's own classes are private."""

    access_context: str
    store: Any
    user: Any = None
    context: Any = None

    @property
    def execution_runtime(self) -> Self | None:
        return self if self.access_context == "threads.create_run" else None

    def ensure_user(self) -> Any:
        if self.user is None:
            raise PermissionError(
                f"This call of the factory, for {self.access_context}, has no user."
            )
        return self.user


class Factory:
    """A function, sync or async, that returns a LangGraph graph or a context manager over one.

    It may take a config, a `ServerRuntime`, or both.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._takes_runtime = {
            name: name == "runtime" or "ServerRuntime" in str(parameter.annotation)
            for name, parameter in signature(
                function, annotation_format=Format.STRING
            ).parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if parameter.default is parameter.empty or name in ("config", "runtime")
        }
        if len(self._takes_runtime) > len(set(self._takes_runtime.values())):
            raise TypeError("A factory takes at most a config and a ServerRuntime.")

    async def graph(self) -> LangGraphBridge:
        """Builds one graph now, with no settings. It gives the keys, and reads stored threads."""
        runtime = _Runtime(access_context="threads.read", store=InMemoryStore())
        async with self.built({"configurable": {}}, runtime) as graph:
            bridge = _Rebuilt(graph, None, {"durability": None})
        bridge.factory = self
        return bridge

    @asynccontextmanager
    async def built(self, config: Any, runtime: Any) -> AsyncIterator[Any]:
        given = {name: runtime if takes else config for name, takes in self._takes_runtime.items()}
        build = partial(self._function, **given)
        async with AsyncExitStack() as stack:
            made: Any = build() if iscoroutinefunction(build) else await to_thread.run_sync(build)
            if isawaitable(made):
                made = await made
            if isinstance(made, AbstractAsyncContextManager):
                made = await stack.enter_async_context(made)
            elif isinstance(made, AbstractContextManager):
                made = stack.enter_context(made)
            if isinstance(made, StateGraph):
                made = made.compile()
            if not isinstance(made, Pregel):
                raise TypeError(f"A factory gives a LangGraph graph, not a {type(made).__name__}.")
            yield made


class _Rebuilt(LangGraphBridge):
    factory: Factory

    async def produce(self, input: Any, config: Any, feeder: PartFeeder) -> None:
        config = config or {}
        configurable = config.get("configurable", {})
        runtime = _Runtime(
            access_context="threads.create_run",
            user=configurable.get("langgraph_auth_user"),
            store=self.graph.store,
            context=self.context,
        )
        # Factories read their settings from the config, wherever the client has put them.
        context = (
            self.context
            if isinstance(self.context, Mapping)
            else getattr(self.context, "__dict__", {})
        )
        settings = {**config, "configurable": {**context, **configurable}}
        async with self.factory.built(settings, runtime) as graph:
            if _privacy(graph) != _privacy(self.graph):
                raise TypeError(
                    "Every graph of a factory must have the same output keys and transformers."
                )
            run = copy(self)
            kept = {"checkpointer": self.graph.checkpointer, "store": self.graph.store}
            config_of_its_own = _without(graph.config or {}, context.keys() - configurable.keys())
            run._use(graph.copy({**kept, "config": config_of_its_own}))
            await LangGraphBridge.produce(run, input, config, feeder)


def _without(config: Mapping[str, Any], context_keys: set[str]) -> dict[str, Any]:
    """A factory may end in `with_config(config)`, and LangGraph stores and streams a config."""
    return dict(config) | {
        part: {key: value for key, value in config[part].items() if key not in context_keys}
        for part in ("configurable", "metadata")
        if part in config
    }


def _privacy(graph: Any) -> Any:
    """What decides which parts of a state are shown. It is read from the first graph alone."""
    makers = (getattr(maker, "func", maker) for maker in graph.stream_transformers)
    return set(graph.output_channels), [getattr(x, "__qualname__", type(x)) for x in makers]
