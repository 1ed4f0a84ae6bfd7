"""Keeps a reply's text blocks from running together, and undoes that for their own API."""

from typing import Any

from anabranch import MessageWriter, Reply

GAP = "\n\n"
"""Stands between two texts of a reply, or of its reasoning. It does not go back to the API."""


class Paragraphs:
    """Writes text. A block that does not carry on the one before it begins with a blank line.

    The line ends that this adds are in the block's text, so that the tokens add up to the
    message's `text`, and are noted in its `extras` as `lead`.
    """

    def __init__(self, writer: Reply | MessageWriter) -> None:
        self._writer = writer
        self._last = ""
        self._leads: dict[Any, str] = {}
        """What was added to each block that has begun, by its index."""

    def write(self, text: str, index: Any, carries_on: bool = False) -> None:
        if not text:
            return
        if index not in self._leads:
            apart = carries_on or self._last[-1:] in "\n" or text.startswith("\n")
            self._leads[index] = lead = "" if apart else GAP
            text = lead + text
        self._last = text
        self._writer.text(text, index=index)

    def extras(self, index: Any) -> dict[str, str]:
        return {"lead": lead} if (lead := self._leads.get(index)) else {}


def as_written(block: dict[str, Any]) -> dict[str, Any]:
    """A text block as its model wrote it."""
    if "lead" not in (block.get("extras") or ()):
        return block
    extras = dict(block["extras"])
    text = block["text"].removeprefix(extras.pop("lead"))
    return {**block, "text": text, "extras": extras}
