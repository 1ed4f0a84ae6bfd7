"""One graph call's side of its steps: loading a state, and finding what each step has changed.

A node can edit a value in place and not return it, and only looking at the value shows that. So
each step looks at the keys that it wrote and at every small value, and large values are looked at
once more when the run ends. An edit that is found only then is reported, as a kill would lose it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anabranch._protocol.errors import CheckpointError
from anabranch.checkpoint._codec import Codec
from anabranch.checkpoint._item_records import give_paths
from anabranch.checkpoint._items import NOTHING, Item
from anabranch.checkpoint._records import make_record
from anabranch.checkpoint._saver import Record
from anabranch.checkpoint._steps import Checkpoint, Pause, Step, encode
from anabranch.checkpoint._values import Change, LiveValue, copy_of, follow, hold

_SMALL = 65_536
_LOG_PER_BASE = 8
"""A base is due when the records since the last one weigh this many times the state."""
_LEAST_BETWEEN_BASES = 32_768

type Written = Mapping[str, int | None]
"""The keys that a step wrote, each with how many items it added if its reducer edits none."""


class StepLog:
    """Reads the steps at one path. One that `writes`, under a claim, adds those that follow."""

    def __init__(
        self,
        codec: Codec,
        *,
        writes: bool,
        by_path: bool = False,
        path: str = "",
        root: StepLog | None = None,
    ) -> None:
        self.codec = codec
        self.at: Checkpoint | None = None
        """The step that it stands on."""
        self.latest: Checkpoint | None = None
        """The last one stored. None if the next record cannot build on `at`."""
        self.unread: dict[str, CheckpointError] = {}
        """Why each key that `load` left out could not be decoded. It stays stored."""
        self._path = path
        self._root = root
        self._writes = writes
        self._by_path = by_path
        """Whether large items get records of their own."""
        self._held: dict[str, LiveValue] = {}
        # A subgraph shares its objects with the graphs around it, which must see its edits too.
        self._edited_below: set[str] = root._edited_below if root else set()

    def below(self, path: str) -> StepLog:
        """The log of a subgraph, at any depth."""
        return StepLog(self.codec, writes=self._writes, path=path, root=self)

    def load(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Stand on a step, and give its values."""
        values = {}
        self.at = checkpoint
        for key, stored in checkpoint.values().items():
            try:
                if self._writes:
                    values[key], self._held[key] = hold(stored, self.codec)
                else:
                    values[key] = copy_of(stored, self.codec)
            except CheckpointError as error:
                self.unread[key] = error
                self._held[key] = LiveValue(stored, NOTHING, [NOTHING] * len(stored.items))
        return values

    def record(
        self,
        step: Step,
        values: Mapping[str, Any],
        pauses: Sequence[Pause] = (),
        *,
        written: Written | None = None,
        may_rebase: bool = False,
    ) -> tuple[Record, list[Item]]:
        """The record of the next step, and the items to store before it.

        Without `written`, every value is looked at.
        """
        over = self._root if self.at is None else None
        old, held = (over or self)._held, self._held.copy()
        changes: dict[str, Change | None] = {}
        for key, value in values.items():
            held[key], change = self._follow(key, value, old.get(key), written)
            if change is not None or over is not None:
                changes[key] = change
        stored = {key: each.stored for key, each in held.items()}
        latest, base = self.latest, self.latest is None
        if latest is not None and may_rebase:
            size = sum([value.size for value in stored.values()])
            base = latest.since_base > max(_LOG_PER_BASE * size, _LEAST_BETWEEN_BASES)
        if base and over is None:
            changes = {key: value.whole() for key, value in stored.items()}
        builds_on = over.at if over else None if base else self.at
        fields = step._asdict()
        if over is not None and builds_on is not None:
            fields["over"] = builds_on.id
        if pauses:
            fields["pauses"] = [[[*record] for record in pause] for pause in pauses]
        items = (item for change in changes.values() if change for item in change.items())
        unstored = give_paths(items) if self._by_path else []
        texts = {key: c and c.to_json(by_path=self._by_path) for key, c in changes.items()}
        record = make_record(self._path, {**fields, "values": texts}, base=base)
        made = Checkpoint(record, fields, changes, builds_on, latest, step)
        made.become_latest(stored, latest)
        self.at, self.latest, self._held = made, made, held
        return record, unstored

    def _follow(
        self, key: str, value: Any, old: LiveValue | None, written: Written | None
    ) -> tuple[LiveValue, Change | None]:
        if old is not None and self._trusts(key, value, old, written):
            if old.is_as_long(value):
                return old, None
        elif old is not None and (old.stored.kind != "text" or old.value is value):
            trusted, old = old, old.without_edited()
            if old is not trusted and self._root is not None:
                self._edited_below.add(key)
        try:
            return follow(old, value, self.codec)
        except CheckpointError:
            encode(self.codec, value, f"the state key {key!r}")  # which names the place
            raise

    def _trusts(self, key: str, value: Any, old: LiveValue, written: Written | None) -> bool:
        """Whether the objects that `old` has are taken to be unedited, without a look."""
        if written is None or old.stored.size <= _SMALL or key in self._edited_below:
            return False
        if key not in written:
            return True
        added, are_lists = written[key], type(value) is list and old.stored.kind == "list"
        return added is not None and are_lists and len(value) == len(old.objects) + added

    def unseen_edits(self, values: Mapping[str, Any], written: Written) -> list[str]:
        """The keys with an edit in place that a step with these writes would not look for."""
        return [
            key
            for key, old in self._held.items()
            if old.value is not NOTHING
            and self._trusts(key, values.get(key), old, written)
            and self._is_edited(old, is_current=values.get(key) is old.value)
        ]

    def _is_edited(self, old: LiveValue, *, is_current: bool) -> bool:
        checked = old.without_edited()
        if checked is old and (not is_current or old.stored.kind == "text"):
            return False
        try:
            changed = follow(checked, old.value, self.codec)[1] is not None
            # A type that encrypts itself has another text each time, so that tells nothing.
            return changed and self.codec.dumps(old.value) == self.codec.dumps(old.value)
        except CheckpointError:
            return True

    def fingerprints(self, key: str, items: list[Any], make: Callable[[Any], str]) -> list[str]:
        """`make` of each of `items`. For one that the key holds, it is called once for good."""
        old = self._held.get(key)
        known = dict(zip(map(id, old.objects), old.stored.items, strict=True)) if old else {}
        found = []
        for it in items:
            if (item := known.get(id(it))) is not None and item.fingerprint is None:
                item.fingerprint = make(it)
            found.append((item and item.fingerprint) or make(it))
        return found
