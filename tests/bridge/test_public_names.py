"""The docs name what we use of LangGraph that is not public, and what it has that we lack."""

import ast
import inspect
import re
from annotationlib import Format
from importlib import import_module
from pathlib import Path
from typing import TypeAliasType, get_args

from langgraph import stream
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph.state import CompiledStateGraph
from pydantic import BaseModel

import anabranch
from anabranch import checkpoint

ROOT = Path(__file__).parents[2]
THEIRS = re.compile(r"lang(graph|chain)")
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "src").rglob("*.py")}


def code_on(page):
    """The page's inline code, without its examples."""
    prose = re.sub(r"(?ms)^```.*?^```", "", (ROOT / "docs" / page).read_text("utf-8"))
    return " ".join(re.findall(r"`([^`]+)`", prose))


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and THEIRS.match(node.module or ""):
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if THEIRS.match(alias.name))


def is_public(path, name):
    """No underscore, and exported. Or, where a module lists no exports, a documented definition."""
    if "._" in f"{path}.{name}":
        return False
    module = import_module(path)
    if name is None or name in getattr(module, "__all__", ()):
        return True
    value = getattr(module, name, None) or import_module(f"{path}.{name}")
    is_defined_here = getattr(value, "__module__", None) == path and not hasattr(module, "__all__")
    return inspect.ismodule(value) or (is_defined_here and bool(value.__doc__))


def test_every_import_is_public():
    found = {each for tree in SOURCES.values() for each in imports(tree)}
    assert ("langgraph.pregel", "Pregel") in found
    assert [each for each in found if not is_public(*each)] == []


def private_names(tree):
    """Those that it reads from another object, or has in a string, as for `getattr`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "sys")):
                continue
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                if re.fullmatch(r"_+[a-z]\w+", name):
                    yield name


def own_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                yield name


def near(file, path):
    """In the same package, or in the one above."""
    return file.parent == path.parent or (file.name, file.parent) == (
        "__init__.py",
        path.parents[1],
    )


def test_every_private_name_is_on_the_page():
    others = {*dir(type), *dir(is_public), *dir(BaseModel), "__slots__", "_replace"}
    used = set()
    for path, tree in SOURCES.items():
        if any(imports(tree)) or THEIRS.fullmatch(path.parent.name):
            beside = (other for file, other in SOURCES.items() if near(file, path))
            used |= {*private_names(tree)} - {name for each in beside for name in own_names(each)}
    assert "_handlers" in used
    assert used - others - {*re.findall(r"\w+", code_on("langgraph.md"))} == set()


MODULES = "graph", "types", "config", "prebuilt", "runtime", "errors", "stream"
RENAMED = {
    CompiledStateGraph: anabranch.CompiledGraph,
    BaseCheckpointSaver: checkpoint.Saver,
    InMemorySaver: checkpoint.InMemorySaver,
    SqliteSaver: checkpoint.SqliteSaver,
    PostgresSaver: checkpoint.PostgresSaver,
    stream.AsyncGraphRunStream: anabranch.Run,
    stream.AsyncSubgraphRunStream: anabranch.Run,
    stream.GraphRunStream: anabranch.SyncRun,
    stream.SubgraphRunStream: anabranch.SyncRun,
}
MADE_BY_LANGGRAPH = re.compile(r"CompiledStateGraph|\w+RunStream|\w+Error")


def parameters(function):
    try:
        found = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    except TypeError, ValueError:  # no function, or a built-in one
        return set()
    return {p.name for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} - {"self"}


def members(kind):
    if isinstance(kind, TypeAliasType) and get_args(kind.__value__):
        return {name for each in get_args(kind.__value__) for name in members(each)}
    if not isinstance(kind, type):
        return set()
    fields = (inspect.get_annotations(base, format=Format.STRING) for base in kind.__mro__)
    names = {*dir(kind), *(name for each in fields for name in each)}
    names -= {name for base in (dict, tuple) if issubclass(kind, base) for name in dir(base)}
    return {name for name in names if not name.startswith("_") and not name.isupper()}


def lacking(theirs, ours):
    """The members that ours lacks, and the arguments, each with an `=`."""
    if not MADE_BY_LANGGRAPH.fullmatch(getattr(theirs, "__name__", "")):
        yield from (f"{name}=" for name in parameters(theirs) - parameters(ours) - members(ours))
    for name in members(theirs) - parameters(ours):
        if name in members(ours):
            method, own = getattr(theirs, name, None), getattr(ours, name, None)
            yield from (f"{each}=" for each in parameters(method) - parameters(own))
        elif name.removeprefix("a") not in members(theirs) - members(ours) - {name}:
            yield name  # an async twin goes with its sync one


def test_each_public_name_of_langgraph_is_ours_or_on_the_page():
    pairs, missing = [*RENAMED.items()], set()
    for module in (import_module(f"langgraph.{name}") for name in MODULES):
        defined = (k for k, v in vars(module).items() if inspect.getmodule(v) is module)
        for name in getattr(module, "__all__", None) or defined:
            if name in anabranch.__all__:
                pairs.append((getattr(module, name), getattr(anabranch, name)))
            elif not name.startswith("_"):
                missing.add(name)
    missing |= {name for pair in pairs for name in lacking(*pair)}
    assert {"get_store", "cache_policy=", "add_sequence"} <= missing
    written = {*re.findall(r"\w+=?", code := code_on("migration.md")), *re.findall(r"\w+", code)}
    assert sorted(missing - written) == []
