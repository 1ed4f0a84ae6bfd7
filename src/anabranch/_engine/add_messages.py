"""The reducer for a list of messages."""

from operator import is_
from typing import Annotated, Any, TypedDict

from anabranch._protocol.commands import Overwrite, Writes
from anabranch._protocol.errors import InvalidUpdateError
from anabranch._protocol.langchain import is_langchain
from anabranch._protocol.messages import Message, RemoveMessage, to_message

_ALL = "__remove_all__"
"""The id that removes every message: LangGraph's `REMOVE_ALL_MESSAGES`."""
_CALLS_WITHOUT_INDEX = 4
"""Indexing a long chat costs more than searching it a few times, as one turn does."""


def are_messages(items: list[Any]) -> bool:
    """Whether a list needs no reading. For a long chat, this is far quicker than a loop."""
    return {Message}.issuperset(map(type, items))


def read_messages(update: Any) -> list[Message | RemoveMessage]:
    items = update if isinstance(update, list) else [update]
    if are_messages(items):
        return [*items]
    return [item if isinstance(item, Message | RemoveMessage) else _read(item) for item in items]


def _read(item: Any) -> Message | RemoveMessage:
    if is_langchain(item) and item.type == "remove":
        return RemoveMessage(item.id)
    return to_message(item)


def removes_all(write: Any) -> bool:
    """Whether a write to a chat empties it, as an `Overwrite` would."""
    changes = read_messages(write) if type(write) is list else [write]
    return any(isinstance(change, RemoveMessage) and change.id == _ALL for change in changes)


def has_message(chat: Any, message_id: str) -> bool:
    """Whether a state's value is a list with this message, as an object or as a dict."""
    return isinstance(chat, list) and message_id in [
        item.get("id") if type(item) is dict else getattr(item, "id", None) for item in chat
    ]


def messages_in(write: Any) -> list[Message]:
    """The messages that a key's value, or a write to it, holds directly."""
    if type(write) is Overwrite:
        return messages_in(write.value)
    if type(write) is Writes:
        return [message for item in write.items for message in messages_in(item)]
    items = write if isinstance(write, list) else [write]
    return [*items] if are_messages(items) else [it for it in items if isinstance(it, Message)]


def _only_adds(chat: list[Any], changes: list[Any]) -> bool:
    if not are_messages(changes) or len(new := {m.id for m in changes}) < len(changes):
        return False
    return not [m for m in chat if type(m) is not Message or m.id in new]


class MessageMerger:
    """`add_messages` for one key of one run. It keeps its index between steps."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._positions: dict[str, int] = {}
        self._calls = 0

    def __call__(self, left: Any, right: Any) -> list[Message]:
        left = left if isinstance(left, list) else [left]
        changes: list[Any] = read_messages(right)
        self._calls += 1
        if self._calls <= _CALLS_WITHOUT_INDEX and _only_adds(left, changes):
            return [*left, *changes]
        # By identity, as equal messages may have different ids.
        if len(left) != len(self._messages) or not all(
            map(is_, left, self._messages, strict=False)
        ):
            self._index(left.copy() if are_messages(left) else [*map(to_message, left)])
        messages, positions = self._messages, self._positions
        removed: set[str] = set()
        for message in changes:
            position = positions.get(message.id)
            if isinstance(message, RemoveMessage):
                if position is None and message.id == _ALL:
                    self._index([])
                    messages, positions, removed = self._messages, self._positions, set()
                    continue
                if position is None:
                    raise InvalidUpdateError(f"There is no message {message.id!r} to remove.")
                removed.add(message.id)
            elif position is None:
                positions[message.id] = len(messages)
                messages.append(message)
            else:
                removed.discard(message.id)
                messages[position] = message
        if removed:
            self._index([message for message in messages if message.id not in removed])
        return self._messages.copy()

    def _index(self, messages: list[Message]) -> None:
        self._messages = messages
        self._positions = {message.id: position for position, message in enumerate(messages)}


def add_messages(left: Any, right: Any) -> list[Message]:
    """The reducer for a chat: it appends messages, and replaces any that has the same id.

    ```python
    class State(TypedDict):
        messages: Annotated[list[Message], add_messages]
    ```

    Args:
        left: The messages so far. This list is not changed.
        right: One change, or a list of them. A change is a `Message`, a user's text, a
            `(role, content)` pair, a dict with `role` and `content`, a LangChain message, or a
            `RemoveMessage`.

    Raises:
        InvalidUpdateError: A `RemoveMessage` names no message.
        TypeError: A change cannot be read as a message.
    """
    return MessageMerger()(left, right)


class MessagesState(TypedDict):
    """The state of a chat. Subclass it to add keys of your own."""

    messages: Annotated[list[Message], add_messages]
    """The chat so far, oldest first."""
