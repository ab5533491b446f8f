"""The forward pass on a GPU: the scheduler, a main loop, and combining splits."""

from functools import lru_cache
from typing import Any

from host_ref.geometry import count_blocks
from sparge._attention import fields
from sparge._attention.blocks import BlockLayout, SparseBlocks
from sparge._attention.fields import MASK_FIELDS, SLAB_FIELDS, SPAN, means_pitch
from sparge._attention.inputs import option_fields
from sparge._attention.kernels import choose_kernel
from sparge._attention.kernels.features import Features
from sparge._attention.problem import Problem
from sparge._attention.quantize import QUANTIZED_FIELDS, plan_quantize
from sparge._core.shapes import MAX_BLOCKS, contiguous_strides
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.sending import value_fields
from sparge._runtime.session import Session
from sparge._runtime.support import SUPPORT

SCHEDULE_THREADS, COMBINE_THREADS = constant("SCHEDULE_THREADS"), constant("COMBINE_THREADS")
MIN_KEYS_IN_SPLIT, MAX_SPLITS = 1024, 256
# The L2 cache that a head's K and V can count on in Hopper, whose two halves of L2 hold copies.
# CDNA has less, but below this size the scheduler's windows would mix several heads.
L2_BYTES = 24 * 2**20


def combine_program(dtype: str, features: Features) -> Program:
    constants = tuple((x, getattr(features, x)) for x in ("masked", "block_means", "key_lists"))
    return Program("attention/combine.hip", dtype, constants)


def count_splits(problem: Problem, blkq: int, q_blocks: int, workers: int) -> int:
    """Into how many splits to cut the keys, so that few Q blocks still keep all workers busy."""
    if problem.kv.has_lists and problem.is_causal:  # The last Q block is dense, the others short.
        q_blocks = max(q_blocks // 3, problem.batch * problem.q_heads)
    if q_blocks > workers // 2 and q_blocks > problem.batch * problem.q_heads:
        return 1  # With many queries, the partial results would cost more than they gain.
    fewest_keys = MIN_KEYS_IN_SPLIT * min(blkq, SPAN) // SPAN  # A lone wave takes longer for each.

    def time(splits: int) -> float:
        rounds = count_blocks(q_blocks * splits, workers) + problem.has_lengths  # An uneven end
        return rounds * (problem.sk / splits + MIN_KEYS_IN_SPLIT / 2)

    best = min(range(1, max(min(problem.sk // fewest_keys, MAX_SPLITS), 1) + 1), key=time)
    return best if time(best) < 0.9 * time(1) and q_blocks < 8 * workers else 1


def _most_real_q_blocks(problem: Problem, blkq: int) -> int:
    """Those of a varlen batch that have queries. Key lists come in slabs of the padded batch."""
    if not problem.total_q or problem.kv.has_lists:
        return MAX_BLOCKS
    rows = problem.total_q * problem.packed_heads
    return problem.q_heads * (count_blocks(rows, blkq) + problem.batch)


class AttentionPlan:
    """`kernel` takes the place of the first that supports the problem, for tuning."""

    def __init__(self, device: Device, layout: BlockLayout, kernel: Any = None) -> None:
        problem, map_batch, map_heads, blkq, blkk, is_uniform, slab_size = layout
        batch, heads, nq, nk = problem.map_shape(blkq, blkk)
        q_blocks = slab_size or batch * heads * nq
        kernel = kernel or choose_kernel(device.arch, problem)
        self.main_loop = main_loop = kernel(device, problem, blkq, blkk)
        # Not by the slab, on whose size no result may depend
        self.splits = splits = count_splits(problem, blkq, batch * heads * nq, main_loop.workers)

        p = main_loop.params
        fields.set_geometry(p.geometry, problem, blkq, blkk)
        p.geometry.q_blocks = q_blocks
        fields.set_output(p, problem)
        fields.set_lse_strides(p, problem)
        fields.set_map_strides(p, map_batch, map_heads, nq)
        fields.set_options(p, problem)
        p.packed_heads = problem.packed_heads
        p.lse_token_stride = (problem.packed_heads > 1 and problem.total_q) or 1
        p.split.count, p.split.queries = splits, min(blkq, problem.sq)
        p.block_means.pitch = means_pitch(nk)
        queued = (
            min(q_blocks, _most_real_q_blocks(problem, blkq)) if problem.kv.is_paged else q_blocks
        )
        is_listed = queued < q_blocks
        p.queue.workers = min(queued * splits, main_loop.workers)
        p.queue.sorts_windows = 2 * problem.sk * (problem.dim + problem.v_dim) > L2_BYTES

        sizes = {"queue.listed": 4 * (1 + q_blocks)} if is_listed else {}
        # Uniform Q blocks need no queue, which saves a launch.
        if is_queued := is_listed or (not is_uniform and q_blocks * splits > p.queue.workers):
            sizes |= {"queue.next_work_index": 4, "queue.order": 4 * q_blocks}
        if splits > 1:
            partials = q_blocks * splits * p.split.queries
            sizes |= {"split.out": 4 * partials * problem.v_dim, "split.lse": 4 * partials}
        space = Workspace(sizes)
        self.workspace_bytes = space.size

        given = ["lut", "valid_block_num", "block_means.log_weights", "q_order"]
        given += ["out.data", "lse", *MASK_FIELDS, *option_fields(problem)]
        given += SLAB_FIELDS * problem.kv.has_lists
        if problem.kv.is_paged:
            given += ["block_means.sides.0.data", "block_means.sides.1.data"]
            given += value_fields("scale_k", "scale_v")
            for means, dim in zip(p.block_means.sides, (problem.dim, problem.v_dim), strict=True):
                shape = batch, problem.kv_heads, nk, dim
                fields.set_strides(means, contiguous_strides(shape, "BHSD"))
        self._is_paged = problem.kv.is_paged
        self._quantizer = plan_quantize(device, problem, blkq, blkk)
        if self._quantizer:
            p.quantized.spans = self._quantizer.spans
            given += [f"quantized.{name}" for name in QUANTIZED_FIELDS]
        self._launcher = Launcher(
            p, given, space, None if problem.has_fp8_pv else main_loop.point_at
        )

        # All are bound, launched or not, so that no later length causes a compile.
        groups = 1 + p.queue.sorts_windows * count_blocks(queued, SCHEDULE_THREADS)
        listing = device.bind(SUPPORT, "list_q_blocks", p, batch, SCHEDULE_THREADS)
        schedule = device.bind(SUPPORT, "schedule_q_blocks", p, groups, SCHEDULE_THREADS)
        program = combine_program(problem.out_dtype, Features.of(problem))
        queries = q_blocks * p.split.queries if splits > 1 else 1
        combine = device.bind(program, "combine_splits", p, queries, COMBINE_THREADS)
        attend = main_loop.bind(queued * splits)
        self._launches = [
            *[listing] * is_listed,
            *[schedule] * is_queued,
            attend,
            *[combine] * (splits > 1),
        ]

    def launch(
        self, session: Session, blocks: SparseBlocks, out_and_lse: tuple[int, int], workspace: int
    ) -> None:
        """A null LSE is not written."""
        if self._quantizer and not blocks.inputs.quantized:
            blocks.inputs = self._quantizer.launch(session, blocks.inputs)
        inputs = blocks.inputs
        arrays = blocks.lut or 0, blocks.counts or 0, blocks.log2_weights or 0, blocks.q_order or 0
        values = arrays + out_and_lse + inputs.mask + inputs.options
        values += blocks.key_lists or ()
        values += blocks.means + inputs.scales[2:] if self._is_paged else inputs.quantized
        self._launcher.run(self._launches, session.stream, values, workspace, inputs.operands)


plan_attention = lru_cache(maxsize=256)(AttentionPlan)
