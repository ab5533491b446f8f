"""The warp-level main loop of CDNA, RDNA and mma.sync: what it supports, and its launch."""

from sparge._attention.kernels.features import Features
from sparge._attention.kernels.strided import StridedLoop
from sparge._attention.kernels.warp_tiles import WarpConfig, choose_config
from sparge._attention.problem import MAX_HIP_TOKEN_STRIDE, Problem
from sparge._runtime.arch import Arch, Support, supports_fp8
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Launch


class WarpLoop(StridedLoop):
    mma = "mfma", "wmma", "mma_sync"

    @classmethod
    def supports(cls, arch: Arch, problem: Problem) -> Support:
        return not problem.has_fp8_pv or supports_fp8(arch, "q", problem.dtype)

    def __init__(
        self,
        device: Device,
        problem: Problem,
        blkq: int,
        blkk: int,
        config: WarpConfig | None = None,
    ) -> None:
        arch = device.arch.for_loop(problem.main_loop)
        shape = problem.dim, problem.v_dim, blkq
        self._config = config = config or choose_config(*shape, Features.of(problem), arch)
        self._device, self._program = device, config.program(problem.out_dtype)
        self.workers = device.compute_units * config.occupancy.groups_per_unit
        for name, strides in zip("qkv", problem.strides, strict=True):
            if problem.backend == "hip" and strides.token > MAX_HIP_TOKEN_STRIDE:
                raise ValueError(  # Even in a contiguous copy
                    f"A token of {name} spans {strides.token:,} elements, but on AMD GPUs the "
                    f'limit is {MAX_HIP_TOKEN_STRIDE:,}. Split the heads, or pass layout="BHSD".'
                )
        super().__init__(problem, arch.count_chiplets(device.compute_units))

    def bind(self, work_items: int) -> Launch:
        config = self._config
        dynamic_bytes = 0 if config.is_amd else config.lds_bytes
        grid = work_items, config.waves * config.arch.wave, dynamic_bytes
        return self._device.bind(self._program, "attention", self.whole, *grid)
