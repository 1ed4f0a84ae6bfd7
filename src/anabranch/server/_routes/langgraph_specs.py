"""Reads the body of a request for a run, as LangGraph's clients send it."""

from collections.abc import Collection, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from anabranch import Command
from anabranch.server._http.fields import Fields
from anabranch.server._routes.langgraph_common import checkpoint_id
from anabranch.server._runner.spec import RunSpec
from anabranch.server._service.service import service_of
from anabranch.server._trust.callers import is_operator, require_operator

FORMAT = "langgraph"


def read_spec(request: Request, body: Fields, thread_id: str | None, *, streams: bool) -> RunSpec:
    """A run that no client `streams` is logged, and goes on unless it is told otherwise."""
    service, graph = service_of(request), body.need("assistant_id", str)
    body.refuse("webhook", "after_seconds")
    subgraphs = body.get("stream_subgraphs", bool, default=False)
    modes = body.get("stream_mode", str, list) or "values"
    modes = [modes] if isinstance(modes, str) else modes
    resumable = body.get("stream_resumable", bool, default=False) or not streams
    on_disconnect = ("continue", "cancel") if resumable else ("cancel", "continue")
    goes_on = body.option("on_disconnect", *on_disconnect) == "continue"
    if_busy = body.option("multitask_strategy", "enqueue", "reject", "interrupt", "rollback")
    return RunSpec(
        graph=graph,
        **service.caller(request, body),
        by_operator=is_operator(request),
        thread_id=thread_id,
        input=_input(body, service.input_keys(graph)),
        format=FORMAT,
        options={"stream_mode": modes, "subgraphs": subgraphs},
        checkpoint_id=checkpoint_id(body, "checkpoint") or body.get("checkpoint_id", str),
        breakpoints=_breakpoints(request, body, graph),
        modes=modes,
        logged=resumable or goes_on,
        outlives_client=goes_on,
        if_busy=if_busy,
        config=service.config(graph, _config(body)),
    )


def _input(body: Fields, keys: Collection[str] | None) -> Mapping[str, Any] | Command[Any] | None:
    values: dict[str, Any] | None = body.get("input", dict)
    if not (command := body.object("command")).values:
        # An input of unknown keys alone is a mistake, and stays whole for the runner to refuse.
        return values and ({k: v for k, v in values.items() if keys is None or k in keys} or values)
    if values:
        raise HTTPException(422, "Give `input` or `command`, not both.")
    command.refuse("graph")
    goto = command.get("goto", str, list, default=())
    if not all(isinstance(node, str) for node in goto):
        raise command.invalid("goto", "must be the name of a node, or a list of names")
    answer = {"resume": command.values["resume"]} if "resume" in command.values else {}
    update = command.get("update", dict)
    if not (answer or update or goto):
        raise body.invalid("command", "must have `resume`, `update` or `goto`")
    return Command(update=update, goto=goto, **answer)


def _breakpoints(request: Request, body: Fields, graph: str) -> list[Any]:
    given = []
    nodes = service_of(request).setup.graph(graph).node_names or ()
    for key in ("interrupt_before", "interrupt_after"):
        if names := body.get(key, str, list):
            require_operator(request, "set breakpoints")  # they replace those of the graph
            if not (nodes if names == "*" else all(name in nodes for name in names)):
                raise body.invalid(key, f'must be "*" or a list of these: {", ".join(nodes)}')
        given.append(names)
    return given if any(given) else []


def _config(body: Fields) -> Fields:
    config = body.object("config")
    metadata = {**config.object("metadata").values, **body.object("metadata").values}
    return Fields({**config.values, "metadata": metadata}, "config.")
