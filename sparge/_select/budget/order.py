"""The plan for an order of tokens: their features, and then two kernels for each stage."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.budget.cluster import (
    ASSIGNED,
    BISECTED,
    REFINEMENT,
    ROUNDS,
    most_centroids,
    stage_sizes,
)
from host_ref.budget.order import PROBES
from host_ref.geometry import count_blocks
from sparge._attention.fields import MASK_FIELDS, padded_dim, set_geometry, set_ranges, set_strides
from sparge._attention.inputs import DeviceInputs
from sparge._attention.problem import Problem
from sparge._core.checks import DenseRanges
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Launch, Program, constant
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.params import new_params

MMA_WAVES = constant("MMA_WAVES")
LISTED_TOKENS = constant("LISTED_TOKENS")
DESCRIBING_GROUPS, MAX_DESCRIBED_TOKENS = 4, 1024  # On a compute unit, and for each of those


def order_program(dtype: str, dim: int, paged: bool = False) -> Program:
    return Program(
        "select/budget/order.hip", dtype, (("dim", padded_dim(dim)), ("paged", paged)), exact=True
    )


class OrderPlan:
    """With `orders_keys` it mirrors the host's `order_tokens`, and otherwise `order_queries`."""

    def __init__(
        self, device: Device, problem: Problem, dense_ranges: DenseRanges, orders_keys: bool = True
    ) -> None:
        p = new_params("OrderParams")
        set_geometry(p.geometry, problem, BLKQ, BLKK)
        p.dim, p.last_stage = problem.dim, REFINEMENT if orders_keys else 0
        ordered = p.sides[: 1 + orders_keys]
        p.rounds = ROUNDS[orders_keys]
        tokens = sum(map(math.prod, problem.token_shapes[: len(ordered)]))
        p.described_tokens = _described_tokens(tokens, device.compute_units)
        set_ranges([side.dense for side in p.sides], dense_ranges, problem)
        lists = bool(dense_ranges) or problem.has_lengths
        sizes: dict[str, int] = {}
        sides = zip(p.sides, problem.token_shapes, problem.strides, (BLKQ, BLKK), strict=False)
        for i, (side, (batch, heads, length), strides, block_rows) in enumerate(sides):
            set_strides(side.tokens, strides)
            side.heads, side.length, side.block_rows = heads, length, block_rows
            side.labels = most_centroids(length) + 2
            arrays = {"list": 4 * length, "counts": 4} if lists else {}
            arrays |= _stage_arrays(side) if i < len(ordered) else {}
            sizes |= {f"sides.{i}.{name}": batch * size for name, size in arrays.items()}
        space = Workspace(sizes)
        self.workspace_bytes = space.size
        given = (f"sides.{i}.{name}" for name in ("tokens.data", "order") for i in range(2))
        self._launcher = Launcher(p, (*given, *MASK_FIELDS), space)

        bind = partial(device.bind, order_program(problem.dtype, problem.dim, problem.kv.is_paged))
        self._launches = []
        if lists:
            groups = problem.batch * sum(count_blocks(x.length, LISTED_TOKENS) for x in p.sides)
            self._launches.append(bind("list_tokens", p, groups, device.wave))

        def runs(stage: int, run_size: int) -> int:
            sizes = [stage_sizes(x.length, False).get(max(stage, 0), 0) for x in ordered]
            in_head = (count_blocks(size, run_size) for size in sizes)
            return problem.batch * sum(x.heads * n for x, n in zip(ordered, in_head, strict=True))

        groups = runs(0, p.described_tokens)
        self._launches.append(bind("find_features", p, groups, MMA_WAVES * device.wave))
        first_stage = max(stage_sizes(max(x.length for x in ordered), False))
        kernels = ("assign_tokens", ASSIGNED), ("bisect_runs", BISECTED)
        for stage in range(first_stage, p.last_stage - 1, -1) if first_stage else [0]:
            for kernel, threads in kernels[stage == first_stage :]:
                launch = bind(kernel, p, runs(stage, threads), threads)
                self._launches.append(partial(_launch_stage, p, stage, launch))

    def launch(
        self, stream: int, inputs: DeviceInputs, order: Sequence[int], workspace: int
    ) -> None:
        """Writes the order of q, and with `orders_keys` that of k."""
        values = *inputs.operands[:2], *order, *inputs.mask
        self._launcher.run(self._launches, stream, values, workspace)


def _described_tokens(tokens: int, compute_units: int) -> int:
    """Each workgroup first calibrates the features, so there are just enough to fill the GPU."""
    at_once = MMA_WAVES * constant("DESCRIBED_ROWS")
    steps = count_blocks(tokens, DESCRIBING_GROUPS * compute_units * at_once)
    return min(steps * at_once, MAX_DESCRIBED_TOKENS)


def _stage_arrays(side: Any) -> dict[str, int]:
    """The bytes of each array for one sequence."""
    runs = count_blocks(side.length, ASSIGNED)
    in_head = {
        "features": PROBES * side.length,
        "centroids": PROBES * side.labels,
        "sorted": 2 * runs * ASSIGNED,
        "starts": 2 * runs * side.labels,
        "total_starts": 8 * side.labels,
    }
    return {name: side.heads * size for name, size in in_head.items()}


def _launch_stage(params: Any, stage: int, launch: Launch, stream: int) -> None:
    params.stage = stage
    launch(stream)
