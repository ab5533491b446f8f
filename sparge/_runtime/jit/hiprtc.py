"""Compiling for AMD GPUs. Needs no GPU and no driver."""

import ctypes
from collections.abc import Iterator
from functools import cache

from sparge._core.errors import UnsupportedError
from sparge._runtime import rocm
from sparge._runtime.hip_bindings import hiprtc
from sparge._runtime.jit.rtc import Compiler
from sparge._runtime.jit.source import Program
from sparge._runtime.libraries import copies_in, loaded_copies

_HIPRTC = Compiler("hipRTC", hiprtc, b"main.hip", "Code", lambda handle: handle.createRef())
# A ROCm that is known to compile for each of the recent targets
_ROCM_FOR = dict.fromkeys(("gfx1150", "gfx1151", "gfx1152", "gfx1200", "gfx1201"), "6.3")
_ROCM_FOR |= dict.fromkeys(("gfx950", "gfx1153"), "7.0")


def binary(program: Program, target: str) -> bytes:
    return build(program, target)[0]


def build(program: Program, target: str) -> tuple[bytes, str]:
    """The code object for a target such as `gfx942`, and the warnings."""
    check_target(target)
    return _HIPRTC.build(program, target, flags(program, target), identity())


@cache
def check_target(target: str) -> None:
    """hipRTC crashes the process on a target that it does not know."""
    compiler, known = identity(), set(_known_targets())
    if known and target not in known:
        needed = f"ROCm {_ROCM_FOR[target]} or later" if target in _ROCM_FOR else "a later ROCm"
        raise UnsupportedError(
            f"This hipRTC cannot compile for {target}, which needs {needed}. Upgrade ROCm, or "
            f'torch\'s ROCm build if you use one; or pass backend="host". It is {compiler}.'
        )


def _known_targets() -> Iterator[str]:
    """Those of comgr, the library that compiles for hipRTC, which loads it for a first program."""
    (handle,) = _HIPRTC.call("CreateProgram", b";", _HIPRTC.main_file, 0, [], [])
    _HIPRTC.call("DestroyProgram", _HIPRTC.reference_to(handle))
    folders = {file.parent for file in loaded_copies(rocm.COMPILER)}
    copies = loaded_copies(rocm.COMGR)
    for file in [x for x in copies if x.parent in folders] or copies:
        comgr, count, name = ctypes.CDLL(str(file)), ctypes.c_size_t(), ctypes.c_char_p()
        comgr.amd_comgr_get_isa_count(ctypes.byref(count))
        for index in range(count.value):
            comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
            yield (name.value or b"").decode().rpartition("-")[2]  # amdgcn-amd-amdhsa--gfx942


def flags(program: Program, target: str) -> list[str]:
    # Packed float32 instructions cannot run under an MFMA, and their register pairs cause spills.
    # Unlike the first flag, the feature stays in the IR, for a back end that runs apart from clang.
    unpacked = ["-fno-slp-vectorize", "-Xclang", "-target-feature", "-Xclang", "-packed-fp32-ops"]
    arithmetic = ["-ffp-contract=off"] if program.exact else unpacked
    # Strict aliasing is the default only on Linux. With it, Windows gets the same machine code.
    options = ["-std=c++17", "-O3", "-fstrict-aliasing", *arithmetic]
    # Past these limits LLVM keeps a lambda's call or an unrolled loop, and their arrays in memory.
    for limit in ("inline-threshold", "pragma-unroll-threshold"):
        options += ["-mllvm", f"-{limit}=1000000"]
    return [f"--offload-arch={target}", *options]


@cache
def identity() -> str:
    """hipRTC's version is the same in every ROCm, so its files' names and sizes identify it."""
    try:
        _HIPRTC.call("Version")
    except RuntimeError as error:
        raise RuntimeError(
            f"The HIP back end needs hipRTC, which did not load ({error}). "
            "Install ROCm or torch's ROCm build, or set ROCM_PATH to where ROCm is."
        ) from error
    libraries = loaded_copies(rocm.COMPILER)
    compilers = [file for x in libraries for file in copies_in(x.parent, rocm.COMGR)]
    files = {file.resolve() for file in libraries + compilers}
    return ", ".join(f"{x.name} ({x.stat().st_size} bytes)" for x in sorted(files) if x.exists())
