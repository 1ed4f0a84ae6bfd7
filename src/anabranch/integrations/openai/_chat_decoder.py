"""Reads a Chat Completions stream, with what compatible servers add to it."""

from base64 import b64decode, b64encode
from collections import defaultdict
from typing import Any

from anabranch import Reply
from anabranch.integrations._events import DONE
from anabranch.integrations._relay import Decoder
from anabranch.integrations._requests import Json, without, without_empty
from anabranch.integrations.openai._common import citation_of, write_usage

REASONING_FIELDS = ("reasoning_content", "reasoning")
"""Where compatible servers put reasoning. OpenAI's own sends none in this format."""

_PASSED_OVER = ("role", "channel", "index", "token_id", *REASONING_FIELDS)
_PROSE = ("text", "summary")


class ChatDecoder(Decoder):
    """Text, reasoning and calls stream. A field that arrives in pieces is set at the end."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._last: Json = {}
        self._named = False
        self._calls = False
        self._run = 0
        """The index of the text and reasoning. It moves on when a list's parts alternate."""
        self._run_has_text = False
        self._thinking_run: int | None = None
        self._reasoning_field: str | None = None
        self._pieces: defaultdict[str, list[Any]] = defaultdict(list)
        """By field of the delta, all that came for it."""
        self._logprobs: list[Json] = []
        self._sources: list[Any] = []
        self._custom_inputs: dict[int | None, list[str]] = {}

    def feed(self, event: Json) -> None:
        if event is DONE:
            return self._end_without_reason()
        self._last = event
        if not self._named and event.get("id"):  # Azure's first chunk has none
            self._named = True
            self.reply.metadata(**without_empty(model=event.get("model"), response_id=event["id"]))
        if "citations" in event or "search_results" in event:  # all so far, in each chunk
            self._sources = event.get("search_results") or event.get("citations") or self._sources
        usage = event.get("usage") or ("x_groq" in event and (event["x_groq"] or {}).get("usage"))
        for choice in event.get("choices") or ():
            if choice.get("index"):
                raise ValueError("A relay carries one reply, so its request cannot set n above 1.")
            if delta := choice.get("delta"):
                self._delta(delta)
            if logprobs := choice.get("logprobs"):
                self._logprobs += logprobs.get("content") or logprobs.get("refusal") or ()
            if reason := choice.get("finish_reason"):
                self.ended_by(reason)
                self.finished = True
                usage = usage or choice.get("usage")
        if usage:
            write_usage(self.reply, usage, "prompt_tokens", "completion_tokens")

    def _delta(self, delta: Json) -> None:
        if len(delta) > 1 or "content" not in delta:
            self._reasoning(delta)
        for field, value in delta.items():
            if not value or field in _PASSED_OVER:
                continue
            match field:
                case "content" if isinstance(value, str):
                    self._text(value)
                case "content":
                    for part in value:
                        self._part(part)
                case "refusal":
                    self.refused = True
                    self._text(value)
                case "tool_calls":
                    for call in value:
                        self._call(call)
                case "function_call":
                    self._call({"index": 0, "function": value})
                case "images":
                    for image in value:
                        self.reply.block(_image(image["image_url"]["url"]))
                case "executed_tools":
                    for tool in value:
                        self._executed(tool)
                case "audio":
                    self._text(value.get("transcript") or "")
                    self._pieces[field].append(value)
                case _:
                    self._pieces[field].append(value)

    def _text(self, text: str) -> None:
        self._run_has_text = True
        self.reply.text(text, index=self._run)

    def _reasoning(self, delta: Json) -> None:
        for field in REASONING_FIELDS:
            if (text := delta.get(field)) and isinstance(text, str):
                if self._reasoning_field is None:
                    self._reasoning_field = field
                    self.reply.reasoning(index="field", extras={"chat_field": field})
                self.reply.reasoning(text, index="field")
                return  # some servers fill both, and the details too
        for detail in delta.get("reasoning_details") or ():
            if "reasoning_details" not in self._pieces and self._reasoning_field is None:
                self.reply.reasoning(index="field", extras={})  # sealed, it still has its place
            self.reply.reasoning(detail.get("text") or detail.get("summary") or "", index="field")

    def _part(self, part: Json) -> None:
        """One of the parts that Mistral's `content` is a list of."""
        if part.get("type") == "text":
            return self._text(part.get("text") or "")
        if self._run_has_text:
            self._run, self._run_has_text = self._run + 1, False
        if part.get("type") != "thinking":
            self.reply.block(part)
            self._run += 1
            return
        if (fields := without(part, "type", "thinking")) or self._thinking_run != self._run:
            self._thinking_run = self._run
            self.reply.reasoning(index=self._run, extras={"part": fields})
        thought = part.get("thinking") or ""
        if not isinstance(thought, str):
            thought = "".join([piece.get("text") or "" for piece in thought])
        self.reply.reasoning(thought, index=self._run)

    def _call(self, call: Json) -> None:
        self._calls = True
        function, index = call.get("function") or {}, call.get("index")
        extras = without_empty(**without(call, "index", "id", "type", "function", "custom"))
        if custom := call.get("custom"):  # its input is free text
            function, extras = {"name": custom.get("name")}, extras | {"type": "custom"}
            self._custom_inputs.setdefault(index, []).append(custom.get("input") or "")
        self.reply.tool_call(
            function.get("arguments") or "",
            id=call.get("id"),
            name=function.get("name"),
            index=index,
            **without_empty(extras=extras),
        )

    def _executed(self, tool: Json) -> None:
        """A tool that Groq ran. It is reported as it starts, and again with its output."""
        call_id = f"{self._last.get('id')}_{tool.get('index')}"
        args = {"arguments": tool.get("arguments")}
        call = {"type": "server_tool_call", "id": call_id, "name": tool.get("type"), "args": args}
        self.reply.block(call, index=call_id)
        if tool.get("output") is not None:
            result = {"type": "server_tool_result", "tool_call_id": call_id, "status": "success"}
            output = without(tool, "index", "type", "arguments")
            self.reply.block(result | {"output": output}, index=(call_id, "result"))

    def _end_without_reason(self) -> None:
        if self._last and not self.finished:
            self.ended_by("tool_calls" if self._calls else "stop")
            self.finished = True

    def check_finished(self) -> None:
        if self._last.get("usage") and not self._last.get("choices"):  # this chunk comes last
            self._end_without_reason()
        super().check_finished()
        self._write_gathered()

    def _write_gathered(self) -> None:
        pieces, reply = self._pieces, self.reply
        for index, inputs in self._custom_inputs.items():
            reply.tool_call({"input": "".join(inputs)}, index=index)
        if sealed := without_empty(
            reasoning_details=_joined_details(_joined(pieces.pop("reasoning_details", [[]]))),
            extra_content=_joined(pieces.pop("extra_content", [{}])),
        ):
            extras = without_empty(chat_field=self._reasoning_field) | sealed
            reply.reasoning(index="field", extras=extras)
        # An annotation has its fields under the name of its type.
        notes = _joined(pieces.pop("annotations", [[]]))
        notes = [without(n, n.get("type")) | (n.get(n.get("type")) or {}) for n in notes]
        notes += [{"url": s} if isinstance(s, str) else s for s in self._sources]
        if notes:
            reply.text(index=self._run, annotations=list(map(citation_of, notes)))
        if audio := pieces.pop("audio", None):
            reply.block(_audio(audio))
        unknown = {field: _joined(values) for field, values in pieces.items()}
        reply.metadata(**without_empty(logprobs=self._logprobs, extras=unknown))


def _joined(pieces: list[Any]) -> Any:
    """A field's whole value: text and lists are joined, and objects merged."""
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(pieces)
    if all(isinstance(piece, list) for piece in pieces):
        return [each for piece in pieces for each in piece]
    if all(isinstance(piece, dict) for piece in pieces):
        return {key: value for piece in pieces for key, value in piece.items() if value is not None}
    return pieces[-1]


def _joined_details(pieces: list[Json]) -> list[Json]:
    """OpenRouter's details as it would give them unstreamed: a signature covers its whole text."""
    groups: list[list[Json]] = []
    for piece in pieces:
        last = groups[-1][-1] if groups else {}
        is_prose = piece.get("type") in ("reasoning.text", "reasoning.summary")
        same = all(piece.get(key) == last.get(key) for key in ("type", "index"))
        if is_prose and same and not last.get("signature"):
            groups[-1].append(piece)
        else:
            groups.append([piece])
    details = []
    for group in groups:
        detail = _joined([without_empty(**piece) for piece in group])
        prose = {k: "".join([p.get(k) or "" for p in group]) for k in _PROSE if k in detail}
        details.append(group[0] | detail | prose)
    return details


def _image(url: str) -> Json:
    head, is_data, data = url.partition(";base64,")
    if is_data and head.startswith("data:"):
        return {"type": "image", "base64": data, "mime_type": head.removeprefix("data:")}
    return {"type": "image", "url": url}


def _audio(pieces: list[Json]) -> Json:
    """Each piece is base64 of its own. The API streams audio only as 16-bit PCM."""
    data = b64encode(b"".join([b64decode(piece.get("data") or "") for piece in pieces])).decode()
    fields = without(_joined(pieces), "data", "transcript")
    block = {"type": "audio", "base64": data, "mime_type": "audio/pcm"}
    return block | without_empty(id=fields.pop("id", None), extras=fields)
