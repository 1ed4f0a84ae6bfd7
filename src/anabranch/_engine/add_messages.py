"""The reducer for a list of messages."""

from operator import is_
from typing import Annotated, Any, TypedDict

from anabranch._protocol.commands import Overwrite, Writes
from anabranch._protocol.errors import InvalidUpdateError
from anabranch._protocol.langchain import is_langchain
from anabranch._protocol.messages import Message, RemoveMessage, to_message

_ALL = "__remove_all__"
"""The id that removes every message: LangGraph's `REMOVE_ALL_MESSAGES`."""


def read_messages(update: Any) -> list[Message | RemoveMessage]:
    items = update if isinstance(update, list) else [update]
    return [item if isinstance(item, Message | RemoveMessage) else _read(item) for item in items]


def _read(item: Any) -> Message | RemoveMessage:
    if is_langchain(item) and item.type == "remove":
        return RemoveMessage(item.id)
    return to_message(item)


def messages_in(write: Any) -> list[Message]:
    """The messages that a key's value, or a write to it, holds directly."""
    if type(write) is Overwrite:
        return messages_in(write.value)
    if type(write) is Writes:
        return [message for item in write.items for message in messages_in(item)]
    items = write if isinstance(write, list) else [write]
    return [item for item in items if isinstance(item, Message)]


class MessageMerger:
    """`add_messages` for one key of one run. It keeps its index between steps."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._positions: dict[str, int] = {}

    def __call__(self, left: Any, right: Any) -> list[Message]:
        left = left if isinstance(left, list) else [left]
        # By identity, as equal messages may have different ids.
        if len(left) != len(self._messages) or not all(
            map(is_, left, self._messages, strict=False)
        ):
            self._index([to_message(message) for message in left])
        messages, positions = self._messages, self._positions
        removed: set[str] = set()
        for message in read_messages(right):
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
    """Append messages. One whose id is already there replaces the earlier one."""
    return MessageMerger()(left, right)


class MessagesState(TypedDict):
    messages: Annotated[list[Message], add_messages]
