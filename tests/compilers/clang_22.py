"""Debian's clang 22."""

import os
import subprocess
from functools import cache

from sparge._runtime.jit import hiprtc
from sparge._runtime.jit.cache import cached_build
from sparge._runtime.jit.source import ROOT


def run(command, given, **environment):
    result = subprocess.run(command, input=given, capture_output=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


@cache
def clang_version():
    return subprocess.check_output(["clang-22", "--version"], text=True).splitlines()[0]


def run_clang(source, *flags):
    """What clang makes of `source`, through the kernel cache. Any warning is an error."""
    command = ["clang-22", "-x", "hip", "--offload-device-only", "--no-gpu-bundle-output"]
    command += ["-nogpulib", "-nogpuinc", "-Wall", "-Werror", "-Wno-missing-braces", *flags]

    def build():
        return run([*command, f"-I{ROOT}", "-o", "-", "-"], source.encode()), ""

    return cached_build("with clang", source, f"{clang_version()} {command}", build)[0]


def clang(program, target):
    return run_clang(program.text(), *hiprtc.flags(program, target))
