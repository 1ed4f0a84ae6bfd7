"""Show a recording that `run --json` made."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from typing import BinaryIO

import anyio

from anabranch.cli._errors import Exit, UsageError, complain
from anabranch.cli._output import Display, open_display, watch
from anabranch.cli._reading import standard_input
from anabranch.recording import RecordingError, read_runs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the recording, or - for standard input")


def execute(args: Namespace) -> Exit:
    with ExitStack() as stack:
        try:
            named = args.file != "-"
            file = stack.enter_context(open(args.file, "rb")) if named else standard_input()
        except OSError as error:
            raise UsageError(f"{args.file} cannot be read: {error.strerror}.") from error
        return anyio.run(_replay, file, stack.enter_context(open_display(as_json=False)))


async def _replay(file: BinaryIO, display: Display) -> Exit:
    ending = None
    try:
        for recording in read_runs(file, named_channels=True):
            ending = await watch(recording.stream_events(None), display)
            if isinstance(ending.error, RecordingError):
                raise ending.error
            if ending.stopped:
                break
    except RecordingError as error:
        complain(str(error))
        return Exit.USAGE if ending is None else Exit.FAILED
    assert ending is not None  # an empty file raises
    return ending.code
