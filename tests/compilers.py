"""The two compilers for AMD. Each turns a program into a code object."""

import os
import shutil
import subprocess

import pytest

from sparge._runtime.jit import hiprtc
from sparge._runtime.jit.cache import cached_binary
from sparge._runtime.jit.source import ROOT

LLVM_TOOLS = ("clang-22", "ld.lld-22", "llvm-objdump-22", "llvm-readelf-22")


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


def run_clang(source, *flags):
    command = ["clang-22", "-x", "hip", "--offload-device-only", "--no-gpu-bundle-output"]
    command += ["-nogpulib", "-nogpuinc", "-Wall", "-Werror", "-Wno-missing-braces", f"-I{ROOT}"]
    result = subprocess.run(
        [*command, *flags, "-o", "-", "-"], input=source.encode(), capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def clang(program, target):
    flags = hiprtc.flags(program, target)
    return cached_binary(program, f"clang-22 {flags}", lambda: run_clang(program.text(), *flags))


COMPILERS = {"hipRTC": hiprtc.binary, "clang": clang}
