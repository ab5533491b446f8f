"""The operations when they run at once: check the arguments, then hand over to a back end.

`sparge.integrations.torch_ops` has the same functions for torch to trace.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from host_ref.budget.blocks import BLKK, BLKQ
from sparge.arrays import (
    Array,
    Place,
    describe_place,
    dtype_name,
    native_backend,
    place_of,
    to_numpy,
)
from sparge.backends import gpu, host
from sparge.options import Series, as_block_size, check_series_fits
from sparge.order import TokenOrder
from sparge.problem import Blocks, MapArrays, Problem, describe
from sparge.selectors import THRESHOLDS, BudgetRequest, BudgetResults, MeanSim


class Options(NamedTuple):
    """What `blockmap` and `attention` both take."""

    layout: str
    is_causal: bool
    q_offset: Series
    scale: float | None
    backend: str


def blockmap(operands: Sequence[Array], rule: MeanSim, options: Options) -> MapArrays:
    problem = _describe(operands, rule, options)
    backend = host if problem.backend == "host" else gpu
    return backend.blockmap(problem, operands, rule, options.q_offset)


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
    return backend.attention(problem, operands, blocks, options.q_offset, want_lse, want_blocks)


def budget_attention(
    operands: Sequence[Array],
    request: BudgetRequest,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> BudgetResults:
    problem = _describe(operands, None, options)
    if request.order is not None:
        _check_order_fits(request.order, problem)
    if request.block_map is not None:
        _check_reused(
            "The selection", "blocks", request.block_map, problem.map_shape(BLKQ, BLKK), problem
        )
    backend = host if problem.backend == "host" else gpu
    return backend.budget_attention(
        problem, operands, request, options.q_offset, want_lse, want_blocks
    )


def _describe(
    operands: Sequence[Array], blocks: Blocks | MeanSim | None, options: Options
) -> Problem:
    layout, is_causal, q_offset, scale, backend = options
    problem = describe(operands, layout, is_causal, scale, backend)
    if type(q_offset) is not int:
        check_series_fits("q_offset", q_offset, problem.batch, "sequences", problem.place)
    if isinstance(blocks, MeanSim):
        for name in THRESHOLDS:
            series = getattr(blocks, name)
            if series is not None and type(series) is not float:
                check_series_fits(name, series, problem.q_heads, "query heads", problem.place)
    elif blocks is not None:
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
        _check_place("The block map", "blocks", place, problem)
        if dtype_name(dtype) != "int32":
            raise TypeError(f"A block map's LUT and counts must be int32, not {dtype_name(dtype)}.")
    shape, counts_shape = (tuple(shape) for shape, _, _ in arrays)
    batch, heads, nq, nk = needed = problem.map_shape(blkq, blkk)
    if shape[2:] != (nq, nk) or shape[0] not in (1, batch) or shape[1] not in (1, heads):
        raise ValueError(
            f"The block map has shape {list(shape)}, but {problem.sq} queries and {problem.sk} "
            f"keys in blocks of {blkq} x {blkk} need {list(needed)}, where the batch "
            "and the heads may be 1. Check the map's blkq and blkk, and the layout."
        )
    if counts_shape != shape[:3]:
        raise ValueError(
            f"valid_block_num has shape {list(counts_shape)}, but the LUT needs {list(shape[:3])}."
        )


def _check_order_fits(order: TokenOrder, problem: Problem) -> None:
    if problem.is_causal:
        raise ValueError("Under a causal mask tokens keep their order. Leave the order out.")
    for name, x, shape in zip("qk", (order.q, order.k), problem.order_shapes, strict=True):
        _check_reused(f"The order of {name}", "order", x, shape, problem)
        # On a GPU this would wait. There a damaged order reads nothing outside the tensors.
        if (
            native_backend(problem.place) == "host"
            and (np.sort(to_numpy(x)) != np.arange(shape[2])).any()
        ):
            raise ValueError(
                f"The order of {name} must list each token from 0 to {shape[2] - 1} once in each "
                "head, but does not."
            )


def _check_reused(what: str, name: str, x: Array, shape: tuple[int, ...], problem: Problem) -> None:
    _check_place(what, name, place_of(what, x), problem)
    if tuple(x.shape) != shape:
        raise ValueError(
            f"{what} has shape {list(x.shape)}, but these tensors need {list(shape)}. "
            "Take it from a call with the same batch, heads and lengths."
        )


def _check_place(what: str, name: str, place: Place, problem: Problem) -> None:
    """On the host, arrays may be of either kind."""
    if place != problem.place and {*map(native_backend, (place, problem.place))} != {"host"}:
        raise ValueError(
            f"{what} is {describe_place(place)}, but q is {describe_place(problem.place)}. "
            f"Move it there once with {name}.to(device)."
        )
