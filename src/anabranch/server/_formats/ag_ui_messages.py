"""An AG-UI client's copy of the chat: the form of its messages, and how it differs from a thread.

A client builds its messages from events, so they are not the thread's to the letter. A result has
an id of the stream's making, a call's id may have a suffix, and parallel work arrives in any
order. None of that is a difference, and a snapshot keeps the ids that the client has.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from anabranch import Message, add_messages
from anabranch.history import pair_calls
from anabranch.recording import to_json
from anabranch.server._formats.chat_calls import Call, Ids, original
from anabranch.server._formats.chat_files import is_file, mime_type_of, texts
from anabranch.server._formats.chat_steps import as_text, given
from anabranch.server._formats.stored_messages import field_of, messages_in

_SOURCES = {"base64": "data", "url": "url", "file_id": "file"}
_ROLES = {"human": "user", "ai": "assistant"}


# Messages on the wire


def wire_message(message: Message) -> dict[str, Any]:
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call.get("name") or "", "arguments": as_text(call.get("args"))},
        }
        for call in _calls(message)
    ]
    return given(
        id=message.id,
        role=_ROLES.get(message.role, message.role),
        content=_content(message),
        toolCalls=calls or None,
        toolCallId=message.tool_call_id,
        metadata={"failed": True} if message.status == "error" else None,
    )


def _calls(message: Message) -> list[Any]:
    """A stream shows a call with broken arguments too, and the thread has a result for it."""
    kinds = ("tool_call", "invalid_tool_call")
    return [block for block in message.blocks if block.get("type") in kinds and block.get("id")]


def _content(message: Message) -> Any:
    if message.role == "tool" or (message.role == "human" and any(map(is_file, message.blocks))):
        return result_content(message.content)
    return message.text


def result_content(output: Any) -> Any:
    if isinstance(output, list) and any(map(is_file, output)):
        return [media_part(item) if is_file(item) else _text_part(item) for item in output]
    if isinstance(output, list) and output and all(map(_is_text, output)):
        return "".join(_text_part(item)["text"] for item in output)
    return as_text(output)


def media_part(file: dict[str, Any]) -> dict[str, Any]:
    known = texts(file, *_SOURCES)
    field = next(iter(known))
    source = {"type": _SOURCES[field], "value": known[field], "mimeType": mime_type_of(file)}
    kind = "document" if file["type"] == "file" else file["type"]
    return given(type=kind, source=source, metadata=texts(file, "filename") or None)


def _is_text(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "text"


def _text_part(item: Any) -> dict[str, Any]:
    return {"type": "text", "text": as_text(item.get("text", "") if _is_text(item) else item)}


# What the client has


class ClientMessage(NamedTuple):
    """A message of the client's, small enough to store with a run."""

    id: str
    digest: str
    calls: Sequence[str] = ()
    answers: str | None = None


def held_of(messages: Iterable[Message]) -> list[ClientMessage]:
    return [
        ClientMessage(m.id, _digest_of(m), [call["id"] for call in _calls(m)], m.tool_call_id)
        for m in messages
        if not _is_blank(m)
    ]


def _is_blank(message: Message) -> bool:
    """A stream makes no message of a reply that has neither text nor calls."""
    return message.role == "ai" and not message.text and not _calls(message)


def _digest_of(message: Message) -> str:
    calls = [(call.get("name"), call.get("args")) for call in _calls(message)]
    return _digest(message.role, _content(message), calls)


def _digest(role: str, content: Any, calls: Iterable[tuple[Any, Any]] = ()) -> str:
    """Of a file, only its being there counts: neither side changes one, and it can be large."""
    files = 0
    if not isinstance(content, str):
        files = sum(part["type"] != "text" for part in content)
        content = "".join(part.get("text", "") for part in content)
    asked = [
        (name or "", json.loads(to_json(args)) if isinstance(args, Mapping) else {})
        for name, args in calls
    ]
    text = f"{role} {files} {json.dumps(asked, sort_keys=True) if asked else []} {content}"
    return blake2b(text.encode(errors="replace"), digest_size=12).hexdigest()


def _with_refusals(chat: Sequence[Message]) -> Iterator[Message]:
    """A client runs a call that has no result, so one that may not run is given a failed one."""
    refused = defaultdict(list)
    for exchange in pair_calls(chat):
        if exchange.result is None and (flaw := exchange.flaw) and (id := exchange.call.get("id")):
            reply = exchange.reply.id
            refused[reply].append(
                Message("tool", flaw, id=f"{reply}:{id}:result", tool_call_id=id, status="error")
            )
    for message in chat:
        yield message
        yield from refused.get(message.id, ())


class Comparison(NamedTuple):
    chat: list[Message]
    """The thread's messages, under the client's ids."""
    differs: bool
    is_ahead: bool
    """Whether the client's last message is none of the thread's."""
    in_place: int
    """How many of `chat` come out in their places if the client merges it into its own."""


class ClientChat:
    """What a client sent, and has been sent since. If `partial`, it has older messages too."""

    def __init__(self, held: Iterable[ClientMessage], *, partial: bool = False) -> None:
        self._held = list(held)
        self._partial = partial

    def add_reply(self, id: str, text: str, calls: Sequence[Call]) -> None:
        if text or calls:
            digest = _digest("ai", text, [(call.name, call.args) for call in calls])
            self._held.append(ClientMessage(id, digest, [call.id for call in calls]))

    def add_result(self, id: str, call_id: str, output: Any) -> None:
        self._held.append(ClientMessage(id, _digest("tool", result_content(output)), (), call_id))

    def compare(self, state: Any) -> Comparison | None:
        """None if the state shows no chat."""
        if field_of(state, "messages") is None:
            return None
        try:
            stored = [*_with_refusals(add_messages([], messages_in(state)))]
        except TypeError, ValueError:
            return None
        # The graph's own instructions are no part of the client's chat.
        known = {(held.id, held.digest) for held in self._held}
        shown = [(message, _digest_of(message)) for message in stored if not _is_blank(message)]
        shown = [
            (m, digest) for m, digest in shown if m.role != "system" or (m.id, digest) in known
        ]
        partners = self._partners(shown)
        chat = self._under_clients_ids([message for message, _ in shown], partners)
        same = [p is not None and p.digest == d for p, (_, d) in zip(partners, shown, strict=True)]
        if self._partial and True in same:
            del same[: same.index(True)]
        return Comparison(
            chat,
            differs=not all(same) or len(same) != len(self._held),
            is_ahead=bool(self._held) and self._held[-1] not in partners,
            in_place=self._in_place(chat),
        )

    def _partners(self, shown: Sequence[tuple[Message, str]]) -> list[ClientMessage | None]:
        """The client's version of each message but results: by its id, or else by its content."""
        left = {held.id: held for held in self._held if held.answers is None}
        partners = [None if m.role == "tool" else left.pop(m.id, None) for m, _ in shown]
        alike = defaultdict(list)
        for held in left.values():
            alike[held.digest].append(held)
        for at in reversed(range(len(shown))):
            if partners[at] is None and (found := alike.get(shown[at][1])):
                partners[at] = found.pop()
        return partners

    def _under_clients_ids(
        self, stored: Sequence[Message], partners: list[ClientMessage | None]
    ) -> list[Message]:
        """Also finds the partners of results, which go by the client's ids for their calls."""
        results = {held.answers: held for held in self._held if held.answers is not None}
        paired = {held.id for held in partners if held}
        spare = [call for held in self._held if held.id not in paired for call in held.calls]
        free: dict[str, list[str]] = defaultdict(list)
        for call_id in spare:
            free[original(call_id)].append(call_id)
        ids = Ids(call for held in self._held for call in held.calls)
        chat, latest = [], dict[str | None, str]()
        for at, message in enumerate(stored):
            answers = latest.get(message.tool_call_id, message.tool_call_id)
            if message.role == "tool":
                partners[at] = results.pop(answers or "", None)
            partner, blocks = partners[at], list[Any](message.blocks)
            own = list(partner.calls) if partner else []
            for call in _calls(message):
                wanted = original(call["id"])
                if (wire := next((c for c in own if original(c) == wanted), None)) is not None:
                    own.remove(wire)
                else:
                    wire = free[wanted].pop() if free[wanted] else ids.unique(call["id"])
                latest[call["id"]] = wire
                blocks[blocks.index(call)] = {**call, "id": wire}
            # The id of a user's message is how an edit names it.
            id = partner.id if partner and message.role != "human" else message.id
            chat.append(
                Message(
                    message.role, blocks=blocks, id=id, tool_call_id=answers, status=message.status
                )
            )
        return chat

    def _in_place(self, chat: Sequence[Message]) -> int:
        """A client keeps each result with its call by itself."""
        wanted = {m.id: at for at, m in enumerate(chat) if m.role != "tool"}
        kept = dict.fromkeys(held.id for held in self._held if held.id in wanted)
        merged = kept | dict.fromkeys(wanted)
        misplaced = (wanted[a] for a, b in zip(wanted, merged, strict=True) if a != b)
        return next(misplaced, len(chat))
