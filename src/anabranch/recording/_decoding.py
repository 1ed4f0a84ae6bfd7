"""One line of a recording as a stream part."""

from json import JSONDecodeError, JSONDecoder
from typing import Any

from anabranch import Interrupt
from anabranch.recording._lines import Line, RecordingError
from anabranch.recording._messages import restore
from anabranch.recording._nesting import MAX_DEPTH, too_deep

_decode = JSONDecoder(object_hook=restore).decode


def from_json(text: str) -> Any:
    """The value that `to_json` wrote, in plain types, except that messages are `Message`s again."""
    return _decode(text)


def bad_line(line: Line, problem: str) -> RecordingError:
    return RecordingError(f"Line {line.number} of the recording {problem}")


def read_part(line: Line) -> Any:
    """Beside the keys of a `StreamPart`, it has the line's `seq` and `output_keys`."""
    event = _parse(line)
    try:
        method, params = event["method"], event["params"]
        namespace, data = params["namespace"], params["data"]
        if type(method) is not str or not _is_texts(namespace):
            raise TypeError
    except TypeError, LookupError:
        raise bad_line(
            line,
            "is not an event: it needs a 'method', and 'params' with its 'namespace' and 'data'.",
        ) from None
    timestamp, seq, keys = params.get("timestamp"), event.get("seq"), event.get("output_keys")
    if type(timestamp) is not int or not 0 <= timestamp < 2**53:
        raise bad_line(line, "needs a 'timestamp' in its 'params', in whole milliseconds.")
    if not isinstance(seq, int | None):
        raise bad_line(line, "has a 'seq' that is no whole number.")
    if keys is not None and not _is_texts(keys):
        raise bad_line(line, "has 'output_keys' that are no list of names.")
    part = {"type": method, "ns": tuple(namespace), "timestamp": timestamp, "seq": seq}
    part["output_keys"] = None if keys is None else tuple(keys)
    try:
        part["data"] = restore_data(method, data)
        if "interrupts" in params:
            part["interrupts"] = restore_interrupts(params["interrupts"])
    except TypeError, LookupError, ValueError, AttributeError:
        raise bad_line(line, f"is not an event of the form that {method!r:.40} has.") from None
    return part


def _is_texts(value: Any) -> bool:
    return type(value) is list and all(type(item) is str for item in value)


def _parse(line: Line) -> Any:
    try:
        text = line.data.decode("utf-8-sig")
        if too_deep(text):
            raise bad_line(line, f"is nested more than {MAX_DEPTH} deep.")
        return _decode(text)
    except UnicodeDecodeError as error:
        problem = "is not UTF-8. Save the file as UTF-8."
        cut = error.end == len(error.object)
    except JSONDecodeError as error:
        problem = f"is not JSON: {error.msg} (column {error.colno})."
        cut = error.msg != "Extra data"
        if not cut:
            problem += " Each event needs a line of its own, ended by LF or CRLF."
    except ValueError:
        problem, cut = "has a number with too many digits.", False
    if cut and not line.ended and line.data.startswith(b"{"):
        problem = "is cut short, so the replay ends there."
    raise bad_line(line, problem)


def restore_data(method: str, data: Any) -> Any:
    """Interrupts are known by where they stand: `{id, value}` is too common a form to go by."""
    if method == "messages":
        payload, metadata = data
        return payload, metadata
    if method == "updates" and isinstance(data, dict) and "__interrupt__" in data:
        data["__interrupt__"] = restore_interrupts(data["__interrupt__"])
    elif method == "debug":
        restore_data("checkpoints" if data["type"] == "checkpoint" else "tasks", data["payload"])
    elif method == "checkpoints":
        for task in data.get("tasks", ()):
            if "interrupts" in task:
                task["interrupts"] = restore_interrupts(task["interrupts"])
    elif method == "tasks" and "triggers" in data:
        data["triggers"] = tuple(data["triggers"])
    return data


def restore_interrupts(items: Any) -> tuple[Any, ...]:
    if type(items) is not list:
        raise TypeError
    return tuple(
        Interrupt(**item) if isinstance(item, dict) and item.keys() == {"id", "value"} else item
        for item in items
    )
