"""Reads an image or other file from a block: the portable form, or any provider's own."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
lazy from mimetypes import guess_file_type, guess_type
lazy from urllib.parse import unquote_to_bytes

from anabranch.integrations._requests import Api, Json, cannot_send

_KINDS = ("image", "audio", "video", "file")


@dataclass(frozen=True, slots=True)
class File:
    """It has `base64` and a `mime_type`, or else a `url`, or else a `file_id`."""

    kind: str
    """`image`, `audio`, `video` or `file`: by the MIME type if that tells, else by the block."""
    mime_type: str | None
    base64: str | None
    url: str | None
    file_id: str | None
    filename: str | None
    extras: Json
    """Options for a provider, such as `detail` or `cache_control`."""

    @property
    def link(self) -> str | None:
        """The URL, which for data is a `data:` URL."""
        return f"data:{self.mime_type};base64,{self.base64}" if self.base64 else self.url

    @property
    def text(self) -> str | None:
        """The content of a text file that is given as data, for an API that takes no such file."""
        mime_type = self.mime_type or ""
        is_text = mime_type.startswith("text/") or mime_type.endswith(("json", "xml", "yaml"))
        if not (self.base64 and is_text):
            return None
        return b64decode(self.base64 + "==").decode(errors="replace")

    def __str__(self) -> str:
        name = f" {self.filename!r}" if self.filename else ""
        source = "data" if self.base64 else "a URL" if self.url else "a file id"
        return f"the {self.kind}{name} ({self.mime_type or 'no MIME type'}, given as {source})"


def file_in(block: Json, api: Api) -> File | None:
    """The file for `api`'s builder to convert. None if there is none, or it has `api`'s form."""
    form, fields = _portable(block)
    if form == api or fields is None:
        return None
    url, data, mime_type = fields.get("url"), fields.get("base64"), fields.get("mime_type")
    file_id = fields.get("file_id")
    extras = fields["extras"] if isinstance(fields.get("extras"), dict) else {}
    filename = fields.get("filename") or extras.get("filename")
    what = f"a block of type {block['type']!r}"
    if not all(isinstance(part, str | None) for part in (url, data, mime_type, file_id, filename)):
        raise cannot_send(what, api, "Its url, base64, file_id, mime_type and filename are text.")
    if link := next((part for part in (data, url) if part and part.startswith("data:")), None):
        head, _, data = link.removeprefix("data:").partition(",")
        if not head.endswith(";base64"):
            data = b64encode(unquote_to_bytes(data)).decode()
        url, mime_type = None, head.partition(";")[0] or mime_type or "text/plain"
    mime_type = mime_type or (filename and guess_file_type(filename)[0])
    mime_type = mime_type or (url and guess_type(url)[0])
    if file_id and form and not (data or url):
        raise cannot_send(what, api, "Its file id is another provider's. Give a url or base64.")
    if not (mime_type if data else url or file_id):
        raise cannot_send(what, api, "Give it a url, or base64 with a mime_type, or a file_id.")
    mime_type = mime_type.partition(";")[0].strip().lower() if mime_type else None
    family = (mime_type or "").partition("/")[0]
    kind = family if family in _KINDS else fields["type"]
    return File(kind, mime_type, data or None, None if data else url, file_id, filename, extras)


def _portable(block: Json) -> tuple[Api | None, Json | None]:
    """The API whose form a block has, if any, and the block as a `FileBlock`, if it is a file."""
    match block:
        case {"type": "image_url", "image_url": {"url": url} | url}:
            return "chat", {"type": "image", "url": url}
        case {"type": "input_audio", "input_audio": {"data": data, "format": format}}:
            mime_type = "audio/mpeg" if format == "mp3" else f"audio/{format}"
            return "chat", {"type": "audio", "base64": data, "mime_type": mime_type}
        case {"type": "file", "file": dict(file)}:
            return "chat", {**file, "type": "file", "base64": file.get("file_data")}
        case {"type": "input_image"}:
            return "responses", {**block, "type": "image", "url": block.get("image_url")}
        case {"type": "input_file"}:
            source = {"url": block.get("file_url"), "base64": block.get("file_data")}
            return "responses", {**block, "type": "file", **source}
        case {"type": "image" | "document" as kind, "source": dict(source)}:
            data = source.get("data")
            if source.get("type") == "text" and isinstance(data, str):
                data = b64encode(data.encode()).decode()
            kind = "file" if kind == "document" else kind
            fields = {"type": kind, "base64": data, "mime_type": source.get("media_type")}
            return "anthropic", source | fields
        case {"type": "text-plain"} | {"type": "file", "source_type": "text"}:  # LangChain's
            text = block.get("text")
            data = b64encode(text.encode()).decode() if text else block.get("base64")
            return None, {"mime_type": "text/plain", **block, "type": "file", "base64": data}
        case {"type": kind, "source_type": source} if kind in _KINDS:  # LangChain's older form
            file_id = block.get("id") if source == "id" else None
            return None, {**block, "base64": block.get("data"), "file_id": file_id}
        case {"type": kind} if kind in _KINDS:
            return None, block
    return None, None
