"""Turns a command's targets into graphs by name. A target may be a project, or one of its graphs.

It takes three steps. Reading the targets runs none of the user's code. Their modules are imported
with no event loop running, as one may start its own. Factories are called on the loop of the runs.
"""

import os
import re
from typing import Any

from anabranch import Graph
from anabranch.cli._errors import UsageError, failure_report, say
from anabranch.cli._project import FILE, Project
from anabranch.cli._target import load_graph, load_object
lazy from anabranch.integrations.langgraph.project.factories import Factory

TARGET_HELP = (
    f"file.py:name or module:name of a graph, a {FILE}, or the name of a graph in ./{FILE} "
    f"(default: ./{FILE})"
)


class Selection:
    def __init__(self, targets: list[str], *, serving: bool) -> None:
        self.project: Project | None = None
        self._targets: dict[str, str] = {}
        self._loaded: dict[str, Any] = {}
        self.store_settings: dict[str, Any] = {}
        if not (targets or os.path.exists(FILE)):
            raise UsageError(f"Give a target, such as agent.py:graph. There is no {FILE} here.")
        for target in targets or [FILE]:
            named = re.fullmatch(r"([\w-]+)=(.+)", target)
            found = self._find(named[2] if named else target)
            if len(found) > 1 and (named or not serving):
                file = self.project and self.project.file
                raise UsageError(f"Name one graph, as in {file}:NAME. It has: {', '.join(found)}.")
            for name, place in found.items():
                if (name := named[1] if named else name) in self._targets:
                    raise UsageError(f"Two targets are named {name!r}. Write NAME={target}.")
                self._targets[name] = place
        if self.project is not None:
            self.project.report_unhonoured(serving=serving)
            self.project.enter()

    def _find(self, target: str) -> dict[str, str]:
        if named := re.fullmatch(r"(.+\.json)(?::(.+))?", target):
            file, name = named.groups()
        elif ":" not in target and not target.endswith(".py") and os.path.exists(FILE):
            file, name = FILE, target
        else:
            return {target.rpartition(":")[2]: target}
        if self.project is None:
            self.project = Project(file)
        elif os.path.abspath(file) != os.path.abspath(self.project.file):
            raise UsageError(f"Give one project, not both {self.project.file} and {file}.")
        graphs = self.project.graphs
        if name is not None and name not in graphs:
            raise UsageError(f"{file} has no graph {name!r}. Graphs there: {', '.join(graphs)}.")
        return graphs if name is None else {name: graphs[name]}

    @property
    def names(self) -> list[str]:
        return list(self._targets)

    def load(self) -> None:
        """Import the graphs, and the function that embeds for the Store."""
        of_project = self.project.graphs.values() if self.project else ()
        for name, target in self._targets.items():
            self._loaded[name] = load_graph(target, or_factory=target in of_project)
        if self.project is not None:
            settings = self.store_settings = self.project.store_settings()
            if function := settings.pop("function", None):
                settings["index"] = {**settings["index"], "embed": load_object(function)}

    async def graphs(self) -> dict[str, Graph[Any]]:
        return {name: await self._ready(name, loaded) for name, loaded in self._loaded.items()}

    async def only_graph(self) -> Graph[Any]:
        [graph] = (await self.graphs()).values()
        return graph

    async def _ready(self, name: str, loaded: Any) -> Graph[Any]:
        if isinstance(loaded, Graph):
            return loaded
        try:
            return await Factory(loaded).graph()
        except Exception as error:
            say(failure_report(error))
            raise UsageError(
                f"The factory {self._targets[name]} failed. It is called once at the start, with "
                "an empty config and no user."
            ) from error
