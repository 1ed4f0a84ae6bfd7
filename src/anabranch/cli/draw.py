"""Print a graph as a Mermaid flowchart."""

from argparse import ArgumentParser, Namespace

from anabranch.cli._errors import Exit, UsageError
from anabranch.cli._output import reserved_stdout
from anabranch.cli._target import TARGET_HELP, load_graph


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help=TARGET_HELP)


def execute(args: Namespace) -> Exit:
    with reserved_stdout() as output:
        graph = load_graph(args.target)
        try:
            chart = graph.draw_mermaid()
        except NotImplementedError as error:
            raise UsageError(str(error)) from error
        output.write(f"{chart.rstrip()}\n".encode())
    return Exit.COMPLETED
