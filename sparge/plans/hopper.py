"""The Hopper main loop: its tile sizes, and its launch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from host_ref.budget.blocks import BLKK
from host_ref.geometry import count_blocks
from sparge.plans.fields import SMALLEST_SCALE, padded_dim
from sparge.problem import Problem
from sparge.runtime.device import Device
from sparge.runtime.params import new_params
from sparge.runtime.source import Program

KIB = 1024
SHARED_PER_SM = 228 * KIB
SHARED_RESERVED = KIB  # The hardware takes this much from each workgroup.
SHARED_NOTES, SHARED_NOTES_WITH_STAND_INS = KIB, 3 * KIB  # The most for the rest of a Pipeline
MAX_SLOTS = 8
WARPGROUP = 128


@dataclass(frozen=True)
class HopperConfig:
    """The `Config` of `hopper/attention.hip`."""

    qk_dim: int
    v_dim: int
    scale_is_positive: bool
    warpgroups: int  # Consumers, with 64 queries each
    groups_per_sm: int
    tile_keys: int
    slots: int  # K and V tiles in shared memory
    q_in_registers: bool  # Spares the shared memory a read of Q for each tile
    take_turns: bool  # Whether two warpgroups alternate on the tensor cores
    producer_registers: int
    consumer_registers: int
    stand_ins: bool

    @property
    def shared_bytes(self) -> int:
        q = self.warpgroups * 64 * self.qk_dim
        slot = self.tile_keys * max(self.qk_dim, self.v_dim)
        notes = self.slots * (2 * (self.tile_keys if self.stand_ins else 8) + 32) + 20
        return 2 * (q + self.slots * slot) + count_blocks(notes, KIB) * KIB

    def program(self, dtype: str) -> Program:
        constants = asdict(self) | {"shared_bytes": self.shared_bytes}
        return Program("hopper/attention.hip", dtype, tuple(constants.items()))


def choose_config(
    dim: int, v_dim: int, blkq: int, scale: float, stand_ins: bool = False
) -> HopperConfig:
    qk_dim, v_dim = padded_dim(dim), padded_dim(v_dim)
    widest = max(qk_dim, v_dim)
    warpgroups = blkq // 64
    # Two 64-row workgroups share an SM where each still has room for three tiles.
    groups_per_sm = 2 if warpgroups == 1 and widest <= 192 else 1
    notes = SHARED_NOTES_WITH_STAND_INS if stand_ins else SHARED_NOTES
    room = SHARED_PER_SM // groups_per_sm - SHARED_RESERVED - notes - 2 * blkq * qk_dim
    tile_keys = 128 if v_dim <= 128 and room >= 3 * 2 * 128 * widest else 64
    # A thread holds its share of the output, the scores, the 16-bit weights and perhaps Q.
    registers = v_dim // 2 + tile_keys // 2 + tile_keys // 4 + qk_dim // 4
    return HopperConfig(
        qk_dim=qk_dim,
        v_dim=v_dim,
        scale_is_positive=scale > SMALLEST_SCALE,
        warpgroups=warpgroups,
        groups_per_sm=groups_per_sm,
        tile_keys=tile_keys,
        slots=min(room // (2 * tile_keys * widest), MAX_SLOTS),
        q_in_registers=registers <= 192 and qk_dim <= 192,
        take_turns=warpgroups == 2,
        producer_registers=24 if groups_per_sm == 2 else 40,
        consumer_registers=232,
        stand_ins=stand_ins,
    )


class HopperLoop:
    """`params` is the `AttentionParams` that the caller fills in."""

    def __init__(self, device: Device, problem: Problem, blkq: int, rows: int) -> None:
        from sparge.runtime.cuda import TensorMap

        config = choose_config(problem.dim, problem.v_dim, blkq, problem.scale, problem.stand_ins)
        whole = new_params("HopperAttentionParams")
        self.params = whole.common
        self.params.queue.workers = workers = min(rows, device.compute_units * config.groups_per_sm)
        keys = count_blocks(problem.sk, BLKK) * (BLKK + 1) if problem.stand_ins else problem.sk
        shapes = (
            (problem.dim, problem.sq, problem.q_heads, problem.batch),
            (problem.dim, keys, problem.kv_heads, problem.batch),
            (problem.v_dim, keys, problem.kv_heads, problem.batch),
        )
        self._tensor_maps = [
            TensorMap(getattr(whole, name), shape, strides[::-1], box=(64, 64, 1, 1))
            for name, shape, strides in zip("qkv", shapes, problem.strides, strict=True)
        ]
        threads = (config.warpgroups + 1) * WARPGROUP
        self._launch = device.bind(
            config.program(problem.dtype), "attention", whole, workers, threads, config.shared_bytes
        )

    def launch(self, stream: int, operands: Sequence[int]) -> None:
        for tensor_map, address in zip(self._tensor_maps, operands, strict=True):
            tensor_map.point_at(address)
        self._launch(stream)
