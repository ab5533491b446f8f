"""Imports run one way, also those inside functions."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A package may import itself, and those of earlier rows.
LAYERS = [
    ("host_ref", "hip_kernels"),
    ("sparge._core",),
    ("sparge._runtime", "sparge._score_mod"),
    ("sparge._masks",),
    ("sparge._attention", "sparge._mla", "sparge._gemm"),
    ("sparge._select",),
    ("sparge._dropin", "sparge.mla"),
    ("sparge",),
    ("sparge.compat", "sparge.integrations"),
    ("sparge.bench",),
    ("sparge._doctor",),
]
RANKS = {package: rank for rank, row in enumerate(LAYERS) for package in row}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("sparge", "host_ref", "hip_kernels")
    for path in (ROOT / folder).rglob("*.py")
}


def imports(node, for_types):
    """Our modules that the code imports. `for_types` includes those under `TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        yield from (x.name for x in node.names if x.name in MODULES)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "Imports are absolute."
        if node.module in MODULES:
            inner = [f"{node.module}.{x.name}" for x in node.names]
            yield from (name if name in MODULES else node.module for name in inner)
    elif for_types or not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, for_types)


def graph(for_types):
    return {name: {*imports(ast.parse(x.read_text()), for_types)} for name, x in MODULES.items()}


def package(module):
    return ".".join(module.split(".")[: 2 if module.startswith("sparge") else 1])


def test_a_package_imports_only_from_lower_layers():
    upward = [
        f"{module} imports {other}"
        for module, others in graph(for_types=True).items()
        for other in others
        if package(other) != package(module) and RANKS[package(other)] >= RANKS[package(module)]
    ]
    assert upward == []


def test_there_is_no_cycle_among_modules():
    TopologicalSorter(graph(for_types=False)).prepare()  # Raises an error that lists the cycle.
