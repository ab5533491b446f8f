"""The backward pass on a GPU: the queries' stats, the transposed LUT, and then each side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from host_ref.geometry import count_blocks
from sparge._attention import fields
from sparge._attention.backward.side import Side, features_of, is_masked
from sparge._attention.backward.sm90 import Sm90Backward
from sparge._attention.backward.warp import WarpBackward
from sparge._attention.blocks import BlockLayout, SparseBlocks
from sparge._attention.fields import MASK_FIELDS, SPAN, set_strides
from sparge._attention.inputs import option_fields
from sparge._attention.kernels import uses_triton
from sparge._attention.problem import Problem
from sparge._core.errors import UnsupportedError
from sparge._core.shapes import Strides, contiguous_strides, to_bhsd
from sparge._runtime.arch import Arch, Kernel, first_supported
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher, Workspace, bind_all
from sparge._runtime.params import new_params
from sparge._runtime.session import Session
from sparge._runtime.support import SUPPORT

KERNELS = Sm90Backward, WarpBackward
THREADS, MEASURE_THREADS = constant("GRADIENT_THREADS"), constant("MEASURE_THREADS")
MIN_BLOCKS_IN_SPLIT = constant("MIN_BLOCKS_IN_SPLIT")
SLOTS_PER_WORKER = 2 * constant("WORK_PER_WORKER")
CLEARING_GROUPS_PER_UNIT = 8
STATS_FIELDS = "stats.lse", "stats.delta", "stats.bits"


def helper_program(dtype: str) -> Program:
    return Program("backward/helpers.hip", dtype)


def choose_kernel(arch: Arch, problem: Problem) -> type[Kernel]:
    if uses_triton(arch, problem.main_loop):
        other = "hip" if problem.backend == "hip" else "cuda-mma"
        raise UnsupportedError(
            f'The Triton back end has no backward pass. To train, pass backend="{other}".'
        )
    return first_supported(arch.for_loop(problem.main_loop), KERNELS, problem, "The backward pass")


@dataclass(frozen=True)
class BackwardLayout:
    problem: Problem  # The caller's, whose shapes the gradients have
    blocks: BlockLayout
    d_out: Strides
    has_lut: bool

    @property
    def has_order(self) -> bool:
        return self.blocks.problem.kv.has_means and not self.problem.is_positional

    @property
    def map_shape(self) -> tuple[int, int, int, int]:
        return self.problem.map_shape(self.blocks.blkq, self.blocks.blkk)

    @property
    def ordered_d_out(self) -> tuple[int, ...]:
        """The shape of its copy in the order of the Q blocks."""
        batch, heads, nq, _ = self.map_shape
        return batch, heads, nq * self.blocks.blkq, self.problem.v_dim

    def gradient_shapes(self) -> list[tuple[int, ...]]:
        x = self.problem
        kv = x.kv.batch, x.kv_heads, x.kv.tokens
        shapes = (*x.lse_shape, x.dim), (*kv, x.dim), (*kv, x.v_dim)
        return [to_bhsd(shape, x.layout) for shape in shapes]

    def tensors(self) -> list[tuple[tuple[int, ...], Strides]]:
        """The BHSD shapes and the strides of Q, dO, K and V, as the main loops read them."""
        q, k, v = self.blocks.problem.tensors
        if self.has_order:
            return [q, (self.ordered_d_out, contiguous_strides(self.ordered_d_out, "BHSD")), k, v]
        return [q, ((*self.problem.lse_shape, self.problem.v_dim), self.d_out), k, v]


class Saved(NamedTuple):
    """The addresses of the forward pass's results, and of their gradients."""

    out: int
    lse: int
    d_out: int
    d_lse: int  # Or 0


class _Clear:
    def __init__(self, device: Device, dtype: str, size: int) -> None:
        p = new_params("ClearParams")
        p.count = count_blocks(size, 16)
        p.groups = min(
            count_blocks(p.count, THREADS), CLEARING_GROUPS_PER_UNIT * device.compute_units
        )
        self._launcher = Launcher(p, ["vecs"])
        self._launch = device.bind(helper_program(dtype), "clear_memory", p, p.groups, THREADS)

    def launch(self, stream: int, address: int) -> None:
        self._launcher.run([self._launch], stream, (address,))


class _Transpose:
    """From the LUT of the map to that of its transpose, with the same broadcast axes."""

    def __init__(self, device: Device, layout: BackwardLayout, space: Workspace) -> None:
        heads, (nq, nk) = layout.blocks.map_batch * layout.blocks.map_heads, layout.map_shape[2:]
        entries, dtype = heads * nq * nk, layout.problem.dtype
        self._offsets = [space.reserve(size) for size in (entries, 4 * entries, 4 * heads * nk)]
        self._clear = _Clear(device, dtype, entries)
        p, encode = new_params("TransposeLutParams"), new_params("EncodeLutParams")
        p.nq, p.nk, encode.nk = nq, nk, nq
        self._marker = Launcher(p, ("lut", "valid_block_num", "transposed_map"))
        self._encoder = Launcher(encode, ("block_map", "lut", "valid_block_num"))
        self._mark = device.bind(helper_program(dtype), "transpose_lut", p, heads * nq, device.wave)
        self._encode = device.bind(SUPPORT, "encode_lut", encode, heads * nk, device.wave)

    def launch(self, stream: int, lut: int, counts: int, workspace: int) -> tuple[int, ...]:
        block_map, *transposed = (workspace + x for x in self._offsets)
        self._clear.launch(stream, block_map)
        self._marker.run([self._mark], stream, (lut, counts, block_map))
        self._encoder.run([self._encode], stream, (block_map, *transposed))
        return tuple(transposed)


class _QueryStats:
    def __init__(self, device: Device, layout: BackwardLayout, space: Workspace) -> None:
        problem, (batch, heads, pitch, v_dim) = layout.problem, layout.ordered_d_out
        p, queries = new_params("QueryStatsParams"), batch * heads * pitch
        fields.set_geometry(p.geometry, problem, layout.blocks.blkq, layout.blocks.blkk)
        fields.set_output(p, problem)
        fields.set_lse_strides(p, problem)
        set_strides(p.d_out, layout.d_out)
        set_strides(p.ordered_d_out, contiguous_strides(layout.ordered_d_out, "BHSD"))
        p.stats.pitch = pitch
        sizes = 4 * queries, 4 * queries, queries // 8 * is_masked(problem)
        sizes_and_copy = *sizes, 2 * queries * v_dim * layout.has_order
        self._offsets = [space.reserve(x) if x else None for x in sizes_and_copy]
        saved = "out.data", "lse", "d_out.data", "d_lse"
        given = *saved, "q_order", *STATS_FIELDS, "ordered_d_out.data", *MASK_FIELDS
        self._launcher = Launcher(p, given)
        grid = queries // SPAN, SPAN * constant("STATS_LANES")
        self._launch = device.bind(helper_program(problem.dtype), "find_query_stats", p, *grid)

    def launch(self, stream: int, blocks: SparseBlocks, saved: Saved, workspace: int) -> list[int]:
        """Returns the `STATS_FIELDS`, and then dO in the order of the Q blocks."""
        *stats, copy = (0 if x is None else workspace + x for x in self._offsets)
        values = *saved, blocks.q_order or 0, *stats, copy, *blocks.inputs.mask
        self._launcher.run([self._launch], stream, values)
        return [*stats, copy or saved.d_out]


class _SidePlan:
    """The queue, the main loops, and combining splits."""

    def __init__(self, device: Device, layout: BackwardLayout, owns_keys: bool) -> None:
        problem, blkq, blkk = layout.blocks.problem, layout.blocks.blkq, layout.blocks.blkk
        side = Side.of(problem.dim, problem.v_dim, owns_keys, features_of(problem))
        kernel: Any = choose_kernel(device.arch, problem)
        main_loop = kernel(device, side, blkk if owns_keys else blkq)
        p, tensors = main_loop.params, layout.tensors()
        self._operands = (2, 3, 0, 1) if owns_keys else (0, 1, 2, 3)  # Own ones first
        main_loop.describe([tensors[i] for i in self._operands])
        for tensor, i in zip((*p.own, *p.streamed), self._operands, strict=True):
            set_strides(tensor, tensors[i][1])
        p.rows, p.owns_keys, p.queue.workers = main_loop.rows, owns_keys, main_loop.workers
        _set_shapes(p, layout)

        slots = _count_slots(p, layout)
        sizes = {"lengths": 4 * p.blocks, "work": 16 * (p.blocks + slots), "slots": 8 * slots}
        sizes |= {"partial_sums": 4 * slots * p.rows * sum(p.dims), "next_work_indices": 8}
        sizes = {f"queue.{x}": n for x, n in (sizes | {"work_count": 4, "slot_count": 4}).items()}
        means = problem.batch * problem.kv_heads * p.geometry.nk * owns_keys * problem.kv.has_means
        sizes |= {f"mean_gradients.{i}.data": 2 * means * p.dims[i] for i in range(2)}
        space = Workspace(sizes)
        self.workspace_bytes = space.size

        given = [f"{name}.{i}.data" for name in ("own", "streamed", "gradients") for i in range(2)]
        given += ["order", "lut", "valid_block_num", "block_means.log_weights", *STATS_FIELDS]
        given += [*MASK_FIELDS, *option_fields(problem)]
        self._launcher = Launcher(p, given, space, main_loop.point_at)
        before = [
            ("measure_own_blocks", count_blocks(p.blocks, MEASURE_THREADS), MEASURE_THREADS),
            ("schedule_own_blocks", 1, constant("QUEUE_THREADS")),
        ]
        after = [
            ("combine_gradients", slots * p.rows // constant("COMBINED_ROWS"), THREADS),
            ("spread_mean_gradients", means, THREADS),
        ]
        helpers = helper_program(problem.dtype)
        self._launches = [
            *bind_all(device, helpers, p, before),
            *main_loop.bind(problem.dtype, p.blocks + slots),
            *bind_all(device, helpers, p, [step for step in after if step[1]]),
        ]

    def launch(
        self, stream: int, tensors: Sequence[int], others: Sequence[float], workspace: int
    ) -> None:
        """`tensors` are Q, dO, K and V, and `others` the fields from the gradients on."""
        operands = [tensors[i] for i in self._operands]
        self._launcher.run(self._launches, stream, (*operands, *others), workspace, operands)


def _set_shapes(p: Any, layout: BackwardLayout) -> None:
    problem, map_batch, map_heads, blkq, blkk = layout.blocks[:5]
    batch, q_heads, nq, nk = layout.map_shape
    fields.set_geometry(p.geometry, problem, blkq, blkk)
    fields.set_options(p, problem)
    fields.set_map_strides(p, map_batch, map_heads, nk if p.owns_keys else nq)
    p.dims[:], p.stats.pitch = (problem.dim, problem.v_dim), nq * blkq
    p.block_means.pitch = fields.means_pitch(nk) * problem.kv.has_means
    keys = nk * (blkk + 1) if problem.kv.has_means else problem.sk
    p.blocks_in_head = count_blocks(keys if p.owns_keys else problem.sq, p.rows)
    p.blocks = batch * (problem.kv_heads if p.owns_keys else q_heads) * p.blocks_in_head
    for i, shape in enumerate(
        layout.gradient_shapes()[1:] if p.owns_keys else layout.gradient_shapes()[:1]
    ):
        strides = contiguous_strides(shape, problem.layout)
        set_strides(p.gradients[i], strides.as_varlen() if problem.total_q else strides)
        means = contiguous_strides((batch, problem.kv_heads, nk, p.dims[i]), "BHSD")
        set_strides(p.mean_gradients[i], means)


def _count_slots(p: Any, layout: BackwardLayout) -> int:
    """The most that `write_queue` can hand out."""
    problem, (nq, nk) = layout.problem, layout.map_shape[2:]
    means = count_blocks(nk, SPAN) * bool(p.block_means.pitch)
    longest = problem.q_heads // problem.kv_heads * nq if p.owns_keys else nk + means
    splits = count_blocks(longest, MIN_BLOCKS_IN_SPLIT)
    return min(p.blocks * splits, SLOTS_PER_WORKER * p.queue.workers) * (splits > 1)


class BackwardPlan:
    def __init__(self, device: Device, layout: BackwardLayout) -> None:
        problem, space = layout.problem, Workspace()
        self._sides = [_SidePlan(device, layout, owns_keys) for owns_keys in (False, True)]
        space.reserve(max(x.workspace_bytes for x in self._sides))  # They take turns there.
        self._stats = _QueryStats(device, layout, space)
        self._transpose = _Transpose(device, layout, space) if layout.has_lut else None
        sizes = [2 * math.prod(x) for x in layout.gradient_shapes() if is_masked(problem)]
        self._clears = [_Clear(device, problem.dtype, size) for size in sizes]
        self.workspace_bytes = space.size

    def launch(
        self,
        session: Session,
        blocks: SparseBlocks,
        saved: Saved,
        gradients: Sequence[int],
        workspace: int,
    ) -> None:
        stream, inputs, (dq, dk, dv) = session.stream, blocks.inputs, gradients
        for clear, address in zip(self._clears, gradients, strict=False):
            clear.launch(stream, address)
        by_rows: tuple[int, ...] = blocks.lut or 0, blocks.counts or 0
        transpose = self._transpose
        by_columns = (
            transpose.launch(stream, blocks.lut, blocks.counts, workspace) if transpose else (0, 0)
        )
        *stats, d_out = self._stats.launch(stream, blocks, saved, workspace)
        tensors = inputs.operands[0], d_out, *inputs.operands[1:]
        shared = blocks.log2_weights or 0, *stats, *inputs.mask, *inputs.options
        of_queries = dq, 0, blocks.q_order or 0, *by_rows
        of_keys = dk, dv, blocks.k_order or 0, *by_columns
        for side, own in zip(self._sides, (of_queries, of_keys), strict=True):
            side.launch(stream, tensors, own + shared, workspace)


plan_backward = lru_cache(maxsize=256)(BackwardPlan)
