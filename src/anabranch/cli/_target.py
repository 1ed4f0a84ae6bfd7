"""Finds the graph that `file.py:name` or `module:name` names."""

import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from anabranch import InvalidGraphError
from anabranch.cli._errors import UsageError, failure_report, missing_extra, say
from anabranch.integrations import as_graph


def load_graph(target: str, *, or_factory: bool = False) -> Any:
    """Import the target's module, and give its graph ready to stream, or else its function."""
    place, _, name = target.rpartition(":")
    if not place:
        place, name = target, ""
    module = _import(place)
    found: Any = vars(module).get(name)
    if not _is_graph(found):
        if or_factory and callable(found):
            return found
        if name in vars(module):
            problem = f"{target} is a {type(found).__name__}, not a graph."
        elif name:
            problem = f"{place} has no {name!r}."
        else:
            problem = f"Name the graph, as in {place}:name."
        graphs = [key for key, value in vars(module).items() if _is_graph(value)]
        raise UsageError(f"{problem} Graphs there: {', '.join(graphs) or 'none'}.")
    try:
        graph = as_graph(found.compile() if _is_builder(found) else found)
    except (InvalidGraphError, ValueError) as error:
        raise UsageError(f"{target} does not compile: {error}") from error
    if graph is None:
        raise UsageError(f"{target} does not compile to a graph.")
    return graph


def load_object(target: str) -> Any:
    place, _, name = target.rpartition(":")
    if not place or (found := vars(_import(place)).get(name)) is None:
        raise UsageError(f"{target} names nothing. Write file.py:name or module:name.")
    return found


def load_function(target: str) -> Any:
    if not callable(found := load_object(target)):
        raise UsageError(f"{target} is not a function, named as file.py:name or module:name.")
    return found


def _is_graph(value: object) -> bool:
    return _is_builder(value) or as_graph(value) is not None


def _is_builder(value: object) -> bool:
    return hasattr(type(value), "add_node") and hasattr(type(value), "compile")


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise UsageError(f"There is no file {place}.")
    if not is_file and not all(part.isidentifier() for part in place.split(".")):
        raise UsageError(f"A target is file.py:name or module:name, and {place!r} is neither.")
    try:
        if is_file:
            return _import_file(Path(place).resolve())
        _search_first(Path.cwd())
        return import_module(place)
    except (Exception, SystemExit) as error:
        if advice := missing_extra(error):
            raise UsageError(advice) from error
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no module {place}.") from error
        say(failure_report(error))
        raise UsageError(f"{place} could not be imported.") from error


def _import_file(path: Path) -> ModuleType:
    """Under the name that `import` gives it, by which stored threads know its classes."""
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    _search_first(root)
    if root != path.parent:
        sys.path.append(str(path.parent))
        parts = path.relative_to(root).with_suffix("").parts
        return import_module(".".join(parts).removesuffix(".__init__"))
    for name in (path.stem, f"{path.stem}_target", str(path)):
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader  # every .py file has them
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
