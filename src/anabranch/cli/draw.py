"""Print a graph as a Mermaid flowchart."""

from argparse import ArgumentParser, Namespace

from anabranch.cli._errors import Exit, UsageError
from anabranch.cli._output import reserved_stdout
from anabranch.cli._storing import underlying
from anabranch.cli._target import TARGET_HELP, load_graph


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help=TARGET_HELP)


def execute(args: Namespace) -> Exit:
    with reserved_stdout() as output:
        graph = load_graph(args.target)
        if hasattr(graph, "draw_mermaid"):
            chart = graph.draw_mermaid()
        elif underlying(graph) is not graph:
            chart = underlying(graph).get_graph().draw_mermaid()
        else:
            raise UsageError(f"{args.target} has no draw_mermaid() to draw it with.")
        output.write(f"{chart.rstrip()}\n".encode())
    return Exit.COMPLETED
