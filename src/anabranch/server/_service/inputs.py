"""What a client may put into a run: its input, its answers and its config."""

import re
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException

from anabranch import END, Command, Graph, InvalidUpdateError
from anabranch.server._http.fields import Fields
from anabranch.server._limits import ServerLimits

_NO_ANSWER = Command[str]().resume
_INTERRUPT_ID = re.compile(r"[0-9a-f]{32}")
_RESERVED = re.compile(r"(thread_id|run_id|identity|checkpoint_(id|ns|map))$|__|langgraph_auth_")


def check_input(graph: Graph[Any], given: Any) -> None:
    if isinstance(given, Command):
        # A jump could skip an approval, and a `Send` could hand a node any state.
        targets = given.goto if isinstance(given.goto, list | tuple) else [given.goto]
        if any(target != END for target in targets):
            raise HTTPException(422, f"A client's goto can only be {END!r}.")
        given = given.update
    if given is None:
        return
    if graph.input_keys is not None and (unknown := given.keys() - graph.input_keys):
        takes = ", ".join(sorted(graph.input_keys))
        raise HTTPException(422, f"{min(unknown)!r:.80} is not an input. The graph takes: {takes}.")


async def check_values(graph: Graph[Any], given: Any, config: Any) -> None:
    """`config` names the state that they would be applied to, if there is one."""
    try:
        await graph.acheck_input(given, config)
    except InvalidUpdateError as error:
        raise HTTPException(422, str(error)) from None


def carries_on(given: Any) -> bool:
    return given is None or isinstance(given, Command)


def fit_to_state(given: Any, state: Any, *, any_pause: bool) -> Any:
    """`given` with its answers by id, if the thread in this state can take it.

    A state lists the last pause of its step. With `any_pause`, the engine checks for earlier ones.
    """
    if state is None or state.created_at is None:
        raise HTTPException(422, "There is nothing to carry on from. Start with an input.")
    if given is None or given.resume is _NO_ANSWER:
        return given
    ids, answers = [item.id for item in state.interrupts], given.resume
    if not ids:
        raise HTTPException(409, "This thread has no pending interrupt to resume.")
    if isinstance(answers, Mapping) and any(
        k in ids or _INTERRUPT_ID.fullmatch(k) for k in answers
    ):
        if not any_pause and (unknown := answers.keys() - ids):
            raise HTTPException(422, f"No pending interrupt has the id {min(unknown)!r:.80}.")
        return given
    if len(ids) > 1:
        raise HTTPException(422, f"{len(ids)} interrupts are pending, so answer each by its id.")
    return Command(update=given.update, goto=given.goto, resume={ids[0]: answers})


def safe_config(given: Fields, graph: Graph[Any], limits: ServerLimits) -> dict[str, Any]:
    """Reserved keys are dropped and limits capped, as a calling graph sends its own along."""
    config: dict[str, Any] = {"configurable": _unreserved(given.object("configurable"))}
    if metadata := _unreserved(given.object("metadata")):
        config["metadata"] = metadata
    if tags := given.get("tags", list):
        config["tags"] = [str(tag) for tag in tags]
    for name in ("recursion_limit", "max_concurrency"):
        if (asked := given.get(name, int)) is not None and asked < 1:
            raise given.invalid(name, "must be 1 or more")
        if bounds := [n for n in (asked, getattr(limits, name), graph.config.get(name)) if n]:
            config[name] = min(bounds)
    return config


def _unreserved(given: Fields) -> dict[str, Any]:
    return {key: value for key, value in given.values.items() if not _RESERVED.match(key)}
