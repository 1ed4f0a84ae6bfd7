"""Rules for the source that import-linter's contracts cannot state."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import anabranch

ROOT = Path(anabranch.__file__).parent


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {name_of(path): ast.parse(path.read_bytes()) for path in ROOT.rglob("*.py")}


def imports(tree):
    """Each `(module, name)`, be it lazy, inside a function, or only for type checkers."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in TREES else (node.module, alias.name)


def test_there_is_no_import_circle():
    needs = {name: {module for module, _ in imports(tree)} for name, tree in TREES.items()}
    order = list(TopologicalSorter(needs).static_order())  # a CycleError names the circle
    assert order.index("anabranch._stream.scope") < order.index("anabranch._stream.mux")


def test_built_in_transformers_take_only_exported_names_from_the_core():
    taken = {
        imported
        for name, tree in TREES.items()
        if name.startswith("anabranch._transformers")
        for module, imported in imports(tree)
        if module.startswith("anabranch._stream")
    }
    assert "StreamChannel" in taken
    assert taken <= set(anabranch.__all__)
