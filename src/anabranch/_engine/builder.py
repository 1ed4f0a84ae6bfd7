"""Collects nodes and edges, and checks them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, Self, overload

from anabranch._engine.actions import Action, annotated_schema, read_action
from anabranch._engine.blueprint import Blueprint, Join, Node, Router
from anabranch._engine.execution import BlueprintGraph, Invocable
from anabranch._engine.retry import RetryPolicy
from anabranch._engine.schema import Reducer, Schema, read_schema
from anabranch._protocol.commands import END, START
from anabranch._protocol.deadline import check_timeout
from anabranch._protocol.errors import InvalidGraphError


class _Function[StateT](Protocol):
    def __call__(self, state: StateT, /, *args: Any, **kwargs: Any) -> Any: ...


type Work[StateT] = _Function[StateT] | Invocable
"""What a node runs: a function whose first argument is the state, or a graph."""


class GraphBuilder[NodeT]:
    def __init__(
        self,
        schema: type,
        input_schema: type | None = None,
        output_schema: type | None = None,
        *,
        context_schema: type | None = None,
    ) -> None:
        self._context_schema = context_schema
        self._keys: dict[str, Reducer | None] = {}
        self._schemas: dict[type, None] = {}
        self._io_schemas = input_schema or schema, output_schema or schema
        self._schema = self._add_schema(schema)
        self._input = self._add_schema(input_schema or schema)
        self._output = self._add_schema(output_schema or schema)
        self._nodes: dict[str, Node] = {}
        self._edges: dict[str, dict[str, None]] = {}
        self._joins: dict[Join, None] = {}
        self._routers: dict[str, list[Router]] = {}

    @overload
    def add_node(
        self,
        node: str | Work[NodeT],
        action: Work[NodeT] | None = None,
        *,
        input_schema: None = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        destinations: Mapping[str, str] | Sequence[str] | None = None,
        defer: bool = False,
        timeout: float | None = None,
    ) -> Self: ...

    @overload
    def add_node[OwnT](
        self,
        node: str | Work[OwnT],
        action: Work[OwnT] | None = None,
        *,
        input_schema: type[OwnT],
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        destinations: Mapping[str, str] | Sequence[str] | None = None,
        defer: bool = False,
        timeout: float | None = None,
    ) -> Self: ...

    def add_node(
        self,
        node: str | Callable[..., Any] | Invocable,
        action: Callable[..., Any] | Invocable | None = None,
        *,
        input_schema: type | None = None,
        retry_policy: RetryPolicy | Sequence[RetryPolicy] | None = None,
        destinations: Mapping[str, str] | Sequence[str] | None = None,
        defer: bool = False,
        timeout: float | None = None,
    ) -> Self:
        """Add a node: a function of the state, or another graph.

        A function returns a dict of the keys to update, a `Command`, a list of `Command`s, or None.
        After the state, it may take parameters named `runtime` (a `Runtime`), `config` (the
        `RunConfig`) and `writer` (a `StreamWriter`). A plain function runs in a thread, so it may
        block.

        Args:
            node: The node's name. Or leave the name out and give the action, whose name is used.
            action: An async function, a plain function or any `Graph`.
            input_schema: The class that the node gets, if it is not the graph's. By default, the
                class that the function's first parameter is annotated with.
            retry_policy: When to run the node again after it raises. Of several policies, the first
                that covers the error applies.
            destinations: Where its `Command`s go, as names or `{name: label}`. It is for drawings,
                and does not route.
            defer: Wait until nothing else is left to run, and then run once. A `Send` to the node
                is not deferred.
            timeout: Cancel an attempt after so many seconds, with `NodeTimeoutError`. Time spent
                waiting for a slow reader does not count. A plain function cannot have a timeout,
                because nothing can stop a thread.

        Raises:
            InvalidGraphError: The name is taken or reserved (`START`, `END`, or any with `:` or
                `|`), the function needs a parameter that it would not get, or a plain function has
                a timeout.
        """
        name = node if isinstance(node, str) else _name_of(node)
        work = action if isinstance(node, str) else node
        if not name or name in (START, END, "__interrupt__") or ":" in name or "|" in name:
            raise InvalidGraphError(
                f"{name!r} cannot name a node: START, END, ':' and '|' are reserved. Rename it."
            )
        if name in self._nodes:
            raise InvalidGraphError(f"There is already a node {name!r}. Give this one a new name.")
        subgraph = work._blueprint if isinstance(work, BlueprintGraph) else None
        if isinstance(work, Invocable):
            schema = self._add_schema(input_schema) if input_schema else self._schema
            self._schemas.update(dict.fromkeys(subgraph.schemas if subgraph else ()))
            call = Action(work._as_node, True, (), schema)
        elif callable(work):
            cls = input_schema or annotated_schema(work)
            call = read_action(work, self._add_schema(cls) if cls else self._schema, name)
        else:
            hint = " Call .compile() on it first." if isinstance(work, GraphBuilder) else ""
            raise InvalidGraphError(
                f"Node {name!r} needs a function or a compiled graph, "
                f"not {type(work).__name__}.{hint}"
            )
        check_timeout(timeout, f"node {name!r}")
        if timeout is not None and not call.is_async:
            raise InvalidGraphError(
                f"Node {name!r} has a timeout, but is a plain function, which nothing can stop. "
                "Make it async, or give the timeout to the call that it makes."
            )
        self._nodes[name] = Node(
            name,
            call,
            _retries(name, retry_policy),
            subgraph,
            destinations=_destinations(name, destinations),
            is_graph=isinstance(work, Invocable),
            defer=defer,
            timeout=timeout,
        )
        return self

    def add_edge(self, start_key: str | Sequence[str], end_key: str) -> Self:
        """Run one node after another.

        Args:
            start_key: A node's name, or `START`. A list of names is a join, which waits for all of
                them.
            end_key: A node's name, or `END`.
        """
        if not isinstance(end_key, str):
            raise InvalidGraphError(
                f"An edge leads to one node's name, not {end_key!r}. Add one edge for each."
            )
        if isinstance(start_key, str):
            self._edges.setdefault(start_key, {})[end_key] = None
        elif isinstance(start_key, list | tuple) and start_key:
            self._joins[Join(frozenset(start_key), end_key)] = None
        else:
            raise InvalidGraphError(
                f"The edge to {end_key!r} starts at a name or a list of names, not {start_key!r}."
            )
        return self

    def add_conditional_edges(
        self,
        source: str,
        path: Callable[..., Any],
        path_map: Mapping[Any, str] | Sequence[str] | None = None,
    ) -> Self:
        """Let a function, the router, choose what runs after a node.

        Args:
            source: A node's name, or `START`.
            path: The router. It gets the state with the writes of `source`, and returns a node's
                name, `END`, a `Send`, or a list of them. It may be async, and may take `runtime`,
                `config` and `writer` as a node does. In an async run, a plain router is called on
                the event loop, so it must not block.
            path_map: Translates the router's answers to node names, as in
                `{True: "retry", False: END}`. A list gives the names that it may return.
        """
        if not callable(path):
            raise InvalidGraphError(f"The router of {source!r} is a function, not {path!r}.")
        paths: dict[Hashable, str] | None = None
        if path_map is not None:
            is_map = isinstance(path_map, Mapping)
            paths = dict(path_map) if is_map else {name: name for name in path_map}  # type: ignore[arg-type]
        cls = annotated_schema(path)
        action = read_action(path, self._add_schema(cls) if cls else None, source)
        self._routers.setdefault(source, []).append(Router(action, paths))
        return self

    def set_entry_point(self, key: str) -> Self:
        """The same as `add_edge(START, key)`."""
        return self.add_edge(START, key)

    def set_finish_point(self, key: str) -> Self:
        """The same as `add_edge(key, END)`."""
        return self.add_edge(key, END)

    def _add_schema(self, cls: type) -> Schema:
        schema = read_schema(cls)
        self._schemas[cls] = None
        for key, reducer in schema.keys.items():
            known = self._keys.get(key)
            if known and reducer and known.combine != reducer.combine:
                raise InvalidGraphError(
                    f"{cls.__name__} gives {key!r} a second reducer. Use the same one throughout."
                )
            self._keys[key] = known or reducer
        return schema

    def _blueprint(self) -> Blueprint:
        self._check()
        entry = Node(START, Action(dict, False, (), self._schema))
        nodes = {
            name: node._replace(
                targets=[target for target in self._edges.get(name, ()) if target != END],
                routers=tuple(self._routers.get(name, ())),
                finishes=END in self._edges.get(name, ()),
            )
            for name, node in {START: entry, **self._nodes}.items()
        }
        return Blueprint(
            nodes.pop(START),
            nodes,
            list(self._joins),
            dict(self._keys),
            self._input,
            self._output,
            tuple(self._schemas),
            self._context_schema,
            self._io_schemas,
        )

    def _check(self) -> None:
        sources = [*self._edges, *self._routers, *(s for j in self._joins for s in j.sources)]
        targets = [target for ends in self._edges.values() for target in ends]
        targets += [join.target for join in self._joins]
        targets += [name for node in self._nodes.values() for name in node.destinations or ()]
        for routers in self._routers.values():
            targets += [name for router in routers for name in (router.paths or {}).values()]
        for names, special, verb in ((sources, START, "starts at"), (targets, END, "leads to")):
            for name in names:
                if name != special and name not in self._nodes:
                    raise InvalidGraphError(
                        f"An edge {verb} {name!r}, which is not a node. Add it with add_node(), "
                        f"or use one of: {', '.join(self._nodes)}."
                    )
        if START not in sources:
            first = next(iter(self._nodes), "first_node")
            raise InvalidGraphError(
                f"The graph has no entry. Add an edge from START: add_edge(START, {first!r})."
            )


def _retries(node: str, given: Any) -> tuple[RetryPolicy, ...]:
    policies = () if given is None else tuple(given) if isinstance(given, Sequence) else (given,)
    if not all(isinstance(policy, RetryPolicy) for policy in policies):
        raise InvalidGraphError(
            f"The retry_policy of {node!r} is a RetryPolicy(...) or a list of them, not {given!r}."
        )
    return policies


def _destinations(node: str, given: Any) -> dict[str, str] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping | list | tuple) or not all(isinstance(n, str) for n in given):
        raise InvalidGraphError(
            f"The destinations of {node!r} are a list of names or {{name: label}}, not {given!r}."
        )
    return {name: str(given[name]) if isinstance(given, Mapping) else "" for name in given}


def _name_of(action: object) -> str:
    name = getattr(action, "name", None) or getattr(action, "__name__", None)
    if name is None and callable(action) and not isinstance(action, partial):
        name = type(action).__name__
    if not isinstance(name, str) or name == "<lambda>":
        raise InvalidGraphError(f"{action!r} has no name of its own: use add_node('name', ...).")
    return name
