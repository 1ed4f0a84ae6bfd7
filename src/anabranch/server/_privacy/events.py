"""What a client may see of an event: the output keys of the state, and no exception's text."""

from collections.abc import Collection, Mapping
from typing import Any

from anabranch import Command, ProtocolEvent
from anabranch.server._privacy.tool_errors import (
    FAILURE,
    is_fixed,
    public_metadata,
    without_tool_errors,
)

_PLAIN_ENDS = ("cancelled", "interrupted", "rejected")


class Privacy:
    """The run's output keys hold at every depth, as a subgraph can have its parent's others."""

    def __init__(self, output_keys: Collection[str] | None) -> None:
        self._keys = None if output_keys is None else {*output_keys, "__interrupt__"}

    def state(self, values: Any) -> Any:
        if self._keys is None or values is None:
            return values
        if isinstance(values, list):  # LangGraph's form for several writes of one node
            return [self.state(item) for item in values]
        fields = values if isinstance(values, Mapping) else getattr(values, "__dict__", {})
        return {key: value for key, value in fields.items() if key in self._keys}

    def task(self, task: Mapping[str, Any]) -> dict[str, Any]:
        shown = {key: self.state(task[key]) for key in ("input", "result") if key in task}
        if error := task.get("error"):  # one fixed word tells a cancelled task from a failed one
            shown["error"] = "cancelled" if error == "cancelled" else FAILURE
        return {**task, **shown}

    def event(self, event: ProtocolEvent) -> ProtocolEvent:
        method, params = event["method"], event["params"]
        data = params["data"]
        shown = self._data(method, data)
        if method != "messages":  # which are the model's replies only
            shown = without_tool_errors(shown)
            if "interrupts" in params:
                params = {**params, "interrupts": without_tool_errors(params["interrupts"])}
        if shown is data and params is event["params"]:
            return event
        return {**event, "params": {**params, "data": shown}}

    def _data(self, method: str, data: Any) -> Any:
        if method == "messages":
            if metadata := data[0].get("metadata"):
                return {**data[0], "metadata": public_metadata(metadata)}, data[1]
            return data if data[0]["event"] != "error" else (_without_text(data[0]), data[1])
        if method == "values":
            return self.state(data)
        if method == "updates":
            return {k: v if k == "__interrupt__" else self.state(v) for k, v in data.items()}
        if method == "tasks":
            return self.task(data)
        if method == "checkpoints":
            tasks = [self.task(task) for task in data["tasks"]]
            return {**data, "values": self.state(data["values"]), "tasks": tasks}
        if method == "debug":
            kind = "checkpoints" if data["type"] == "checkpoint" else "tasks"
            return {**data, "payload": self._data(kind, data["payload"])}
        if method == "tools" and data["event"] == "tool-error":
            is_public = is_fixed(data["message"]) or data.get("from_exception") is False
            return data if is_public else _without_text(data)
        if method == "tools" and hasattr(output := data.get("output"), "goto"):
            # A tool's `Command` can write private keys, and send them to a node.
            return {**data, "output": Command(update=self.state(output.update))}
        if method == "lifecycle" and "error" in data:
            return {**data, "error": FAILURE}
        return data


def _without_text(payload: Mapping[str, Any]) -> Mapping[str, Any]:
    return payload if payload.get("code") in _PLAIN_ENDS else {**payload, "message": FAILURE}
