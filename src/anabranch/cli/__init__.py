"""The `anabranch` command. Each subcommand is a module with `add_arguments` and `execute`."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from anabranch.cli import adopt, draw, replay, run, serve, watch
from anabranch.cli._errors import UsageError, reported

__all__ = ["main"]

_COMMANDS = {
    "run": run,
    "watch": watch,
    "replay": replay,
    "draw": draw,
    "serve": serve,
    "adopt": adopt,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="anabranch",
        description="Run a graph and watch it, replay a recording, draw a graph, or serve graphs.",
        epilog="Exit codes: 0 completed, 1 failed, 2 bad usage, 3 interrupted, 130 cancelled.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Carry out a command line, and return its exit code."""

    def execute() -> int:
        args = _parser().parse_args(argv)
        code: int = _COMMANDS[args.command].execute(args)
        return code

    return int(reported(execute))
