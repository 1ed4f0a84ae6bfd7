"""`interrupt()`: a node asks a question, and the run pauses until it is answered."""

from typing import Any

from anabranch._emitting.context import require_task
from anabranch._emitting.tool_call import ledger_in
from anabranch._protocol.errors import CheckpointError


def interrupt(value: Any) -> Any:
    """Pause the run. On `Command(resume=answer)` the node runs again, and this returns `answer`."""
    task = require_task("interrupt()")
    ledger = ledger_in(task)
    if ledger is None:
        raise CheckpointError(
            f"Node {task.node!r} called interrupt(), but the run could not be resumed: it has no "
            "checkpointer. Give the outermost graph one: compile(checkpointer=InMemorySaver())."
        )
    return ledger.ask(value)
