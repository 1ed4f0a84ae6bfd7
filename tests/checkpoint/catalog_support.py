"""A saver's catalog agrees with a plain filter and sort of the same listings."""

from itertools import product

from anabranch.checkpoint import ListedRecord, Listing, Search


def listing(n):
    labels = frozenset({"all", f"fifth {n % 5}", f"own {n}"})
    status = "busy" if n % 7 == 0 else "idle"
    return Listing(f"t\0é{n * 7 % 30}", "ab"[n % 2], "ggh"[n % 3], labels, status, n, n * 11 % 30)


async def check_catalog(saver):
    listings, catalog = [*map(listing, range(30))], saver.catalog
    for each in [listings[0]._replace(labels=frozenset({"old"})), *listings]:
        async with saver.claim(each.thread_id) as claim:
            await claim.append(ListedRecord.of("body", each))
    assert await saver.read(listings[0].thread_id, history=True) == [("", "body", True)]
    await saver.adelete_thread(listings.pop(2).thread_id)
    listings[3] = listings[3]._replace(status="busy", updated_at=99)
    await catalog.touch(listings[3].thread_id, "busy", 99)
    await catalog.touch(listings[3].thread_id, "idle", 98)
    some = [each.thread_id for each in listings[:9]]
    for kinds, labels, status, ids, order in product(
        [None, ["g"]],
        [(), ["old"], ["all", "fifth 4"]],
        [None, "busy"],
        [None, some],
        ["thread_id", "updated_at"],
    ):
        search = Search("a", kinds, labels, status, ids, order, descending=order == "thread_id")
        wanted = [
            each.thread_id
            for each in sorted(listings, key=lambda e: getattr(e, order), reverse=search.descending)
            if each.shelf == "a" and each.labels >= set(labels) and status in (None, each.status)
            if each.kind in (kinds or "gh") and (ids is None or each.thread_id in ids)
        ]
        assert await catalog.find(search, 1) + await catalog.find(search, 50, 1) == wanted
        assert await catalog.count(search) == len(wanted)
