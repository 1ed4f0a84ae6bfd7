"""Calling a graph: on its own, or inside a node, where it is a subgraph."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from anyio import create_task_group, get_cancelled_exc_class, get_current_task

from anabranch._emitting.context import GraphContext, TaskContext, current_task
from anabranch._emitting.place import current_place
from anabranch._emitting.tool_call import cause_in, hand_up, ledger_in
from anabranch._engine.blueprint import Blueprint
from anabranch._engine.effect import Effect
from anabranch._engine.schema import fields_of
from anabranch._engine.sinks import Both, Unwatched
from anabranch._engine.supersteps import Supersteps
from anabranch._engine.task import Task
from anabranch._protocol.commands import RunConfig, merge_config
from anabranch._protocol.control import RunControl
from anabranch._protocol.errors import CheckpointError, RunAborted
from anabranch._protocol.interrupts import Paused, as_output
from anabranch._protocol.sink import Outcome, ScopeInfo, Sink
from anabranch._protocol.snapshot import snapshot

# A graph without a checkpointer never loads these.
lazy from anabranch._engine.durable import DurableSupersteps
lazy from anabranch._engine.store import StoredThreads


class Invocable(ABC):
    """What a node can be or call, whichever engine runs it."""

    name: str | None
    """The name that it was compiled with, if any."""
    context: Any = None
    """What its runs get as `runtime.context`. As a subgraph, it gets its caller's by default."""
    control: RunControl | None = None
    """The control that `with_control` gave it."""
    interrupt_before: frozenset[str] = frozenset()
    """The nodes that `with_breakpoints` has it pause before."""
    interrupt_after: frozenset[str] = frozenset()
    """The nodes that `with_breakpoints` has it pause after."""
    _info: ScopeInfo

    def _as_node(self, input: Any) -> Awaitable[Any]:
        return self._invoke(input, None, own_task=False)

    async def _invoke(self, input: Any, config: RunConfig | None, *, own_task: bool) -> Any:
        caller = calling_node()
        if self._info.transformers and (caller is None or type(caller.graph.sink) is Unwatched):
            outcome = await self._execute_watched(input, config)
        elif own_task:
            outcome = await _in_own_task(partial(self._execute, input, config, None))
        else:
            outcome = await self._execute(input, config, None)
        return as_output(outcome.output, self._info.output_keys, outcome.interrupts)

    @abstractmethod
    async def _execute_watched(self, input: Any, config: RunConfig | None) -> Outcome:
        """`_execute`, with a sink that runs the graph's own transformers."""

    @abstractmethod
    async def _execute(self, input: Any, config: RunConfig | None, sink: Sink | None) -> Outcome:
        """One run, into `sink` if there is one, and into the run of the node that calls it."""

    async def _as_subgraph(
        self,
        caller: TaskContext,
        config: Any,
        watcher: Sink | None,
        run: Callable[[GraphContext], Awaitable[Outcome]],
    ) -> Outcome:
        """Announce a subgraph of the caller's run, await `run`, and tell how it ended."""
        parent = caller.graph
        segment = f"{caller.node}:{caller.id}" + (f":{caller.calls}" if caller.calls else "")
        caller.calls += 1
        namespace = (*parent.namespace, segment)
        caller.flush()
        name = self.name or caller.node
        cause = cause_in(caller)
        info = self._info._replace(
            namespace=namespace,
            graph_name=name,
            cause=cause,
            agent_name=self.name if cause else None,
        )
        sink = parent.sink.open(info)
        watched = sink if watcher is None else Both(watcher, sink, namespace)
        context = self._call_context(watched, namespace, config, caller)
        if self._is_node_of(caller):  # it shares its parent's keys
            context.private_keys, context.control = parent.private_keys, parent.control
        try:
            outcome = await run(context)
        except BaseException as error:
            stopped = isinstance(error, RunAborted) and context.stop_reason() is not None
            if stopped or isinstance(error, get_cancelled_exc_class()):
                sink.close(Outcome("cancelled", error=context.cancellation()))
            else:
                sink.close(Outcome("failed", error=error))
            raise
        sink.close(outcome._replace(output=snapshot(outcome.output)) if sink.modes else outcome)
        return outcome

    def _call_context(
        self, sink: Sink, namespace: tuple[str, ...], config: Any, caller: TaskContext | None
    ) -> GraphContext:
        context = GraphContext(sink, namespace, config, caller, self.context)
        context.called_from = current_place()
        context.interrupt_before = self.interrupt_before
        context.interrupt_after = self.interrupt_after
        return context

    def _is_node_of(self, caller: TaskContext) -> bool:
        return isinstance(caller, Task) and caller.spec.action.function == self._as_node


class BlueprintGraph(Invocable):
    """A graph that this engine runs."""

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
        self._threads: StoredThreads | None = None
        if checkpointer is not None:
            self._threads = StoredThreads(blueprint, checkpointer)

    async def _as_node(self, input: Any) -> Any:
        await super()._as_node(input)
        return cast(Task, current_task.get()).effect

    async def _execute(self, input: Any, config: RunConfig | None, sink: Sink | None) -> Outcome:
        if (caller := calling_node()) is not None:
            return await self._execute_below(caller, input, config, sink)
        context = self._call_context(sink or Unwatched(), (), merge_config(None, config), None)
        context.control = self.control
        if self._threads is not None:
            return await self._threads.run(context, input)
        return await self._unstored(context, output_only=False).run(input)

    def _unstored(self, context: GraphContext, *, output_only: bool) -> Supersteps:
        blueprint = self._blueprint
        of_call = context.interrupt_before or context.interrupt_after
        if names := of_call or blueprint.interrupt_before or blueprint.interrupt_after:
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
        context.has_parent = True
        if ledger is None:
            steps = self._unstored(context, output_only=not watched)
            return await self._run_for(caller, steps, input)
        blueprint, is_node = self._blueprint, self._is_node_of(caller)
        journal = ledger.subgraph(
            () if is_node else blueprint.nodes,  # a node is the same graph when its nodes change
            {} if is_node else blueprint.read_input(input),  # and its task's only call
            ledger.owner if is_node else get_current_task().parent_id,  # calls run in a child task
        )
        steps = DurableSupersteps(blueprint, context, journal, output_only=not watched)
        ledger.running += 1
        try:
            return await self._run_for(caller, steps, input)
        finally:
            ledger.running -= 1

    async def _run_for(self, caller: TaskContext, steps: Supersteps, input: Any) -> Outcome:
        """Run a subgraph, and give its caller what it has for its parent."""
        given = input
        if isinstance(caller, Task) and self._is_node_of(caller):
            steps.effect = Effect(self._blueprint, caller.blueprint)
            if caller.send is None:
                given = steps.effect.as_input(fields_of(input) or {})
        outcome = await steps.run(given)
        if outcome.status == "completed":
            hand_up(caller, steps.for_parent)
            if isinstance(caller, Task) and steps.effect is not None:
                caller.effect = steps.effect.update(outcome.output, fields_of(input) or {})
        return outcome

    async def _execute_below(
        self, caller: TaskContext, input: Any, given: RunConfig | None, watcher: Sink | None
    ) -> Outcome:
        config = merge_config(caller.graph.config, given)
        threads = self._threads if names_own_thread(caller, given) else None
        if threads is not None and given is not None:
            config["configurable"]["checkpoint_id"] = given["configurable"].get("checkpoint_id")

        def run(context: GraphContext) -> Awaitable[Outcome]:
            if threads is not None:
                return threads.run(context, input)
            return self._run_below(context, caller, input, watched=watcher is not None)

        outcome = await self._as_subgraph(caller, config, watcher, run)
        if outcome.status == "interrupted" and threads is None:
            raise Paused(outcome.interrupts, outcome.output)
        return outcome


def calling_node() -> TaskContext | None:
    """The node that is calling a graph, which is then its subgraph."""
    caller = current_task.get()
    return caller if caller is not None and not caller.ended and caller.on_loop() else None


def names_own_thread(caller: TaskContext, config: RunConfig | None) -> bool:
    """A call that names another thread runs on that thread, in its own graph's store."""
    thread_id = ((config or {}).get("configurable") or {}).get("thread_id")
    callers = caller.graph.config["configurable"].get("thread_id")
    return thread_id is not None and (caller.ledger is None or thread_id != callers)


async def _in_own_task(run: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """So that what a node does to its task, such as set a context variable, stays in its run."""
    ended: list[Outcome | BaseException] = []
    cancelled = get_cancelled_exc_class()

    async def record() -> None:
        try:
            ended.append(await run())
        except cancelled:
            raise
        except BaseException as error:  # kept, so that the group does not wrap it
            ended.append(error)

    try:
        async with create_task_group() as group:
            group.create_task(record())
    except cancelled:
        if not (ended and isinstance(ended[0], Exception)):  # a real failure outranks it
            raise
    if not ended:
        raise RuntimeError("A router raised a cancellation of its own.")
    if isinstance(ended[0], Outcome):
        return ended[0]
    raise cast(BaseException, ended.pop())  # popped, so that its traceback makes no cycle
