"""Compiling for AMD GPUs. Needs no GPU and no driver."""

from functools import cache

from hip import hiprtc

from sparge._runtime import rocm
from sparge._runtime.jit.rtc import Compiler
from sparge._runtime.jit.source import Program
from sparge._runtime.libraries import loaded_copies

_HIPRTC = Compiler("hipRTC", hiprtc, b"main.hip", "Code", lambda handle: handle.createRef())


def binary(program: Program, target: str) -> bytes:
    return build(program, target)[0]


def build(program: Program, target: str) -> tuple[bytes, str]:
    """The code object for a target such as `gfx942`, and the warnings."""
    return _HIPRTC.build(program, target, flags(program, target), identity())


def flags(program: Program, target: str) -> list[str]:
    # Packed float32 instructions cannot run under an MFMA, so a main loop is better without them.
    arithmetic = "-ffp-contract=off" if program.exact else "-fno-slp-vectorize"
    return [f"--offload-arch={target}", "-std=c++17", "-O3", arithmetic]


@cache
def identity() -> str:
    """hipRTC's version is the same in every ROCm, so its files' names and sizes identify it."""
    rocm.share_libraries()
    try:
        _HIPRTC.call("Version")
    except RuntimeError as error:
        raise RuntimeError(
            f"The HIP back end needs hipRTC, which did not load ({error}). "
            "Install ROCm or torch's ROCm build, or set ROCM_PATH to where ROCm is."
        ) from error
    libraries = loaded_copies(rocm.COMPILER)
    compilers = [file for x in libraries for file in x.parent.glob("libamd_comgr.so*")]
    files = {file.resolve() for file in libraries + compilers}
    return ", ".join(f"{x.name} ({x.stat().st_size} bytes)" for x in sorted(files) if x.exists())
