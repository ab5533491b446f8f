"""What users may name, against `public.txt`. Run this file to print that listing afresh.

A release may add to the listing, and parameters with defaults to a signature. It takes none away.
"""

import ast
import dis
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCS = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))


def public_modules():
    for path in sorted(ROOT.glob("sparge/**/*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        if "._" not in name and "bench" not in parts:
            yield name


def signature(function):
    """Without annotations, which Python versions print differently."""
    whole = inspect.signature(function)
    parameters = [
        x.replace(annotation=x.empty)
        for x in whole.parameters.values()
        if x.name != "self" and not x.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def members(kind):
    """Those that our own classes declare, or that their methods set."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("sparge"):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for method in filter(inspect.isfunction, vars(base).values()):
                steps = dis.get_instructions(method)
                names |= {x.argval for x in steps if x.opname == "STORE_ATTR"}
    return sorted(x for x in names if not x.startswith("_") or x == "__call__")


def describe(name, x):
    if not inspect.isclass(x):
        yield name + signature(x) if inspect.isroutine(x) else name
    elif issubclass(x, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in x.__bases__)}"
    else:
        yield name + signature(x)
        for member in members(x):
            yield from describe(f"{name}.{member}", getattr(x, member, None))


def listing():
    for module in map(import_module, sorted(public_modules())):
        yield f"[{module.__name__}]"
        for name in module.__all__:
            x = getattr(module, name)
            is_at_home = getattr(x, "__module__", module.__name__) == module.__name__
            yield from describe(name, x) if is_at_home else [f"{name}, from {x.__module__}"]
        yield ""
    yield "[ComfyUI's workflows]"
    for name, node in import_module("sparge.integrations.comfyui").NODE_CLASS_MAPPINGS.items():
        for field, (kind, *_) in node.INPUT_TYPES()["required"].items():
            yield f"{name}: {field} {kind}"


def test_names_and_signatures_are_those_of_the_listing():
    assert list(listing()) == (ROOT / "tests/public.txt").read_text().splitlines()


@pytest.mark.parametrize("module", list(public_modules()))
def test_a_public_module_defines_only_private_and_documented_names(module):
    module, defined = import_module(module), set()
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined.add(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            names = [x for x in ast.walk(node) if isinstance(x, ast.Name)]
            defined |= {x.id for x in names if isinstance(x.ctx, ast.Store)}
    assert {name for name in defined if not name.startswith("_")} <= set(module.__all__)
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", DOCS)] == []


if __name__ == "__main__":
    print("\n".join(listing()))
