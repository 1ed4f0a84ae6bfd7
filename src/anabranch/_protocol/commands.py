"""What nodes and routers return to steer a run, and what configures one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Literal, TypedDict

START: Final = "__start__"
END: Final = "__end__"

NO_ANSWER = sentinel("NO_ANSWER")


@dataclass(frozen=True, slots=True)
class Send:
    """Run `node` in the next step with `arg` in place of the state."""

    node: str
    arg: Any


@dataclass(frozen=True, kw_only=True)
class Command[NodeNameT]:
    """A node's update together with where to go next. As an input, it carries a thread on."""

    PARENT: ClassVar[Literal["__parent__"]] = "__parent__"

    graph: Literal["__parent__"] | None = None
    """With `Command.PARENT`, the subgraph ends after this step, and its parent obeys this."""
    update: Any = None
    goto: str | Send | Sequence[str | Send] = ()
    resume: Any = NO_ANSWER
    """The answer to the pending interrupt, or a dict of answers by interrupt id."""


@dataclass(frozen=True, slots=True)
class Overwrite:
    """As a key's write, replaces its value without asking its reducer: `{"log": Overwrite([])}`."""

    value: Any


@dataclass(frozen=True, slots=True)
class Writes:
    """Several writes of one task to one key, which its reducer takes in turn.

    An update holds one when a subgraph, or several `Command`s, wrote a key more than once, and the
    writes cannot simply be joined.
    """

    items: tuple[Any, ...]


def overwrites(write: Any) -> bool:
    """Whether a write is an `Overwrite`, or holds one. Such a write comes first in its step."""
    return Overwrite in map(type, write.items if type(write) is Writes else (write,))


class RunConfig(TypedDict, total=False):
    recursion_limit: int
    """The most supersteps that one graph may take. The default is 10,000."""
    max_concurrency: int | None
    """The most tasks of one superstep that run at once."""
    configurable: dict[str, Any]
    """Yours. A node gets it by taking a `config` parameter."""
    tags: list[str]
    metadata: dict[str, Any]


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
