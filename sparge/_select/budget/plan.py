"""The plan for `Budget` and `Within`: order and copy the tokens, rank the blocks, and choose."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.budget.estimate import DENSITY_LEVELS, GROUPS, SAMPLES
from host_ref.budget.outliers import PILOT_KEYS
from host_ref.geometry import count_blocks
from sparge._attention import fields
from sparge._attention.blocks import BlockLayout, SelectPlan, SparseBlocks
from sparge._attention.fields import MASK_FIELDS, POOL_THREADS, means_pitch, padded_dim
from sparge._attention.inputs import DeviceInputs
from sparge._attention.kv import KvLayout
from sparge._attention.problem import Problem
from sparge._core.checks import DenseRanges
from sparge._core.shapes import contiguous_strides
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher, Workspace, bind_all
from sparge._runtime.params import new_params
from sparge._runtime.session import Session
from sparge._select.budget.order import MMA_WAVES, OrderPlan

Aim = Literal["density", "rel_l1", "block_map"]
HEAD_THREADS = constant("HEAD_THREADS")
SUM_THREADS = constant("SUM_THREADS")
SURVEY_THREADS = constant("SURVEY_THREADS")
MAX_BLOCKS_IN_HEAD = 2**30  # One workgroup counts them, in 32 bits.
GROUPS_PER_UNIT, MAX_BLOCKS_PER_SPLIT = 2, 32  # Of `score_keys`


def budget_program(
    dtype: str,
    dim: int,
    v_dim: int,
    token_mask: bool = False,
    paged: bool = False,
    in_place: bool = False,
) -> Program:
    dims = ("dim", padded_dim(dim)), ("v_dim", padded_dim(v_dim))
    forms = ("token_mask", token_mask), ("paged", paged), ("in_place", in_place)
    return Program("select/budget/budget.hip", dtype, (*dims, *forms))


class BudgetPlan(SelectPlan):
    """Tokens are copied into their order. If they keep theirs, K and V are copied as they are,
    unless they are paged."""

    def __init__(
        self,
        device: Device,
        problem: Problem,
        aim: Aim,
        ranges: DenseRanges,
        last_queries: int,
        finds_order: bool,
    ) -> None:
        self._map_shape = batch, heads, nq, nk = problem.map_shape(BLKQ, BLKK)
        q_blocks, pitch = batch * heads * nq, means_pitch(nk)
        if nq * pitch > MAX_BLOCKS_IN_HEAD:
            raise ValueError(
                f"{problem.sq:,} queries and {problem.sk:,} keys make {nq * nk:,} blocks in a "
                f"head, but the limit is {MAX_BLOCKS_IN_HEAD:,}. Split the queries."
            )
        p = new_params("BudgetParams")
        fields.set_ranges(p.dense, ranges, problem)
        p.scale, p.softcap, p.pitch = problem.scale, problem.options.get("softcap", 0), pitch
        p.dense_last_queries = last_queries

        space = Workspace()
        arranged = _lay_out_tokens(p, problem, space)
        fields.set_geometry(p.geometry, arranged, BLKQ, BLKK)
        fields.set_pages(p.geometry.pages, problem.kv)
        sizes = {
            "sides.0.log_deviation": 4 * q_blocks,
            "sides.1.log_deviation": 4 * batch * problem.kv_heads * nk,
            "scores": 8 * q_blocks * nk,
            "priorities": 2 * q_blocks * pitch,
            "last_blocks": 4 * q_blocks,
            "log_weights": 2 * q_blocks * pitch,
            "lut": 4 * q_blocks * nk,
            "valid_block_num": 4 * q_blocks,
        }
        if fields.keys_are_ordered(arranged):
            sizes["ordered_key_bits"] = 8 * batch * problem.kv_heads * nk
        if aim == "rel_l1":
            samples, kv_heads = batch * heads * SAMPLES, batch * problem.kv_heads
            sizes |= {
                "largest_values": 4 * kv_heads * nk,
                "log_excess": 4 * kv_heads * nk,
                "pilot_keys": 16 * kv_heads * PILOT_KEYS,
                "exposures": 4 * batch * heads * problem.sq,
                "drawn_columns": 8 * kv_heads * GROUPS,
                "drawn_queries": 8 * samples,
                "density_grid": 8 * batch * heads * DENSITY_LEVELS,
                "mean_vectors": 2 * kv_heads * nk * problem.v_dim,
                "sampled": 32 * samples * nk,
                "sample_errors": 4 * samples * DENSITY_LEVELS,
                "head_errors": 4 * batch * heads * DENSITY_LEVELS,
            }
        space.offsets |= {name: space.reserve(size) for name, size in sizes.items()}
        # Ordering is done before the other kernels start, so they share their memory.
        self._ordering = OrderPlan(device, problem, ranges) if finds_order else None
        size = max(space.size, self._ordering.workspace_bytes if self._ordering else 0)
        super().__init__(BlockLayout(arranged, batch, heads, BLKQ, BLKK), size)

        steps = _steps(p, device, problem, aim)
        given = (
            *(f"sides.{i}.{name}" for name in ("source.data", "order") for i in range(3)),
            *MASK_FIELDS,
            *("source_key_bits", "queries.data", "goal", "given_map", "block_map"),
        )
        self._offsets, self._launcher = space.offsets, Launcher(p, given, space)
        forms = bool(problem.token_mask), problem.kv.is_paged, arranged.kv.is_paged
        program = budget_program(problem.dtype, problem.dim, problem.v_dim, *forms)
        self._launches = bind_all(device, program, p, steps)

    def launch(
        self,
        session: Session,
        inputs: DeviceInputs,
        order: Sequence[int],
        goal: float,
        given_map: int,
        workspace: int,
    ) -> SparseBlocks:
        """Null orders leave the tokens as they lie, and with a null given map one is chosen."""
        buffers = [session.empty(self._map_shape, "uint8")]
        if self._ordering:
            buffers += [session.empty(x, "int32") for x in self.layout.problem.token_shapes]
            order = [x.data_ptr() for x in buffers[1:]]
            self._ordering.launch(session.stream, inputs, order, workspace)

        at = {name: workspace + offset for name, offset in self._offsets.items()}
        copies = [at.get(f"sides.{i}.copy.data", x) for i, x in enumerate(inputs.operands)]
        *others, key_bits = inputs.mask
        mask = *others, at.get("ordered_key_bits", key_bits)
        maps = given_map, buffers[0].data_ptr()
        values = *inputs.operands, *order, order[1], *mask, key_bits, copies[0], goal, *maps
        self._launcher.run(self._launches, session.stream, values, workspace)
        arrays = at["lut"], at["valid_block_num"], at["log_weights"], order[0], order[1]
        inputs = DeviceInputs(copies, mask, options=inputs.options)
        means = at["sides.1.means.data"], at["sides.2.means.data"]
        return SparseBlocks(self.layout, inputs, *arrays, buffers, means=means)


def _lay_out_tokens(p: Any, problem: Problem, space: Workspace) -> Problem:
    """Places the copies and their means. Returns the problem as the forward pass finds it."""
    batch, q_heads, nq, nk = problem.map_shape(BLKQ, BLKK)
    in_place = problem.kv.is_paged and problem.is_positional
    keys = 0 if in_place else nk * BLKK
    shapes = (
        (q_heads, nq, 0 if problem.is_positional else nq * BLKQ, problem.dim),
        (problem.kv_heads, nk, keys, problem.dim),
        (problem.kv_heads, nk, keys, problem.v_dim),
    )
    offsets = space.offsets
    for i, (side, (heads, blocks, copied, dim)) in enumerate(zip(p.sides, shapes, strict=True)):
        strides = contiguous_strides((batch, heads, copied + blocks, dim), "BHSD")
        start = space.reserve(2 * batch * strides.batch)
        offsets[f"sides.{i}.means.data"] = start + 2 * copied * dim
        if copied:
            offsets[f"sides.{i}.copy.data"] = start
        side.dim = dim
        fields.set_strides(side.source, problem.strides[i])
        fields.set_strides(side.copy, strides)
        fields.set_strides(side.means, strides)
    q_strides = problem.q_strides
    if not problem.is_positional:
        q_strides = contiguous_strides((batch, q_heads, nq * (BLKQ + 1), problem.dim), "BHSD")
    fields.set_strides(p.queries, q_strides)
    if in_place:
        return replace(problem, kv=problem.kv._replace(has_means=True))
    kv_shape = batch, problem.kv_heads, nk * (BLKK + 1)
    kv = KvLayout.contiguous(kv_shape, problem.dim, problem.v_dim, has_means=True)
    return replace(problem, q_strides=q_strides, kv=kv)


def _blocks_per_split(groups: int, nk: int, at_once: int) -> int:
    """How to split the K blocks, so that the workgroups of `score_keys` fill whole rounds."""

    def time(blocks: int) -> int:
        rounds = count_blocks(groups * count_blocks(nk, blocks), at_once)
        return rounds * (blocks + 1)  # Starting costs about as much as a block.

    return min(range(MAX_BLOCKS_PER_SPLIT, 0, -1), key=time)


def _steps(p: Any, device: Device, problem: Problem, aim: Aim) -> list[tuple[str, int, int]]:
    """Each kernel with its workgroups and threads. Tells `p` how `score_keys` is split."""
    batch, q_heads, nq, nk = problem.map_shape(BLKQ, BLKK)
    heads, wave = batch * q_heads, device.wave

    rows_in_group = MMA_WAVES * (32 if problem.dim <= 128 else 16)
    groups = heads * count_blocks(nq + SAMPLES * (aim == "rel_l1"), rows_in_group)
    p.blocks_per_split = _blocks_per_split(groups, nk, GROUPS_PER_UNIT * device.compute_units)
    draw = [
        ("survey_values", batch * problem.kv_heads, SURVEY_THREADS),
        ("find_exposures", heads * count_blocks(problem.sq, rows_in_group), MMA_WAVES * wave),
        ("draw_samples", heads, SAMPLES),
    ]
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
        *(draw if aim == "rel_l1" else []),
        ("score_keys", groups * count_blocks(nk, p.blocks_per_split), MMA_WAVES * wave),
        *([] if aim == "block_map" else choice),
        ("write_lut", heads * nq, wave),
    ]


plan_budget = lru_cache(maxsize=256)(BudgetPlan)
