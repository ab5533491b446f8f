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
_check_target = hiprtc.check_target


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


def is_too_new(target):
    """For the hipRTC in this process, but not for Debian sid's."""
    if target != "gfx950":
        return False
    try:
        _check_target(target)
    except UnsupportedError:
        return True
    return False


def require_hiprtc_for(target):
    require(not is_too_new(target) or HIPRTC_SID.is_installed, f"needs a hipRTC for {target}")


def uses_newer_hiprtc(target):
    return is_too_new(target) and HIPRTC_SID.is_installed


def installed_hiprtc(program, target):
    if uses_newer_hiprtc(target):
        return HIPRTC_SID(program, target)
    return hiprtc.build(program, target)[0]


def lend_newer_hiprtc():
    """The HIP back end then compiles for gfx950 too."""

    def check_target(target):
        if not uses_newer_hiprtc(target):
            _check_target(target)

    hiprtc.binary, hiprtc.check_target = installed_hiprtc, check_target


COMPILERS = {"hipRTC": installed_hiprtc, "clang": clang}
ALL_COMPILERS = COMPILERS | NEWER_COMPILERS
