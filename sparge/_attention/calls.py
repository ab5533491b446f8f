"""The operations when they run at once: check the arguments, then hand over to a back end.

`sparge._attention.torch_ops` has the same functions for torch to trace.
"""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from host_ref.budget.blocks import BLKK, BLKQ
from sparge._attention import gpu, host
from sparge._attention.args import BudgetRequest, BudgetResults, Options
from sparge._attention.problem import Blocks, MapArrays, Problem, check_place, describe
from sparge._attention.variants import with_variant
from sparge._core.arrays import (
    Array,
    describe_place,
    dtype_name,
    native_backend,
    place_of,
    to_numpy,
)
from sparge._core.checks import DenseRanges, as_block_size, check_count
from sparge._core.errors import SlowPathWarning
from sparge._masks.spec import Masks, with_masks
from sparge._select.order import TokenOrder
from sparge._select.selectors import THRESHOLDS, MeanSim

# Beyond these, the rows and blocks that lie outside every packed sequence cost real time.
MOST_PADDED_ROWS, MOST_PADDED_BLOCKS = 2**16, 2**26


def blockmap(operands: Sequence[Array], rule: MeanSim, options: Options) -> MapArrays:
    problem = _describe(operands, rule, options)
    backend = host if problem.backend == "host" else gpu
    return backend.blockmap(problem, operands, rule, options)


def encode_lut(block_map: Array) -> tuple[Array, Array]:
    place = place_of("mask", block_map)
    return (host if native_backend(place) == "host" else gpu).encode_lut(block_map, place)


def attention(
    operands: Sequence[Array],
    blocks: Blocks | MeanSim | None,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> tuple[Array, Array | None, Blocks | None]:
    """The output, the LSE and the blocks that were used. What is not wanted may be None."""
    problem = _describe(operands, blocks, options)
    backend = host if problem.backend == "host" else gpu
    return backend.attention(problem, operands, blocks, options, want_lse, want_blocks)


def budget_attention(
    operands: Sequence[Array],
    request: BudgetRequest,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> BudgetResults:
    problem = _describe(operands, request, options)
    if request.order is not None:
        _check_order_fits(request.order, problem, options)
    if request.block_map is not None:
        _check_reused(
            "The selection", "blocks", request.block_map, problem.map_shape(BLKQ, BLKK), problem
        )
    backend = host if problem.backend == "host" else gpu
    return backend.budget_attention(problem, operands, request, options, want_lse, want_blocks)


def _describe(
    operands: Sequence[Array], blocks: Blocks | MeanSim | BudgetRequest | None, options: Options
) -> Problem:
    layout, is_causal, q_offset, scale, backend, masks, variant = options
    problem = describe(operands, layout, is_causal, scale, backend)
    if masks is not None:
        problem = with_masks(problem, masks)
        if problem.packed:
            _check_packed(problem, masks, blocks)
    if variant is not None:
        problem = with_variant(problem, variant)
        _check_tables(variant.tables, problem)
    if type(q_offset) is not int:
        check_count("q_offset", q_offset, problem.batch, "sequences", problem.place)
    if isinstance(blocks, MeanSim):
        for name in THRESHOLDS:
            series = getattr(blocks, name)
            if series is not None and type(series) is not float:
                check_count(name, series, problem.q_heads, "query heads", problem.place)
    elif isinstance(blocks, Blocks):
        _check_map_fits(blocks, problem)
    return problem


def _check_map_fits(blocks: Blocks, problem: Problem) -> None:
    lut, counts = blocks.lut, blocks.valid_block_num
    _check_map_arrays(
        problem,
        blocks.blkq,
        blocks.blkk,
        (lut.shape, lut.dtype, place_of("lut", lut)),
        (counts.shape, counts.dtype, place_of("valid_block_num", counts)),
    )


@lru_cache(maxsize=256)
def _check_map_arrays(problem: Problem, blkq: int, blkk: int, *arrays: tuple[Any, ...]) -> None:
    as_block_size("blkq", blkq)
    as_block_size("blkk", blkk)
    for _, dtype, place in arrays:
        check_place("The block map", "blocks", place, problem)
        if dtype_name(dtype) != "int32":
            raise TypeError(f"A block map's LUT and counts must be int32, not {dtype_name(dtype)}.")
    shape, counts_shape = (tuple(shape) for shape, _, _ in arrays)
    batch, heads, nq, nk = needed = problem.map_shape(blkq, blkk)
    if shape[2:] != (nq, nk) or shape[0] not in (1, batch) or shape[1] not in (1, heads):
        raise ValueError(
            f"The block map has shape {list(shape)}, but {problem.sq} queries and {problem.sk} "
            f"keys in blocks of {blkq} x {blkk} need {list(needed)}, where the batch "
            "and the heads may be 1. Check the map's blkq and blkk, and the layout."
            + (" Those lengths are max_seqlen_q and max_seqlen_k." if problem.packed else "")
        )
    if counts_shape != shape[:3]:
        raise ValueError(
            f"valid_block_num has shape {list(counts_shape)}, but the LUT needs {list(shape[:3])}."
        )


def _check_order_fits(order: TokenOrder, problem: Problem, options: Options) -> None:
    if problem.keeps_order:
        mask = "a causal mask" if problem.is_causal else "a window"
        raise ValueError(f"Under {mask} tokens keep their order. Leave the order out.")
    masks = options.masks or Masks()
    sides = zip("qk", (order.q, order.k), (masks.cu_seqlens_q, masks.cu_seqlens_k), strict=True)
    for (name, x, starts), shape in zip(sides, problem.order_shapes, strict=True):
        _check_reused(f"The order of {name}", "order", x, shape, problem)
        # On a GPU this would wait. There a damaged order reads nothing outside the tensors.
        if native_backend(problem.place) != "host":
            continue
        lengths = [shape[2]] * shape[0] if starts is None else np.diff(starts)
        for rows, length in zip(to_numpy(x), lengths, strict=True):
            if (np.sort(rows[:, :length]) != np.arange(length)).any():
                raise ValueError(
                    f"The order of {name} must list each token from 0 to {length - 1} once in each "
                    "head, but does not."
                )


def _check_reused(what: str, name: str, x: Array, shape: tuple[int, ...], problem: Problem) -> None:
    check_place(what, name, place_of(what, x), problem)
    if tuple(x.shape) != shape:
        raise ValueError(
            f"{what} has shape {list(x.shape)}, but these tensors need {list(shape)}. "
            "Take it from a call with the same batch, heads and lengths."
        )


def _check_tables(tables: Sequence[Array], problem: Problem) -> None:
    """Kernels on GPU tensors read them where they lie. Every other path copies them."""
    if "host" in (problem.backend, native_backend(problem.place)):
        return
    for table in tables:
        if (place := place_of("A table", table)) != problem.place:
            raise ValueError(
                f"score_mod looks up {describe_place(place)}, but q is "
                f"{describe_place(problem.place)}. Make it a tensor there before it is traced."
            )


def _check_packed(problem: Problem, masks: Masks, blocks: Any) -> None:
    selects = isinstance(blocks, (MeanSim, BudgetRequest))
    ranges: DenseRanges = tuple(blocks.dense_ranges) if selects else ()
    if getattr(blocks, "as_spargeattn", False):
        raise ValueError(
            "as_spargeattn is set, but SpargeAttn has no rule for packed sequences. Leave it out, "
            "or pass a padded batch."
        )
    if any(min(start, stop or 0) < 0 for start, stop in ranges):
        raise ValueError(
            "dense_ranges has a negative bound, but with cu_seqlens each range must count from the "
            "start of a sequence. Put the dense tokens first, or pass a padded batch."
        )
    shape = problem.map_shape(getattr(blocks, "blkq", BLKQ), getattr(blocks, "blkk", BLKK))
    many_rows = masks.max_seqlen_q is None and math.prod(shape[:3]) > MOST_PADDED_ROWS
    unbounded = masks.max_seqlen_q is None or masks.max_seqlen_k is None
    if many_rows or (unbounded and selects and math.prod(shape) > MOST_PADDED_BLOCKS):
        warnings.warn(
            f"cu_seqlens is on the GPU and is not read, so each of {problem.batch} sequences is "
            "planned as if it could hold all the tokens. Pass max_seqlen_q and max_seqlen_k.",
            SlowPathWarning,
            stacklevel=1,
        )
