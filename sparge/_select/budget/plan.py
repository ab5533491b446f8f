"""The plan for `Budget` and `Within`: arrange, rank, choose, and attend with stand-ins."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.budget.estimate import DENSITY_LEVELS, SAMPLES
from host_ref.geometry import count_blocks
from sparge._attention.args import Aim
from sparge._attention.fields import (
    MASK_FIELDS,
    Sent,
    keys_are_ordered,
    means_pitch,
    padded_dim,
    set_geometry,
    set_ranges,
    set_strides,
)
from sparge._attention.plan import AttentionPlan
from sparge._attention.problem import Problem
from sparge._core.checks import DenseRanges
from sparge._core.shapes import Strides, contiguous_strides
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher, Workspace, bind_all
from sparge._runtime.params import new_params
from sparge._select.budget.order import PRODUCT_WAVES
from sparge._select.meansim.plan import POOL_THREADS

HEAD_THREADS = constant("HEAD_THREADS")
SUM_THREADS = constant("SUM_THREADS")
MAX_BLOCKS_IN_HEAD = 2**30  # One workgroup counts them, in 32 bits.
SWEEPS_ON_UNIT, MOST_SWEPT = 2, 32  # Workgroups on a compute unit, and K blocks for each


def budget_program(dtype: str, dim: int, v_dim: int) -> Program:
    return Program(
        "select/budget/budget.hip", dtype, (("dim", padded_dim(dim)), ("v_dim", padded_dim(v_dim)))
    )


class BudgetPlan:
    """Tokens are copied into a given order. If they keep theirs, K and V are copied as they are."""

    def __init__(
        self, device: Device, problem: Problem, aim: Aim, dense_ranges: DenseRanges
    ) -> None:
        self.map_shape = batch, heads, nq, nk = problem.map_shape(BLKQ, BLKK)
        rows, pitch = batch * heads * nq, means_pitch(nk)
        if nq * pitch > MAX_BLOCKS_IN_HEAD:
            raise ValueError(
                f"{problem.sq:,} queries and {problem.sk:,} keys make {nq * nk:,} blocks in a "
                f"head, but the limit is {MAX_BLOCKS_IN_HEAD:,}. Split the queries."
            )
        p = new_params("BudgetParams")
        set_ranges(p.dense[0], dense_ranges, problem.sq)
        set_ranges(p.dense[1], dense_ranges, problem.sk)
        p.scale, p.softcap, p.pitch = problem.scale, problem.softcap, pitch

        space = Workspace()
        strides = _lay_out_tokens(p, problem, space)
        arranged = replace(problem, strides=strides, block_means=True)
        set_geometry(p.geometry, arranged, BLKQ, BLKK)
        self._attention = AttentionPlan(device, arranged, batch, heads, BLKQ, BLKK, False)
        sizes = {
            "sides.0.log_spread": 4 * rows,
            "sides.1.log_spread": 4 * batch * problem.kv_heads * nk,
            "scores": 8 * rows * nk,
            "priorities": 2 * rows * pitch,
            "log_weights": 2 * rows * pitch,
            "lut": 4 * rows * nk,
            "valid_block_num": 4 * rows,
        }
        if keys_are_ordered(arranged):
            sizes["ordered_key_bits"] = 8 * batch * problem.kv_heads * nk
        if aim == "rel_l1":
            samples = batch * heads * SAMPLES
            sizes |= {
                "density_grid": 8 * batch * heads * DENSITY_LEVELS,
                "mean_vectors": 2 * batch * problem.kv_heads * nk * problem.v_dim,
                "sampled": 32 * samples * nk,
                "sample_errors": 4 * samples * DENSITY_LEVELS,
                "head_errors": 4 * batch * heads * DENSITY_LEVELS,
            }
        space.offsets |= {name: space.reserve(size) for name, size in sizes.items()}
        self._attention_offset = space.reserve(self._attention.workspace_bytes)
        self.workspace_bytes = space.size

        steps = _steps(p, device, problem, aim)
        given = (
            *(f"sides.{i}.{name}" for name in ("source.data", "order") for i in range(3)),
            *MASK_FIELDS,
            *("source_key_bits", "queries.data", "goal", "given_map", "block_map"),
        )
        self._offsets, self._launcher = space.offsets, Launcher(p, given, space)
        program = budget_program(problem.dtype, problem.dim, problem.v_dim)
        self._launches = bind_all(device, program, p, steps)

    def launch(
        self,
        stream: int,
        operands: Sequence[int],
        sent: Sent,
        order: Sequence[int],
        goal: float,
        given_map_and_map: tuple[int, int],
        out_and_lse: tuple[int, int],
        workspace: int,
    ) -> None:
        """Null orders leave the tokens as they lie, and with a null given map one is chosen."""
        at = {name: workspace + offset for name, offset in self._offsets.items()}
        q, k, v = (
            at.get("sides.0.copy.data", operands[0]),
            at["sides.1.copy.data"],
            at["sides.2.copy.data"],
        )
        *others, key_bits = sent.masks
        sent = sent._replace(masks=(*others, at.get("ordered_key_bits", key_bits)))
        values = *operands, *order, order[1], *sent.masks, key_bits, q, goal, *given_map_and_map
        self._launcher.run(self._launches, stream, values, workspace)
        workspace += self._attention_offset
        self._attention.quantize(stream, (q, k, v), sent, workspace)
        self._attention.launch(
            stream,
            (q, k, v),
            sent,
            (at["lut"], at["valid_block_num"]),
            out_and_lse,
            workspace,
            (at["log_weights"], order[0]),
        )


def _lay_out_tokens(p: Any, problem: Problem, space: Workspace) -> tuple[Strides, ...]:
    """Places the copies and their means. Returns the strides with which attention reads q, k, v."""
    batch, q_heads, nq, nk = problem.map_shape(BLKQ, BLKK)
    shapes = (
        (q_heads, nq, 0 if problem.keeps_order else nq * BLKQ, problem.dim),
        (problem.kv_heads, nk, nk * BLKK, problem.dim),
        (problem.kv_heads, nk, nk * BLKK, problem.v_dim),
    )
    offsets, read_with = space.offsets, []
    for i, (side, (heads, blocks, copied, dim)) in enumerate(zip(p.sides, shapes, strict=True)):
        strides = contiguous_strides((batch, heads, copied + blocks, dim), "BHSD")
        start = space.reserve(2 * batch * strides.batch)
        offsets[f"sides.{i}.means.data"] = start + 2 * copied * dim
        if copied:
            offsets[f"sides.{i}.copy.data"] = start
        side.dim = dim
        set_strides(side.source, problem.strides[i])
        set_strides(side.copy, strides)
        set_strides(side.means, strides)
        read_with.append(strides if copied else problem.strides[i])
    set_strides(p.queries, read_with[0])
    return tuple(read_with)


def _blocks_in_part(groups: int, nk: int, at_once: int) -> int:
    """How to cut a sweep, so that its workgroups fill whole rounds of the chip."""

    def time(blocks: int) -> int:
        rounds = count_blocks(groups * count_blocks(nk, blocks), at_once)
        return rounds * (blocks + 1)  # Starting costs about as much as a block.

    return min(range(MOST_SWEPT, 0, -1), key=time)


def _steps(p: Any, device: Device, problem: Problem, aim: Aim) -> list[tuple[str, int, int]]:
    """Each kernel with its workgroups and threads. Tells `p` how the sweep is cut."""
    batch, q_heads, nq, nk = problem.map_shape(BLKQ, BLKK)
    heads, wave = batch * q_heads, device.wave

    rows = nq + SAMPLES * (aim == "rel_l1")
    groups = heads * count_blocks(rows, PRODUCT_WAVES * (32 if problem.dim <= 128 else 16))
    p.blocks_per_split = _blocks_in_part(groups, nk, SWEEPS_ON_UNIT * device.compute_units)
    estimate = [
        ("find_density_grid", heads, HEAD_THREADS),
        ("measure_samples", heads * SAMPLES, wave),
        ("sum_errors", heads, SUM_THREADS),
    ]
    choice = [
        ("rank_blocks", heads * nq, wave),
        *(estimate if aim == "rel_l1" else []),
        ("choose_blocks", heads, HEAD_THREADS),
    ]
    return [
        ("arrange_tokens", heads * nq + 2 * batch * problem.kv_heads * nk, POOL_THREADS),
        ("score_keys", groups * count_blocks(nk, p.blocks_per_split), PRODUCT_WAVES * wave),
        *([] if aim == "block_map" else choice),
        ("write_lut", heads * nq, wave),
    ]


plan_budget = lru_cache(maxsize=256)(BudgetPlan)
