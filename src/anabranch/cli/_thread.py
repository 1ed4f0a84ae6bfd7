"""The thread that `run` works on: what it starts with, and how to come back to it."""

import shlex
from argparse import Namespace
from typing import Any

from anabranch import CheckpointError, Command
from anabranch.cli._asking import wording
from anabranch.cli._errors import UsageError, say
from anabranch.cli._reading import read_answer
from anabranch.cli._remote import without_password


async def first_input(graph: Any, config: Any, args: Namespace, given: Any) -> Any:
    """`given`, or whatever carries the stored thread on."""
    if graph.storage == "none":
        return given
    try:
        state = await graph.aget_state(config)
    except (CheckpointError, TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
    if args.resume is None:
        # An empty input that nobody asked for must not drop the thread's unfinished work.
        return None if args.input is None and (state.next or state.interrupts) else given
    thread = config["configurable"]["thread_id"]
    if not (state.next or state.interrupts):
        raise UsageError(f"Thread {thread!r} has nothing to resume: it is finished or unknown.")
    if args.resume is True:
        return None
    ids = [item.id for item in state.interrupts]
    if not ids:
        raise UsageError(f"Thread {thread!r} has no question. Give --resume without an answer.")
    return Command(resume=_by_id(read_answer(args.resume), ids))


def _by_id(answer: Any, ids: list[str]) -> dict[str, Any]:
    if isinstance(answer, dict) and not answer.keys().isdisjoint(ids):
        if unknown := answer.keys() - ids:
            raise UsageError(f"No question has the id {min(unknown)}. Pending: {', '.join(ids)}.")
        return answer
    if len(ids) > 1:
        raise UsageError(
            f"{len(ids)} questions are pending, so answer by id: --resume '{{\"ID\": ANSWER}}'. "
            f"Pending: {', '.join(ids)}."
        )
    return {ids[0]: answer}


def say_how_to_carry_on(graph: Any, config: Any, args: Namespace, questions: list[Any]) -> None:
    several = len(questions) > 1
    for question in questions:
        say(f"Waiting for an answer{f' to {question.id}' * several}: {wording(question)}")
    if graph.storage != "lasting":
        say("Nothing was stored. To carry on, run in a terminal, or with --db FILE to do so later.")
        return
    words = ["anabranch", "run", *filter(None, [without_password(args.target or "")])]
    words += [f"--thread={config['configurable']['thread_id']}"]
    words += [
        f"--{name}={value}" for name in ("db", "config", "context") if (value := vars(args)[name])
    ]
    words += ["--backend=trio"] * (args.backend == "trio") + ["--json"] * args.json
    answer = " '{\"ID\": ANSWER, ...}'" if several else " ANSWER" * len(questions)
    say(f"To carry on: {shlex.join(words)} --resume{answer}")
    if args.header:  # which are not repeated, as they tend to be secret
        say("Give the same --header again.")
