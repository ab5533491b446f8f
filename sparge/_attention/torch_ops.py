"""The functions of `calls` as torch custom ops, for torch.compile and autograd to see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.geometry import count_blocks
from sparge._attention import calls
from sparge._attention.args import BudgetRequest, BudgetResults, Options, keeps_order
from sparge._attention.problem import Blocks, MapArrays
from sparge._attention.torch_options import (
    OPTIONS,
    REQUEST,
    RULE,
    as_tensor,
    checked_options,
    flatten_options,
    flatten_request,
    flatten_rule,
    read_options,
    read_request,
    read_rule,
)
from sparge._core.arrays import dtype_name
from sparge._core.checks import count_values
from sparge._core.dtypes import output_dtype
from sparge._core.shapes import to_bhsd
from sparge._core.torch_autograd import refuse_backward
from sparge._core.torch_ops import Flat, define_op
from sparge._masks.spec import longest
from sparge._select.order import TokenOrder
from sparge._select.selectors import MeanSim


def blockmap(operands: Sequence[Tensor], rule: MeanSim, options: Options) -> MapArrays:
    q, k = operands[:2]
    return _blockmap(q, k, **flatten_rule(rule), **flatten_options(options, q, k))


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
    out, lse = _attention(*operands, *kept, **flatten_options(options, *operands[:2]))
    return out, lse if want_lse else None, blocks


def budget_attention(
    operands: Sequence[Tensor],
    request: BudgetRequest,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> BudgetResults:
    out, lse, block_map, *found = _budget_attention(
        *operands, **flatten_request(request), **flatten_options(options, *operands[:2])
    )
    order = TokenOrder(*found) if _finds_order(request, options) else request.order
    return out, lse if want_lse else None, block_map, order


def _finds_order(request: BudgetRequest, options: Options) -> bool:
    return request.finds_order(keeps_order(options.is_causal, options.masks))


def _run_blockmap(flat: Flat) -> MapArrays:
    return calls.blockmap((flat["q"], flat["k"]), read_rule(flat), checked_options(flat))


def _run_encode_lut(flat: Flat) -> tuple[Tensor, Tensor]:
    return calls.encode_lut(flat["block_map"])


def _run_attention(flat: Flat) -> tuple[Tensor, Tensor | None]:
    operands, blocks = (flat["q"], flat["k"], flat["v"]), None
    if flat["lut"] is not None:
        blocks = Blocks(None, flat["lut"], flat["valid_block_num"], flat["blkq"], flat["blkk"])
    return calls.attention(operands, blocks, checked_options(flat), True, False)[:2]


def _run_budget(flat: Flat) -> tuple[Any, ...]:
    """An op may not return its inputs, so the order is empty unless it was found here."""
    operands, request = (flat["q"], flat["k"], flat["v"]), read_request(flat)
    *results, order = calls.budget_attention(operands, request, checked_options(flat), True, True)
    if order is None or order is request.order:
        return *results, *(flat["q"].new_empty(0, dtype=torch.int32) for _ in "qk")
    return *results, order.q, order.k


def _fake_blockmap(flat: Flat) -> MapArrays:
    block_map = _empty_map(flat, flat["blkq"], flat["blkk"])
    return block_map, *_fake_encode_lut({"block_map": block_map})


def _fake_encode_lut(flat: Flat) -> tuple[Tensor, Tensor]:
    lut = flat["block_map"].new_empty(flat["block_map"].shape, dtype=torch.int32)
    return lut, lut.new_empty(lut.shape[:-1])


def _fake_attention(flat: Flat) -> tuple[Tensor, Tensor]:
    q = flat["q"]
    lse = q.new_empty(to_bhsd(q.shape, flat["layout"])[:3], dtype=torch.float32)
    dtype = getattr(torch, flat["out_dtype"] or output_dtype(dtype_name(q.dtype)))
    return q.new_empty((*q.shape[:3], flat["v"].shape[3]), dtype=dtype), lse


def _fake_budget(flat: Flat) -> tuple[Tensor, ...]:
    finds = _finds_order(read_request(flat), read_options(flat))
    order = [flat["q"].new_empty(x if finds else 0, dtype=torch.int32) for x in _order_shapes(flat)]
    return *_fake_attention(flat), _empty_map(flat, BLKQ, BLKK), *order


def _order_shapes(flat: Flat) -> list[tuple[int, ...]]:
    q_shape, k_shape = (to_bhsd(flat[name].shape, flat["layout"])[:3] for name in "qk")
    if (masks := read_options(flat).masks) is None or masks.cu_seqlens_q is None:
        return [q_shape, k_shape]
    batch = count_values(masks.cu_seqlens_q) - 1
    sides = (q_shape, masks.max_seqlen_q), (k_shape, masks.max_seqlen_k)
    return [(batch, heads, longest(most, tokens)) for (_, heads, tokens), most in sides]


def _empty_map(flat: Flat, blkq: int, blkk: int) -> Tensor:
    (batch, heads, sq), (_, _, sk) = _order_shapes(flat)
    shape = batch, heads, count_blocks(sq, blkq), count_blocks(sk, blkk)
    return flat["q"].new_empty(shape, dtype=torch.uint8)


_QK, _QKV = "Tensor q, Tensor k", "Tensor q, Tensor k, Tensor v"
_MAP = "Tensor? lut, Tensor? valid_block_num, int blkq, int blkk"
_blockmap = define_op("blockmap", f"{_QK}, {RULE}, {OPTIONS}", 3, _run_blockmap, _fake_blockmap)
_encode_lut = define_op("encode_lut", "Tensor block_map", 2, _run_encode_lut, _fake_encode_lut)
_attention = define_op(
    "attention", f"{_QKV}, {_MAP}, {OPTIONS}", 2, _run_attention, _fake_attention
)
_budget_attention = define_op(
    "budget_attention", f"{_QKV}, {REQUEST}, {OPTIONS}", 5, _run_budget, _fake_budget
)
for _op in (_attention, _budget_attention):
    refuse_backward(_op, "sparge.attention", "torch.nn.functional.scaled_dot_product_attention")
