"""The functions of `calls` as torch custom ops, for torch.compile and autograd to see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.geometry import count_blocks
from sparge._arguments.masks import longest
from sparge._arguments.order import TokenOrder
from sparge._arguments.problem import MAX_TOKENS, Blocks, MapArrays, output_dtype
from sparge._arguments.request import Options, keeps_order
from sparge._arguments.selectors import THRESHOLDS, BudgetRequest, BudgetResults, MeanSim, mean_sim
from sparge._attention import calls
from sparge._attention.torch_options import (
    OPTIONS_SCHEMA,
    as_tensor,
    checked,
    flatten,
    join,
    series_schema,
    split,
    unflatten,
)
from sparge._base.arrays import dtype_name
from sparge._base.options import DenseRanges, series_length
from sparge._base.shapes import to_bhsd
from sparge._base.torch_autograd import refuse_backward

_RULE = (
    f"{series_schema('float', *THRESHOLDS)}, int blkq, int blkk, bool attention_sink, "
    "bool smooth_k, bool as_spargeattn, int[] dense_ranges"
)


def blockmap(operands: Sequence[Tensor], rule: MeanSim, options: Options) -> MapArrays:
    q, k = operands[:2]
    return _blockmap(
        q,
        k,
        *split(rule.simthreshd1, rule.cdfthreshd, rule.topk),
        rule.blkq,
        rule.blkk,
        rule.attention_sink,
        rule.smooth_k,
        rule.as_spargeattn,
        _split_ranges(rule.dense_ranges),
        *flatten(options, q, k),
    )


def encode_lut(block_map: Tensor) -> tuple[Tensor, Tensor]:
    return _encode_lut(block_map)


def attention(
    operands: Sequence[Tensor],
    blocks: Blocks | MeanSim | None,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> tuple[Tensor, Tensor | None, Blocks | None]:
    if isinstance(blocks, MeanSim):
        blocks = Blocks(*blockmap(operands, blocks, options), blocks.blkq, blocks.blkk)
    kept: tuple[Any, ...] = (None, None, 0, 0)
    if blocks is not None:
        kept = as_tensor(blocks.lut), as_tensor(blocks.valid_block_num), blocks.blkq, blocks.blkk
    out, lse = _attention(*operands, *kept, *flatten(options, *operands[:2]))
    return out, lse if want_lse else None, blocks


def budget_attention(
    operands: Sequence[Tensor],
    request: BudgetRequest,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> BudgetResults:
    order = request.order
    given = (*((order.q, order.k) if order else (None, None)), request.block_map)
    out, lse, block_map, *found = _budget_attention(
        *operands,
        *[as_tensor(x) for x in given],
        request.aim,
        request.goal,
        _split_ranges(request.dense_ranges),
        *flatten(options, *operands[:2]),
    )
    if request.finds_order(keeps_order(options.is_causal, options.masks)):
        order = TokenOrder(*found)
    return out, lse if want_lse else None, block_map, order


def _split_ranges(ranges: Sequence[Any]) -> list[int]:
    bounds = [MAX_TOKENS if x is None else x for pair in ranges for x in pair]
    return [max(-MAX_TOKENS, min(x, MAX_TOKENS)) for x in bounds]


def _join_ranges(bounds: list[int]) -> DenseRanges:
    return tuple(zip(bounds[::2], bounds[1::2], strict=True))


def _unflatten_request(*flat: Any) -> BudgetRequest:
    q_order, k_order, block_map, aim, goal, dense_ranges = flat
    order = None if q_order is None else TokenOrder(q_order, k_order)
    return BudgetRequest(aim, goal, _join_ranges(dense_ranges), order, block_map)


@torch.library.custom_op(
    "sparge::blockmap",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, {_RULE}, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def _blockmap(q: Tensor, k: Tensor, *flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    rule = mean_sim(*join(iter(flat), 3), *flat[6:11], _join_ranges(flat[11]))
    return calls.blockmap((q, k), rule, checked(flat[12:]))


@_blockmap.register_fake
def _blockmap_shapes(q: Tensor, k: Tensor, *flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    block_map = _empty_map(q, k, flat[6], flat[7], unflatten(flat[12:]))
    return block_map, *_lut_shapes(block_map)


def _order_shapes(q: Tensor, k: Tensor, options: Options) -> list[tuple[int, ...]]:
    q_shape, k_shape = (to_bhsd(x.shape, options.layout)[:3] for x in (q, k))
    if (masks := options.masks) is None or masks.cu_seqlens_q is None:
        return [q_shape, k_shape]
    batch = series_length(masks.cu_seqlens_q) - 1
    sides = (q_shape, masks.max_seqlen_q), (k_shape, masks.max_seqlen_k)
    return [(batch, heads, longest(most, tokens)) for (_, heads, tokens), most in sides]


def _empty_map(q: Tensor, k: Tensor, blkq: int, blkk: int, options: Options) -> Tensor:
    (batch, heads, sq), (_, _, sk) = _order_shapes(q, k, options)
    shape = batch, heads, count_blocks(sq, blkq), count_blocks(sk, blkk)
    return q.new_empty(shape, dtype=torch.uint8)


@torch.library.custom_op("sparge::encode_lut", mutates_args=())
def _encode_lut(block_map: Tensor) -> tuple[Tensor, Tensor]:
    return calls.encode_lut(block_map)


def _lut_shapes(block_map: Tensor) -> tuple[Tensor, Tensor]:
    lut = block_map.new_empty(block_map.shape, dtype=torch.int32)
    return lut, lut.new_empty(lut.shape[:-1])


_encode_lut.register_fake(_lut_shapes)


@torch.library.custom_op(
    "sparge::attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? lut, Tensor? valid_block_num, int blkq, "
    f"int blkk, {OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
)
def _attention(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor | None]:
    blocks = None if flat[0] is None else Blocks(None, *flat[:4])
    return calls.attention((q, k, v), blocks, checked(flat[4:]), True, False)[:2]


@_attention.register_fake
def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    return _empty_results(q, v, unflatten(flat[4:]))


def _empty_results(q: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    lse = q.new_empty(to_bhsd(q.shape, options.layout)[:3], dtype=torch.float32)
    given = None if options.variant is None else options.variant.out_dtype
    dtype = getattr(torch, given or output_dtype(dtype_name(q.dtype)))
    return q.new_empty((*q.shape[:3], v.shape[3]), dtype=dtype), lse


# An op may not return its inputs, so the order that comes back is empty unless it was found here.
@torch.library.custom_op(
    "sparge::budget_attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? q_order, Tensor? k_order, Tensor? block_map, "
    f"str aim, float goal, int[] dense_ranges, {OPTIONS_SCHEMA}) -> ({', '.join(['Tensor'] * 5)})",
)
def _budget_attention(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Any, ...]:
    request = _unflatten_request(*flat[:6])
    *results, order = calls.budget_attention((q, k, v), request, checked(flat[6:]), True, True)
    if order is None or order is request.order:
        return *results, *(q.new_empty(0, dtype=torch.int32) for _ in "qk")
    return *results, order.q, order.k


@_budget_attention.register_fake
def _budget_shapes(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, ...]:
    request, options = _unflatten_request(*flat[:6]), unflatten(flat[6:])
    finds = request.finds_order(keeps_order(options.is_causal, options.masks))
    order = [
        q.new_empty(x if finds else 0, dtype=torch.int32) for x in _order_shapes(q, k, options)
    ]
    return *_empty_results(q, v, options), _empty_map(q, k, BLKQ, BLKK, options), *order


for _op in (_attention, _budget_attention):
    refuse_backward(_op, "sparge.attention", "torch.nn.functional.scaled_dot_product_attention")
