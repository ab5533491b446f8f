"""The selectors as torch custom ops, for torch.compile and autograd to see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from host_ref.geometry import KEYS, QUERIES, count_blocks
from sparge._attention import forward as attention_forward
from sparge._attention import torch_args
from sparge._attention import torch_ops as attention_ops
from sparge._attention.args import AttentionArgs
from sparge._attention.backward.torch_ops import SameBlocks
from sparge._attention.given import GivenMap
from sparge._attention.torch_args import ARGS_SCHEMA, fields_of, flatten_args, read_args, read_mask
from sparge._core.arrays import dtype_name
from sparge._core.checks import DenseRanges, count_values
from sparge._core.dtypes import FP8_DTYPES
from sparge._core.shapes import MAX_TOKENS, to_bhsd
from sparge._core.torch_ops import Flat, define_op, flatten_values, value_parameters
from sparge._masks.varlen import padded_length
from sparge._runtime.operands import Operand, asked_loop, choose_backend
from sparge._select import forward
from sparge._select.budget.selector import BudgetSelector
from sparge._select.chosen import Chosen, all_shapes, chosen_shapes
from sparge._select.granularity import Call, KeysOrBlocks
from sparge._select.meansim.rule import THRESHOLDS, MeanSimRule, as_rule
from sparge._select.meansim.selector import MeanSimSelector
from sparge._select.order import TokenOrder

_SETTINGS = ("blkq", "blkk", "attention_sink", "smooth_k", "as_spargeattn")
_RULE = (
    f"{value_parameters('float', *THRESHOLDS)}, int blkq, int blkk, bool attention_sink, "
    "bool smooth_k, bool as_spargeattn, int[] dense_ranges"
)
_ONLY: tuple[Any, ...] = (), (QUERIES,), (KEYS,)
_CHANCES = "scores", "value_scores", "draws"
_BUDGET = (
    "str aim, float goal, int[] dense_ranges, int dense_last_queries, str granularity, str stats, "
    + ", ".join(f"Tensor? {name}" for name in ("q_order", "k_order", "block_map", *_CHANCES))
)


def blockmap(operands: Sequence[Tensor], rule: MeanSimRule, args: AttentionArgs) -> Sequence[Any]:
    q, k = operands[:2]
    settings = {**flatten_values(**fields_of(rule, THRESHOLDS)), **fields_of(rule, _SETTINGS)}
    ranges = _flatten_ranges(rule.dense_ranges)
    return _blockmap(q, k, **settings, dense_ranges=ranges, **flatten_args(args, q, k))


def encode_lut(block_map: Tensor) -> Sequence[Tensor]:
    return _encode_lut(block_map)


def attention(
    operands: Sequence[Tensor], selector: Any, args: AttentionArgs, want_lse: bool, want_map: bool
) -> attention_forward.Results:
    if isinstance(selector, KeysOrBlocks):
        aim, goal, ranges, last_queries, order, given_map = selector.blocks
        arrays = [None, None, given_map] if order is None else [order.q, order.k, given_map]
        arrays += [selector.chances.get(name) for name in _CHANCES]
        stats = selector.stats if want_map else "none"
        fields = aim, goal, _flatten_ranges(ranges), last_queries, selector.granularity, stats
        tensors = [torch_args.as_tensor(x) for x in arrays]
        out, lse, *made = _budget(*operands, *fields, *tensors, **flatten_args(args, *operands[:2]))
        return out, lse if want_lse else None, [x if x.ndim > 1 else None for x in made]
    chosen: Sequence[Tensor] = ()
    if isinstance(selector, MeanSimSelector):
        chosen = blockmap(operands, selector.rule, args)
        selector = GivenMap(chosen[1], chosen[2], selector.rule.blkq, selector.rule.blkk)
    return *attention_ops.attention(operands, selector, args, want_lse, want_map)[:2], chosen


def _run_blockmap(flat: Flat) -> Sequence[Tensor]:
    thresholds = [torch_args.read_scalar_or_array(flat, name) for name in THRESHOLDS]
    rule = as_rule(*thresholds, *[flat[name] for name in _SETTINGS], _read_ranges(flat))
    return forward.blockmap((flat["q"], flat["k"]), rule, read_args(flat))


def _run_budget(flat: Flat) -> tuple[Any, ...]:
    """An op returns no None, so an empty tensor stands for each array that it did not make."""
    operands, selector = (flat["q"], flat["k"], flat["v"]), _read_budget(flat)
    want_map = selector.stats != "none" or not _takes_keys(flat)  # The backward pass needs it.
    out, lse, made = attention_forward.attention(
        operands, selector, read_args(flat), True, want_map
    )
    return (
        out,
        lse,
        *[out.new_empty(0, dtype=torch.uint8) if x is None else x for x in Chosen(*made)],
    )


def _fake_blockmap(flat: Flat) -> tuple[Tensor, ...]:
    block_map = _empty_map(flat, flat["blkq"], flat["blkk"])
    return block_map, *_fake_lut({"block_map": block_map})


def _fake_lut(flat: Flat) -> tuple[Tensor, Tensor]:
    lut = flat["block_map"].new_empty(flat["block_map"].shape, dtype=torch.int32)
    return lut, lut.new_empty(lut.shape[:-1])


def _takes_keys(flat: Flat) -> bool:
    q, args = flat["q"], read_args(flat)
    operand = Operand("q", q.shape, q.dtype, q.device, None, True)
    backend = choose_backend([operand], flat["backend"]), asked_loop(flat["backend"])
    kinds = args.mask.is_positional, dtype_name(q.dtype) in FP8_DTYPES, args.precision
    call = Call(_token_shapes(flat)[1][2], *kinds, args.given, q.device, *backend)
    return _read_budget(flat).takes_keys(call)


def _keep_selection(flat: Flat, chosen: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """The map and the orders, or for single keys None."""
    made = Chosen(*[x if x.ndim > 1 else None for x in chosen])
    if made.counts is not None:
        return None, None, None
    return made[:3] if made.q_order is not None else (made[0], flat["q_order"], flat["k_order"])


def _same_selection(flat: Flat) -> BudgetSelector:
    if flat["block_map"] is None:
        raise RuntimeError(
            "sparge.attention has no backward pass for single keys. To train, give Budget or "
            'Within granularity="block".'
        )
    return BudgetSelector("block_map", order=_read_order(flat), block_map=flat["block_map"])


def _fake_budget(flat: Flat) -> list[Tensor]:
    q, selector, tokens = flat["q"], _read_budget(flat), _token_shapes(flat)
    is_positional = read_mask(flat).is_positional
    finds_order = selector.blocks.finds_order(is_positional)
    if _takes_keys(flat):
        shapes = chosen_shapes(tokens, is_positional, flat["aim"], finds_order, selector.stats)
    else:
        shapes = dict(list(all_shapes(tokens).items())[: 3 if finds_order else 1])
    made = {name: q.new_empty(x, dtype=getattr(torch, kind)) for name, (x, kind) in shapes.items()}
    return [q.new_empty(0, dtype=torch.uint8) if x is None else x for x in Chosen(**made)]


def _token_shapes(flat: Flat) -> list[tuple[int, ...]]:
    """As in `Problem`, which cannot be made from symbolic shapes."""
    q_shape, k_shape = (to_bhsd(flat[name].shape, flat["layout"])[:3] for name in "qk")
    mask = read_mask(flat)
    batch = q_shape[0] if mask.cu_seqlens_q is None else count_values(mask.cu_seqlens_q) - 1
    sides = (q_shape, mask.max_seqlen_q), (k_shape, mask.max_seqlen_k)
    return [(batch, heads, padded_length(limit, tokens)) for (_, heads, tokens), limit in sides]


def _empty_map(flat: Flat, blkq: int, blkk: int) -> Tensor:
    (batch, heads, sq), (_, _, sk) = _token_shapes(flat)
    shape = batch, heads, count_blocks(sq, blkq), count_blocks(sk, blkk)
    return flat["q"].new_empty(shape, dtype=torch.uint8)


def _read_order(flat: Flat) -> TokenOrder | None:
    return None if flat["q_order"] is None else TokenOrder(flat["q_order"], flat["k_order"])


def _read_budget(flat: Flat) -> KeysOrBlocks:
    dense = _read_ranges(flat), flat["dense_last_queries"]
    blocks = BudgetSelector(flat["aim"], flat["goal"], *dense, _read_order(flat), flat["block_map"])
    chances = {name: flat[name] for name in _CHANCES if flat[name] is not None}
    return KeysOrBlocks(blocks, flat["granularity"], chances, flat["stats"])


def _flatten_ranges(ranges: Sequence[Any]) -> list[int]:
    """Three numbers for each: its bounds, and the index of its side in `_ONLY`."""
    triples = [(x[0], MAX_TOKENS if x[1] is None else x[1], _ONLY.index(x[2:])) for x in ranges]
    return [max(-MAX_TOKENS, min(x, MAX_TOKENS)) for triple in triples for x in triple]


def _read_ranges(flat: Flat) -> DenseRanges:
    x = flat["dense_ranges"]
    return tuple((x[i], x[i + 1], *_ONLY[x[i + 2]]) for i in range(0, len(x), 3))


_blockmap = define_op(
    "blockmap", f"Tensor q, Tensor k, {_RULE}, {ARGS_SCHEMA}", 3, _run_blockmap, _fake_blockmap
)
_encode_lut = define_op(
    "encode_lut", "Tensor block_map", 2, lambda x: forward.encode_lut(x["block_map"]), _fake_lut
)
_SAME_SELECTION = SameBlocks(
    "Tensor? block_map, Tensor? q_order, Tensor? k_order", _keep_selection, _same_selection
)
_budget = attention_ops.define_attention_op(
    "budget_attention", _BUDGET, _run_budget, _SAME_SELECTION, _fake_budget, len(Chosen._fields)
)
