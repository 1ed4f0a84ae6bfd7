"""The exceptions that anabranch raises. A node's own exceptions arrive as themselves.

AnabranchError
├── RunAborted
├── ReaderLagged
├── OpenedTooLate
├── SourceError
├── InvalidGraphError (a ValueError)
├── InvalidUpdateError (a ValueError)
├── StructuredOutputError (a ValueError)
├── NodeTimeoutError (a TimeoutError)
├── ToolError
│   └── ToolTimeoutError (a TimeoutError)
├── GraphRecursionError (a RecursionError)
└── CheckpointError
    ├── ThreadBusy
    └── InvalidResume (an InvalidUpdateError)
"""

from collections.abc import Iterable
from typing import Self


class AnabranchError(Exception):
    """The base class of anabranch's own errors."""


class RunAborted(AnabranchError):
    """The run, or the part of it being read, was stopped before its end."""


class ReaderLagged(AnabranchError):
    """A reader was cut off, because it was too far behind and had stopped taking items.

    Read it in a task of its own, close it if you are done with it, or raise the run's `Limits`.
    """


class OpenedTooLate(AnabranchError):
    """A projection, such as `run.tokens`, was first read after it had dropped its first items.

    Open it before you read the others, or raise `keep` and `keep_bytes` in the run's `Limits`.
    """


class SourceError(AnabranchError):
    """A run's source of events broke the protocol, stopped short, or reported a failure as text."""


class InvalidGraphError(AnabranchError, ValueError):
    """A graph is wired wrongly, or routes to a node that it does not have."""


class InvalidUpdateError(AnabranchError, ValueError):
    """An input, an update or a node's result cannot be applied to the state.

    It is not a dict, or the state's class rejects it. Or a result has an unknown key, an input has
    only unknown keys, or two nodes of one step wrote a key that has no reducer.
    """


class StructuredOutputError(AnabranchError, ValueError):
    """A reply was cut off or refused, or its JSON does not fit the schema that it was read with."""


class NodeTimeoutError(AnabranchError, TimeoutError):
    """An attempt of a node took longer than its `timeout`, and was cancelled.

    The default `RetryPolicy` retries it.
    """


class ToolError(AnabranchError):
    """A tool call failed. Raise it in a tool or a hook, and the model reads exactly its text."""


class ToolTimeoutError(ToolError, TimeoutError):
    """A call took longer than its tool's `timeout`, and was cancelled.

    Readers and hooks get this error. The model reads that the call timed out and may have taken
    effect.
    """


class GraphRecursionError(AnabranchError, RecursionError):
    """A graph took more steps in one run than the config's `recursion_limit` allows."""


class CheckpointError(AnabranchError):
    """A thread cannot be stored, read or resumed as asked.

    The message names the cause, such as a missing checkpointer or `thread_id`, a value that cannot
    be stored, a node that the graph no longer has, or a fault of the database.
    """


class ThreadBusy(CheckpointError):
    """Another run holds the thread, or has taken it over."""


class InvalidResume(CheckpointError, InvalidUpdateError):
    """A `Command(resume=...)` does not fit the thread's pending questions.

    None is pending, an id is unknown, or several are pending and the answer names none. The thread
    is unchanged.
    """


class ErrorText(str):
    """An error as events carry it: a `str` that also holds the exception.

    A source puts one in an event's error field. Readers in the same process then get the exception
    itself, where plain text would give them a `SourceError`.
    """

    __slots__ = ("exception",)
    exception: BaseException
    """The exception that the text is of."""

    @classmethod
    def of(cls, exception: BaseException, text: str | None = None) -> Self:
        """Make one whose text is `text`, or else the exception's, or else its class's name."""
        self = cls(text or str(exception) or type(exception).__name__)
        self.exception = exception
        return self


def exception_behind(error: object) -> BaseException:
    """The exception to raise for the error field of an event."""
    if isinstance(error, ErrorText):
        return error.exception
    return error if isinstance(error, BaseException) else SourceError(str(error))


def as_one(errors: Iterable[BaseException]) -> BaseException:
    """A lone error as itself, and several as a group."""
    # One fault of a store meets every task that writes to it.
    by_fault = {str(e) if isinstance(e, CheckpointError) else id(e): e for e in errors}
    distinct = list(by_fault.values())
    return distinct[0] if len(distinct) == 1 else BaseExceptionGroup("several failures", distinct)
