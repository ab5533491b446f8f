"""The backward pass's warp-level main loop: its tile sizes, and its launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from sparge._attention.backward.side import Side
from sparge._attention.kernels.warp_tiles import KIB, MI300, Occupancy
from sparge._attention.problem import Problem
from sparge._core.shapes import Strides
from sparge._runtime.arch import RTX_SHARED_KIB, Arch, Kernel, Refusal, Support
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Launch, Program
from sparge._runtime.params import new_params

SPARE_REGISTERS, SPARE_FOR_VARIANT = 40, 16


@dataclass(frozen=True)
class WarpBackwardConfig:
    """With its `side`, the `Config` of `backward/warp/backward.hip`."""

    side: Side
    arch: Arch
    rows: int
    wave_rows: int
    waves_per_simd: int
    columns: int
    register_steps: int  # Of the own operands. The rest lies in shared memory.
    prefetch_depth: int = 0  # These three are as in `WarpConfig`.
    raise_priority: bool = True
    blocks_per_chiplet: int = 32

    @property
    def waves(self) -> int:
        return self.rows // self.wave_rows

    @property
    def occupancy(self) -> Occupancy:
        return Occupancy(self.arch, self.waves, self.waves_per_simd)

    @property
    def _is_amd(self) -> bool:
        return self.arch.mma != "mma_sync"

    @property
    def _tile_dims(self) -> list[int]:
        """Of the tiles in shared memory. AMD has one for each product, and NVIDIA two stages."""
        side = self.side
        if not self._is_amd:
            return [side.qk_dim, side.v_dim] * 2
        first = [side.qk_dim, side.v_dim] * side.sums_first
        return [side.qk_dim, *first, *[side.v_dim] * side.sums_second]

    @property
    def lds_bytes(self) -> int:
        tiles = 2 * self.columns * sum(self._tile_dims) * (1 + (self.arch.target == "gfx950"))
        return tiles + 32 * (self.side.own_steps - self.register_steps) * self.rows

    @property
    def registers(self) -> int:
        """An estimate of those that a lane needs."""
        side, features = self.side, self.side.features
        lanes = self.arch.wave // self.wave_rows
        operand = 8 if self.arch.target.startswith("gfx11") else 4  # RDNA 3 holds each twice.
        in_step, scores = operand * 2 // lanes, self.columns // lanes
        held = side.summed_columns // lanes + in_step * self.register_steps
        held += scores * (1 + side.sums_first) + scores // 2 * side.sums_second  # S, dP and P
        held += side.owns_keys * self.columns // (2 if self._is_amd else 4)  # The LSE, then delta
        if self._is_amd:
            staged = self.columns * sum(self._tile_dims) // 2 // (self.waves * self.arch.wave)
            held += operand * self.prefetch_depth + staged // 4  # With their addresses
            held += (
                24 if self.arch.target == "gfx950" else staged
            )  # That has more addresses instead.
            held += (self.columns - 4 + staged // 4) * (operand == 8)
        elif side.owns_keys and side.summed_columns // lanes >= 128:
            held += 32  # ptxas keeps more operands in flight there.
        else:
            held += 16 * (self.wave_rows == 32 and features.masked)
            held += 12 * (self.columns == 64 and (features.block_means or features.token_mask))
        variants = features.score_mod or features.options, features.masked, features.bias_dtype
        return held + SPARE_REGISTERS + in_step + SPARE_FOR_VARIANT * sum(map(bool, variants))

    def divides_evenly(self) -> bool:
        """Whether every thread has the same loads, and the prefetches line up with the tiles."""
        if not self._is_amd:
            return self.columns % (4 * self.waves) == 0 and self.columns * self.wave_rows <= 1024
        in_copy = (8 if self.arch.target == "gfx950" else 16) * self.waves * self.arch.wave
        sizes, depth = [self.columns * dim for dim in self._tile_dims], self.prefetch_depth
        steps = [size // (16 * self.wave_rows) for size in sizes]
        return all(x % in_copy == 0 for x in sizes) and all(n > depth for n in steps)

    def fits(self) -> bool:
        sums = self.side.summed_columns * self.wave_rows // self.arch.wave
        is_addressable = self.registers - sums <= 256  # Only sums can use CDNA's other 256.
        return is_addressable and self.occupancy.allows(self.registers, self.lds_bytes)

    def program(self, dtype: str) -> Program:
        return self.side.program("backward/warp/backward.hip", dtype, self, waves=self.waves)


def _shapes(arch: Arch, block_rows: int) -> Iterator[tuple[int, ...]]:
    """Rows, those of a wave, waves on a SIMD and columns, the most promising first."""
    if arch.mma == "mfma":
        for on_simd, rows, columns in product((2, 1), (block_rows, 64), (64, 32)):
            yield rows, 32, on_simd, columns
    elif arch.mma == "wmma":
        for rows, columns in product((block_rows, 64, 32), (32, 16)):
            yield rows, 16, min(rows // 32, 2), columns
    else:
        yield from [(128, 32, 2, 32)] * (block_rows == 128)
        for on_simd, columns, rows in product((2, 1), (64, 32, 16), (64, block_rows)):
            if rows <= 64 * on_simd and (rows == 64 or columns == 32):
                yield rows, 16, on_simd, columns
        yield 32, 16, 1, 16


def candidates(side: Side, block_rows: int, arch: Arch) -> list[WarpBackwardConfig]:
    depths = {"mfma": (4, 2), "wmma": (2, 1), "mma_sync": (0,)}[arch.mma]
    configs = (
        WarpBackwardConfig(side, arch, rows, wave_rows, on_simd, columns, steps, depth)
        for rows, wave_rows, on_simd, columns in _shapes(arch, block_rows)
        for steps, depth in product(range(side.own_steps, -1, -2), depths)
    )
    return [x for x in configs if x.divides_evenly()]


def choose_configs(side: Side, block_rows: int, arch: Arch = MI300) -> list[WarpBackwardConfig]:
    """One for each launch. If none fits, those that spill the fewest registers."""
    sides = [side]
    if not (fitting := [x for x in candidates(side, block_rows, arch) if x.fits()]):
        sides = side.apart()
        configs = candidates(sides[0], block_rows, arch)
        most_kib = RTX_SHARED_KIB if arch.mma == "mma_sync" else arch.shared_kib
        in_memory = (x for x in configs if x.lds_bytes <= KIB * most_kib)
        fitting = [x for x in configs if x.fits()] or [
            min(in_memory, key=lambda x: (x.registers, x.waves_per_simd))
        ]
    steps = fitting[0].register_steps
    return [replace(fitting[0], side=x, register_steps=min(steps, x.own_steps)) for x in sides]


class WarpBackward(Kernel):
    """As `Sm90Backward`."""

    mma = "mfma", "wmma", "mma_sync"

    @classmethod
    def supports(cls, arch: Arch, problem: Problem) -> Support:
        if arch.target == "gfx90a" and problem.dtype == "float16":
            return Refusal(
                f"{arch} rounds small float16 products to zero, which would lose most of a "
                "gradient. Train in bfloat16."
            )
        return True

    def __init__(self, device: Device, side: Side, block_rows: int) -> None:
        self._device = device
        self._configs = choose_configs(side, block_rows, device.arch.for_loop("cuda-mma"))
        self.rows = self._configs[0].rows
        self.workers = device.compute_units * self._configs[0].occupancy.groups_per_unit
        self.params = new_params("BackwardParams")
        self.params.chiplets = device.arch.count_chiplets(device.compute_units)

    def describe(self, tensors: Sequence[tuple[Sequence[int], Strides]]) -> None:
        """`params` has all that this loop needs of them."""

    def point_at(self, operands: Sequence[int]) -> None:
        """Likewise."""

    def bind(self, dtype: str, work_items: int) -> list[Launch]:
        def one(x: WarpBackwardConfig) -> Launch:
            grid = work_items, x.waves * x.arch.wave, x.lds_bytes * (x.arch.mma == "mma_sync")
            return self._device.bind(x.program(dtype), "attention_backward", self.params, *grid)

        return [*map(one, self._configs)]
