"""What a client may put into a run: its input and its answers, checked against its thread."""

import re
from collections.abc import Mapping
from dataclasses import replace
from time import time
from typing import Any

from anabranch import END, Command, Graph, InvalidUpdateError
from anabranch.server._errors import Conflict, Invalid
from anabranch.server._runner.resent import speaks_for_the_graph, without_resent
from anabranch.server._runner.setup import Setup
from anabranch.server._runner.spec import NO_ANSWER, RunSpec
from anabranch.server._runner.states import load_state, place
from anabranch.server._trust.runs import (
    ANSWERED,
    check_carrying_on,
    check_command,
    check_going_back,
    own_input,
)

_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")


async def prepare(setup: Setup, spec: RunSpec) -> tuple[RunSpec, float]:
    """At a run's turn: fit its input to what is stored, and only then record the thread.

    Gives the run as it is to be made, and the time.
    """
    graph, given, key, state = setup.graph(spec.graph), spec.input, spec.key, None
    if key is not None and spec.thread_id is not None:
        known = await setup.threads.get(spec.owner, spec.thread_id)
        check_graph(known and known.graph, spec.graph)
        resends = spec.by_operator and graph.storage != "none" and speaks_for_the_graph(given)
        if carries_on(given) or spec.checkpoint_id or resends or (known and not spec.by_operator):
            state = await load_state(graph, key, spec.checkpoint_id)
        if resends and isinstance(given, Mapping):
            given = without_resent(given, state, await _was_stopped(setup, spec))
    elif spec.checkpoint_id:
        raise Invalid("A run with no thread has no checkpoint to start from.")
    if not spec.by_operator:
        spec = await _as_end_user(graph, spec, state)
        given = spec.input
    if graph.storage != "none" and carries_on(given):
        any_pause = graph.keeps_old_pauses and bool(spec.checkpoint_id)
        given = fit_to_state(given, state, any_pause=any_pause)
    await check_values(graph, given, key and place(key, spec.checkpoint_id))
    return replace(spec, input=given), await record_thread(setup, spec)


async def _as_end_user(graph: Graph[Any], spec: RunSpec, state: Any) -> RunSpec:
    given: Any = spec.input
    named = bool(spec.checkpoint_id)
    if named:
        latest = await load_state(graph, spec.key or "")
        if latest.config["configurable"]["checkpoint_id"] != spec.checkpoint_id:
            await check_going_back(graph, state, given, answers=_answers(given))
        elif carries_on(given):  # with the name, LangGraph would run finished tasks again
            spec, state = replace(spec, checkpoint_id=None), latest
    if state and carries_on(given):
        ids = (given.resume if _by_id(given.resume) else ()) if _answers(given) else None
        check_carrying_on(state, ids)
    if isinstance(given, Mapping):
        return replace(spec, input=own_input(graph, given, state, named=named))
    return spec


def _answers(given: Any) -> bool:
    return isinstance(given, Command) and given.resume is not NO_ANSWER


def _by_id(answers: Any) -> bool:
    return isinstance(answers, Mapping) and any(map(_INTERRUPT_ID.fullmatch, answers))


def admissible(graph: Graph[Any], spec: RunSpec) -> RunSpec:
    """The checks that need no thread, made before the run waits for its turn."""
    given = spec.input
    check_input(graph, given)
    if spec.by_operator:
        return spec
    check_command(given)
    # After a wait, an answer that names no question could fall to one that its user never saw.
    blind = given is None or (isinstance(given, Command) and not _by_id(given.resume))
    return replace(spec, if_busy="reject") if blind else spec


async def record_thread(setup: Setup, spec: RunSpec) -> float:
    """Gives the time, but none before the thread was made, by a clock that may be ahead."""
    if spec.thread_id is None:
        return time()
    record = await setup.threads.ensure(
        spec.owner, spec.thread_id, spec.thread_metadata, spec.graph
    )
    check_graph(record.graph, spec.graph)
    return max(time(), record.created_at)


def check_graph(bound: Any, graph: str) -> None:
    # Another graph could show keys that this one keeps private.
    if bound not in (None, graph):
        raise Conflict(f"This thread belongs to the graph {bound!r}.")


async def _was_stopped(setup: Setup, spec: RunSpec) -> bool:
    """Whether the thread's last run was cancelled or has failed."""
    last: Any = await setup.log.latest(spec.key or "")
    if last is None or last.run_id == spec.run_id:
        runs = (await setup.runs.of(spec.owner, spec.thread_id or "")).values()
        last = max((r for r in runs if r.started_at), key=lambda r: r.started_at or 0, default=None)
    return last is not None and last.status != "success"


def check_input(graph: Graph[Any], given: Any) -> None:
    if isinstance(given, Command):
        # A jump could skip an approval, and a `Send` could hand a node any state.
        targets = given.goto if isinstance(given.goto, list | tuple) else [given.goto]
        if any(target != END for target in targets):
            raise Invalid(f"A client's goto can only be {END!r}.")
        given = given.update
    if given is None:
        return
    if graph.input_keys is not None and (unknown := given.keys() - graph.input_keys):
        takes = ", ".join(sorted(graph.input_keys))
        raise Invalid(f"{min(unknown)!r:.80} is not an input. The graph takes: {takes}.")


async def check_values(graph: Graph[Any], given: Any, config: Any) -> None:
    """`config` names the state that they would be applied to, if there is one."""
    try:
        await graph.acheck_input(given, config)
    except InvalidUpdateError as error:
        raise Invalid(str(error)) from None


def carries_on(given: Any) -> bool:
    return given is None or isinstance(given, Command)


def fit_to_state(given: Any, state: Any, *, any_pause: bool) -> Any:
    """`given` with its answers by id, if the thread in this state can take it.

    A state lists the last pause of its step. With `any_pause`, the engine checks for earlier ones.
    """
    if state is None or state.created_at is None:
        raise Invalid("There is nothing to carry on from. Start with an input.")
    if not _answers(given):
        return given
    ids, answers = [item.id for item in state.interrupts], given.resume
    if not ids:
        raise Conflict(f"This thread has no pending interrupt to resume. {ANSWERED}")
    if _by_id(answers) or (isinstance(answers, Mapping) and answers.keys() & ids):
        if not any_pause and (unknown := answers.keys() - ids):
            raise Invalid(f"No pending interrupt has the id {min(unknown)!r:.80}.")
        return given
    if len(ids) > 1:
        raise Invalid(f"{len(ids)} interrupts are pending, so answer each by its id.")
    return Command(update=given.update, goto=given.goto, resume={ids[0]: answers})
