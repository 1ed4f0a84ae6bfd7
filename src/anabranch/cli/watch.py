"""Show a run that is on a server, whichever client began it."""

from argparse import ArgumentParser, Namespace

import anyio

from anabranch.cli._asking import wording
from anabranch.cli._errors import Exit, UsageError, failure_report, say
from anabranch.cli._output import Display, open_display, watch
from anabranch.cli._remote import URL_HELP, add_header_option, remote_graph
lazy from anabranch.client import RemoteGraph


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="URL", help=URL_HELP)
    add("--thread", metavar="ID", help="show the run that this thread has now, or had last")
    add("--run", metavar="ID", help="show this run of the thread, or this run that has no thread")
    add("--json", action="store_true", help="print the raw log as JSON Lines, for `replay`")
    add_header_option(parser)


def execute(args: Namespace) -> Exit:
    if not (args.thread or args.run):
        raise UsageError("Say what to watch, with --thread ID or --run ID.")
    graph = remote_graph(args)
    with open_display(as_json=args.json) as display:
        return anyio.run(_watch, graph, args, display)


async def _watch(graph: RemoteGraph, args: Namespace, display: Display) -> Exit:
    found = await graph.ajoin(args.thread or None, args.run)
    ending = await watch(found.stream_events(), display)
    if ending.error is not None:
        say(failure_report(ending.error))
    if ending.stopped:
        say("Stopped watching. The run goes on.")
    for question in ending.questions:
        say(f"Waiting for an answer: {wording(question)}")
    return ending.code
