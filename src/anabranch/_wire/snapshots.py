"""Stored states and outlines, as JSON."""

from typing import Any

from anabranch import GraphOutline, StateSnapshot, TaskSnapshot
from anabranch._wire.states import StatePacker, StateUnpacker
from anabranch.recording import to_json
from anabranch.recording._decoding import restore_interrupts


def write_snapshot(snapshot: StateSnapshot, packer: StatePacker) -> str:
    return f"[{packer.pack(snapshot.values)},{to_json(_fields(snapshot._replace(values={})))}]"


def read_snapshot(written: Any, unpacker: StateUnpacker) -> StateSnapshot:
    packed, fields = written
    [values] = unpacker.unpack([packed])
    return _snapshot({**fields, "values": values})


def _fields(snapshot: StateSnapshot) -> dict[str, Any]:
    tasks = [{**t._asdict(), "state": t.state and _fields(t.state)} for t in snapshot.tasks]
    return {**snapshot._asdict(), "tasks": tasks}


def _snapshot(fields: Any) -> StateSnapshot:
    made = StateSnapshot(**fields)
    return made._replace(
        values={**made.values},
        next=tuple(made.next),
        config={"configurable": {**made.config["configurable"]}},
        tasks=tuple(map(_task, made.tasks)),
        interrupts=restore_interrupts(made.interrupts),
    )


def _task(fields: Any) -> TaskSnapshot:
    made = TaskSnapshot(**fields)
    below = made.state and _snapshot(made.state)
    return made._replace(interrupts=restore_interrupts(made.interrupts), state=below)


def write_outline(outline: GraphOutline) -> dict[str, Any]:
    """Without its schemas, which are classes."""
    below = {node: write_outline(each) for node, each in outline.subgraphs.items()}
    return {"nodes": [*outline.nodes], "edges": [*outline.edges], "subgraphs": below}


def read_outline(written: Any) -> GraphOutline:
    edges = [(source, target, choice) for source, target, choice in written["edges"]]
    below = {node: read_outline(each) for node, each in written["subgraphs"].items()}
    return GraphOutline([*written["nodes"]], edges, below)
