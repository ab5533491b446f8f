"""Fills in the fields that the parameters of attention's and the selectors' kernels share."""

import math
from collections.abc import Iterable
from typing import Any

from host_ref import token_mask
from host_ref.geometry import SIDES, count_blocks, slices_of
from sparge._attention.args import OPTIONS
from sparge._attention.kv import KvLayout
from sparge._attention.problem import Problem
from sparge._core.checks import DenseRanges
from sparge._core.shapes import Strides
from sparge._masks.tables import MaskLayout, element_strides
from sparge._runtime.jit.source import constant
from sparge._runtime.params import set_divisor
from sparge._runtime.sending import value_fields

SPAN = constant("SPAN")
POOL_THREADS = constant("ROW_LANES") * constant("PARTIAL_SUMS")
TOKEN_MASK_FIELDS = "blocks", "extents", "bits", "key_ranges", "bias.data", "row_offsets", "stored"
MASK_FIELDS = (
    *(f"geometry.token_mask.{name}" for name in TOKEN_MASK_FIELDS),
    "geometry.pages.table",
    *(*value_fields("geometry.q_offset"), "geometry.sequences", "geometry.key_bits"),
)
# Of the kernels that change the precision of Q, K and V
SOURCE_FIELDS = (
    *(f"sources.{i}.data" for i in range(3)),
    *MASK_FIELDS,
    *value_fields(*(f"scales.{i}" for i in range(3))),
)
LIST_FIELDS = tuple(
    f"key_lists.{x}" for x in ("lists", "keys", "log_weights", "residuals", "is_idle")
)
SLAB_FIELDS = ("geometry.first_q_block", *LIST_FIELDS)


def means_pitch(nk: int) -> int:
    """The log weights of a Q block's block means are padded to whole tiles of any main loop."""
    return count_blocks(nk, 128) * 128


def padded_dim(dim: int) -> int:
    """Kernels are compiled for multiples of 64, and treat the extra columns as zeros."""
    return -(-dim // 64) * 64


def set_geometry(geometry: Any, problem: Problem, blkq: int, blkk: int) -> None:
    for name in ("is_causal", "batch", "q_heads", "kv_heads", "sq", "sk"):
        setattr(geometry, name, getattr(problem, name))
    geometry.blkq, geometry.blkk = blkq, blkk
    geometry.nq, geometry.nk = problem.map_shape(blkq, blkk)[2:]
    geometry.q_blocks = problem.batch * problem.q_heads * geometry.nq
    left, right = problem.window
    geometry.has_diagonal = problem.is_causal or right is not None
    geometry.window_left = math.inf if left is None else left
    geometry.window_right = 0 if problem.is_causal else right or 0
    geometry.is_varlen = problem.total_q is not None
    geometry.keys_are_ordered = keys_are_ordered(problem)
    set_pages(geometry.pages, problem.kv)
    if problem.token_mask:
        _set_token_mask(geometry.token_mask, problem.token_mask, problem.sq)


def set_pages(pages: Any, kv: KvLayout) -> None:
    pages.count, pages.table_stride = kv.batch, kv.table_entries
    set_divisor(pages.size, kv.tokens)


def _set_token_mask(mask: Any, layout: MaskLayout, sq: int) -> None:
    rows = layout.batch, layout.heads, count_blocks(sq, token_mask.BLKQ)
    mask.batch_stride, mask.head_stride, _ = element_strides(rows)
    mask.range_stride = sq * (layout.range_batch > 1)
    if layout.bias_shape:
        mask.bias.strides[:] = element_strides(layout.bias_shape)
        mask.bias.row_strides[:] = element_strides(layout.bias_shape[:3])


def keys_are_ordered(problem: Problem) -> bool:
    """Whether each head orders its keys in its own way, and so has key bits of its own."""
    return problem.kv.has_means and problem.has_lengths and not problem.is_positional


def set_strides(tensor: Any, strides: Strides, in_word: int = 1) -> None:
    """Kernels count strides in 16-bit words."""
    batch, head, token, is_varlen, start = strides
    steps = batch, head, token, (token if start is None else start) * is_varlen
    tensor.batch_stride, tensor.head_stride, tensor.token_stride, tensor.start_stride = (
        x // in_word for x in steps
    )


def set_source(tensor: Any, problem: Problem, side: int) -> None:
    """For q, k or v."""
    is_fp8 = problem.is_fp8 or (side > 0 and problem.kv.fp8_dtype)
    set_strides(tensor, problem.strides[side], 2 if is_fp8 else 1)


def set_output(params: Any, problem: Problem) -> None:
    set_strides(params.out, problem.output_strides)
    params.v_dim = problem.v_dim


def set_lse_strides(params: Any, problem: Problem) -> None:
    params.lse_head_stride = (
        problem.total_q * problem.packed_heads if problem.total_q else problem.sq
    )
    params.lse_batch_stride = 0 if problem.total_q else problem.q_heads * problem.sq


def set_map_strides(params: Any, map_batch: int, map_heads: int, rows: int) -> None:
    params.map_head_stride = rows if map_heads > 1 else 0
    params.map_batch_stride = map_heads * rows if map_batch > 1 else 0


def set_options(params: Any, problem: Problem) -> None:
    """Those that are the same in each call."""
    params.scale = problem.scale
    for name, value in problem.options.items():
        if OPTIONS[name].is_param and not OPTIONS[name].per:
            setattr(params, name, value)
    for table, shape in zip(params.tables, problem.table_shapes, strict=False):
        table.sizes[: len(shape)] = shape


def set_ranges(sides: Iterable[Any], dense_ranges: DenseRanges, problem: Problem) -> None:
    """For the `Ranges` of the queries and of the keys: clipped to the tokens, and made disjoint."""
    for ranges, side, tokens in zip(sides, SIDES, (problem.sq, problem.sk), strict=True):
        covered = 0
        for start, stop, _ in sorted(x.indices(tokens) for x in slices_of(dense_ranges, side)):
            if (start := max(start, covered)) < stop:
                ranges.starts[ranges.count], ranges.stops[ranges.count] = start, stop
                ranges.count += 1
                covered = stop
