"""What every `Saver` must do, as checks that need no test framework."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from uuid import uuid4

import anyio

from anabranch._protocol.errors import ThreadBusy
from anabranch.checkpoint._saver import Record, Saver, keeps_items


async def check_saver(saver: Saver) -> None:
    """Test that a saver of your own keeps the contract of `Saver`.

    It needs no test framework. It works on threads of its own, and deletes them. Run it on both
    asyncio and trio.

    Raises:
        AssertionError: At the first rule that `saver` breaks. A note on the error names the rule.
    """
    for check in _CHECKS:
        thread = f"check-{uuid4().hex}"
        try:
            await check(saver, thread)
        except Exception as error:
            error.add_note(f"In the check that a saver {check.__name__[1:].replace('_', ' ')}.")
            raise
        await saver.adelete_thread(thread)


def _expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"Expected {wanted!r:.300}, and got {found!r:.300}.")


async def _expect_busy(action: Awaitable[object]) -> None:
    try:
        await action
    except ThreadBusy:
        return
    raise AssertionError("Expected ThreadBusy.")


async def _write(saver: Saver, thread: str, *records: Record, prune: bool = False) -> None:
    async with saver.claim(thread) as claim:
        for record in records:
            await claim.append(record, prune=prune)


async def _returns_records_as_they_were_written(saver: Saver, thread: str) -> None:
    _expect(await saver.read(thread), [])
    bodies = ["", "'\"\\%s?\n", "é😀", "007", "x" * 1_000_000]
    records = [Record(path, body) for body in bodies for path in ("|b", "", "|a|c")]
    async with saver.claim(thread) as claim:
        for count, record in enumerate(records, 1):
            await claim.append(record)
            _expect(await saver.read(thread), records[:count])


async def _reads_from_the_last_base(saver: Saver, thread: str) -> None:
    old = [Record("", "1", True), Record("", "2")]
    new = [Record("|a", "3"), Record("", "4", True), Record("", "5"), Record("|a", "6", True)]
    await _write(saver, thread, *old, *new)
    _expect(await saver.read(thread), new)
    _expect(await saver.read(thread, history=True), old + new)


async def _reads_the_latest_steps_and_pages(saver: Saver, thread: str) -> None:
    _expect((await saver.read_latest(thread, 1), await saver.read_page(thread, None, 1)), ([], []))
    steps, within = [Record("", str(n), n == 2) for n in range(7)], Record("|a", "within")
    await _write(saver, thread, *steps[:3], within, *steps[3:])
    for count in (1, 3):
        found = await saver.read_latest(thread, count)
        _expect([record for record in found if record.path], [within])
        last = [record for record in found if not record.path]
        _expect(last, steps[-max(count, len(last)) :])
    paged: list[Record] = []
    before = None
    while len(paged) <= len(steps) and (page := await saver.read_page(thread, before, 3)):
        paged[:0] = [record for _, record in page]
        before = page[0][0]
    _expect(paged, steps)


async def _keeps_each_item_once_if_it_defines_read_items(saver: Saver, thread: str) -> None:
    if not keeps_items(saver):
        return
    a, b, step = Record("#a", "1"), Record("#b", "2"), Record("", "step", True)
    await _write(saver, thread, a, a, step, b, a, step, prune=True)
    _expect(await saver.read(thread, history=True), [a, step, b, step])
    _expect((await saver.read(thread), await saver.read_latest(thread, 1)), ([step], [step]))
    _expect(await saver.read_items(thread, {"#b", "#c"}), [b])
    _expect(sorted(await saver.read_items(thread, {"#a", "#b"})), [a, b])
    _expect(await saver.read_items(thread + "-other", {"#a"}), [])
    await saver.adelete_thread(thread)
    _expect(await saver.read_items(thread, {"#a"}), [])


async def _prunes_only_below_the_path(saver: Saver, thread: str) -> None:
    kept = [Record(path, "") for path in ("", "|a_", "|a_b", "|ab|c", "|A_|b", "|a_}", "|a_~")]
    step, last = Record("|a_", "step"), Record("", "last")
    await _write(saver, thread, Record("|a_|b", ""), *kept, Record("|a_|b|c", ""))
    await _write(saver, thread, step, prune=True)
    _expect(await saver.read(thread, history=True), [*kept, step])
    await _write(saver, thread, last, prune=True)
    _expect(await saver.read(thread, history=True), [kept[0], last])


async def _keeps_apart_and_lists_and_deletes_any_ids(saver: Saver, thread: str) -> None:
    ends = ["a", "A", "a ", "a\0", "a\0b", "%", "';--", "\ud800", "\uffff", "😀", "x" * 10_000]
    noise = "".join(uuid4().hex for _ in range(300))  # too long for an index, even compressed
    ends += [noise + "b", noise + "a", noise]
    ids = sorted(thread + end for end in ends)
    records = {key: [Record("", str(n)), Record("|a", str(n))] for n, key in enumerate(ids)}
    for key in reversed(ids):
        await _write(saver, key, *records[key], prune=True)
    _expect(await saver.alist_threads(after=thread, limit=len(ids)), ids)
    _expect(await saver.alist_threads(after=ids[4], limit=2), ids[5:7])
    for key in ids:
        _expect(await saver.read(key), records[key])
        await saver.adelete_thread(key)
        _expect(await saver.read(key, history=True), [])
    await _write(saver, ids[0])  # a claim alone makes no thread
    _expect(set(await saver.alist_threads(after=thread)) & set(ids), set())


async def _gives_a_thread_to_one_holder(saver: Saver, thread: str) -> None:
    async with saver.claim(thread) as claim:
        await _expect_busy(_write(saver, thread))
        await _expect_busy(saver.adelete_thread(thread))
        await _expect_busy(anyio.to_thread.run_sync(anyio.run, _write, saver, thread))
        await _write(saver, thread + "-other")
        await claim.append(Record("", "mine"))
    await _expect_busy(claim.append(Record("", "late")))
    async with saver.claim(thread):
        await _expect_busy(claim.append(Record("", "late")))
    _expect(await saver.read(thread), [Record("", "mine")])


async def _releases_on_an_error_and_leaves_it_unwrapped(saver: Saver, thread: str) -> None:
    raised, caught = LookupError(), None
    try:
        async with saver.claim(thread):
            raise raised
    except Exception as error:
        caught = error
    _expect(caught, raised)
    await _write(saver, thread)


async def _appends_and_releases_when_cancelled(saver: Saver, thread: str) -> None:
    returned = False
    with anyio.CancelScope() as scope:
        async with saver.claim(thread) as claim:
            scope.cancel()
            await claim.append(Record("", "kept"))
            returned = True
    _expect((returned, await saver.read(thread)), (True, [Record("", "kept")]))
    await _write(saver, thread)


async def _takes_appends_from_many_tasks(saver: Saver, thread: str) -> None:
    records = [Record(f"|{n}", str(n)) for n in range(50)]
    async with saver.claim(thread) as claim, anyio.create_task_group() as group:
        for record in records:
            group.start_soon(partial(claim.append, record, prune=True))
    _expect(sorted(await saver.read(thread)), sorted(records))


async def _lets_one_of_many_claimants_win(saver: Saver, thread: str) -> None:
    won = []

    async def contend(finished: anyio.Event) -> None:
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(saver.claim(thread))
                won.append(True)
            except ThreadBusy:
                won.append(False)
            if len(won) == 10:
                finished.set()
            await finished.wait()

    async with anyio.create_task_group() as group:
        finished = anyio.Event()
        for _ in range(10):
            group.start_soon(contend, finished)
    _expect(won.count(True), 1)


_CHECKS: list[Callable[[Saver, str], Awaitable[None]]] = [
    _returns_records_as_they_were_written,
    _reads_from_the_last_base,
    _reads_the_latest_steps_and_pages,
    _keeps_each_item_once_if_it_defines_read_items,
    _gives_a_thread_to_one_holder,
    _lets_one_of_many_claimants_win,
    _prunes_only_below_the_path,
    _keeps_apart_and_lists_and_deletes_any_ids,
    _releases_on_an_error_and_leaves_it_unwrapped,
    _appends_and_releases_when_cancelled,
    _takes_appends_from_many_tasks,
]
