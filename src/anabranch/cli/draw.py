"""Print a graph as a Mermaid flowchart."""

from argparse import ArgumentParser, Namespace
from typing import Any

import anyio

from anabranch import Graph
from anabranch.cli._errors import Exit, UsageError
from anabranch.cli._output import reserved_stdout
from anabranch.cli._remote import add_header_option, is_url, refuse_headers, remote_graph
from anabranch.cli._selection import TARGET_HELP, Selection


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="TARGET", help=f"{TARGET_HELP}, or a URL")
    add_header_option(parser)


def execute(args: Namespace) -> Exit:
    with reserved_stdout() as output:
        graph = remote_graph(args) if is_url(args.target) else _local_graph(args)
        try:
            chart = graph.draw_mermaid()
        except NotImplementedError as error:
            raise UsageError(str(error)) from error
        output.write(f"{chart.rstrip()}\n".encode())
    return Exit.COMPLETED


def _local_graph(args: Namespace) -> Graph[Any]:
    refuse_headers(args)
    selection = Selection([args.target] if args.target else [], serving=False)
    selection.load()
    return anyio.run(selection.only_graph)
