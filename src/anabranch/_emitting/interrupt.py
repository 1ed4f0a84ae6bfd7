"""`interrupt()`: a node asks a question, and the run pauses until it is answered."""

from typing import Any

from anabranch._emitting.context import require_task
from anabranch._emitting.tool_call import ledger_in
from anabranch._protocol.errors import CheckpointError


def interrupt(value: Any) -> Any:
    """Pause the run to ask a question, and return the answer once the run is resumed.

    Call it in any node or tool, at any depth, and never await it. When the thread is run with
    `Command(resume=answer)`, that node or tool runs again from its top, and this time the call
    returns `answer`. So ask first, and act afterwards. A node that asks several times gets its
    answers in the order of its calls.

    It leaves the node by raising a `BaseException`, which `except Exception` and retries let
    through.

    Args:
        value: The question: any value that can be stored. The caller gets it as `Interrupt.value`.

    Raises:
        CheckpointError: The outermost graph has no checkpointer, or `value` cannot be stored.
        RuntimeError: It was called outside a node.
    """
    task = require_task("interrupt()")
    ledger = ledger_in(task)
    if ledger is None:
        raise CheckpointError(
            f"Node {task.node!r} called interrupt(), but the run could not be resumed: it has no "
            "checkpointer. Give the outermost graph one: compile(checkpointer=InMemorySaver())."
        )
    return ledger.ask(value)
