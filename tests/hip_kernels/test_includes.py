"""The kernel sources' includes run one way: from an architecture to `common/`."""

import re
from graphlib import TopologicalSorter

import pytest

from sparge._runtime.jit import nvrtc
from sparge._runtime.jit.source import Program, kernel_files
from tests.compilers import run_clang

# The only files of common/ that may know which architecture is being compiled for
SELECTORS = {"arch/platform.h", "arch/mma/layout.h", "select/budget/products.h"}
VENDORS = {"cdna": "amd", "rdna": "amd", "hopper": "nvidia"}
CODE = {name: re.sub("//.*", "", text) for name, text in kernel_files().items()}
INCLUDES = {name: re.findall(r'#include "(.*)"', code) for name, code in CODE.items()}


def folder(name):
    """The entry files at the top are as portable as common/."""
    return name.split("/")[0] if "/" in name else "common"


def headers(*folders):
    return [name for name in CODE if name.endswith(".h") and folder(name) in folders]


def test_a_file_includes_only_its_own_folder_its_vendors_and_common():
    strays = [
        (name, included)
        for name in CODE.keys() - SELECTORS
        for included in INCLUDES[name]
        if folder(included) not in (folder(name), VENDORS.get(folder(name)), "common")
    ]
    assert not strays


def test_includes_form_no_cycle():
    TopologicalSorter(INCLUDES).prepare()


def test_portable_code_has_no_builtins_assembly_or_tests_of_the_target():
    found = {
        name: words
        for name in CODE.keys() - SELECTORS
        if folder(name) == "common"
        and (words := re.findall(r"\b__\w+|\basm\b|#\s*if\w*", CODE[name]))
    }
    assert not found


@pytest.mark.parametrize("name", headers("common", "cdna"))
def test_a_header_includes_what_it_needs_for_cdna(amd_tools, name):
    run_clang(f'#include "{name}"', "--offload-arch=gfx942", "-std=c++17", "-fsyntax-only")


@pytest.mark.parametrize("name", headers("hopper"))
def test_a_header_includes_what_it_needs_for_hopper(name):
    nvrtc.build(Program(name), "sm_90a")
