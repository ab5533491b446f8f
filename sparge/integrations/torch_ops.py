"""The functions of `sparge.calls` as torch custom ops, for torch.compile and autograd to see.

An op takes no None inside a list and no union, so a series crosses as a list of numbers, with
None as NaN, beside an optional tensor.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.geometry import count_blocks
from sparge import calls
from sparge.calls import Options
from sparge.options import DenseRanges, Series, as_q_offset, as_real, check_choice
from sparge.order import TokenOrder
from sparge.problem import BACKENDS, LAYOUTS, MAX_TOKENS, Blocks, MapArrays, to_bhsd
from sparge.selectors import BudgetRequest, BudgetResults, MeanSim

_OPTIONS = (
    "str layout, bool is_causal, SymInt[] q_offset, Tensor? q_offsets, float? scale, str backend"
)
_RULE = (
    "float[] simthreshd1, Tensor? simthreshd1s, float[] cdfthreshd, Tensor? cdfthreshds, "
    "float[] topk, Tensor? topks, int blkq, int blkk, bool attention_sink, bool smooth_k, "
    "int[] dense_ranges"
)


def blockmap(operands: Sequence[Tensor], rule: MeanSim, options: Options) -> MapArrays:
    return _blockmap(
        *operands[:2],
        *_split(rule.simthreshd1),
        *_split(rule.cdfthreshd),
        *_split(rule.topk),
        rule.blkq,
        rule.blkk,
        rule.attention_sink,
        rule.smooth_k,
        _split_ranges(rule.dense_ranges),
        *_flatten(options),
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
        lut, counts = torch.as_tensor(blocks.lut), torch.as_tensor(blocks.valid_block_num)
        kept = lut, counts, blocks.blkq, blocks.blkk
    out, lse = _attention(*operands, *kept, *_flatten(options))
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
        *(None if x is None else torch.as_tensor(x) for x in given),
        request.aim,
        request.goal,
        _split_ranges(request.dense_ranges),
        *_flatten(options),
    )
    if request.finds_order(options.is_causal):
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


def _split(series: Series) -> tuple[list[Any], Tensor | None]:
    if isinstance(series, Tensor):
        return [], series
    values = series if isinstance(series, tuple) else (series,)
    return [math.nan if value is None else value for value in values], None


def _join(values: list[Any], tensor: Tensor | None) -> Series:
    return [None if math.isnan(value) else value for value in values] if tensor is None else tensor


def _flatten(options: Options) -> tuple[Any, ...]:
    check_choice("layout", options.layout, LAYOUTS)
    check_choice("backend", options.backend, BACKENDS)
    scale = None if options.scale is None else as_real("scale", options.scale)
    return options.layout, options.is_causal, *_split(options.q_offset), scale, options.backend


def _unflatten(*flat: Any) -> Options:
    layout, is_causal, q_offset, q_offsets, scale, backend = flat
    return Options(
        layout, is_causal, as_q_offset(_join(q_offset, q_offsets), is_causal), scale, backend
    )


@torch.library.custom_op(
    "sparge::blockmap",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, {_RULE}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
def _blockmap(q: Tensor, k: Tensor, *flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    blkq, blkk, attention_sink, smooth_k, dense_ranges = flat[6:11]
    rule = MeanSim(
        simthreshd1=_join(*flat[0:2]),
        cdfthreshd=_join(*flat[2:4]),
        topk=_join(*flat[4:6]),
        blkq=blkq,
        blkk=blkk,
        attention_sink=attention_sink,
        smooth_k=smooth_k,
        dense_ranges=_join_ranges(dense_ranges),
    )
    return calls.blockmap((q, k), rule, _unflatten(*flat[11:]))


@_blockmap.register_fake
def _blockmap_shapes(q: Tensor, k: Tensor, *flat: Any) -> tuple[Tensor, Tensor, Tensor]:
    blkq, blkk, _, _, _, layout = flat[6:12]
    block_map = _empty_map(q, k, blkq, blkk, layout)
    return block_map, *_lut_shapes(block_map)


def _empty_map(q: Tensor, k: Tensor, blkq: int, blkk: int, layout: str) -> Tensor:
    (batch, heads, sq, _), (_, _, sk, _) = to_bhsd(q.shape, layout), to_bhsd(k.shape, layout)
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
    f"int blkk, {_OPTIONS}) -> (Tensor, Tensor)",
)
def _attention(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor | None]:
    blocks = None if flat[0] is None else Blocks(None, *flat[:4])
    return calls.attention((q, k, v), blocks, _unflatten(*flat[4:]), True, False)[:2]


@_attention.register_fake
def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    return _empty_results(q, v, layout=flat[4])


def _empty_results(q: Tensor, v: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    lse = q.new_empty(to_bhsd(q.shape, layout)[:3], dtype=torch.float32)
    return q.new_empty((*q.shape[:3], v.shape[3])), lse


# An op may not return its inputs, so the order that comes back is empty unless it was found here.
@torch.library.custom_op(
    "sparge::budget_attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? q_order, Tensor? k_order, Tensor? block_map, "
    f"str aim, float goal, int[] dense_ranges, {_OPTIONS}) -> ({', '.join(['Tensor'] * 5)})",
)
def _budget_attention(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Any, ...]:
    request = _unflatten_request(*flat[:6])
    *results, order = calls.budget_attention((q, k, v), request, _unflatten(*flat[6:]), True, True)
    if order is None or order is request.order:
        return *results, *(q.new_empty(0, dtype=torch.int32) for _ in "qk")
    return *results, order.q, order.k


@_budget_attention.register_fake
def _budget_shapes(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, ...]:
    layout, is_causal = flat[6:8]
    finds_order = _unflatten_request(*flat[:6]).finds_order(is_causal)
    shapes = [to_bhsd(x.shape, layout)[:3] if finds_order else 0 for x in (q, k)]
    order = [q.new_empty(shape, dtype=torch.int32) for shape in shapes]
    return *_empty_results(q, v, layout), _empty_map(q, k, BLKQ, BLKK, layout), *order


# Being an op, this raises when a backward pass runs, and not when torch.compile traces one.
@torch.library.custom_op("sparge::no_backward", mutates_args=())
def _no_backward(grad: Tensor, shape: list[int]) -> Tensor:
    raise RuntimeError(
        "sparge.attention has no backward pass. Detach its inputs, or train with "
        "torch.nn.functional.scaled_dot_product_attention."
    )


_no_backward.register_fake(lambda grad, shape: grad.new_empty(shape))


def _remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shapes = [x.shape for x in inputs[:3]]


def _backward(ctx: Any, grad: Tensor, *other_grads: Tensor) -> tuple[Tensor | None, ...]:
    others = [None] * (len(ctx.needs_input_grad) - 3)
    return *(_no_backward(grad, shape) for shape in ctx.shapes), *others


_attention.register_autograd(_backward, setup_context=_remember_shapes)
_budget_attention.register_autograd(_backward, setup_context=_remember_shapes)
