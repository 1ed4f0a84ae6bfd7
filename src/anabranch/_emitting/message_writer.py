"""Turns the pieces of a reply into message events. It knows no node and does no I/O."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Hashable, Iterator, Mapping
from typing import Any, cast

from anabranch._protocol.assembler import DELTA_FIELDS, MessageAssembler
from anabranch._protocol.blocks import checked_blocks, kind_of
from anabranch._protocol.errors import ErrorText
from anabranch._protocol.events import dict_maker
from anabranch._protocol.ids import new_id
from anabranch._protocol.messages import Message
from anabranch._protocol.values import Walker

type MessageData = tuple[dict[str, Any], dict[str, Any]]

_DELTA_TYPES = {field: kind for kind, field in DELTA_FIELDS.items()}
_new_delta_event = dict_maker(event="content-block-delta", index=None, delta=None)
_new_text_delta = dict_maker(type="text-delta", text=None)

_CALLS_AND_RESULTS = (
    *("tool_call", "tool_call_chunk", "invalid_tool_call"),
    *("server_tool_call", "server_tool_result"),
)


class _GoOn:
    __await__ = ().__iter__  # awaiting this runs no Python code


GO_ON = cast("Awaitable[None]", _GoOn())


class BlockWriter(ABC):
    """Sorts pieces into content blocks. A subclass says where the events go.

    Blocks stand in the order in which they began. Each method's `index` is any key of yours that
    tells its blocks apart, and its `fields` are set on the block, over any of the same name.
    """

    def __init__(self, message_id: str | None, metadata: dict[str, Any]) -> None:
        run_id = metadata["run_id"] = new_id()
        self._metadata = metadata
        self._assembler = MessageAssembler(message_id or run_id)
        self._indexes: dict[Hashable, int] = {}
        self._texts: dict[Hashable, int] = {}
        """The text blocks that have had a piece, by the caller's index."""
        self._finish: dict[str, Any] = {"event": "message-finish"}
        self._assembler.finish = self._finish

    @property
    def message(self) -> Message:
        """All that has been written so far, as a `Message`."""
        return self._assembler.message(self._objection())

    def _objection(self) -> str | None:
        """Why the calls of this reply must not run, if they must not."""
        return None

    def text(self, delta: str = "", *, index: Hashable = 0, **fields: Any) -> Awaitable[None]:
        """Write the next piece of the reply's text.

        Args:
            delta: The text to append.
            index: Which text block it belongs to. Give a new one to start another block.
            **fields: Fields to set on the block, such as its `annotations`.

        Raises:
            TypeError: `delta` is not a str.
        """
        at = self._texts.get(index)
        if at is None or fields or not delta or not isinstance(delta, str):
            pace = self._prose("text", delta, index, fields)
            if delta:
                self._texts[index] = self._indexes["text", index]
            return pace
        self._assembler.blocks[at].pieces.append(delta)  # three calls fewer for each token
        payload, piece = _new_delta_event(), _new_text_delta()
        payload["index"], payload["delta"], piece["text"] = at, piece, delta
        return self._send(payload)

    def reasoning(self, delta: str = "", *, index: Hashable = 0, **fields: Any) -> Awaitable[None]:
        """Write the next piece of the model's reasoning.

        Args:
            delta: The text to append.
            index: Which reasoning block it belongs to. Give a new one to start another block.
            **fields: Fields to set on the block, such as `extras` with its signature.
        """
        return self._prose("reasoning", delta, index, fields)

    def _prose(
        self, kind: str, delta: str, index: Hashable, fields: dict[str, Any]
    ) -> Awaitable[None]:
        if not isinstance(delta, str):
            raise TypeError(f"reply.{kind}() takes a str, not {type(delta).__name__}.")
        if kind in fields:
            raise TypeError(f"reply.{kind}() takes its text as the first argument.")
        if not delta and not fields:
            return GO_ON
        if (at := self._indexes.get((kind, index))) is None:
            at = self._indexes[kind, index] = self._start({"type": kind, kind: ""})
        pace = self._delta(at, {"type": _DELTA_TYPES[kind], kind: delta}) if delta else GO_ON
        return self._set(at, fields) if fields else pace

    def tool_call(
        self,
        args: str | Mapping[str, Any] = "",
        *,
        id: str | None = None,
        name: str | None = None,
        index: Hashable = None,
        **fields: Any,
    ) -> Awaitable[None]:
        """Write the next piece of a tool call.

        A call whose arguments do not add up to a JSON object is invalid, and does not run.

        Args:
            args: The next piece of the arguments' JSON, or all the arguments as a dict.
            id: The call's id. A new id starts a new call.
            name: The tool's name, which only one piece needs.
            index: Tells calls apart, for pieces that have no `id`.
            **fields: Fields to set on the block. A call that is given an `error` is invalid.
        """
        block = self._find_call(id, name, index)
        if block is None:
            block = self._start({"type": "tool_call_chunk", "id": id, "name": name, "args": ""})
        known = self._assembler.blocks[block].fields
        late = {k: v for k, v in (("id", id), ("name", name)) if v and not known[k]}
        pace = self._set(block, late | fields)
        self._indexes["call", index] = self._indexes["call", None] = block
        if id:
            self._indexes["call id", id, index] = self._indexes["call id", id, None] = block
        text = args if isinstance(args, str) else json.dumps(args, default=str)
        return self._delta(block, {"type": "tool-call-delta", "args": text}) if text else pace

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

    def block(self, block: Mapping[str, Any], *, index: Hashable = None) -> Awaitable[None]:
        """Write a whole block of any kind, such as an image.

        Args:
            block: A dict with a `type`.
            index: Give the same one again to set more fields on that block.

        Raises:
            ValueError: A second write would change the block's type, text or arguments.
        """
        if not (given := checked_blocks([block])):
            return GO_ON
        (fields,) = given
        if (at := self._indexes.get(("block", index))) is not None:
            known = self._assembler.blocks[at].fields
            if kind_of(known).streams in fields:
                raise ValueError(f"A whole {known['type']} block cannot be written again.")
            return self._set(at, fields)
        at = len(self._assembler.blocks)
        if index is not None:
            self._indexes["block", index] = at
        # Readers of tokens and of calls get these as one piece each, as if they had streamed.
        field = kind_of(fields).streams
        if field == "args":
            opening, piece = {**fields, "type": "tool_call_chunk"}, _as_text(fields.get("args"))
            opening.pop("error", None)
        elif field and isinstance(fields.get(field), str):
            opening, piece = fields, fields[field]
        else:
            return self._begin(fields)
        pace = self._begin({**opening, field: ""})
        if piece:
            pace = self._delta(at, {"type": _DELTA_TYPES[field], field: piece})
        self._assembler.blocks[at].fields = dict(fields)
        return pace

    def name(self, name: str) -> Awaitable[None]:
        """Set the message's `name`: who wrote it, such as one agent of several."""
        if not isinstance(name, str):
            raise TypeError(f"reply.name() takes a str, not {type(name).__name__}.")
        self._finish["name"] = name
        return GO_ON

    def metadata(self, /, **fields: Any) -> Awaitable[None]:
        """Add to the message's `metadata`: its `api`, `model`, `response_id`, or your own keys."""
        if fields:
            self._finish["metadata"] = self._finish.get("metadata", {}) | fields
        return GO_ON

    def usage(
        self,
        input_tokens: int = 0,
        output_tokens: int = 0,
        total_tokens: int | None = None,
        **details: Mapping[str, int],
    ) -> Awaitable[None]:
        """Set the reply's token counts so far. A later call replaces an earlier one.

        Args:
            input_tokens: The tokens of the request.
            output_tokens: The tokens of the reply.
            total_tokens: By default, their sum.
            **details: `input_token_details` and `output_token_details`, as in `Usage`.
        """
        parts = [count for counts in details.values() if counts for count in counts.values()]
        for count in (input_tokens, output_tokens, total_tokens or 0, *parts):
            if not isinstance(count, int | float):
                raise TypeError(f"reply.usage() takes numbers, not {type(count).__name__}.")
        self._finish["usage"] = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens if total_tokens is None else total_tokens,
            **{kind: dict(counts) for kind, counts in details.items() if counts},
        }
        return GO_ON

    def finish_reason(self, reason: str, normalized: str | None = None) -> Awaitable[None]:
        """Set why the reply ended. A later call replaces an earlier one.

        In a `Reply`, a reason that says it was cut off, refused or filtered makes its calls
        invalid.

        Args:
            reason: The provider's own word.
            normalized: The word that is the same for all providers, such as `stop` or `length`.
        """
        self._finish["finish_reason"] = reason
        if normalized is not None:
            self._finish["normalized_finish_reason"] = normalized
        return GO_ON

    def _start(self, content: dict[str, Any]) -> int:
        self._begin(content)
        return len(self._assembler.blocks) - 1

    def _begin(self, content: dict[str, Any]) -> Awaitable[None]:
        _check_names(content.get("type"), content)
        index = len(self._assembler.blocks)
        payload = {"event": "content-block-start", "index": index, "content": content}
        self._assembler.mark(payload)
        return self._send(_copied(payload))

    def _set(self, index: int, fields: dict[str, Any]) -> Awaitable[None]:
        if not fields:
            return GO_ON
        known = self._assembler.blocks[index].fields
        if fields.get("type", known.get("type")) != known.get("type"):
            raise ValueError(f"A {known.get('type')} block cannot become a {fields['type']} block.")
        _check_names(known.get("type"), fields)
        known.update(fields)
        delta = {"type": "block-delta", "fields": _copied(fields)}
        return self._send({"event": "content-block-delta", "index": index, "delta": delta})

    def _delta(self, index: int, delta: dict[str, Any]) -> Awaitable[None]:
        self._assembler.add(index, delta)
        return self._send({"event": "content-block-delta", "index": index, "delta": delta})

    @abstractmethod
    def _send(self, payload: dict[str, Any]) -> Awaitable[None]: ...

    def _opening(self) -> dict[str, Any]:
        return {"event": "message-start", "role": "ai", "id": self._assembler.message_id}

    def _block_endings(self) -> Iterator[dict[str, Any]]:
        for index, block in self._assembler.blocks.items():
            content = _copied(block.whole(self._objection()))
            yield {"event": "content-block-finish", "index": index, "content": content}

    def _ending(self, failure: dict[str, Any] | None = None) -> dict[str, Any]:
        if failure is None:
            return _copied(self._finish)
        if "usage" in self._finish:
            failure["usage"] = _copied(self._finish["usage"])
        return failure


def _check_names(kind: Any, fields: Mapping[str, Any]) -> None:
    """A call is kept even if its reply fails, and no later request could be made with this one."""
    if kind in _CALLS_AND_RESULTS:
        for key in ("id", "name", "tool_call_id"):
            if not isinstance(value := fields.get(key), str | None):
                raise TypeError(f"A tool call's {key} is a str, not {type(value).__name__}.")


class _Copier(Walker):
    def visit(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self.walk(part) for key, part in value.items()}
        return [self.walk(item) for item in value] if type(value) is list else value

    def cut(self, value: Any, *, cycle: bool) -> Any:
        return value  # arguments may be deep or hold themselves, and must still arrive whole


def _copied(value: dict[str, Any]) -> dict[str, Any]:
    """New dicts and lists for an event, so that no transformer can edit the writer's message."""
    return cast("dict[str, Any]", _Copier().walk(value))


def _as_text(args: Any) -> str:
    """A whole call's arguments as a piece. The block's finish has them as they really are."""
    try:
        return args if isinstance(args, str) else json.dumps(args or {}, default=str, skipkeys=True)
    except Exception:  # a run must not fail only because someone watches it
        return ""


def failed(error: BaseException) -> dict[str, Any]:
    return {"event": "error", "message": ErrorText.of(error), "code": type(error).__name__}


def cancelled(reason: BaseException) -> dict[str, Any]:
    text = ErrorText.of(reason, "The message was cancelled.")
    return {"event": "error", "message": text, "code": "cancelled"}


class MessageWriter(BlockWriter):
    """Writes one reply outside any node, for a source of stream parts.

    It has the methods of a `Reply`, such as `text` and `tool_call`. End it with `finish`, `fail` or
    `cancel`. Writing after that raises `RuntimeError`.

    ```python
    writer = MessageWriter(metadata={"langgraph_node": "model"})
    writer.text("Hello")
    writer.finish()
    parts = [{"type": "messages", "ns": (), "data": data} for data in writer.take()]
    ```

    Args:
        id: The message's id. By default, a new one.
        metadata: The `MessageMetadata` of every event, to which a new `run_id` is added. The
            message's own metadata is set with the method `metadata()`.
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
        """End as `completed`."""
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
