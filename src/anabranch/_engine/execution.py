"""Calling a graph: on its own, or inside a node, where it is a subgraph."""

from typing import Any

from anyio import get_cancelled_exc_class

from anabranch._emitting.context import GraphContext, TaskContext, current_task
from anabranch._emitting.tool_call import cause_in
from anabranch._engine.blueprint import Blueprint
from anabranch._engine.commands import RunConfig, merge_config
from anabranch._engine.sinks import Both, Unwatched
from anabranch._engine.supersteps import Supersteps
from anabranch._protocol.errors import RunAborted
from anabranch._protocol.sink import Outcome, ScopeInfo, Sink
from anabranch._protocol.snapshot import snapshot


class Graph:
    def __init__(
        self, blueprint: Blueprint, name: str | None, transformers: tuple[Any, ...]
    ) -> None:
        self.name = name
        self._blueprint = blueprint
        self._info = ScopeInfo((), name, None, blueprint.output_keys, transformers)

    async def ainvoke(self, input: Any, config: RunConfig | None = None) -> Any:
        """Run to the end, and return the final state."""
        state = (await self._execute(input, config, None)).output
        return {key: value for key, value in state.items() if key in self._blueprint.output_keys}

    async def _execute(self, input: Any, config: RunConfig | None, sink: Sink | None) -> Outcome:
        caller = current_task.get()
        if caller is not None and not caller.ended and caller.on_loop():
            return await self._execute_below(caller, input, config, sink)
        context = GraphContext(sink or Unwatched(), (), merge_config(None, config), None)
        return await Supersteps(self._blueprint, context, output_only=False).run(input)

    async def _execute_below(
        self, caller: TaskContext, input: Any, config: RunConfig | None, watcher: Sink | None
    ) -> Outcome:
        parent = caller.graph
        config = merge_config(parent.config, config)
        segment = f"{caller.node}:{caller.id}" + (f":{caller.calls}" if caller.calls else "")
        caller.calls += 1
        namespace = (*parent.namespace, segment)
        caller.flush()
        name = self.name or caller.node
        info = self._info._replace(namespace=namespace, graph_name=name, cause=cause_in(caller))
        sink = parent.sink.open(info)
        watched = sink if watcher is None else Both(watcher, sink, namespace)
        context = GraphContext(watched, namespace, config, caller)
        try:
            # As on LangGraph, a subgraph shows its private keys only if its caller streams it.
            steps = Supersteps(self._blueprint, context, output_only=watcher is None)
            outcome = await steps.run(input)
        except BaseException as error:
            stopped = isinstance(error, RunAborted) and context.stop_reason() is not None
            if stopped or isinstance(error, get_cancelled_exc_class()):
                sink.close(Outcome("cancelled", error=context.cancellation()))
            else:
                sink.close(Outcome("failed", error=error))
            raise
        sink.close(outcome._replace(output=snapshot(outcome.output)) if sink.modes else outcome)
        return outcome
