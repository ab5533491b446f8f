"""Imports run one way, also those inside functions."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A package may import itself, and those of earlier rows.
LAYERS = [
    ("host_ref", "hip_kernels"),
    ("sparge._core",),
    ("sparge._runtime", "sparge._score_mod", "sparge._masks"),
    ("sparge._classify",),
    ("sparge._attention", "sparge._mla", "sparge._indexer", "sparge._gemm"),
    ("sparge._select", "sparge._support"),
    ("sparge._dropin", "sparge.mla", "sparge.patterns"),
    ("sparge",),
    ("sparge.compat", "sparge.integrations"),
    ("sparge.bench",),
    ("sparge._doctor", "benchmarks"),
]
RANKS = {package: rank for rank, row in enumerate(LAYERS) for package in row}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("sparge", "host_ref", "hip_kernels", "benchmarks")
    for path in (ROOT / folder).rglob("*.py")
}


def imports(path):
    """Our modules that the file imports, also within functions and for types alone."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names if x.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports are absolute."
            if node.module in MODULES:
                inner = [f"{node.module}.{x.name}" for x in node.names]
                yield from (name if name in MODULES else node.module for name in inner)


def graph():
    return {name: {*imports(path)} for name, path in MODULES.items()}


def package(module):
    return ".".join(module.split(".")[: 2 if module.startswith("sparge") else 1])


def test_a_package_imports_only_from_lower_layers():
    upward = [
        f"{module} imports {other}"
        for module, others in graph().items()
        for other in others
        if package(other) != package(module) and RANKS[package(other)] >= RANKS[package(module)]
    ]
    assert upward == []


def test_there_is_no_cycle_among_modules():
    TopologicalSorter(graph()).prepare()  # Raises an error that lists the cycle.
