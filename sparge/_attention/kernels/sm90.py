"""The Hopper main loop: its tile sizes, and its launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from host_ref.geometry import count_blocks
from sparge._attention.fields import padded_dim
from sparge._attention.kernels.features import PLAIN, Features
from sparge._attention.kernels.strided import StridedLoop
from sparge._attention.problem import Problem
from sparge._core.shapes import Strides
from sparge._runtime.arch import Arch, Kernel, Support, supports_fp8
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Launch, Program
from sparge._runtime.params import new_params

KIB = 1024
SHARED_PER_SM = 228 * KIB
SHARED_RESERVED = KIB  # The hardware takes this much from each workgroup.
MAX_STAGES = 8
WARPGROUP = 128
GATHER_REGISTERS = 72  # Of a producer that computes an address for each key
SPARE_REGISTERS, SPARE_FOR_SCORE_MOD = 40, 16  # Addresses, the state of the softmax and the like


@dataclass(frozen=True)
class Sm90Config:
    """The `Config` of `attention/sm90/attention.hip`."""

    qk_dim: int
    v_dim: int
    warpgroups: int  # Consumers, with 64 queries each
    groups_per_sm: int
    tile_keys: int
    stages: int  # K and V tiles in shared memory
    pv_width: int  # Columns of V in one wgmma
    q_in_registers: bool  # Saves a read of Q from shared memory for each tile
    early_exps: int  # In 16 bits: the exps that a thread takes under the previous tile's PV
    pingpong: bool  # Whether two warpgroups take turns at the softmax
    producer_registers: int
    consumer_registers: int
    features: Features

    @property
    def shared_bytes(self) -> int:
        """Those of a `Pipeline`: Q, the stages, and each stage's barriers and descriptions."""
        features = self.features
        qk, v = features.row_bytes(self.qk_dim, self.v_dim)
        q, stage = self.warpgroups * 64 * qk, self.tile_keys * max(qk, v)
        scales = 4 if features.has_scale_for_each_key else features.qk_bytes == 1
        extra = 2 * features.has_weights + scales  # For each key
        each, once = (68, 64 + 4 * self.v_dim + 544) if features.key_lists else (96, 80)
        once += 128 if features.v_bytes == 1 else 16  # The ones
        each += 16 * (features.masked and features.token_mask)
        metadata = count_blocks(self.stages * (extra * self.tile_keys + each) + once, KIB) * KIB
        return q + self.stages * stage + metadata

    def fits(self) -> bool:
        return self.shared_bytes <= SHARED_PER_SM // self.groups_per_sm - SHARED_RESERVED

    def program(self, dtype: str) -> Program:
        file = "attention/sm90/attention.hip"
        return self.features.program(file, dtype, self, shared_bytes=self.shared_bytes)


def _count_early_exps(features: Features, keeps_q_shared: bool) -> int:
    """As many as fit in the registers beside a tile of 128 keys, with a head size of 128."""
    is_crowded = features.has_weights or features.token_mask
    count = 4 if ("pvthreshd" in features.options) else 8 if is_crowded else 12
    if keeps_q_shared:
        count += 12 if features.masked or features.token_mask or features.score_mod else 24
    return count


def choose_config(dim: int, v_dim: int, blkq: int, features: Features = PLAIN) -> Sm90Config:
    qk_dim, v_dim = padded_dim(dim), padded_dim(v_dim)
    warpgroups, size = blkq // 64, features.v_bytes
    # Two 64-row workgroups share an SM where each still has room for three tiles.
    groups_per_sm = 2 if warpgroups == 1 and max(qk_dim, v_dim) <= 192 - 64 * features.paged else 1
    would_spill = qk_dim > v_dim == 128 and not (features.scale_is_usual or features.paged)
    pv_width = 128 if v_dim % 128 == 0 and size == 2 and not would_spill else 64
    # An 8-bit softmax needs spare registers to overlap its steps, and a producer more for masks.
    producer = (24 if groups_per_sm == 2 or size == 1 else 40) + 16 * features.masked
    producer = max(producer, 40 * features.token_mask)
    producer = GATHER_REGISTERS if features.gathers else producer
    limit = 240 if size == 1 else 232
    consumer = min((512 // groups_per_sm - producer) // warpgroups // 8 * 8, limit)
    spare = SPARE_REGISTERS + SPARE_FOR_SCORE_MOD * bool(features.score_mod)
    spare += 8 * (features.qk_bytes < size)  # The scales
    if size == 1:
        skips = "pvthreshd" in features.options
        spare += pv_width // 2 + 8 * (1 + skips)  # A tile's own PV accumulator, and more state
    # A lone warpgroup has no partner to hide its softmax, so Q's registers are better spent on P.
    keeps_q_shared = warpgroups == 1 and features.qk_bytes == 2 and qk_dim == v_dim == 128
    keeps_q_shared &= not features.paged
    early_exps = 16 if qk_dim == v_dim == 64 else _count_early_exps(features, keeps_q_shared)
    has_long_softmax = size == 1 and not features.has_integer_exp

    def config(tile_keys: int, stages: int) -> Sm90Config:
        # A thread holds its share of O, S, P and perhaps Q.
        held = v_dim // 2 + tile_keys // 2 + (size * tile_keys + features.qk_bytes * qk_dim) // 8
        return Sm90Config(
            qk_dim=qk_dim,
            v_dim=v_dim,
            warpgroups=warpgroups,
            groups_per_sm=groups_per_sm,
            tile_keys=tile_keys,
            stages=stages,
            pv_width=pv_width,
            q_in_registers=held + spare <= consumer and qk_dim <= 192 and not keeps_q_shared,
            early_exps=early_exps if tile_keys == 128 else 4,
            pingpong=warpgroups == 2 and (has_long_softmax or max(qk_dim, v_dim) > 64),
            producer_registers=producer,
            consumer_registers=consumer,
            features=features,
        )

    is_crowded = features.paged and groups_per_sm == 2
    tiles = (128, 64) if v_dim <= 128 and not is_crowded else (64,)
    configs = (config(keys, stages) for keys in tiles for stages in range(MAX_STAGES, 2, -1))
    return next(filter(Sm90Config.fits, configs))


class Sm90Loop(Kernel):
    """`params` is the `AttentionParams` that the caller fills in."""

    mma = ("wgmma",)

    @classmethod
    def supports(cls, arch: Arch, problem: Problem) -> Support:
        return not problem.has_fp8_pv or supports_fp8(arch, "q", problem.dtype)

    def __init__(self, device: Device, problem: Problem, blkq: int, blkk: int) -> None:
        self._device = device
        self._config = config = choose_config(
            problem.dim, problem.v_dim, blkq, Features.of(problem)
        )
        self._program = config.program(problem.out_dtype)
        self.workers = device.compute_units * config.groups_per_sm
        loads = StridedLoop(problem) if config.features.gathers else _TmaLoads(problem)
        self.whole, self.params, self.point_at = loads.whole, loads.params, loads.point_at

    def bind(self, work_items: int) -> Launch:
        threads = (self._config.warpgroups + 1) * WARPGROUP
        grid = min(work_items, self.workers), threads, self._config.shared_bytes
        return self._device.bind(self._program, "attention", self.whole, *grid)


class _TmaLoads:
    """As `StridedLoop`, with tensor maps in place of addresses."""

    def __init__(self, problem: Problem) -> None:
        self.whole = whole = new_params("Sm90AttentionParams")
        self.params = whole.common
        whole.q_is_varlen, whole.kv_is_varlen, _ = (x.is_varlen for x in problem.strides)
        if not problem.has_fp8_pv:
            self._tensor_maps = [
                tensor_map(getattr(whole, name), *x)
                for name, x in zip("qkv", problem.tensors, strict=True)
            ]

    def point_at(self, operands: Sequence[int]) -> None:
        for description, address in zip(self._tensor_maps, operands, strict=True):
            description.point_at(address)


def tensor_map(field: Any, shape: Sequence[int], strides: Strides) -> Any:
    """For a BHSD shape, in boxes of 64 tokens and 64 columns."""
    from sparge._runtime.cuda import TensorMap

    return TensorMap(field, shape[::-1], strides[2::-1], box=(64, 64, 1, 1))
