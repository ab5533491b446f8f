"""Cuts a call's Q blocks into segments, which share a budget, and slabs, which share memory."""

from typing import NamedTuple

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.geometry import count_blocks
from sparge._attention.problem import Problem

SEGMENT_PAIRS = 7 << 23  # Of a Q block and a key. So many fit in a slab at any density.
SLAB_BYTES = 480 << 20
USUAL_SLAB_PAIRS, USUAL_CAUSAL_PAIRS = 5 << 25, 8 << 25  # About so many fit at a usual density.


class Slab(NamedTuple):
    first_q_block: int
    q_blocks: int
    segments: int


def segment_q_blocks(problem: Problem) -> int:
    """It depends on the lengths alone, since it changes the result."""
    nq, nk = problem.map_shape(BLKQ, BLKK)[2:]
    most = max(SEGMENT_PAIRS // (nk * BLKK), 1)
    return nq if nq <= most else 1 << most.bit_length() - 1  # Kernels take powers of two at once.


def usual_segments(problem: Problem) -> int:
    """Of a slab, for which kernels split the keys. Splits change the last bits of a result, so they
    may not depend on the real slabs."""
    batch, heads, nq, nk = problem.map_shape(BLKQ, BLKK)
    size = segment_q_blocks(problem)
    segments = batch * heads * count_blocks(nq, size)
    pairs = USUAL_CAUSAL_PAIRS if problem.is_causal else USUAL_SLAB_PAIRS
    most = max(pairs // (size * nk * BLKK), 1)
    return count_blocks(segments, count_blocks(segments, most))


def cut_into_slabs(problem: Problem, bytes_in_segment: int) -> list[Slab]:
    """As few as fit, of about equal size."""
    batch, heads, nq, _ = problem.map_shape(BLKQ, BLKK)
    size = segment_q_blocks(problem)
    in_head = count_blocks(nq, size)
    segments = batch * heads * in_head
    most, usual = max(SLAB_BYTES // bytes_in_segment, 1), usual_segments(problem)
    # Whole multiples leave no round of workgroups half empty. But a causal slab takes at least as
    # long as a head's last Q block, which is dense, so those had better be few.
    if usual < most < segments and not problem.is_causal:
        most -= most % usual
    slabs = count_blocks(segments, most)
    edges = [i * segments // slabs for i in range(slabs + 1)]
    starts = [x // in_head * nq + x % in_head * size for x in edges]
    return [
        Slab(starts[i], starts[i + 1] - starts[i], edges[i + 1] - edges[i]) for i in range(slabs)
    ]


def spare_bytes(taken: int) -> int:
    return SLAB_BYTES - taken
