"""A checked graph, and the rules that turn results into writes and next steps. No I/O."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from anabranch._engine.actions import Action
from anabranch._engine.add_messages import add_messages, removes_all
from anabranch._engine.retry import RetryPolicy
from anabranch._engine.schema import Reducer, Schema, fields_of
from anabranch._engine.state import as_one_write, collision
from anabranch._protocol.commands import END, Command, Overwrite, Send, overwrites
from anabranch._protocol.errors import CheckpointError, InvalidGraphError, InvalidUpdateError
from anabranch._protocol.messages import Message
from anabranch._protocol.snapshot import detach

type Breakpoints = Sequence[str] | None


class Router(NamedTuple):
    action: Action
    paths: Mapping[Hashable, str] | None


class Node(NamedTuple):
    name: str
    action: Action
    retries: Sequence[RetryPolicy] = ()
    subgraph: Blueprint | None = None
    targets: Sequence[str] = ()
    routers: Sequence[Router] = ()
    finishes: bool = False
    """Whether it has an edge to END, which `targets` leaves out."""
    destinations: Mapping[str, str] | None = None
    """Where its `Command`s may go, each with a label. Only drawing reads it."""
    is_graph: bool = False
    """Also true of one that another engine runs, which has no `subgraph`."""
    defer: bool = False
    timeout: float | None = None


class Join(NamedTuple):
    sources: frozenset[str]
    target: str


class Blueprint:
    def __init__(
        self,
        entry: Node,
        nodes: dict[str, Node],
        joins: list[Join],
        keys: dict[str, Reducer | None],
        input_schema: Schema,
        output_schema: Schema,
        schemas: tuple[type, ...],
        context_schema: type | None = None,
        io_schemas: tuple[type | None, type | None] = (None, None),
    ) -> None:
        self.io_schemas = io_schemas
        """The classes of the input and the output."""
        self.schemas = schemas
        self.context_schema = context_schema
        self.interrupt_before: frozenset[str] = frozenset()
        self.interrupt_after: frozenset[str] = frozenset()
        self.entry = entry
        self.state_schema = entry.action.schema or input_schema
        self.nodes = nodes
        self.keys = keys
        self.reducers = {key: reducer for key, reducer in keys.items() if reducer}
        self.message_keys = [k for k, r in self.reducers.items() if r.combine is add_messages]
        functions = {name: node.action.function for name, node in nodes.items()}
        # By its attribute, as the engine does not import the tools.
        self.tool_nodes = {
            name: key for name, f in functions.items() if (key := getattr(f, "messages_key", None))
        }
        """The key that each `ToolNode` reads, by its name."""
        self.tool_names: frozenset[str] = frozenset(
            tool.name for name in self.tool_nodes for tool in getattr(functions[name], "tools", ())
        ).union(*(node.subgraph.tool_names for node in nodes.values() if node.subgraph))
        chats = dict.fromkeys([*self.message_keys, *self.tool_nodes.values(), "messages"])
        self.chat_keys = [key for key in chats if key in self.reducers]
        sole = self.chat_keys[0] if len(self.chat_keys) == 1 else None
        self.draft_key = "messages" if "messages" in self.chat_keys else sole
        """The chat that a reply joins if it is cut short."""
        self.input_keys = input_schema.keys.keys()
        self.output_keys = output_schema.keys.keys()
        self.public_keys = None if self.output_keys == keys.keys() else self.output_keys
        """The output keys, or None if that is all of them."""
        self.private_keys = frozenset(keys.keys() - self.output_keys)
        self.joins = joins
        self.defers = any(node.defer for node in nodes.values())
        self.joins_after: dict[str, list[Join]] = {}
        for join in joins:
            for source in join.sources if join.target != END else ():
                self.joins_after.setdefault(source, []).append(join)

    def set_breakpoints(self, before: Breakpoints, after: Breakpoints) -> None:
        self.interrupt_before = read_breakpoints(before, self.nodes, "interrupt_before")
        self.interrupt_after = read_breakpoints(after, self.nodes, "interrupt_after")

    def without_nodes(self) -> Blueprint:
        """One that knows nothing, to stand for a graph of which only the records are at hand."""
        nothing = Schema({}, None)
        return Blueprint(
            Node(self.entry.name, Action(dict, False, (), nothing)),
            {},
            [],
            {},
            nothing,
            nothing,
            (),
        )

    def keys_replaced_by(self, writes: Mapping[str, Any]) -> set[str]:
        """The keys whose values these writes replace, and do not add to."""
        return {k for k, v in writes.items() if k not in self.reducers or type(v) is Overwrite}

    def defers_to(self, node: str) -> bool:
        return node in self.nodes and self.nodes[node].defer

    def may_wait_before(self, node: str) -> bool:
        return node in self.interrupt_before or bool(self.interrupt_after)

    def read_input(self, given: Any) -> dict[str, Any]:
        if given is None or isinstance(given, Command):
            raise CheckpointError(
                f"An input of {'a Command' if given else 'None'} carries on a stored thread, "
                "and this graph has no checkpointer. Give compile() one, or pass a dict."
            )
        fields = fields_of(given)
        if fields is None:
            raise InvalidUpdateError(
                f"A graph's input is a dict with keys from: {', '.join(self.input_keys)}. "
                f"This one is {given!r:.80}."
            )
        return {key: detach(value) for key, value in fields.items() if key in self.input_keys}

    def check_input_used(self, given: Any, writes: Mapping[str, Any]) -> None:
        if not writes and (fields := fields_of(given)):
            raise InvalidUpdateError(
                f"The input has {', '.join(map(repr, fields)):.80}, and none of the graph's keys: "
                f"{', '.join(self.input_keys)}. To answer a pause, pass anabranch.Command(resume=)."
            )

    def read_update(self, node: Node, update: Any) -> Mapping[str, Any]:
        fields = update if type(update) is dict else {} if update is None else fields_of(update)
        if fields is None:
            _refuse_namesakes(node, update if isinstance(update, list | tuple) else ())
            raise InvalidUpdateError(
                f"Node {node.name!r} returned {type(update).__name__} ({update!r:.80}). "
                "Return a dict of the keys to update, a Command or a list of them, or None."
            )
        _refuse_namesakes(node, (update, *fields.values()))
        if fields.keys() <= self.keys.keys():
            return fields
        if node.is_graph:  # the rest is the subgraph's private state
            return {key: value for key, value in fields.items() if key in self.keys}
        if isinstance(update, Message):
            raise InvalidUpdateError(
                f"Node {node.name!r} returned a Message. Return {{'messages': [message]}}."
            )
        unknown = next(key for key in fields if key not in self.keys)
        raise InvalidUpdateError(
            f"Node {node.name!r} returned the key {unknown!r}, which the state does not have. "
            f"Add it to the schema, or use one of: {', '.join(self.keys)}."
        )

    def join_updates(
        self, node: Node, updates: Sequence[Mapping[str, Any]], *, last_wins: bool = False
    ) -> dict[str, Any]:
        """Several updates of one task, as one. They are side by side, unless the `last_wins`."""
        writes: dict[str, list[Any]] = {}
        for update in updates:
            for key, value in update.items():
                writes.setdefault(key, []).append(value)
        joined = {}
        for key, values in writes.items():
            if key in self.reducers:
                if not last_wins:
                    if sum(map(overwrites, values)) > 1:
                        raise collision(f"Two commands of {node.name!r}", key, True)
                    is_chat = key in self.message_keys
                    values.sort(key=lambda v: not (overwrites(v) or (is_chat and removes_all(v))))
                joined[key] = as_one_write(self.reducers[key], values)
            elif last_wins or len(values) == 1:
                joined[key] = values[-1]
            else:
                raise collision(f"Two commands of {node.name!r}", key)
        return joined

    def read_route(self, node: Node, route: Any, router: Router | None) -> list[str | Send]:
        """The destinations in a router's answer, or in the `goto` of a Command."""
        paths = router.paths if router else None
        destinations: list[str | Send] = []
        for choice in route if isinstance(route, list | tuple) else (route,):
            if isinstance(choice, Send):
                name = choice.node
            elif paths is None:
                name = choice
            else:
                name = choice = _look_up(paths, choice, node)
            if isinstance(name, str) and name in self.nodes:
                destinations.append(choice)
            elif choice != END:
                _refuse_namesakes(node, [choice])
                raise InvalidGraphError(
                    f"{'The router' if router else 'The Command'} of {node.name!r} chose "
                    f"{name!r}, which is not a node. Use END or one of: {', '.join(self.nodes)}."
                )
        return destinations


def _refuse_namesakes(node: Node, values: Iterable[Any]) -> None:
    """After a move from LangGraph, an old import would have these taken for plain values."""
    for kind in map(type, values):
        if kind.__module__ == "langgraph.types" and kind.__name__ in (
            "Command",
            "Overwrite",
            "Send",
        ):
            raise InvalidUpdateError(
                f"Node {node.name!r} gave LangGraph's {kind.__name__}. Import it from anabranch."
            )


def _look_up(paths: Mapping[Any, str], choice: Any, node: Node) -> str:
    try:
        return paths[choice]
    except KeyError, TypeError:
        if choice == END:
            return END
        _refuse_namesakes(node, [choice])
        raise InvalidGraphError(
            f"The router of {node.name!r} chose {choice!r}, which is not in its path map: "
            f"{', '.join(map(repr, paths))}."
        ) from None


def read_breakpoints(names: Breakpoints, nodes: Collection[str], argument: str) -> frozenset[str]:
    if isinstance(names, str):
        names = list(nodes) if names == "*" else [names]
    for name in names or ():
        if name not in nodes:
            raise InvalidGraphError(
                f"{argument} names {name!r}, which is not a node. "
                f"Use '*' or some of: {', '.join(nodes)}."
            )
    return frozenset(names or ())
