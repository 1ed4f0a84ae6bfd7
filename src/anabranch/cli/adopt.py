"""Copy the threads in a LangGraph checkpointer to where `serve` keeps its own."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import anyio
from anyio import to_thread

from anabranch.cli._errors import Exit, UsageError, say
from anabranch.cli._selection import TARGET_HELP, Selection
from anabranch.cli._stores import Stores, add_store_arguments
lazy from anabranch.server import create_app


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", metavar="TARGET", help=TARGET_HELP)
    add(
        "--from",
        dest="source",
        metavar="PLACE",
        help="a SQLite file or a PostgreSQL URL (default: the graph's own checkpointer)",
    )
    owner = parser.add_mutually_exclusive_group().add_argument
    owner("--owner", metavar="IDENTITY", help="who gets them, on a server that authenticates")
    owner("--owner-key", metavar="KEY", help="the key of each thread's metadata that has its owner")
    add_store_arguments(parser)


def execute(args: Namespace) -> Exit:
    selection = Selection([args.target] if args.target else [], serving=False)
    if selection.project and selection.project.auth and not (args.owner or args.owner_key):
        raise UsageError("The project has an `auth`, so give --owner or --owner-key.")

    def owner(thread_id: str, metadata: Mapping[str, Any]) -> str | None:
        if args.owner_key is None:
            return args.owner or None
        if (identity := metadata.get(args.owner_key)) in (None, ""):
            raise ValueError(f"Thread {thread_id!r} has no {args.owner_key!r} in its metadata.")
        return str(identity)

    async def adopt(stores: Stores) -> None:
        [(name, graph)] = (await selection.graphs()).items()
        if graph.storage_format != "LangGraph":
            raise UsageError(f"{name!r} is not a LangGraph graph.")
        if args.source is None and graph.storage != "lasting":
            raise UsageError(f"{name!r} has no lasting checkpointer of its own, so give --from.")
        own: Any = graph
        source = stores.old_checkpointer(args.source) if args.source else own.graph.checkpointer
        graphs, saver = await to_thread.run_sync(stores.stored, {name: graph})
        try:
            app = create_app(graphs, checkpointer=saver)
            count = await app.adopt_threads(name, source, owner=owner)
        except ValueError as error:
            raise UsageError(str(error)) from error
        say(f"Threads adopted by {name}: {count}.")

    with ExitStack() as stack:
        stores = Stores(args, stack)
        selection.load()
        anyio.run(adopt, stores)
    return Exit.COMPLETED
