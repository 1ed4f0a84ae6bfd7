"""What an end user's run may be: where in the thread it starts, and what it brings."""

from collections.abc import Collection, Mapping
from typing import Any

from anabranch import START, Command, Graph, StateSnapshot
from anabranch.server._errors import Conflict, Forbidden
from anabranch.server._trust.messages import clients_calls, own_part

ANSWERED = "The question was already answered, or the chat has moved on."
_MID_TURN = (
    "This checkpoint is not the start of a turn, and a run from it could repeat what the turn did. "
    "Regenerate the first reply after the user's message, or edit that message. "
    "Only the operator may run from here. See create_app(trusted=), or serve --trust."
)


def check_command(given: Any) -> None:
    """An update in mid-turn could change what a node has checked, before the next acts on it."""
    if isinstance(given, Command) and given.update:
        raise Forbidden.to("update the state in a command")


def check_carrying_on(state: StateSnapshot, named: Collection[str] | None) -> None:
    """For a run with no input. `named` has the ids that it answers, or is None for no answer."""
    pending = {item.id for item in state.interrupts}
    if named is None and pending:  # the node would do again all that precedes its question
        raise Conflict("This thread waits for an answer. Give one, or send a new message.")
    if named and not pending.issuperset(named):
        raise Conflict(ANSWERED)


async def check_going_back(
    graph: Graph[Any], state: StateSnapshot, given: Any, *, answers: bool
) -> None:
    """`state` is at a checkpoint that is not the thread's latest."""
    if answers:
        raise Conflict(ANSWERED)
    if isinstance(given, Mapping):
        allowed = await _precedes_a_turn(graph, state)
    else:  # a step that once paused may hold its answers, and would act on them again
        asked = any(task.interrupts for task in state.tasks)
        allowed = not asked and await _begins_a_turn(graph, state)
    if not allowed:
        raise Forbidden(_MID_TURN)


def own_input(
    graph: Graph[Any], given: Mapping[str, Any], state: StateSnapshot | None, *, named: bool
) -> dict[str, Any]:
    """The input without what the user may not write. `named`: the run names this checkpoint."""
    # Our engine's first checkpoint has the first message in it, so an edit must replace that.
    edits = bool(named and state and state.parent_config is None and _took_input(state))
    values = state.values if state and isinstance(state.values, Mapping) else {}
    # At a pause or after a Stop, open calls are still the graph's to answer.
    finished = not (state and (state.tasks or state.next))
    kept = {}
    for key, value in given.items():
        waiting = clients_calls(values.get(key), graph.tool_names) if finished else set()
        kept[key] = own_part(key, value, values.get(key), waiting, edits=edits)
    if any(given.values()) and not any(kept.values()):  # to run would only repeat the last turn
        raise Forbidden.to("write these messages, and the input has nothing else")
    return kept


async def _precedes_a_turn(graph: Graph[Any], state: StateSnapshot) -> bool:
    """A turn follows one that finished, or one that the user passed over by a new message."""
    if not (state.tasks or state.next) or _took_input(state):
        return True
    here: Any = state.config["configurable"]
    thread: Any = {"configurable": {"thread_id": here["thread_id"]}}
    async for later in graph.aget_state_history(thread):
        if _id_in(later.config) == here["checkpoint_id"]:
            break
        if _id_in(later.parent_config) == here["checkpoint_id"] and _took_input(later):
            return True
    return False


async def _begins_a_turn(graph: Graph[Any], state: StateSnapshot) -> bool:
    """Whether no node has run since the input. LangGraph applies that in a step of its own."""
    while not _took_input(state):
        if state.parent_config is None:
            return False
        is_copy, state = _source(state) == "fork", await graph.aget_state(state.parent_config)
        if not is_copy:  # a turn that was regenerated before begins at a copy
            return state.next == (START,)
    return True


def _took_input(state: StateSnapshot) -> bool:
    return _source(state) == "input"


def _source(state: StateSnapshot) -> str | None:
    return (state.metadata or {}).get("source")


def _id_in(config: Any) -> Any:
    return config and config["configurable"].get("checkpoint_id")
