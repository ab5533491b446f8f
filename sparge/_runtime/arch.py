"""What each GPU family can do, and how an operation chooses its kernel from that."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from sparge._core.errors import UnsupportedError

MEASURED = "tested and measured"
INTERPRETED = "tested in an interpreter, never on the hardware"
COMPILED = "only compiled, never run"
UNTRIED = "neither compiled nor run"
MAX_CHIPLETS = 8
RTX_SHARED_KIB = 99


class Arch(NamedTuple):
    name: str
    target: str  # In `ARCHS` a regular expression, and from `arch_of` the GPU's own
    state: str
    mma: Literal["mfma", "wmma", "wgmma", "mma_sync", "tcgen05"]  # Its fastest matrix instructions
    wave: int
    shared_kib: int  # The most for one workgroup
    fp8: Literal["ocp", "fnuz", None] = None  # Where a kernel of ours multiplies in FP8
    # The compute units of a die that has an L2 cache of its own, in each of the family's models
    chiplet_units: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} ({self.target})"

    def for_loop(self, main_loop: str) -> "Arch":
        """With "cuda-mma", any NVIDIA GPU counts as one with mma.sync alone."""
        if main_loop != "cuda-mma" or not self.target.startswith("sm_"):
            return self
        return self._replace(mma="mma_sync")

    def count_chiplets(self, compute_units: int) -> int:
        """HIP reports this only from ROCm 7 on. A partition of a GPU has whole chiplets."""
        sizes = self.chiplet_units or (compute_units,)
        exact = (n for n in range(1, MAX_CHIPLETS + 1) if compute_units / n in sizes)
        return next(exact, -(-compute_units // sizes[0]))  # Or else some units are masked.


ARCHS = (
    # An MI308X has chiplets of 20 or 16 units.
    Arch("AMD MI300", "gfx942", INTERPRETED, "mfma", 64, 64, "fnuz", (38, 20, 16)),
    Arch("AMD MI350", "gfx950", INTERPRETED, "mfma", 64, 160, "ocp", (32,)),
    Arch("AMD MI200", "gfx90a", INTERPRETED, "mfma", 64, 64),
    Arch("AMD RDNA 3", "gfx110.", INTERPRETED, "wmma", 32, 64),
    Arch("AMD RDNA 3.5", "gfx115.", COMPILED, "wmma", 32, 64),
    Arch("AMD RDNA 4", "gfx120.", INTERPRETED, "wmma", 32, 64, "ocp"),
    Arch("NVIDIA Hopper", "sm_90a", MEASURED, "wgmma", 32, 227, "ocp"),
    Arch("NVIDIA A100", "sm_80", COMPILED, "mma_sync", 32, 163),
    Arch("NVIDIA Ampere", "sm_8[67]", COMPILED, "mma_sync", 32, RTX_SHARED_KIB),
    Arch("NVIDIA Ada", "sm_89", COMPILED, "mma_sync", 32, RTX_SHARED_KIB, "ocp"),
    Arch("NVIDIA RTX Blackwell", r"sm_12\d", COMPILED, "mma_sync", 32, RTX_SHARED_KIB, "ocp"),
    Arch("NVIDIA Blackwell", r"sm_1[01]\d", COMPILED, "tcgen05", 32, RTX_SHARED_KIB, "ocp"),
    Arch("Later NVIDIA GPUs", r"sm_\d{3}", UNTRIED, "tcgen05", 32, RTX_SHARED_KIB, "ocp"),
)


def arch_of(target: str, name: str = "this GPU") -> Arch:
    for arch in ARCHS:
        if re.fullmatch(arch.target, target):
            return arch._replace(target=target)
    raise UnsupportedError(
        f"sparge has no kernels for {name} ({target}). It needs AMD's MI200, MI300, MI350, RDNA 3 "
        'or RDNA 4, or NVIDIA\'s Ampere or later. Pass backend="host" to compute on the CPU.'
    )


class Refusal(str):
    """Why a kernel does not support a problem, and the cure. It is false."""

    def __bool__(self) -> bool:
        return False


Support = Literal[True] | Refusal


class Kernel:
    """One implementation of an operation."""

    mma: ClassVar[tuple[str, ...]]  # The matrix instructions that it is written for

    @classmethod
    def supports(cls, arch: Arch, problem: Any) -> Support:
        return True


KernelClass = TypeVar("KernelClass", bound=type[Kernel])


def written_for(arch: Arch, kernels: Sequence[KernelClass]) -> list[KernelClass]:
    return [kernel for kernel in kernels if arch.mma in kernel.mma]


def first_supported(
    arch: Arch, kernels: Sequence[KernelClass], problem: Any, operation: str
) -> KernelClass:
    """If none supports the problem, raises the reason of the first that is written for `arch`."""
    refusals = []
    for kernel in written_for(arch, kernels):
        if support := kernel.supports(arch, problem):
            return kernel
        refusals.append(support)
    if refusals:
        raise UnsupportedError(refusals[0])
    others = ", ".join(other.name for other in ARCHS if written_for(other, kernels))
    raise UnsupportedError(
        f"{operation} has no kernel for {arch}, only for {others}. "
        'Pass backend="host" to compute on the CPU.'
    )


def supports_fp8(arch: Arch, name: str, dtype: str) -> Support:
    """For an input that is in FP8, or that `precision` rounds to it."""
    if arch.fp8 is None:
        cure = "Cast the inputs to 16 bits" if "float8" in dtype else 'Pass precision="int8"'
        return Refusal(f"{arch} has no fp8 instructions. {cure}.")
    if dtype.endswith("fnuz") and arch.fp8 != "fnuz":
        ocp = "float8_e5m2" if "e5m2" in dtype else "float8_e4m3fn"
        return Refusal(
            f"{name} is {dtype}, the FNUZ format of MI300, but {arch} computes in the OCP "
            f"formats. Convert the inputs with x.float().to(torch.{ocp})."
        )
    return True
