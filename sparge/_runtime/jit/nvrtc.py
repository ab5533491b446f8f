"""Compiling for NVIDIA GPUs. Needs no GPU and no driver."""

from functools import cache

from cuda.bindings import nvrtc

from sparge._runtime.jit.rtc import Compiler
from sparge._runtime.jit.source import Program
from sparge._runtime.libraries import loaded_copies

_NVRTC = Compiler("NVRTC", nvrtc, b"main.cu", "CUBIN")


def binary(program: Program, target: str) -> bytes:
    return build(program, target)[0]


def build(program: Program, target: str) -> tuple[bytes, str]:
    """The cubin for a target such as `sm_90a`, and the report on spills."""
    return _NVRTC.build(program, target, _flags(program, target), identity())


def _flags(program: Program, target: str) -> list[str]:
    contraction = "false" if program.exact else "true"
    return [f"-arch={target}", "-std=c++17", f"--fmad={contraction}", "--ptxas-options=-v"]


@cache
def identity() -> str:
    """NVRTC's version leaves out the patch level, so the library's size identifies that."""
    try:
        major, minor = _NVRTC.call("Version")
    except RuntimeError as error:
        raise RuntimeError(
            f"The CUDA back end needs NVRTC, which did not load ({error}). "
            'Install sparge with its "cuda" extra.'
        ) from error
    sizes = sorted(file.stat().st_size for file in loaded_copies("nvrtc") if file.exists())
    return f"NVRTC {major}.{minor} {sizes}"
