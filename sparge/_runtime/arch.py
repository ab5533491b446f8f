"""The GPU families: which main loop serves each, and how far that has been tried."""

import re
from typing import NamedTuple

MEASURED = "tested and measured"
INTERPRETED = "tested in an interpreter, never on the hardware"
COMPILED = "only compiled, never run"
UNTRIED = "neither compiled nor run"
ALL_FEATURES = "all"
NO_8_BITS = "all but 8-bit attention and FP8 in the segment GEMM"
PORTABLE_FEATURES = "all but 8 bits, score_mod, pvthreshd, MLA and the segment GEMM"


class Arch(NamedTuple):
    name: str
    targets: str  # A regular expression
    wave: int
    shared_kib: int  # The most for one workgroup
    backend: str  # "triton" without a tuned main loop
    state: str
    features: str = PORTABLE_FEATURES


ARCHS = (
    Arch("AMD MI300", "gfx942", 64, 64, "hip", INTERPRETED, ALL_FEATURES),
    Arch("AMD MI350", "gfx950", 64, 160, "hip", COMPILED, ALL_FEATURES),
    Arch("AMD MI200", "gfx90a", 64, 64, "hip", COMPILED, NO_8_BITS),
    Arch("AMD RDNA 3", "gfx110.", 32, 64, "triton", COMPILED),
    Arch("AMD RDNA 3.5", "gfx115.", 32, 64, "triton", COMPILED),
    Arch("AMD RDNA 4", "gfx120.", 32, 64, "triton", COMPILED),
    Arch("NVIDIA Hopper", "sm_90a", 32, 227, "cuda", MEASURED, ALL_FEATURES),
    Arch("NVIDIA Ampere", "sm_8[067]", 32, 99, "triton", COMPILED),
    Arch("NVIDIA Ada", "sm_89", 32, 99, "triton", COMPILED),
    Arch("NVIDIA Blackwell", r"sm_1[0-2]\d", 32, 99, "triton", COMPILED),
    Arch("Later NVIDIA GPUs", r"sm_\d{3}", 32, 99, "triton", UNTRIED),
)


def arch_of(target: str, name: str = "this GPU") -> Arch:
    for family in ARCHS:
        if re.fullmatch(family.targets, target):
            return family
    raise RuntimeError(
        f"sparge has no kernels for {name} ({target}). It needs AMD's MI200, MI300, MI350, RDNA 3 "
        'or RDNA 4, or NVIDIA\'s Ampere or later. Pass backend="host" to compute on the CPU.'
    )


def require_tuned(target: str, name: str, what: str) -> None:
    """For an operation that the Triton back end lacks."""
    if arch_of(target).backend == "triton":
        raise RuntimeError(
            f"{what} has no kernel for {name} ({target}), only for Hopper, MI200, MI300 and MI350. "
            'Pass backend="host" to compute on the CPU.'
        )
