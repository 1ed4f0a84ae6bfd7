"""The promises, as checks of a played session against what the nodes recorded."""

from collections import defaultdict

import anyio

from anabranch import ReaderLagged, RunAborted
from model_check.session import CLOSED, END, Async, Session
from model_check.world import Boom, World

FINAL = ("completed", "failed", "cancelled")


def leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for part in error.exceptions for leaf in leaves(part)]
    return [error] if isinstance(error, BaseException) else []


def by_emitter(pairs):
    """Threads and parallel nodes interleave freely, but each emitter's order holds."""
    numbers = defaultdict(list)
    for emitter, number in pairs:
        numbers[emitter].append(int(number))
    return numbers


def got_and_emitted(world, reading):
    if reading.name == "tokens" and reading.graph == "root":
        emitted = [
            p for (_, kind), pairs in world.emitted.items() if kind == "tokens" for p in pairs
        ]
        return [token.text.split() for token in reading.items], emitted
    if reading.name == "messages":
        texts = [text.split() for message in reading.items for text in message.text.so_far]
        return texts, world.emitted[reading.graph, "tokens"]
    if reading.name == "custom+values":
        return [i for name, i in reading.items if name == "custom"], world.emitted["root", "custom"]
    if reading.name == "custom":
        return reading.items, world.emitted[reading.graph, "custom"]
    return [], []


def nothing_is_lost(world, session):
    # A filter that has raised lets nothing more through, and the reader gets its error.
    filtered_out = any(
        t.before_builtins and t.fault == "process" and t.left < 0 for t in world.transformers
    )
    for reading in session.readings:
        got, emitted = map(by_emitter, got_and_emitted(world, reading))
        for numbers in got.values():
            assert numbers == list(range(len(numbers))), "promise 1 or 5: a gap or a repeat"
        cut_off = reading.ending is CLOSED or isinstance(reading.ending, ReaderLagged)
        if not cut_off and not (filtered_out and reading.ending is not END):
            assert got == emitted, "promise 1 or 5: items are missing"
    assert not session.too_late or world.case.limits.keep < 10_000, "promise 1: refused in time"


def memory_is_bounded(world, session):
    limits = world.case.limits
    assert not session.ran_unread, "promise 3: it ran before the first read"
    # A wake-up that was already granted lets each producer through once more.
    assert world.most_unread <= 2 * (limits.read_ahead + world.producers), "promise 3: ran ahead"
    for reading in session.readings:
        if reading.late and "+" not in reading.name:
            assert len(reading.items) <= limits.keep, "promise 3: it kept too much"


def endings_are_true(world, session):
    run, output = session.run, session.output
    assert run.status in FINAL, "promise 6: the run never ended"
    assert (run.status == "completed") == isinstance(output, dict), "promise 6: a false output"
    assert (run.status == "cancelled") == isinstance(output, RunAborted), "promise 6"
    assert (run.status == "failed") == bool(world.raised), "promise 6: a false status"
    for handle in session.handles:
        assert handle.status in FINAL, "promise 6: a subgraph never ended"
        if handle.graph_name in world.failed:
            assert handle.status == "failed", "promise 6: a failure is hidden"
        elif handle.graph_name in world.returned and not world.transformers:
            assert handle.status == "completed", "promise 6: a success is denied"
    for reading in session.readings:
        if reading.name == "messages":
            assert all(m.status in FINAL for m in reading.items), "promise 6: an open message"
        if reading.name == "lifecycle" and not isinstance(reading.ending, ReaderLagged | str):
            statuses = defaultdict(list)
            for event in reading.items:
                statuses[tuple(event["namespace"])].append(event["event"])
            assert all(s[0] == "started" and len(s) == 2 for s in statuses.values()), (
                "promise 5 or 6: no ending"
            )
        elif reading.graph == "root" and reading.ending is END and reading.name != "lifecycle":
            assert run.status == "completed", "promise 6: a part passed for the whole"
    assert all(t.endings.total() == 1 for t in world.transformers), "promise 6: hooks end once"


def errors_arrive_as_themselves(world, session):
    surfaced = [leaf for error in [*session.seen, session.left_with] for leaf in leaves(error)]
    for error in [*world.raised, *filter(None, [session.own_error])]:
        assert error in surfaced, "promise 7: an error is hidden"
    for error in [session.left_with, session.output, *(r.ending for r in session.readings)]:
        if isinstance(error, BaseExceptionGroup):
            assert len(set(leaves(error))) == len(leaves(error)) > 1, "promise 7: a needless group"
        for leaf in leaves(error):
            expected = (
                isinstance(leaf, Boom | RunAborted | ReaderLagged) or leaf is session.own_error
            )
            assert expected, f"promise 7: {leaf!r} is nobody's error"


async def watching_changes_nothing(world, session):
    if isinstance(session.output, dict):
        unwatched = await World(world.case).graph.ainvoke({"n": 0})
        assert session.output == unwatched, "promise 8: the output differs"


async def check(case, way=Async):
    world = World(case)
    session = Session(world, way())
    tasks = {task.id for task in anyio.get_running_tasks()}
    with anyio.move_on_after(check.patience) as patience:
        await session.play()
    assert not patience.cancelled_caught, "promise 2: a deadlock"
    assert not session.still_running, "promise 4: work outlived the block"
    if way is Async:
        assert {task.id for task in anyio.get_running_tasks()} <= tasks, "promise 4: a task is left"
    nothing_is_lost(world, session)
    memory_is_bounded(world, session)
    endings_are_true(world, session)
    errors_arrive_as_themselves(world, session)
    await watching_changes_nothing(world, session)


check.patience = 20
