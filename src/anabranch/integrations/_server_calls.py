"""Pairs the calls that Anthropic runs itself with their results, as its API demands."""

from anabranch import Message
from anabranch.integrations._requests import Api, Json, without

_TOOLS = {
    **{name: name for name in ("advisor", "web_search", "web_fetch", "code_execution")},
    **{name: name for name in ("bash_code_execution", "text_editor_code_execution")},
    "tool_search": "tool_search_tool_regex",
}
"""The name of each such tool, by how the type of its result begins."""


class ServerCalls:
    """Those of one chat. A result can come in a later reply than its call."""

    def __init__(self, chat: list[Message], api: Api) -> None:
        self.pending: set[str] = set()
        """The calls still under way: no result has come, and no user or other API has spoken."""
        answered: set[str] = set()
        for turn in chat:
            if turn.role == "ai" and turn.metadata.get("api") == api:
                for block in turn.blocks:
                    if block["type"] == "server_tool_call":
                        self.pending.add(block["id"])
                    elif block["type"] == "server_tool_result":
                        answered |= self.pending & {block["tool_call_id"]}
                        self.pending.discard(block["tool_call_id"])
            elif turn.role in ("human", "ai"):
                self.pending.clear()
        self._sent = answered | self.pending

    def paired(self, reply: Message) -> list[Json]:
        """The reply's blocks, less calls that were abandoned.

        A result whose call was trimmed away gets a call with no arguments, as the rest of the
        reply may cite it. If its tool is not known, it is left out.
        """
        blocks: list[Json] = []
        for block in reply.blocks:
            extras = block.get("extras") or {}
            if block["type"] == "server_tool_call" and block["id"] not in self._sent:
                continue
            if block["type"] == "server_tool_result" and block["tool_call_id"] not in self._sent:
                name = _TOOLS.get(extras.get("block_type", "").removesuffix("_tool_result"))
                if name is None:
                    continue
                call = {"type": "server_tool_call", "id": block["tool_call_id"], "name": name}
                blocks.append({**call, "args": {}, "extras": {"block_type": "server_tool_use"}})
            caller = (extras.get("caller") or {}).get("tool_id")
            if caller and caller not in self._sent:
                block = {**block, "extras": without(extras, "caller")}
            blocks.append(block)
        return blocks
