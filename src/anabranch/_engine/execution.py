"""Calling a graph: on its own, or inside a node, where it is a subgraph."""

from typing import TYPE_CHECKING, Any

from anyio import get_cancelled_exc_class, get_current_task

from anabranch._emitting.context import GraphContext, TaskContext, current_task
from anabranch._emitting.tool_call import cause_in, ledger_in
from anabranch._engine.blueprint import Blueprint
from anabranch._engine.commands import RunConfig, merge_config
from anabranch._engine.sinks import Both, Unwatched
from anabranch._engine.supersteps import Supersteps
from anabranch._engine.task import Task
from anabranch._protocol.errors import CheckpointError, RunAborted
from anabranch._protocol.interrupts import Paused, as_output
from anabranch._protocol.sink import Outcome, ScopeInfo, Sink
from anabranch._protocol.snapshot import snapshot

if TYPE_CHECKING:
    from anabranch._engine.threads import Threads


class Graph:
    def __init__(
        self,
        blueprint: Blueprint,
        name: str | None,
        transformers: tuple[Any, ...],
        checkpointer: Any = None,
    ) -> None:
        self.name = name
        self.checkpointer = checkpointer
        self._blueprint = blueprint
        self._info = ScopeInfo((), name, None, blueprint.output_keys, transformers)
        self._threads: Threads | None = None
        if checkpointer is not None:
            from anabranch._engine import threads  # graphs without a checkpointer never load it

            self._threads = threads.Threads(blueprint, checkpointer)

    async def ainvoke(self, input: Any, config: RunConfig | None = None) -> Any:
        """Run to the end or to a pause, and return the state."""
        outcome = await self._execute(input, config, None)
        return as_output(outcome.output, self._blueprint.output_keys, outcome.interrupts)

    async def _execute(self, input: Any, config: RunConfig | None, sink: Sink | None) -> Outcome:
        caller = current_task.get()
        if caller is not None and not caller.ended and caller.on_loop():
            return await self._execute_below(caller, input, config, sink)
        context = GraphContext(sink or Unwatched(), (), merge_config(None, config), None)
        if self._threads is not None:
            return await self._threads.run(context, input)
        return await self._unstored(context, output_only=False).run(input)

    def _unstored(self, context: GraphContext, *, output_only: bool) -> Supersteps:
        blueprint = self._blueprint
        if names := blueprint.interrupt_before or blueprint.interrupt_after:
            raise CheckpointError(
                f"There is a breakpoint at {min(names)!r}, but the run could not be resumed: it "
                "has no checkpointer. Give the outermost graph one."
            )
        return Supersteps(blueprint, context, output_only=output_only)

    async def _run_below(
        self, context: GraphContext, caller: TaskContext, input: Any, *, watched: bool
    ) -> Outcome:
        """A subgraph is stored with its caller, and pauses it."""
        ledger: Any = ledger_in(caller)
        # As on LangGraph, a subgraph shows its private keys only if its caller streams it.
        if ledger is None:
            return await self._unstored(context, output_only=not watched).run(input)
        from anabranch._engine.durable import DurableSupersteps

        blueprint, here = self._blueprint, get_current_task()
        # A graph that is a node stays the same graph when its own nodes change.
        is_node = isinstance(caller, Task) and caller.spec.subgraph is blueprint
        journal = ledger.subgraph(
            () if is_node else blueprint.nodes,
            blueprint.read_input(input),
            here.parent_id if watched else here.id,  # a stream runs its graph in a child task
        )
        steps = DurableSupersteps(blueprint, context, journal, output_only=not watched)
        ledger.running += 1
        try:
            return await steps.run(input)
        finally:
            ledger.running -= 1

    def _own_threads(self, caller: TaskContext, config: RunConfig | None) -> Threads | None:
        """A call that names another thread runs on that thread, in its own graph's store."""
        if self._threads is None or config is None:
            return None
        thread_id = (config.get("configurable") or {}).get("thread_id")
        callers = caller.graph.config["configurable"].get("thread_id")
        same = caller.ledger is not None and thread_id == callers
        return None if thread_id is None or same else self._threads

    async def _execute_below(
        self, caller: TaskContext, input: Any, given: RunConfig | None, watcher: Sink | None
    ) -> Outcome:
        parent = caller.graph
        config = merge_config(parent.config, given)
        threads = self._own_threads(caller, given)
        if threads is not None and given is not None:
            config["configurable"]["checkpoint_id"] = given["configurable"].get("checkpoint_id")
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
            if threads is not None:
                outcome = await threads.run(context, input)
            else:
                outcome = await self._run_below(context, caller, input, watched=watcher is not None)
        except BaseException as error:
            stopped = isinstance(error, RunAborted) and context.stop_reason() is not None
            if stopped or isinstance(error, get_cancelled_exc_class()):
                sink.close(Outcome("cancelled", error=context.cancellation()))
            else:
                sink.close(Outcome("failed", error=error))
            raise
        sink.close(outcome._replace(output=snapshot(outcome.output)) if sink.modes else outcome)
        if outcome.status == "interrupted" and threads is None:
            raise Paused(outcome.interrupts, outcome.output)
        return outcome
