"""Includes run one way: between folders, and from a target's code to portable code."""

import re
from graphlib import TopologicalSorter

import pytest

from sparge._runtime.jit import nvrtc
from sparge._runtime.jit.source import Program, included_files, kernel_files
from tests.compilers.clang_22 import run_clang

# The other folders that each folder may include
USES = {
    "arch": set(),
    "common": {"arch"},
    "indexer": {"arch", "common"},
    "gemm": {"arch", "common"},
    "attention": {"arch", "common"},
    "backward": {"arch", "common", "attention"},
    "classify": {"arch", "common", "attention"},
    "mla": {"arch", "common", "attention"},
    "select": {"arch", "common", "attention"},
    "quantize": {"arch", "common", "attention", "select"},
}
# A folder or a file with one of these names is for one vendor. All others are portable.
VENDORS = {
    "amd": {
        "amd",
        "amd_main_loop",
        "mfma",
        "wmma",
        "buffer_load",
        "mla/warp",
        "indexer/warp",
        "gemm/warp",
    },
    "nvidia": {"nvidia", "sm90", "mma_sync", "wgmma", "cp_async", "tma"},
}
# The only portable files that may know which target is being compiled for
DISPATCHERS = {
    "arch/platform.h",
    "arch/bfloat16.h",
    "arch/mma.h",
    "attention/warp/kv_pipeline.h",
    "backward/warp/pipeline.h",
    "select/budget/tile_mma.h",
    "select/keys/pipeline.h",
}
ONLY_FOR = {"arch/mma/wmma.h": "gfx1100", "attention/warp/amd/direct.h": "gfx950"}
CODE = {name: re.sub("//.*", "", text) for name, text in kernel_files().items()}
INCLUDES = {name: re.findall(r'#include "(.*)"', code) for name, code in CODE.items()}
EDGES = [(name, included) for name in CODE for included in INCLUDES[name]]


def folder(name):
    return "attention" if name == "support.hip" else name.split("/")[0]


def vendor(name):
    path = f"/{name.partition('.')[0]}/"
    return next((x for x, names in VENDORS.items() if any(f"/{n}/" in path for n in names)), None)


def headers(*vendors):
    return [name for name in CODE if name.endswith(".h") and vendor(name) in vendors]


def test_a_folder_includes_only_the_folders_below_it():
    TopologicalSorter(USES).prepare()
    assert not [(a, b) for a, b in EDGES if folder(b) not in {folder(a), *USES[folder(a)]}]


def test_a_file_includes_only_portable_code_and_its_own_vendors():
    strays = [(a, b) for a, b in EDGES if vendor(b) not in (vendor(a), None)]
    assert not [(a, b) for a, b in strays if a not in DISPATCHERS]


def test_includes_form_no_cycle():
    TopologicalSorter(INCLUDES).prepare()


def test_the_selectors_share_only_masks_pages_and_the_lut_with_attention():
    """So a change to a main loop or to its parameters does not recompile them."""
    source = "".join(CODE[name] for name in CODE if folder(name) == "select")
    shared = {name for name in included_files(source) if folder(name) == "attention"}
    assert shared == {f"attention/{x}.h" for x in ("block_info", "lut", "pages", "token_mask")}


def test_only_logits_h_knows_the_options_of_the_logits():
    flags = set(re.findall(r"Config::HAS_\w+", CODE["attention/logits.h"]))
    assert "Config::HAS_SOFTCAP" in flags
    assert [name for name in CODE if any(x in CODE[name] for x in flags)] == ["attention/logits.h"]


def test_portable_code_has_no_builtins_assembly_or_tests_of_the_target():
    found = {
        name: words
        for name in CODE.keys() - DISPATCHERS
        if not vendor(name) and (words := re.findall(r"\b__\w+|\basm\b|#\s*if\w*", CODE[name]))
    }
    assert not found


# amd.h and nvidia.h are parts of platform.h, which gives them their types.
@pytest.mark.parametrize("name", [x for x in headers(None, "amd") if x != "arch/amd.h"])
def test_a_header_includes_what_it_needs_for_amd(amd_tools, name):
    target = ONLY_FOR.get(name, "gfx942")
    run_clang(f'#include "{name}"', f"--offload-arch={target}", "-std=c++17", "-fsyntax-only")


@pytest.mark.parametrize("name", [x for x in headers("nvidia") if x != "arch/nvidia.h"])
def test_a_header_includes_what_it_needs_for_nvidia(name):
    nvrtc.build(Program(name), "sm_90a")
