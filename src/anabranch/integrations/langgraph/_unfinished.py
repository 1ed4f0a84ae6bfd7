"""Settles a step that did not finish, so that a chat can go on after it.

On a new input, LangGraph drops such a step whole: the results of its finished tasks, all that a
subgraph had done, and the text that the user read. The calls in the chat stay unanswered.

So a run that stops, fails or pauses leaves a note of what its `Witness` saw. The note is a
pending write of the thread's latest checkpoint, under an id that no task has, and LangGraph
passes it over. A new input first turns the step and its note into history, by `update_state`.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypedDict
from uuid import uuid4

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from langgraph.channels import BinaryOperatorAggregate, DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import END
from langgraph.graph.state import CompiledStateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import NodeBuilder, Pregel
from langgraph.types import Command, Overwrite, PregelTask, StateSnapshot, StateUpdate

from anabranch.history import IN_DOUBT, NEVER_RAN, NO_RESULT, pair_calls
from anabranch.integrations.langgraph._witness import CallState, TaskProgress, Witness

_NOTE = "anabranch_note"
_SETTLER = "anabranch_settle"


class _Note(TypedDict):
    number: int
    """A checkpoint's writes cannot be replaced, so the highest number counts."""
    whole: bool
    """Whether every run of this step was watched to its end. A killed one leaves no note."""
    tasks: dict[str, TaskProgress]


class BridgedThread:
    """One run's thread, or one reader's. Its methods run on LangGraph's loop."""

    def __init__(self, graph: Any, config: Any) -> None:
        self._graph = graph
        self._config = config
        self._chats = isinstance(
            graph.channels.get("messages"), BinaryOperatorAggregate | DeltaChannel
        )
        place = config["configurable"]
        self._chosen = place.get("checkpoint_id")
        self._latest = {"configurable": {"thread_id": place["thread_id"]}}
        self._found: str | None = None
        """The latest checkpoint from before the run. Any later one is the run's own."""
        self._found_whole = False

    @classmethod
    def of(cls, graph: Pregel[Any, Any, Any, Any], config: Any) -> BridgedThread | None:
        """None unless `config` names a stored thread of this graph, and not a subgraph's part."""
        place = config.get("configurable") or {}
        stores = isinstance(graph.checkpointer, BaseCheckpointSaver)
        named = place.get("thread_id") is not None and not place.get("checkpoint_ns")
        fits = isinstance(graph, CompiledStateGraph) and stores and named
        return cls(graph, config) if fits else None

    async def begin(self, input: Any) -> Any:
        """Make the thread ready for this input, and give the config to run with."""
        if input is None or isinstance(input, Command):
            await self._carry_on()
            return self._config
        settled = await self._settle(_answered_by(input))
        if settled is None or not self._chosen:
            return self._config
        place = {**self._config["configurable"], "checkpoint_id": _id_of(settled)}
        return {**self._config, "configurable": place}

    async def leave_note(self, witness: Witness) -> None:
        """For a run that did not finish."""
        if not self._chats:
            return
        # The run's own error matters more. With no note, its calls count as in doubt.
        with suppress(Exception):
            state = await self._graph.aget_state(self._latest, subgraphs=True)
            if not state.tasks:
                return
            note = await self._note(state.config)
            whole = self._found_whole or _id_of(state.config) != self._found
            tasks = witness.progress(task.id for task, _ in _unfinished(self._graph, state))
            for task_id, now in tasks.items():
                before = note["tasks"][task_id]["calls"] if task_id in note["tasks"] else {}
                for call_id, was in before.items():
                    if not isinstance(now["calls"].get(call_id), ToolMessage):
                        # One that asks again may have acted on its first answer.
                        now["calls"][call_id] = "started" if was == "asking" else was
            await self._write(state.config, note, whole, tasks)

    async def shown(self, state: StateSnapshot) -> StateSnapshot:
        """The latest state with what its unfinished step adds to the chat. Any other as it is."""
        if not (self._chats and state.tasks and "messages" in state.values):
            return state
        latest, live = await self._read()
        if not live or _id_of(latest.config) != _id_of(state.config):
            return state
        chat = self._chat(latest, await self._note(latest.config), closing=None)
        return state._replace(values={**state.values, "messages": chat})

    async def may_run_again(self, repeat_all: bool) -> bool:
        """Whether the step that a crash left can be carried on with no call made twice."""
        state, live = await self._read()
        if not live or (
            self._chats
            and state.tasks
            and any(
                each.result is None
                for each in pair_calls(self._chat(state, _no_note(), closing=None))
            )
        ):
            return False
        if _may_be_at_breakpoint(self._graph, state):
            return False
        return repeat_all or _all_retry(self._graph, state)

    async def _carry_on(self) -> None:
        """Should this run be killed, the note must not say that its calls never ran."""
        if self._chats and (saved := await self._graph.checkpointer.aget_tuple(self._latest)):
            note = _last_note(saved)
            self._found, self._found_whole = _id_of(saved.config), note["whole"]
            if note["number"]:
                tasks = {
                    id: TaskProgress(calls=t["calls"], replies=[])
                    for id, t in note["tasks"].items()
                }
                await self._write(saved.config, note, False, tasks)

    async def _settle(self, answered: set[str]) -> Any:
        """The config of the checkpoint that this makes, if one is needed."""
        state, live = await self._read()
        self._found = _id_of(state.config)
        steps = []
        if live and any(task.result is not None for task in state.tasks):
            steps.append([StateUpdate(None, END)])  # commits the writes of the finished tasks
        if self._chats and (stored := state.values.get("messages")):
            note = await self._note(state.config) if live and state.tasks else _no_note()
            chat = self._chat(state, note, closing=answered, live=live)
            if len(chat) > len(stored):
                appends = all(a is b for a, b in zip(chat, stored, strict=False))
                update: Any = chat[len(stored) :] if appends else Overwrite(chat)
                steps.append([StateUpdate(update, _SETTLER)])
        if not steps:
            return None
        # An update as one of the graph's own nodes would run that node's routers.
        settler = NodeBuilder().subscribe_only("messages").write_to("messages").build()
        nodes = {**self._graph.nodes, _SETTLER: settler.copy({"triggers": []})}
        graph = self._graph.copy({"nodes": nodes}) if self._chats else self._graph
        settled = await graph.abulk_update_state(state.config, steps)
        self._found = _id_of(settled)
        return settled

    async def _read(self) -> tuple[StateSnapshot, bool]:
        """The state, and whether it is live: the latest, with its finished tasks' writes."""
        # A write that a reducer refuses makes the live state unreadable. A new input drops it.
        with suppress(Exception):
            state = await self._graph.aget_state(self._latest, subgraphs=True)
            if self._chosen in (None, _id_of(state.config)):
                return state, True
        saved = None if self._chosen else await self._graph.checkpointer.aget_tuple(self._latest)
        return await self._graph.aget_state(saved.config if saved else self._config), False

    def _chat(
        self, state: StateSnapshot, note: _Note, closing: set[str] | None, live: bool = True
    ) -> list[Any]:
        """The messages as far as the step got. With `closing`, all other calls get an error."""
        chat = list(state.values.get("messages", ()))
        known = {getattr(message, "id", None) for message in chat}
        calls: dict[str, CallState] = {}
        replies: list[BaseMessage] = []
        unfinished = list(_unfinished(self._graph, state)) if live else []
        for task, inner in unfinished:
            chat += (message for message in inner if message.id not in known)
            known.update(message.id for message in inner)
            if progress := note["tasks"].get(task.id):
                calls |= progress["calls"]
                replies += progress["replies"]

        exchanges, results = pair_calls(chat), dict[int, list[ToolMessage]]()
        # The step's own calls are those of the last reply, unless a user has spoken since.
        this_turn = takewhile(lambda m: not isinstance(m, HumanMessage), reversed(chat))
        last = exchanges[-1].reply if unfinished and exchanges else None
        pending = next((message for message in this_turn if message is last), None)
        for exchange in exchanges:
            call_id, name = exchange.call["id"], exchange.call["name"]
            if exchange.result is not None or not call_id:
                continue
            current = exchange.reply is pending
            result = calls.get(call_id) if current else None
            if not isinstance(result, ToolMessage):
                if closing is None or call_id in closing:
                    continue
                text = self._verdict(call_id, calls, note) if current else NO_RESULT
                result = ToolMessage(text, tool_call_id=call_id, name=name, status="error")
            # The same id each time that it is read, so that a client can tell it again.
            result.id = result.id or f"{exchange.reply.id}-{call_id}"
            results.setdefault(id(exchange.reply), []).append(result)
        return [*_with_results(chat, results), *(r for r in replies if r.id not in known)]

    def _verdict(self, call_id: str, calls: Mapping[str, CallState], note: _Note) -> str:
        # Only a `ToolNode` is sure to report its calls.
        never_started = not calls and _has_tool_node(self._graph)
        return (
            NEVER_RAN
            if note["whole"] and (calls.get(call_id) == "asking" or never_started)
            else IN_DOUBT
        )

    async def _note(self, config: Any) -> _Note:
        return _last_note(await self._graph.checkpointer.aget_tuple(config))

    async def _write(
        self, config: Any, last: _Note, whole: bool, tasks: dict[str, TaskProgress]
    ) -> None:
        note = _Note(number=last["number"] + 1, whole=whole, tasks=tasks)
        await self._graph.checkpointer.aput_writes(config, [(_NOTE, note)], str(uuid4()))


def _no_note() -> _Note:
    return _Note(number=0, whole=False, tasks={})


def _last_note(saved: Any) -> _Note:
    notes: list[_Note] = [value for _, key, value in saved.pending_writes or () if key == _NOTE]
    return max(notes, key=lambda note: note["number"], default=_no_note())


def _id_of(config: Any) -> Any:
    return config["configurable"].get("checkpoint_id")


def _unfinished(graph: Any, state: StateSnapshot) -> Iterator[tuple[PregelTask, list[BaseMessage]]]:
    """Each unfinished task. One that is a subgraph and shares `messages` comes with those
    messages, and is followed by its own tasks.
    """
    for task in state.tasks:
        if task.result is not None:
            continue
        node = graph.nodes[task.name].bound
        if isinstance(task.state, StateSnapshot) and _shares_messages(node):
            yield (
                task,
                [m for m in task.state.values.get("messages", ()) if isinstance(m, BaseMessage)],
            )
            yield from _unfinished(node, task.state)
        else:
            yield task, []


def _may_be_at_breakpoint(graph: Any, state: StateSnapshot) -> bool:
    """A lost run may have stopped there for a person, whom `None` would pass over."""
    before = graph.interrupt_before_nodes
    for task in state.tasks:
        if graph.interrupt_after_nodes or before == "*" or task.name in before:
            return True
        inner = graph.nodes[task.name].bound
        nested = isinstance(inner, CompiledStateGraph) and isinstance(task.state, StateSnapshot)
        if nested and _may_be_at_breakpoint(inner, task.state):  # type: ignore[arg-type]
            return True
    return False


def _all_retry(graph: Any, state: StateSnapshot) -> bool:
    for task in state.tasks:
        node = graph.nodes[task.name]
        if task.result is None and not (node.retry_policy or graph.retry_policy):
            inner = task.state if isinstance(node.bound, CompiledStateGraph) else None
            if not isinstance(inner, StateSnapshot) or not _all_retry(node.bound, inner):
                return False
    return True


def _shares_messages(node: Any) -> bool:
    return isinstance(node, CompiledStateGraph) and "messages" in node.output_channels


def _has_tool_node(graph: Any) -> bool:
    nodes = [node.bound for node in graph.nodes.values()]
    return any(
        isinstance(n, ToolNode) or (_shares_messages(n) and _has_tool_node(n)) for n in nodes
    )


def _with_results(chat: list[Any], results: Mapping[int, list[ToolMessage]]) -> Iterator[Any]:
    """Each reply's new results go right after the ones that it has, as providers demand."""
    due: list[ToolMessage] = []
    for message in chat:
        if not isinstance(message, ToolMessage):
            yield from due
            due = results.get(id(message), [])
        yield message
    yield from due


def _answered_by(input: Any) -> set[str]:
    given = _field(input, "messages")
    messages = given if isinstance(given, list) else [given]
    return {id for message in messages if isinstance(id := _field(message, "tool_call_id"), str)}


def _field(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
