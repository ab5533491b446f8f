"""The compilers for AMD, which turn a program into a code object, and NVRTC's report."""

import os
import re
import shutil

import pytest

from sparge import UnsupportedError
from sparge._runtime.jit import hiprtc
from tests.compilers.clang_22 import clang
from tests.compilers.newer import HIPRTC_SID, NEWER_COMPILERS

LLVM_TOOLS = ("clang-22", "ld.lld-22", "llvm-objdump-22", "llvm-readelf-22")
SMALL_SPILL = 160  # Bytes


def assert_clean(report, spill=0):
    assert max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", report))) <= spill, report
    assert not re.search("warning|Performance Loss|ignored", report), report


def require(present, what):
    """Skips the test without it, but fails in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what}; see scripts/amd-tools.sh")


def require_amd_tools():
    require(all(map(shutil.which, LLVM_TOOLS)), "needs LLVM 22")
    try:
        hiprtc.identity()
    except RuntimeError:
        require(False, "needs hipRTC")


def require_hiprtc_for(target):
    try:
        hiprtc.check_target(target)
    except UnsupportedError:
        require(HIPRTC_SID.is_installed, f"needs a hipRTC that knows {target}")


def installed_hiprtc(program, target):
    """The hipRTC in this process, or for a target that is too new for it Debian sid's."""
    try:
        return hiprtc.build(program, target)[0]
    except UnsupportedError:
        if not HIPRTC_SID.is_installed:
            raise
    return HIPRTC_SID(program, target)


COMPILERS = {"hipRTC": installed_hiprtc, "clang": clang}
ALL_COMPILERS = COMPILERS | NEWER_COMPILERS
