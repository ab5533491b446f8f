"""The host back end: `host_ref`, for any kind and layout of array."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import host_ref
from host_ref.budget.blocks import BLKK, BLKQ
from sparge.arrays import Array, Place, from_numpy, is_tensor, to_numpy
from sparge.memory import require_host_memory
from sparge.options import Series
from sparge.order import TokenOrder
from sparge.problem import MAX_TOKENS, Blocks, MapArrays, Problem, as_bhsd
from sparge.selectors import BudgetRequest, BudgetResults, MeanSim


def blockmap(
    problem: Problem, operands: Sequence[Array], rule: MeanSim, q_offset: Series
) -> MapArrays:
    _require_memory(problem, rule)
    q, k = (as_bhsd(to_numpy(x), problem.layout) for x in operands[:2])
    block_map = host_ref.blockmap(
        q,
        k,
        simthreshd1=_on_host(rule.simthreshd1),
        cdfthreshd=_on_host(rule.cdfthreshd),
        topk=_on_host(rule.topk),
        blkq=rule.blkq,
        blkk=rule.blkk,
        is_causal=problem.is_causal,
        q_offset=host_offsets(q_offset),
        attention_sink=rule.attention_sink,
        smooth_k=rule.smooth_k,
        dense_ranges=rule.dense_ranges,
        scale=problem.scale,
    )
    return from_numpy(block_map, problem.place), *encode_lut(block_map, problem.place)


def encode_lut(block_map: Array, place: Place) -> tuple[Array, Array]:
    lut, counts = host_ref.encode_lut(to_numpy(block_map))
    return from_numpy(lut, place), from_numpy(counts, place)


def attention(
    problem: Problem,
    operands: Sequence[Array],
    blocks: Blocks | MeanSim | None,
    q_offset: Series,
    want_lse: bool,
    want_blocks: bool,
) -> tuple[Array, Array | None, Blocks | None]:
    _require_memory(problem, None)
    if isinstance(blocks, MeanSim):
        blocks = Blocks(*blockmap(problem, operands, blocks, q_offset), blocks.blkq, blocks.blkk)
    kept: dict[str, Any] = {}
    if blocks is not None:
        kept = {
            "lut": to_numpy(blocks.lut),
            "valid_block_num": to_numpy(blocks.valid_block_num),
            "blkq": blocks.blkq,
            "blkk": blocks.blkk,
        }
    q, k, v = (as_bhsd(to_numpy(x), problem.layout) for x in operands)
    out, lse = host_ref.attention(
        q,
        k,
        v,
        **kept,
        is_causal=problem.is_causal,
        q_offset=host_offsets(q_offset),
        scale=problem.scale,
    )
    return *_deliver(problem, out, lse if want_lse else None), blocks


def budget_attention(
    problem: Problem,
    operands: Sequence[Array],
    request: BudgetRequest,
    q_offset: Series,
    want_lse: bool,
    want_blocks: bool,
) -> BudgetResults:
    _require_memory(problem, None)
    entries = math.prod(problem.map_shape(BLKQ, BLKK))
    require_host_memory(entries + 16 * entries // problem.batch + 4096 * problem.sk, "The ranking")
    q, k, v = (as_bhsd(to_numpy(x), problem.layout) for x in operands)
    order = request.order
    if request.finds_order(problem.is_causal):
        found = host_ref.budget.order_tokens(q, k, request.dense_ranges)
        order = TokenOrder(*(from_numpy(x, problem.place) for x in found))
    goal: Any = request.goal if request.block_map is None else to_numpy(request.block_map)
    out, lse, block_map = host_ref.budget.attention(
        q,
        k,
        v,
        (to_numpy(order.q), to_numpy(order.k)) if order else None,
        **{request.aim: goal},
        dense_ranges=request.dense_ranges,
        is_causal=problem.is_causal,
        q_offset=host_offsets(q_offset),
        scale=problem.scale,
    )
    results = _deliver(problem, out, lse if want_lse else None)
    return *results, from_numpy(block_map, problem.place), order


def _deliver(problem: Problem, out: NDArray, lse: NDArray | None) -> tuple[Array, Array | None]:
    out = np.ascontiguousarray(as_bhsd(out, problem.layout))
    return from_numpy(out, problem.place), None if lse is None else from_numpy(lse, problem.place)


def host_offsets(q_offset: Series) -> NDArray:
    """Offsets beyond any length all mean the same, so they are cut to a size that cannot wrap."""
    return np.clip(_on_host(q_offset), -MAX_TOKENS, MAX_TOKENS).astype(np.int64)


def _on_host(series: Series) -> NDArray:
    return np.asarray(to_numpy(series) if is_tensor(series) else series, np.float64)


def _require_memory(problem: Problem, rule: MeanSim | None) -> None:
    """Counts the results, and the float32 work on one head."""
    width = max(problem.dim, problem.v_dim, 64)
    if rule:
        entries = math.prod(problem.map_shape(rule.blkq, rule.blkk))
        size = 5 * entries + 16 * max(problem.sq, problem.sk) * width
    else:
        copies = 1 if problem.layout == "BHSD" else 2
        element = 4 if problem.dtype == "float32" else 2
        size = copies * element * math.prod(problem.out_shape) + 16 * problem.sk * width
    require_host_memory(size, "The block map" if rule else "Attention")
