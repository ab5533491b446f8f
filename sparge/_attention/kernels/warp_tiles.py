"""The tile sizes of the warp-level main loop, for each kind of matrix instruction."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import NamedTuple

from sparge._attention.fields import SPAN, padded_dim
from sparge._attention.kernels.features import PLAIN, Features
from sparge._runtime.arch import RTX_SHARED_KIB, Arch, arch_of
from sparge._runtime.jit.source import Program

KIB = 1024
MI300 = arch_of("gfx942")
LONE_WAVE_QUERIES = 8, 16  # The `blkq` with which NVIDIA decodes on an FP8 cache
SPARE_REGISTERS, SPARE_FOR_VARIANT = 40, 12  # Addresses, P and the like


class Occupancy(NamedTuple):
    arch: Arch
    waves: int  # In a workgroup
    waves_per_simd: int

    @property
    def groups_per_unit(self) -> int:
        simds = 2 if self.arch.mma == "wmma" else 4
        return max(simds * self.waves_per_simd // self.waves, 1)

    def allows(self, registers: int, lds_bytes: int) -> bool:
        """Those of a lane, and those of a workgroup."""
        if self.arch.mma == "mfma":  # Registers are handed out in eights.
            most = 512 // self.waves_per_simd // 8 * 8
            lds = self.arch.shared_kib * KIB // self.groups_per_unit
        elif self.arch.mma == "wmma":
            most, lds = 256, 64 * KIB
        else:  # An SM keeps 1 KiB for each workgroup.
            most = min(512 // self.waves_per_simd // 8 * 8, 255)
            lds = min((self.arch.shared_kib + 1) // self.groups_per_unit - 1, RTX_SHARED_KIB) * KIB
        return registers <= most and lds_bytes <= lds


@dataclass(frozen=True)
class WarpConfig:
    """The `Config` of `attention/warp/attention.hip`."""

    qk_dim: int
    v_dim: int
    waves: int  # In a workgroup
    wave_queries: int
    waves_per_simd: int
    tile_keys: int
    q_register_steps: int  # Of 32 bytes of each query. The rest of Q lies in shared memory.
    prefetch_depth: int = 0  # These three are for AMD: operands in flight from LDS,
    raise_priority: bool = True  # whether a wave with products to issue goes first on its SIMD,
    q_blocks_per_chiplet: int = 32  # and the neighbouring Q blocks that go to one chiplet.
    features: Features = PLAIN
    arch: Arch = MI300

    @property
    def is_amd(self) -> bool:
        return self.arch.mma != "mma_sync"

    @property
    def loads_to_lds(self) -> bool:
        """Whether K and V load straight into LDS, which then holds two tiles of each."""
        return self.arch.target == "gfx950" and not self.features.paged

    @property
    def operand_bytes(self) -> int:
        """The bytes of a row that one matrix instruction sums over."""
        return 64 if self.arch.target == "gfx950" and self.features.v_bytes == 1 else 32

    @property
    def occupancy(self) -> Occupancy:
        return Occupancy(self.arch, self.waves, self.waves_per_simd)

    @property
    def q_steps(self) -> int:
        return self.features.qk_bytes * self.qk_dim // 32

    @property
    def tile_bytes(self) -> int:
        if self.waves == 1:  # Its rows stay FP8, and fill whole cache lines.
            return self.tile_keys * sum(x + -x % 128 for x in (self.qk_dim, self.v_dim))
        return self.tile_keys * sum(self.features.row_bytes(self.qk_dim, self.v_dim))

    @property
    def lds_bytes(self) -> int:
        queries = 32 * (self.q_steps - self.q_register_steps) * self.waves * self.wave_queries
        if self.is_amd:  # Each wave has its own scales.
            scales, weights = max(self.tile_keys, self.arch.wave) * self.waves, 0
        else:
            scales, weights = self.tile_keys, self.tile_keys * self.features.has_weights
        scales *= self.features.has_scale_for_each_key
        return (1 + self.loads_to_lds) * self.tile_bytes + queries + 4 * scales + 2 * weights

    @property
    def registers(self) -> int:
        """An estimate of those that a lane needs."""
        features, lanes = self.features, self.arch.wave // self.wave_queries
        operand = 8 if self.arch.target.startswith("gfx11") else 4  # RDNA 3 holds each twice.
        in_step = operand * 2 // lanes
        held = in_step * self.q_register_steps + (self.v_dim + self.tile_keys) // lanes  # Q, O, S
        variants = [features.score_mod, "pvthreshd" in features.options, features.v_bytes == 1]
        if self.is_amd:
            variants += [features.qk_bytes < features.v_bytes, features.gathers]
            variants += [features.gathers and features.masked]
            staged = self.tile_bytes // 4 // (self.waves * self.arch.wave)
            held += operand * self.operand_bytes // 32 * self.prefetch_depth
            held += staged * (not self.loads_to_lds) + staged // 4  # With their addresses
            if features.qk_bytes == 1:  # RDNA has more key scales, and CDNA the bias of its sums.
                held += 14 if self.arch.mma == "wmma" else 16
            held += 4 * (features.v_bytes == 2)  # A slice's scores outlast its P.
        else:  # Masks are in vector registers there.
            variants += [features.masked or features.token_mask, "softcap" in features.options]
            variants += [self.waves == 1 and self.v_dim > 192]  # Its widened operands
        held += 32 * bool(features.bias_dtype) * self.is_amd  # Its loads
        spare = SPARE_REGISTERS + 3 * (in_step - 4)
        return held + spare + SPARE_FOR_VARIANT * sum(map(bool, variants))

    def divides_evenly(self) -> bool:
        """Whether every thread has the same loads, and the prefetches line up with the tiles."""
        features, threads = self.features, self.waves * self.arch.wave
        if features.qk_bytes == 1 and not features.key_lists and self.tile_keys != SPAN:
            return False
        if not self.is_amd:
            return self.tile_keys % (4 * self.waves) == 0 and self.tile_keys <= threads
        k_bytes, v_bytes = features.row_bytes(self.qk_dim, self.v_dim)
        groups = self.tile_keys // (self.arch.wave // 2)
        steps = (groups * x // self.operand_bytes for x in (32 * self.q_steps, v_bytes))
        depth = self.prefetch_depth
        v_keys = 1 if self.loads_to_lds else features.v_bytes  # Staging transposes 16-bit pairs.
        return (
            self.tile_keys * k_bytes % (16 * threads) == 0
            and self.tile_keys * v_bytes % (16 * v_keys * threads) == 0
            and all(n > depth and n % depth == 0 for n in steps)
        )

    def fits(self) -> bool:
        return self.occupancy.allows(self.registers, self.lds_bytes)

    def program(self, dtype: str) -> Program:
        return self.features.program("attention/warp/attention.hip", dtype, self)


def _for_cdna(base: WarpConfig, blkq: int) -> Iterator[WarpConfig]:
    """A second wave on a SIMD matters most, since it hides the softmax. Next come long tiles, which
    have fewer barriers for their work."""
    config = partial(replace, base, waves=blkq // 32, wave_queries=32)
    for occupancies in (3, 2), (1,):
        for keys, waves, depth in product((64, 32), occupancies, (4, 2, 1)):
            if depth > 1 or base.q_steps == 2 or base.operand_bytes == 64:
                yield config(waves_per_simd=waves, tile_keys=keys, prefetch_depth=depth)


def _for_rdna(base: WarpConfig, blkq: int) -> Iterator[WarpConfig]:
    """Every model holds four waves of 256 registers on a SIMD. Four SIMDs share 128 KiB of LDS."""
    config = partial(replace, base, waves=blkq // 16, wave_queries=16)
    for steps in range(base.q_steps, -1, -2):
        for keys, depth in product((64, 32), (4, 2, 1)):
            if depth > 1 or base.q_steps == 2 or steps < base.q_steps:
                x = config(q_register_steps=steps, tile_keys=keys, prefetch_depth=depth)
                yield replace(x, waves_per_simd=min(128 * KIB // x.lds_bytes * x.waves // 4, 4))


def _for_nvidia(base: WarpConfig, blkq: int) -> Iterator[WarpConfig]:
    """With 32 queries, a warp reads K and V from shared memory half as often for its work."""
    shapes = (32, 2), (16, 4), (16, 3), (16, 2), (16, 1)
    for (queries, on_simd), keys in product(shapes, (64, 32)):
        if 4 * on_simd % (waves := blkq // queries) == 0 and waves >= 4:
            config = replace(base, waves=waves, wave_queries=queries, waves_per_simd=on_simd)
            for steps in range(base.q_steps, -1, -2):
                yield replace(config, tile_keys=keys, q_register_steps=steps)


def _for_lone_wave(base: WarpConfig, blkq: int) -> Iterator[WarpConfig]:
    """Each wave has one tile in flight, and three on a SIMD keep the memory busy."""
    config = partial(replace, base, waves=1, wave_queries=blkq, tile_keys=32)
    fewest_steps = base.q_steps if blkq == 8 else 0  # Shared memory takes 16 bytes of a lane's Q.
    for on_simd, steps in product((3, 2, 1), range(base.q_steps, fewest_steps - 1, -2)):
        yield config(waves_per_simd=on_simd, q_register_steps=steps)


def _candidates(
    dim: int, v_dim: int, blkq: int, features: Features, arch: Arch
) -> list[WarpConfig]:
    base = WarpConfig(padded_dim(dim), padded_dim(v_dim), 0, 0, 0, 0, 0)
    base = replace(base, features=features, arch=arch)
    base = replace(base, q_register_steps=base.q_steps)
    family = {"mfma": _for_cdna, "wmma": _for_rdna, "mma_sync": _for_nvidia}[arch.mma]
    if blkq in LONE_WAVE_QUERIES:
        family = _for_lone_wave
    return [x for x in family(base, blkq) if x.divides_evenly()]


def fitting_configs(
    dim: int, v_dim: int, blkq: int, features: Features = PLAIN, arch: Arch = MI300
) -> list[WarpConfig]:
    """Every tile shape that fits, the most promising first."""
    return [x for x in _candidates(dim, v_dim, blkq, features, arch) if x.fits()]


def choose_config(
    dim: int, v_dim: int, blkq: int, features: Features = PLAIN, arch: Arch = MI300
) -> WarpConfig:
    """If none fits, the one that spills the fewest registers."""
    configs = _candidates(dim, v_dim, blkq, features, arch)
    if fitting := next(filter(WarpConfig.fits, configs), None):
        return fitting
    most_kib = arch.shared_kib if configs[0].is_amd else 64
    in_memory = (x for x in configs if x.lds_bytes <= most_kib * KIB)
    return min(in_memory, key=lambda x: (x.registers, x.waves_per_simd))
