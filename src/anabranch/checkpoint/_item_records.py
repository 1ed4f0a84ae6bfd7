"""Messages and other large items, each in a record of its own that steps refer to by its path.

The path is a digest of the item's text, so a thread has it once, whatever lists, keys, forks and
bases it comes to stand in. A base is then little more than a row of paths.

A saver that cannot look records up by path would have to read all of these to open a thread. Its
steps hold the texts themselves, as a subgraph's steps do, which are pruned.
"""

import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._items import Item
from anabranch.checkpoint._records import damaged, make_record, read_body
from anabranch.checkpoint._saver import ITEM, Record, Saver

LARGE = 256
"""A shorter text takes less room in each base than a record and its path would."""

_PATH = re.compile(f'"({ITEM}[0-9a-f]{{32}})"')


class MissingItem(CheckpointError):
    pass


def give_paths(items: Iterable[Item]) -> list[Item]:
    """Choose those that belong in records of their own. Gives the ones still to be stored."""
    unstored = []
    for item in items:
        if not item.is_stored and (len(item.text) >= LARGE or item.text.startswith('{"$message"')):
            text = item.text.encode(errors="surrogatepass")
            item.path = ITEM + blake2b(text, digest_size=16).hexdigest()
            unstored.append(item)
    return unstored


def record_of(item: Item) -> Record:
    assert item.path is not None
    return make_record(item.path, {"item": item.text})


def read_item(text: str, records: dict[str, Record]) -> Item:
    """The item that a step gives as `text`: its own, or a path. No JSON starts as a path does."""
    if not text.startswith(ITEM):
        return Item(text)
    if text not in records:
        raise MissingItem(*damaged("an item that a step refers to is missing").args)
    match read_body(records[text]):
        case {"item": str(found), **more} if not more:
            item = Item(found)
            item.path, item.is_stored = text, True
            return item
    raise damaged("an item's record has the wrong fields")


async def items_of(saver: Saver, thread_id: str, steps: Sequence[Record]) -> dict[str, Record]:
    """The records that `steps` refer to, by path. A text that looks like a path does no harm."""
    paths = {path for step in steps if type(step.body) is str for path in _PATH.findall(step.body)}
    found = await saver.read_items(thread_id, paths) if paths else ()
    return {record.path: record for record in found}
