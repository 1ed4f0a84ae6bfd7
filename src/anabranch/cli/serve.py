"""Serve graphs over HTTP, to LangGraph, AG-UI and AI SDK clients."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from typing import Any

from anabranch import Graph
from anabranch.cli._errors import Exit, UsageError
from anabranch.cli._stores import Stores, add_store_arguments
from anabranch.cli._target import TARGET_HELP, load_function, load_graph

_API_KEY = "ANABRANCH_API_KEY"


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
    add_store_arguments(parser)


def execute(args: Namespace) -> Exit:
    from anabranch.cli._listening import is_local, listen, serve_until_signal
    from anabranch.server import LOOPBACK_HOSTS, create_app

    api_key = os.environ.get(_API_KEY)
    if api_key is None and args.auth is None and not is_local(args.host):
        raise UsageError(f"--host {args.host} is open to others: set {_API_KEY}, or give --auth.")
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
            )
        except ValueError as error:
            raise UsageError(str(error)) from error
        url = f"http://{host}:{listener.getsockname()[1]}"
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
