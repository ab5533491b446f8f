"""Compilers that are newer than the hipRTC in this process. scripts/amd-tools.sh installs them."""

import os
import pickle
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sparge._runtime.jit import hiprtc
from sparge._runtime.jit.cache import cached_build
from tests.compilers.clang_22 import run, run_clang

TOOLS = Path(sys.prefix)  # The environment


class DebianHiprtc:
    """hipRTC 6.4 on the comgr of ROCm 7.0. It needs Debian sid's glibc, and so a process apart."""

    folder = TOOLS / "hiprtc-sid"

    def __init__(self):
        self._lock = threading.Lock()

    @property
    def is_installed(self):
        return (self.folder / "installed").exists()

    def __call__(self, program, target):
        def build():
            with self._lock:
                server = _start_server(self.folder, os.getpid())
                pickle.dump((program, target), server.stdin)
                server.stdin.flush()
                if not server.stdout.peek(1):
                    _start_server.cache_clear()
                    raise RuntimeError(f"hipRTC crashed on {program} for {target}")
                result = pickle.load(server.stdout)
            if isinstance(result, Exception):
                raise result
            return result

        toolchain = f"{(self.folder / 'installed').read_text()} {hiprtc.flags(program, target)}"
        return cached_build(str(program), program.text(), toolchain, build)[0]


@cache
def _start_server(folder, parent):
    libraries = folder / "usr/lib/x86_64-linux-gnu"
    loader = libraries / "ld-linux-x86-64.so.2", "--library-path", libraries
    settings = {"ROCM_PATH": str(folder), "LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}
    return subprocess.Popen(
        [*loader, sys.executable, "-m", "tests.compilers.hiprtc_server"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
    )


@dataclass(frozen=True)
class Backend:
    """A libLLVM with no clang of its own, which optimizes and compiles clang 22's IR."""

    library: Path
    header: Path | None = None  # What its hipRTC would include first

    @property
    def is_installed(self):
        return self.library.exists()

    def __call__(self, program, target):
        flags = hiprtc.flags(program, target)
        options = [flags[i + 1] for i, flag in enumerate(flags) if flag == "-mllvm"]
        options += ["-amdgpu-internalize-symbols"]  # As clang's driver does
        options += ["-vectorize-slp=false"] * ("-fno-slp-vectorize" in flags)
        flags += ["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
        if self.header:
            flags += ["-D__HIPCC_RTC__", "-include", str(self.header), "-w"]

        def build():
            text = _in_older_syntax(run_clang(program.text(), *flags))
            script = Path(__file__).with_name("llvm_backend.py")
            command = sys.executable, "-IS", script, self.library, target, *options
            code = run(command, text, LD_LIBRARY_PATH=str(self.library.parent))
            return run(["ld.lld-22", "-shared", "/dev/stdin", "-o", "-"], code), ""

        toolchain = f"{self.library} {self.library.stat().st_size} {flags} {options}"
        return cached_build(str(program), program.text(), toolchain, build)[0]


def _in_older_syntax(text):
    return re.sub(rb" nocreateundeforpoison|, target_mem\d: \w+", b"", text)


HIPRTC_SID = DebianHiprtc()
_ROCM_7_2 = TOOLS / "amd-llvm/rocm"
NEWER_COMPILERS = {
    "hipRTC 6.4": HIPRTC_SID,
    "AMD LLVM 22": Backend(
        _ROCM_7_2 / "llvm/librocmllvm.so", _ROCM_7_2 / "amd_comgr/hiprtc_runtime.h"
    ),
    "AMD LLVM 23": Backend(_ROCM_7_2 / "bindings/llvm/libLLVM.so"),
    # The control: what it shares with those two comes from the route through IR.
    "Debian LLVM 22": Backend(Path("/usr/lib/x86_64-linux-gnu/libLLVM.so.22.1")),
}
