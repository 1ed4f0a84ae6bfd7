"""Serve graphs over HTTP, to a browser and to LangGraph, AG-UI and AI SDK clients."""

import logging
import os
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

from anyio import to_thread

from anabranch import Graph
from anabranch.cli._errors import Exit, UsageError, complain
from anabranch.cli._project import FILE, Project
from anabranch.cli._selection import TARGET_HELP, Selection
from anabranch.cli._stores import Stores, add_store_arguments
from anabranch.cli._target import load_function, load_object
lazy from anabranch.server import Retention, ServerLimits, add_run_fields

_API_KEY = "ANABRANCH_API_KEY"
_LEVELS = ("debug", "info", "warning", "error")
_LOG_LINE = (
    "%(asctime)s %(levelname)s graph=%(graph)s thread=%(thread_id)r run=%(run_id)s %(message)s"
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="*", metavar="TARGET", help=TARGET_HELP)
    add("--port", type=int, default=8000, metavar="N", help="0 picks a free one (default: 8000)")
    add("--host", default="127.0.0.1", help=f"any but loopback needs {_API_KEY} or --auth")
    add(
        "--auth",
        metavar="MODULE:NAME",
        help="a function from a request to its identity, or an Auth",
    )
    add("--trust", action="append", default=[], metavar="IDENTITY", help="make it an operator")
    add("--fix-context", metavar="MODULE:NAME", help="a function from an identity to its context")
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
    add("--keep-threads", type=float, metavar="DAYS", help="delete threads unused for this long")
    add("--keep-runs", type=float, metavar="DAYS", help="delete the records of older runs")
    add("--show-errors", action="store_true", help="tell clients why a run failed; loopback only")
    add("--no-page", action="store_true", help="do not serve the web page at /")
    add("--log-level", choices=_LEVELS, default="warning", help="info also logs each run")
    add_store_arguments(parser)


def execute(args: Namespace) -> Exit:
    from anabranch.cli._listening import is_local, listen, serve_until_signal
    from anabranch.server import LOOPBACK_HOSTS, App, create_app

    selection = Selection(args.targets, serving=True)
    project = selection.project
    auth_target, api_key = _auth_target(args, project), os.environ.get(_API_KEY)
    if api_key is None and auth_target is None and not is_local(args.host):
        raise UsageError(f"--host {args.host} is open to others: set {_API_KEY}, or give --auth.")
    if args.show_errors and not is_local(args.host):
        raise UsageError("Error text can hold secrets, so --show-errors works only on loopback.")
    if args.trust and auth_target is None:
        raise UsageError("--trust takes an identity that --auth gives, so it needs --auth.")
    limits = _read_limits(args.limit)
    options = {} if auth_target is None else _auth_option(auth_target, of_project=args.auth is None)
    if args.fix_context is not None:
        options["context"] = load_function(args.fix_context)
    host = f"[{args.host}]" if ":" in args.host else args.host

    def stored_app(graphs: dict[str, Graph[Any]]) -> App:
        log = stores.log()
        graphs, saver = stores.stored(graphs)
        return create_app(
            graphs,
            checkpointer=saver,
            store=stores.store(graphs, selection.store_settings),
            log=log,
            api_key=api_key,
            trusted=args.trust,
            allowed_hosts=[*LOOPBACK_HOSTS, host, *args.allow_host],
            allowed_origins=[*args.allow_origin, *(project.origins if project else ())],
            grace=args.grace,
            repeat_all=args.repeat_all,
            limits=limits,
            retention=Retention(threads=_seconds(args.keep_threads), runs=_seconds(args.keep_runs)),
            show_errors=args.show_errors,
            page=not args.no_page,
            **options,
        )

    async def make_app() -> App:
        try:
            return await to_thread.run_sync(stored_app, await selection.graphs())
        except ValueError as error:
            raise UsageError(str(error)) from error

    with ExitStack() as stack:
        stores = Stores(args, stack)
        selection.load()
        listener = stack.enter_context(listen(args.host, args.port))
        url = f"http://{host}:{listener.getsockname()[1]}"
        _start_logging(args.log_level)
        greeting = f"Serving {', '.join(selection.names)} at {url}"
        greeting += "" if args.no_page else f"\nTry it in a browser: {url}/"
        serve_until_signal(make_app, listener, greeting)
    return Exit.COMPLETED


def _auth_target(args: Namespace, project: Project | None) -> str | None:
    given: str | None = args.auth
    if project is None and os.path.exists(FILE):
        complain(f"{FILE} is not a target, so its `auth`, `env` and `store` are not used.")
    if project is None or project.auth is None:
        return given
    if given is not None:
        raise UsageError(f"{project.file} has an `auth`, which --auth cannot replace.")
    return project.auth


def _auth_option(target: str, *, of_project: bool) -> dict[str, Any]:
    """An `Auth` is not callable. `create_app` refuses whatever else is given as one."""
    found = load_object(target)
    return {"authenticate" if callable(found) and not of_project else "auth": found}


def _seconds(days: float | None) -> float | None:
    return None if days is None else days * 86400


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
