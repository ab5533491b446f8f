"""The plan for an order of tokens: their features, then one round of splits for each depth."""

import threading
from collections.abc import Sequence
from functools import lru_cache

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.budget.order import PROBES
from host_ref.geometry import count_blocks
from sparge.options import DenseRanges
from sparge.plans.fields import Workspace, padded_dim, set_ranges, set_strides
from sparge.problem import Problem
from sparge.runtime.device import Device
from sparge.runtime.params import field_writer, new_params
from sparge.runtime.source import Program

# As in products.h, features.h, histogram.h and order.hip.
PRODUCT_WAVES, DESCRIBED_TOKENS, RUN = 4, 512, 8
SPLITS = ("split_short_runs", 256), ("split_long_runs", 1024)
LONG_RUN = 2048  # Tokens. Longer runs are too few to fill a GPU with small workgroups.


def order_program(dtype: str, dim: int) -> Program:
    return Program("order.hip", dtype, (("dim", padded_dim(dim)),), exact=True)


class OrderPlan:
    def __init__(self, device: Device, problem: Problem, dense_ranges: DenseRanges) -> None:
        self._params = p = new_params("OrderParams")
        p.batch, p.dim = problem.batch, problem.dim
        space = Workspace()
        self._offsets: list[int] = []
        sides = zip(p.sides, problem.order_shapes, problem.strides, (BLKQ, BLKK), strict=False)
        for side, (batch, heads, length), strides, block_rows in sides:
            set_strides(side.tokens, strides)
            side.heads, side.length, side.block_rows = heads, length, block_rows
            side.padded_length = count_blocks(length, RUN) * RUN
            side.fixed_blocks = count_blocks(
                set_ranges(side.dense, dense_ranges, length), block_rows
            )
            side.free_blocks = count_blocks(length, block_rows) - side.fixed_blocks
            tokens = batch * heads * side.padded_length
            self._offsets += [space.reserve(tokens * size) for size in (PROBES, 4, 2)]
        self.workspace_bytes = space.size
        self._lock = threading.Lock()  # Held from writing the parameters until they are launched.
        self._write = field_writer(
            p,
            *(f"sides.{i}.{name}" for name in ("tokens.data", "order") for i in range(2)),
            *(
                f"sides.{i}.{name}"
                for i in range(2)
                for name in ("features", "old_order", "places")
            ),
        )

        program = order_program(problem.dtype, problem.dim)
        groups = p.batch * sum(x.heads * count_blocks(x.length, DESCRIBED_TOKENS) for x in p.sides)
        threads = PRODUCT_WAVES * device.wave
        self._describe = device.bind(program, "find_features", p, groups, threads)
        self._splits = []
        for depth in range(max(max(x.free_blocks for x in p.sides) - 1, 0).bit_length()):
            split = [x for x in p.sides if x.free_blocks > 1 << depth]
            kernel, threads = SPLITS[max(x.length for x in split) >> depth > LONG_RUN]
            runs = p.batch * sum(x.heads for x in split) << depth
            self._splits.append(device.bind(program, kernel, p, runs, threads))

    def launch(
        self, stream: int, operands: Sequence[int], order: Sequence[int], workspace: int
    ) -> None:
        """Writes the order of q and that of k."""
        with self._lock:
            self._write(*operands[:2], *order, *[workspace + x for x in self._offsets])
            self._describe(stream)
            for depth, split in enumerate(self._splits):
                self._params.depth = depth
                split(stream)


plan_order = lru_cache(maxsize=256)(OrderPlan)
