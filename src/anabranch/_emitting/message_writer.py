"""Turns the pieces of a reply into message events. It knows no node and does no I/O."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Hashable, Iterator, Mapping
from copy import deepcopy
from typing import Any, cast

from anabranch._protocol.assembler import MessageAssembler
from anabranch._protocol.errors import ErrorText
from anabranch._protocol.ids import new_id
from anabranch._protocol.messages import Message

type MessageData = tuple[dict[str, Any], dict[str, Any]]


class _GoOn:
    __await__ = ().__iter__  # awaiting this runs no Python code


GO_ON = cast("Awaitable[None]", _GoOn())


class BlockWriter(ABC):
    """Sorts pieces into content blocks. A subclass says where the events go."""

    def __init__(self, message_id: str | None, metadata: dict[str, Any]) -> None:
        run_id = metadata["run_id"] = new_id()
        self._metadata = metadata
        self._assembler = MessageAssembler(message_id or run_id)
        self._indexes: dict[Hashable, int] = {}
        self._text_index: int | None = None
        self._finish: dict[str, Any] = {"event": "message-finish"}
        self._assembler.finish = self._finish

    @property
    def message(self) -> Message:
        """All that has been written."""
        return self._assembler.message(self._objection())

    def _objection(self) -> str | None:
        """Why the calls of this reply must not run, if they must not."""
        return None

    def text(self, delta: str) -> Awaitable[None]:
        if not isinstance(delta, str):
            raise TypeError(f"reply.text() takes a str, not {type(delta).__name__}.")
        if not delta:
            return GO_ON
        index, piece = self._text_index, {"type": "text-delta", "text": delta}
        if index is None:
            index = self._text_index = self._start({"type": "text", "text": ""})
            return self._delta(index, piece)
        self._assembler.blocks[index].pieces.append(delta)  # two calls fewer for each token
        return self._send({"event": "content-block-delta", "index": index, "delta": piece})

    def reasoning(self, delta: str = "", *, index: Hashable = 0, **fields: Any) -> Awaitable[None]:
        """`index` tells blocks apart. `fields`, such as `signature`, are kept with the block."""
        if not isinstance(delta, str):
            raise TypeError(f"reply.reasoning() takes a str, not {type(delta).__name__}.")
        return self._reason(index, delta, fields)

    def _reason(self, index: Hashable, delta: str, fields: dict[str, Any]) -> Awaitable[None]:
        if not delta and not fields:
            return GO_ON
        key = ("reasoning", index)
        if key not in self._indexes:
            self._indexes[key] = self._start({"type": "reasoning", "reasoning": ""})
        pace: Awaitable[None] = GO_ON
        if delta:
            pace = self._delta(self._indexes[key], {"type": "reasoning-delta", "reasoning": delta})
        if fields:
            pace = self._delta(self._indexes[key], {"type": "block-delta", "fields": fields})
        return pace

    def tool_call(
        self,
        args: str | Mapping[str, Any] = "",
        *,
        id: str | None = None,
        name: str | None = None,
        index: Hashable = None,
    ) -> Awaitable[None]:
        """The next piece of a call's JSON arguments. Later pieces need only `index` or `id`."""
        block = self._find_call(id, name, index)
        if block is None:
            block = self._start({"type": "tool_call_chunk", "id": id, "name": name, "args": ""})
        known = self._assembler.blocks[block].fields
        if late := {k: v for k, v in (("id", id), ("name", name)) if v and not known[k]}:
            self._delta(block, {"type": "block-delta", "fields": late})
        self._indexes["call", index] = self._indexes["call", None] = block
        if id:
            self._indexes["call id", id, index] = self._indexes["call id", id, None] = block
        text = args if isinstance(args, str) else json.dumps(args, default=str)
        return self._delta(block, {"type": "tool-call-delta", "args": text}) if text else GO_ON

    def _find_call(self, id: str | None, name: str | None, index: Hashable) -> int | None:
        if id and ("call id", id, index) in self._indexes:
            return self._indexes["call id", id, index]
        block = self._indexes.get(("call", index))
        if block is None:
            return None
        # Some servers give every call the same index, or none: a new id or name is a new call.
        known = self._assembler.blocks[block].fields
        is_new = known["id"] if id else index is None and name and known["name"]
        return None if is_new else block

    def usage(
        self,
        input_tokens: int = 0,
        output_tokens: int = 0,
        total_tokens: int | None = None,
        **details: Mapping[str, int],
    ) -> Awaitable[None]:
        """The reply's totals so far: a later call replaces an earlier one."""
        self._finish["usage"] = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens if total_tokens is None else total_tokens,
            **{kind: dict(counts) for kind, counts in details.items() if counts},
        }
        return GO_ON

    def finish_reason(self, reason: str, normalized: str | None = None) -> Awaitable[None]:
        """Why the reply ended: the provider's word, and one such as `stop` or `length`."""
        self._finish["finish_reason"] = reason
        if normalized is not None:
            self._finish["normalized_finish_reason"] = normalized
        return GO_ON

    def _start(self, content: dict[str, Any]) -> int:
        index = len(self._assembler.blocks)
        payload = {"event": "content-block-start", "index": index, "content": content}
        self._assembler.mark(payload)
        self._send(payload)
        return index

    def _delta(self, index: int, delta: dict[str, Any]) -> Awaitable[None]:
        self._assembler.add(index, delta)
        return self._send({"event": "content-block-delta", "index": index, "delta": delta})

    @abstractmethod
    def _send(self, payload: dict[str, Any]) -> Awaitable[None]: ...

    def _opening(self) -> dict[str, Any]:
        return {"event": "message-start", "role": "ai", "id": self._assembler.message_id}

    def _block_endings(self) -> Iterator[dict[str, Any]]:
        for index, block in self._assembler.blocks.items():
            content = block.whole(self._objection())
            yield {"event": "content-block-finish", "index": index, "content": content}

    def _ending(self, failure: dict[str, Any] | None = None) -> dict[str, Any]:
        payload = failure or dict(self._finish)
        # Usage is copied, so that no transformer can edit the writer's own message.
        if "usage" in self._finish:
            payload["usage"] = deepcopy(self._finish["usage"])
        return payload


def failed(error: BaseException) -> dict[str, Any]:
    return {"event": "error", "message": ErrorText.of(error), "code": type(error).__name__}


def cancelled(reason: BaseException) -> dict[str, Any]:
    text = ErrorText.of(reason, "The message was cancelled.")
    return {"event": "error", "message": text, "code": "cancelled"}


class MessageWriter(BlockWriter):
    """Writes one reply outside any node, for a source of stream parts.

    It takes the same pieces as a `Reply`. Every event carries `metadata`, with a new `run_id`.
    """

    def __init__(self, *, id: str | None = None, metadata: Mapping[str, Any] | None = None) -> None:
        super().__init__(id, dict(metadata or {}))
        self._events: list[MessageData] = [(self._opening(), self._metadata)]
        self._ended = False

    def take(self) -> list[MessageData]:
        """The `(payload, metadata)` of each event since the last call."""
        events, self._events = self._events, []
        return events

    def finish(self) -> None:
        self._end(*self._block_endings(), self._ending())

    def fail(self, error: BaseException) -> None:
        """End as `failed`. Readers get `error`."""
        self._end(self._ending(failed(error)))

    def cancel(self, reason: BaseException) -> None:
        """End as `cancelled`. Readers get `reason`."""
        self._end(self._ending(cancelled(reason)))

    def _end(self, *payloads: dict[str, Any]) -> None:
        for payload in payloads:
            self._send(payload)
        self._ended = True

    def _send(self, payload: dict[str, Any]) -> Awaitable[None]:
        if self._ended:
            raise RuntimeError("This message has ended. Make a MessageWriter for the next.")
        self._events.append((payload, self._metadata))
        return GO_ON
