"""Print a graph as a Mermaid flowchart."""

from argparse import ArgumentParser, Namespace

import anyio

from anabranch.cli._errors import Exit, UsageError
from anabranch.cli._output import reserved_stdout
from anabranch.cli._selection import TARGET_HELP, Selection


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="TARGET", help=TARGET_HELP)


def execute(args: Namespace) -> Exit:
    with reserved_stdout() as output:
        selection = Selection([args.target] if args.target else [], serving=False)
        selection.load()
        graph = anyio.run(selection.only_graph)
        try:
            chart = graph.draw_mermaid()
        except NotImplementedError as error:
            raise UsageError(str(error)) from error
        output.write(f"{chart.rstrip()}\n".encode())
    return Exit.COMPLETED
