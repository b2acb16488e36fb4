"""Imports go one way."""

import ast
import graphlib

from tests.support import ROOT

# Each may import only those after it.
LAYERS = (
    *("cli", "harness", "integrations", "serving", "analysis", "evaluation", "diagnostics"),
    *("classifier", "routing", "tasks", "engine", "search", "decoding", "prompts", "models"),
    *("formats", "ops", "environment", "notices", "extras", "declare", "checks"),
)

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in (ROOT / "dllm_fast").rglob("*.py")
}


def imports(node):
    """Our modules that it imports when it runs, within functions too."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name in MODULES)
    if isinstance(node, ast.ImportFrom) and node.module in MODULES:
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (name if name in MODULES else node.module for name in names)
    for child in ast.iter_child_nodes(node):
        yield from imports(child)


def layer(module):
    return module.split(".")[1]


def test_imports_go_one_way():
    inner = {name: tree for name, tree in MODULES.items() if name.count(".") and "__" not in name}
    assert {layer(name) for name in inner} <= set(LAYERS)
    pairs = [(a, b) for a, tree in inner.items() for b in imports(tree) if b != "dllm_fast"]
    assert len(pairs) > len(inner)
    assert not [(a, b) for a, b in pairs if LAYERS.index(layer(a)) > LAYERS.index(layer(b))]


def test_no_modules_import_one_another():
    graph = {name: set(imports(tree)) - {name} for name, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
