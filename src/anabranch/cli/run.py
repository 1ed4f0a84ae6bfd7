"""Run a graph, and show it as it goes."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from importlib import import_module
from secrets import token_hex
from typing import Any

import anyio

from anabranch import CheckpointError, Graph
from anabranch.checkpoint import InMemorySaver
from anabranch.cli._asking import ask, can_ask
from anabranch.cli._errors import Exit, UsageError, failure_report, say
from anabranch.cli._filtering import filtered
from anabranch.cli._output import Display, open_display, watch
from anabranch.cli._reading import read_json
from anabranch.cli._remote import URL_HELP, add_header_option, is_url, refuse_headers, remote_graph
from anabranch.cli._selection import TARGET_HELP, Selection
from anabranch.cli._stores import in_database, open_store
from anabranch.cli._thread import first_input, say_how_to_carry_on
lazy from anabranch.client import Refused


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", metavar="TARGET", help=f"{TARGET_HELP}, or {URL_HELP}")
    start = parser.add_mutually_exclusive_group().add_argument
    start("--input", metavar="JSON", help="the input: JSON, @file, or - for stdin (default: {})")
    start(
        "--resume",
        nargs="?",
        const=True,
        metavar="ANSWER",
        help="carry a stored thread on, with an answer as JSON or text if it asked for one",
    )
    add("--config", metavar="JSON", help="the run's config, given as --input is")
    add("--context", metavar="JSON", help="the run's context, given as --input is")
    add("--json", action="store_true", help="print the raw log as JSON Lines, for `replay`")
    add("--backend", choices=["asyncio", "trio"], default="asyncio", help="the event loop")
    add("--thread", metavar="ID", help="the stored thread to run on (default: a new one)")
    store = parser.add_mutually_exclusive_group().add_argument
    store("--db", metavar="FILE", help="keep threads in this SQLite file (default: in memory)")
    store("--no-saver", action="store_true", help="add no saver: the run cannot pause")
    add_header_option(parser)


def execute(args: Namespace) -> Exit:
    if [args.input, args.config, args.context].count("-") > 1:
        raise UsageError("Only one of --input, --config and --context can read standard input.")
    given = {} if args.input is None else read_json("--input", args.input)
    config = _config(args)
    context = None if args.context is None else read_json("--context", args.context)
    if not isinstance(context, dict | None):
        raise UsageError('--context takes an object, such as {"user": "ada"}.')
    import_module(args.backend)  # a missing extra is reported before any of the user's code runs
    if is_url(args.target):
        return _run_remotely(given, config, context, args)
    refuse_headers(args)

    with open_display(as_json=args.json) as display, ExitStack() as stack:
        selection = Selection([args.target] if args.target else [], serving=False)
        selection.load()

        async def run() -> Exit:
            graph = _with_context(await selection.only_graph(), context)
            _check_input(graph, given)
            _check_storage(graph, args)
            graph = _stored(graph, args, selection.store_settings, stack)
            return await _converse(graph, given, config, args, display)

        return anyio.run(run, backend=args.backend)


def _run_remotely(given: Any, config: Any, context: Any, args: Namespace) -> Exit:
    if args.db is not None or args.no_saver:
        raise UsageError("A server keeps its own threads, so a URL takes no --db or --no-saver.")
    if not isinstance(given, dict):
        raise UsageError("--input is not a JSON object.")
    graph = remote_graph(args).with_context(context)
    with open_display(as_json=args.json) as display:
        return anyio.run(_converse, graph, given, config, args, display, backend=args.backend)


def _with_context(graph: Graph[Any], given: dict[str, Any] | None) -> Graph[Any]:
    """With none given, the graph's own, or else its schema's defaults."""
    if (schema := graph.context_schema) is None or (given is None and graph.context is not None):
        return graph.with_context(given)
    try:
        return graph.with_context(schema(**given or {}))
    except (TypeError, ValueError) as error:
        if given is None:
            return graph
        raise UsageError(f"--context does not fit {schema.__name__}: {error}") from error


def _stored(graph: Any, args: Namespace, store_settings: Any, stack: ExitStack) -> Any:
    if args.db is not None:
        graph = in_database(graph, args.db, stack)
    elif graph.storage == "none" and not args.no_saver:
        graph = graph.with_checkpointer(InMemorySaver())
    if graph.storage_format == "LangGraph" and graph.graph.store is None:
        graph = graph.with_store(open_store(store_settings, stack, db=args.db))
    return graph


def _config(args: Namespace) -> dict[str, Any]:
    config = {} if args.config is None else read_json("--config", args.config)
    if not isinstance(config, dict) or not isinstance(config.setdefault("configurable", {}), dict):
        raise UsageError('--config takes an object, such as {"configurable": {"user": "ada"}}.')
    if args.thread == "":
        raise UsageError("--thread takes an id, and this one is empty.")
    thread = args.thread or config["configurable"].get("thread_id")
    if args.resume is not None and thread is None:
        raise UsageError("--resume needs the --thread to carry on.")
    config["configurable"]["thread_id"] = token_hex(6) if thread is None else thread
    return config


def _check_input(graph: Graph[Any], given: Any) -> None:
    if graph.input_keys is None:
        return
    takes = f"The graph takes: {', '.join(sorted(graph.input_keys))}."
    if not isinstance(given, dict):
        raise UsageError(f"--input is not a JSON object. {takes}")
    if unknown := given.keys() - graph.input_keys:
        raise UsageError(f"--input has the unknown key {min(unknown)!r}. {takes}")


def _check_storage(graph: Graph[Any], args: Namespace) -> None:
    if args.db is not None:
        if args.resume is not None and not os.path.exists(args.db):
            raise UsageError(f"There is no file {args.db} to resume from.")
    elif (args.thread or args.resume is not None) and graph.storage != "lasting":
        raise UsageError("A thread lasts only if it is stored: add --db FILE.")


async def _converse(
    graph: Graph[Any], given: Any, config: Any, args: Namespace, display: Display
) -> Exit:
    """Run, ask and resume, all on one loop, which the graph's async clients may be tied to."""
    given = await first_input(graph, config, args, given)
    while True:
        ending = await watch(graph.stream_events(given, config), display)
        config["configurable"].pop("checkpoint_id", None)  # or each resume would fork again
        if ending.code != Exit.INTERRUPTED or not can_ask():
            break
        try:
            given = ask(ending.questions)
        except EOFError:
            break
        except KeyboardInterrupt:
            ending = ending._replace(code=Exit.CANCELLED)
            break
    storage = graph.storage
    if ending.error is not None:
        say(await filtered(failure_report(ending.error, ending.shown_error), graph))
    if isinstance(ending.error, CheckpointError):
        if storage == "memory":
            say("If the graph never pauses, --no-saver runs it without storing its state.")
    elif is_url(args.target) and isinstance(ending.error, Refused):
        pass  # no run began, so there is none to carry on
    elif ending.code == Exit.INTERRUPTED or (ending.code and storage == "lasting"):
        say_how_to_carry_on(graph, config, args, ending.questions)
    elif (args.db or is_url(args.target)) and not args.thread:
        say(f"Stored as thread {config['configurable']['thread_id']}.")
    return ending.code
