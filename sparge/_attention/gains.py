"""What 8 bits gain in each GPU family's main loop."""

from typing import Any, NamedTuple

from sparge._core.arrays import Place, is_gpu
from sparge._runtime.device import open_device
from sparge._runtime.operands import Operand, asked_loop, choose_backend


class Gain(NamedTuple):
    precision: str
    speedup: float  # Of the main loop, at least
    least_dim: int = 64
    most_dim: int = 128


# By the matrix instructions and the FP8 format. NVIDIA's two loops are measured on Hopper.
# For MI300 and RDNA 4 the cycles are only counted, which gives about 1.7.
GAINS = {
    ("wgmma", "ocp"): Gain("int8_fp8", 1.25),
    ("mma_sync", "ocp"): Gain("int8", 1.15, least_dim=72),
    ("mma_sync", None): Gain("int8", 1.15, least_dim=72),
    ("mfma", "fnuz"): Gain("int8_fp8", 1.2, least_dim=72),
    ("wmma", "ocp"): Gain("int8_fp8", 1.2, least_dim=72),
}


def find_gain(place: Place, backend: str) -> tuple[Any, ...] | None:
    """The fields of a `Gain`, which torch.compile can keep as a constant."""
    vendor = choose_backend([Operand("q", (), None, place, None, True)], backend)
    if vendor == "host" or (main_loop := asked_loop(backend)) == "triton":
        return None
    arch = open_device(vendor, place.index or 0 if is_gpu(place) else 0).arch.for_loop(main_loop)
    gain = GAINS.get((arch.mma, arch.fp8))
    return gain and tuple(gain)
