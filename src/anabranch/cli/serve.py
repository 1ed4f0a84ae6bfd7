"""Serve graphs over HTTP, to LangGraph, AG-UI and AI SDK clients."""

import logging
import os
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

from anabranch import Graph
from anabranch.cli._errors import Exit, UsageError
from anabranch.cli._stores import Stores, add_store_arguments
from anabranch.cli._target import TARGET_HELP, load_function, load_graph
lazy from anabranch.server import ServerLimits, add_run_fields

_API_KEY = "ANABRANCH_API_KEY"
_LEVELS = ("debug", "info", "warning", "error")
_LOG_LINE = (
    "%(asctime)s %(levelname)s graph=%(graph)s thread=%(thread_id)r run=%(run_id)s %(message)s"
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help=TARGET_HELP)
    add("--port", type=int, default=8000, metavar="N", help="0 picks a free one (default: 8000)")
    add("--host", default="127.0.0.1", help=f"any but loopback needs {_API_KEY} or --auth")
    add("--auth", metavar="MODULE:NAME", help="a function from a request to its identity, or None")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="of a web page")
    add("--allow-host", action="append", default=[], metavar="NAME", help="that clients call it by")
    add(
        "--grace",
        type=float,
        default=20,
        metavar="SECONDS",
        help="to drain at SIGTERM (default: 20)",
    )
    add("--repeat-all", action="store_true", help="after a crash, let any node run again")
    add("--limit", action="append", default=[], metavar="NAME=N", help="such as max_runs=500")
    add("--show-errors", action="store_true", help="tell clients why a run failed; loopback only")
    add("--log-level", choices=_LEVELS, default="warning", help="info also logs each run")
    add_store_arguments(parser)


def execute(args: Namespace) -> Exit:
    from anabranch.cli._listening import is_local, listen, serve_until_signal
    from anabranch.server import LOOPBACK_HOSTS, create_app

    api_key = os.environ.get(_API_KEY)
    if api_key is None and args.auth is None and not is_local(args.host):
        raise UsageError(f"--host {args.host} is open to others: set {_API_KEY}, or give --auth.")
    if args.show_errors and not is_local(args.host):
        raise UsageError("Error text can hold secrets, so --show-errors works only on loopback.")
    limits = _read_limits(args.limit)
    authenticate = None if args.auth is None else load_function(args.auth)
    host = f"[{args.host}]" if ":" in args.host else args.host
    with ExitStack() as stack:
        stores = Stores(args, stack)
        graphs = _load(args.targets)
        listener = stack.enter_context(listen(args.host, args.port))
        try:
            log = stores.log()
            graphs, saver = stores.stored(graphs)
            app = create_app(
                graphs,
                checkpointer=saver,
                log=log,
                api_key=api_key,
                authenticate=authenticate,
                allowed_hosts=[*LOOPBACK_HOSTS, host, *args.allow_host],
                allowed_origins=args.allow_origin,
                grace=args.grace,
                repeat_all=args.repeat_all,
                limits=limits,
                show_errors=args.show_errors,
            )
        except ValueError as error:
            raise UsageError(str(error)) from error
        url = f"http://{host}:{listener.getsockname()[1]}"
        _start_logging(args.log_level)
        serve_until_signal(app, listener, f"Serving {', '.join(graphs)} at {url}")
    return Exit.COMPLETED


def _load(targets: list[str]) -> dict[str, Graph[Any]]:
    graphs: dict[str, Graph[Any]] = {}
    for target in targets:
        name = target.rpartition(":")[2]
        if name in graphs:
            raise UsageError(f"Two targets are named {name!r}. Give each graph its own name.")
        graphs[name] = load_graph(target)
    return graphs


def _read_limits(given: list[str]) -> ServerLimits:
    names, limits = [field.name for field in fields(ServerLimits)], {}
    for name, _, number in (each.partition("=") for each in given):
        if name not in names or not number.isdecimal():
            raise UsageError(f"--limit takes NAME=NUMBER, with one of: {', '.join(names)}.")
        limits[name] = int(number)
    try:
        return ServerLimits(**limits)
    except ValueError as error:
        raise UsageError(str(error)) from error


def _start_logging(level: str) -> None:
    """A graph's module that has set logging up keeps its own handlers."""
    handler = logging.StreamHandler()
    handler.addFilter(add_run_fields)
    logging.basicConfig(format=_LOG_LINE, datefmt="%Y-%m-%dT%H:%M:%S%z", handlers=[handler])
    logging.getLogger("anabranch").setLevel(level.upper())
