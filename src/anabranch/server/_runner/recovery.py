"""Decides how a run goes on, if it can, after its worker has gone in mid-attempt."""

from dataclasses import replace
from time import time_ns
from typing import Any

from anyio import sleep

from anabranch import Command, Graph, ThreadBusy
from anabranch._wire.entries import EntryWriter, Opening, new_event
from anabranch.recording import to_json
from anabranch.server._errors import WORKER_LOST
from anabranch.server._formats.encoder import EVENTS_LOST
from anabranch.server._log.interface import LogWriter
from anabranch.server._runner.setup import Setup
from anabranch.server._runner.shown import shown
from anabranch.server._runner.spec import NO_ANSWER, RunSpec
from anabranch.server._runner.states import load_state, place
from anabranch.server._runner.tickets import Progress, Ticket

_RETRY = 0.1
_NUMBERS_PER_LOG = 10**9


async def mark(graph: Graph[Any], key: str) -> str:
    """Text that changes once a run has stored its input, or has gone past a question."""
    state = await load_state(graph, key)
    checkpoint = state.config["configurable"].get("checkpoint_id") if state.created_at else None
    return to_json([checkpoint, state.interrupts])


def carried_on(spec: RunSpec) -> RunSpec:
    return replace(spec, input=None, checkpoint_id=None)


async def restore_log(
    setup: Setup, progress: Progress, writer: LogWriter, ticket: Ticket
) -> Progress:
    """Fill the new log of a run that the old one has lost, or has left in its ticket."""
    entries = progress.entries or await _in_place_of_lost_entries(setup, progress)
    # Of the last entries, only the ending itself can be read without those before.
    ending = progress.ending and (progress.ending[0], progress.ending[1][-1:])
    progress = replace(progress, logs=progress.logs + 1, entries=(), ending=ending)
    await ticket.save(progress)  # first, so that no later log has these numbers
    await writer.append(entries)
    return progress


async def _in_place_of_lost_entries(setup: Setup, progress: Progress) -> list[str]:
    """Frames get numbers that no earlier log had, so that no old cursor seems to fit."""
    spec, now = progress.spec, time_ns() // 1_000_000
    if not progress.started_at:
        return [Opening(spec.options).entry()]
    writer, opening = EntryWriter(), Opening(spec.options, progress.logs * _NUMBERS_PER_LOG)
    lost = new_event(EVENTS_LOST, [], now, {"reason": WORKER_LOST[0]})
    entries = [opening.entry(), *writer.encode(lost)]
    if progress.ending is not None:  # so no attempt will show the state
        graph = setup.graph(spec.graph)
        stored = await load_state(graph, spec.key or "")
        state = await shown(graph, setup.transformers, stored, spec.thread_id or "")
        values = new_event("values", [], now, state.values)
        values["params"]["interrupts"] = state.interrupts
        entries += writer.encode(values)
    return entries


async def next_attempt(setup: Setup, progress: Progress) -> RunSpec | None:
    """What to run now. None if the run is lost, in which case its thread has been settled."""
    spec, graph = progress.spec, setup.graph(progress.spec.graph)
    key = spec.key or ""
    if await _has_moved_on(setup, progress):
        return None
    if progress.before is None:  # it was handed over between steps
        return spec
    await _outwait_claim(graph, key)
    untouched = await mark(graph, key) == progress.before
    may_try = progress.crashes < setup.limits.max_attempts
    if untouched and (spec.checkpoint_id or not isinstance(spec.input, Command | None)):
        return spec if may_try else None  # no node runs before its input or its fork is stored
    if may_try and await graph.arecover(place(key), repeat_all=setup.repeat_all):
        return spec if untouched and _can_be_given_again(graph, spec.input) else carried_on(spec)
    await graph.asettle(place(key))
    return None


async def _has_moved_on(setup: Setup, progress: Progress) -> bool:
    """Whether the thread was deleted or has had another run, as it can if the log lost this one."""
    spec, started_at = progress.spec, progress.started_at or 0
    thread = await setup.threads.get(spec.owner, spec.thread_id or "")
    if thread is None or thread.created_at > started_at:
        return True
    runs = await setup.runs.of(spec.owner, thread.thread_id)
    return any((run.started_at or 0) > started_at for run in runs.values())


async def _outwait_claim(graph: Graph[Any], key: str) -> None:
    """The lost worker's claim on the thread can outlast its claim on the ticket."""
    while graph.checkpointer is not None:
        try:
            async with graph.checkpointer.claim(key):
                return
        except ThreadBusy:
            await sleep(_RETRY)


def _can_be_given_again(graph: Graph[Any], given: Any) -> bool:
    """Where a task's questions share an id, the one that is pending may not be the one answered."""
    return given is None or given.resume is NO_ANSWER or graph.keeps_old_pauses
