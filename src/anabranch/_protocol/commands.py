"""What nodes and routers return to steer a run, and what configures one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Literal, TypedDict

START: Final = "__start__"
"""The source of the edges that lead to a graph's first nodes."""
END: Final = "__end__"
"""The target of an edge that ends its branch. A node with no edge out ends its branch too."""

NO_ANSWER = sentinel("NO_ANSWER")


@dataclass(frozen=True, slots=True)
class Send:
    """Runs a node in the next step, with an argument of its own in place of the state.

    Return it from a router, or put it in a `Command`'s `goto`. Each `Send` is a task of its own, so
    a list of them runs one node many times at once.

    ```python
    def fan_out(state):
        return [Send("summarize", {"page": page}) for page in state["pages"]]
    ```
    """

    node: str
    """The node's name."""
    arg: Any
    """What the node gets. With a checkpointer, it must be a value that can be stored."""


@dataclass(frozen=True, kw_only=True)
class Command[NodeNameT]:
    """An update of the state together with where to go next, or the answer to a pause.

    A node or a tool returns one to steer the run. As a run's input, it carries a stored thread on:
    the tasks that were due run, and so do those in `goto`.

    ```python
    return Command(update={"topic": "billing"}, goto="billing_agent")  # in a node
    graph.invoke(Command(resume=True), config)  # as an input
    ```

    Annotate a node as returning `Command[Literal["a", "b"]]`, and a drawing shows where it goes.
    """

    PARENT: ClassVar[Literal["__parent__"]] = "__parent__"
    """The value of `graph` that addresses the graph which called this one."""

    graph: Literal["__parent__"] | None = None
    """With `Command.PARENT`, the subgraph ends after this step, and its parent obeys this."""
    update: Any = None
    """The state keys to write, as a node would return them."""
    goto: str | Send | Sequence[str | Send] = ()
    """What runs next, beside the targets of the node's edges: a name, a `Send`, or a list."""
    resume: Any = NO_ANSWER
    """As an input: the answer to the pending question, or a dict of answers by interrupt id."""


@dataclass(frozen=True, slots=True)
class Overwrite:
    """A write that replaces a key's value without its reducer: `{"log": Overwrite([])}`.

    It comes before the other writes of its step, which the reducer then adds to it. That holds for
    the `Command`s of a node or of tools too. Two for one key in one step are an
    `InvalidUpdateError`.
    """

    value: Any
    """The key's new value."""


@dataclass(frozen=True, slots=True)
class Writes:
    """Several writes of one task to one key, which its reducer takes in turn.

    You meet it in `run.updates`, when a subgraph or several `Command`s wrote a key more than once.
    Lists for `operator.add` or `add_messages` are joined into one list instead.
    """

    items: tuple[Any, ...]
    """The writes, in order."""


def overwrites(write: Any) -> bool:
    """Whether a write is an `Overwrite`, or holds one. Such a write comes first in its step."""
    return Overwrite in map(type, write.items if type(write) is Writes else (write,))


class RunConfig(TypedDict, total=False):
    """The `config` dict of a call. Subgraphs inherit it. Any other key is a `ValueError`.

    ```python
    config = {"configurable": {"thread_id": "ada"}, "recursion_limit": 50}
    ```
    """

    recursion_limit: int
    """The most steps that one graph may take in one run. The default is 10,000."""
    max_concurrency: int | None
    """The most tasks of a step, and the most calls of a `ToolNode`, that run at once."""
    configurable: dict[str, Any]
    """The `thread_id`, a `checkpoint_id` to go back to, and keys of your own for nodes to read."""
    tags: list[str]
    """Labels of your own for the run."""
    metadata: dict[str, Any]
    """Data of your own about the run."""


def merge_config(inherited: RunConfig | None, given: RunConfig | None) -> RunConfig:
    if given is None:
        return inherited or {"configurable": {}}
    if not isinstance(given, Mapping):
        raise TypeError(f"config is a dict, not {type(given).__name__}.")
    for key, value in given.items():
        if key not in RunConfig.__annotations__:
            raise ValueError(
                f"config has no key {key!r}. It takes {', '.join(RunConfig.__annotations__)}; "
                f"put your own under 'configurable': {{'configurable': {{{key!r}: ...}}}}."
            )
        is_count = key == "recursion_limit" or (key == "max_concurrency" and value is not None)
        if is_count and not (isinstance(value, int) and value >= 1):
            raise ValueError(f"config[{key!r}] is a whole number, 1 or more, not {value!r}.")
        if key == "configurable" and not isinstance(value, Mapping | None):
            raise TypeError(f"config['configurable'] is a dict, not {type(value).__name__}.")
    base: RunConfig = inherited or {}
    configurable = {**base.get("configurable", {}), **(given.get("configurable") or {})}
    return {**base, **given, "configurable": configurable}
