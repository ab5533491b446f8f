"""The backward pass's main loop on Hopper: its tile sizes, and its launch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from host_ref.geometry import count_blocks
from sparge._attention.backward.side import Side
from sparge._attention.fields import SPAN
from sparge._attention.kernels.sm90 import (
    KIB,
    MAX_STAGES,
    SHARED_PER_SM,
    SHARED_RESERVED,
    WARPGROUP,
    tensor_map,
)
from sparge._core.shapes import Strides
from sparge._runtime.arch import Kernel
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Launch, Program
from sparge._runtime.params import new_params

MOST_SUMMED_COLUMNS = 256
SPARE_REGISTERS, SPARE_FOR_VARIANT = 24, 32


@dataclass(frozen=True)
class Sm90BackwardConfig:
    """With its `side`, the `Config` of `backward/sm90/backward.hip`."""

    side: Side
    rows: int  # 64 for each consumer warpgroup
    workers: int  # In a workgroup, each with own blocks of its own
    stages: int
    register_steps: int  # Of the own operands. wgmma reads the rest from shared memory.
    producer_registers: int
    consumer_registers: int
    columns: int = SPAN

    @property
    def shared_bytes(self) -> int:
        """Those of each worker's `BackwardPipeline`."""
        row_bytes = 2 * (self.side.qk_dim + self.side.v_dim)
        queries = self.stages * SPAN if self.side.owns_keys else self.rows
        metadata = -(-(8 * queries + 80 * self.stages + 24) // KIB) * KIB
        return self.workers * ((self.rows + self.stages * SPAN) * row_bytes + metadata)

    def fits(self) -> bool:
        return self.shared_bytes <= SHARED_PER_SM - SHARED_RESERVED

    def program(self, dtype: str) -> Program:
        file = "backward/sm90/backward.hip"
        return self.side.program(file, dtype, self, shared_bytes=self.shared_bytes)


def _config(side: Side, rows: int, workers: int, stages: int) -> Sm90BackwardConfig:
    features = side.features
    is_crowded = side.summed_columns > 192 and rows * workers == 128
    producer, consumer = (24, 240) if is_crowded else (40, 232)
    held = (
        side.summed_columns // 2 + SPAN // 2 * (1 + side.sums_first) + SPAN // 4
    )  # Sums, S, dP, P
    is_variant = features.score_mod or features.token_mask or features.options
    free = consumer - held - SPARE_REGISTERS - SPARE_FOR_VARIANT * bool(is_variant)
    steps = min(max(free // 16 * 4, 0), side.own_steps)
    return Sm90BackwardConfig(side, rows, workers, stages, steps, producer, consumer)


def choose_configs(side: Side, block_rows: int) -> list[Sm90BackwardConfig]:
    """One for each launch. Two warpgroups share each tile, or else each is a worker by itself."""
    sides = side.apart() if side.summed_columns > MOST_SUMMED_COLUMNS else [side]
    shapes = [(128, 1)] * (block_rows == 128) + [(64, 2), (64, 1)]
    configs = (_config(sides[0], *x, n) for x in shapes for n in range(MAX_STAGES, 1, -1))
    first = next(filter(Sm90BackwardConfig.fits, configs))
    steps = first.register_steps
    return [replace(first, side=x, register_steps=min(steps, x.own_steps)) for x in sides]


class Sm90Backward(Kernel):
    """`params` is the `BackwardParams` that the caller fills in."""

    mma = ("wgmma",)

    def __init__(self, device: Device, side: Side, block_rows: int) -> None:
        self._device, self._configs = device, choose_configs(side, block_rows)
        self.rows = self._configs[0].rows
        self.workers = device.compute_units * self._configs[0].workers
        self._whole = new_params("Sm90BackwardParams")
        self.params = self._whole.common
        self._tensor_maps: list[Any] = []

    def describe(self, tensors: Sequence[tuple[Sequence[int], Strides]]) -> None:
        """The BHSD shapes and the strides of the own operands, and then of the streamed ones."""
        fields = *self._whole.own, *self._whole.streamed
        self._tensor_maps = [tensor_map(x, *y) for x, y in zip(fields, tensors, strict=True)]

    def point_at(self, operands: Sequence[int]) -> None:
        for description, address in zip(self._tensor_maps, operands, strict=True):
            description.point_at(address)

    def bind(self, dtype: str, work_items: int) -> list[Launch]:
        workers = self._configs[0].workers
        groups = count_blocks(min(work_items, self.workers), workers)
        grid = groups, (workers * self.rows // 64 + 1) * WARPGROUP
        return [
            self._device.bind(
                x.program(dtype), "attention_backward", self._whole, *grid, x.shared_bytes
            )
            for x in self._configs
        ]
