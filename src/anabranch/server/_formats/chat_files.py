"""Files and citations: between a message's portable blocks and the pieces that clients have."""

from collections.abc import Mapping
from mimetypes import guess_file_type, guess_type
from typing import Any

FILE_KINDS = ("image", "audio", "video", "file")


def kind_for(mime_type: str) -> str:
    family = mime_type.partition("/")[0].lower()
    return family if family in FILE_KINDS else "file"


def is_web(url: Any) -> bool:
    return isinstance(url, str) and url.lower().startswith(("https://", "http://"))


def is_file(block: Any) -> bool:
    """Whether this is a portable file block that says where its bytes are."""
    if not isinstance(block, Mapping) or block.get("type") not in FILE_KINDS:
        return False
    return bool(texts(block, "url", "base64", "file_id"))


def texts(block: Mapping[str, Any], *names: str) -> dict[str, str]:
    """Those of these fields that are text. A node may put anything there, and clients check."""
    return {name: block[name] for name in names if block.get(name) and type(block[name]) is str}


def mime_type_of(block: Mapping[str, Any]) -> str:
    known = texts(block, "mime_type", "filename", "url")
    return (
        known.get("mime_type")
        or guess_file_type(known.get("filename", ""))[0]
        or (is_web(url := known.get("url", "")) and guess_file_type(url.partition("?")[0])[0])
        or (url.startswith("data:") and guess_type(url)[0])
        or ("application/octet-stream" if block["type"] == "file" else f"{block['type']}/*")
    )


def link_to(block: Mapping[str, Any]) -> str | None:
    """A URL for a file block, which for data is a `data:` URL. None if it has only an id."""
    known = texts(block, "url", "base64")
    if "base64" in known:
        return f"data:{mime_type_of(block)};base64,{known['base64']}"
    return known.get("url")


def citations_in(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What a reader may want of each citation among a text block's fields."""
    notes = fields.get("annotations")
    found = []
    for note in notes if isinstance(notes, list) else ():
        if isinstance(note, Mapping) and note.get("type") == "citation":
            known = texts(note, "url", "title", "cited_text")
            shown = {
                # A page makes this a link, and a model can be led to write any scheme.
                "url": known["url"] if is_web(known.get("url")) else None,
                "title": known.get("title"),
                "citedText": known.get("cited_text"),
                "startIndex": note.get("start_index"),
                "endIndex": note.get("end_index"),
            }
            found.append({name: value for name, value in shown.items() if value is not None})
    return found
