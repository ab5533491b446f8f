"""`blockmap` and `attention`."""

from collections.abc import Sequence
from typing import Any

from host_ref.budget.estimate import SAMPLES
from sparge.arrays import Array, is_tensor
from sparge.block_map import AttentionStats, BlockMap, Selection
from sparge.calls import Options
from sparge.density import CausalMask
from sparge.options import Series, as_flag, as_q_offset
from sparge.routing import operations_for
from sparge.selectors import NO_RANGES, Budget, BudgetRequest, MeanSim, Within, mean_sim


def blockmap(
    q: Array,
    k: Array,
    *,
    simthreshd1: Series = None,
    cdfthreshd: Series = 0.98,
    topk: Series = None,
    blkq: int = 128,
    blkk: int = 64,
    layout: str = "BHSD",
    is_causal: bool = False,
    q_offset: Series = 0,
    attention_sink: bool = False,
    smooth_k: bool = False,
    dense_ranges: Sequence[Any] = NO_RANGES,
    scale: float | None = None,
    backend: str = "auto",
) -> BlockMap:
    """Predict which blocks of the attention matrix matter. Every back end gives the same bits.

    `MeanSim` describes the thresholds, the block sizes, `attention_sink`, `smooth_k` and
    `dense_ranges`; `attention` describes the rest. The map's arrays are of q's kind and on its
    device.
    """
    rule = mean_sim(
        simthreshd1, cdfthreshd, topk, blkq, blkk, attention_sink, smooth_k, dense_ranges
    )
    options = _options(layout, is_causal, q_offset, scale, backend)
    block_map, lut, counts = operations_for((q, k)).blockmap((q, k), rule, options)
    return BlockMap(block_map, lut, counts, rule.blkq, rule.blkk, _causal_mask(q, k, options))


def attention(
    q: Array,
    k: Array,
    v: Array,
    blocks: BlockMap | Selection | MeanSim | Budget | Within | None = None,
    *,
    is_causal: bool = False,
    q_offset: Series = 0,
    scale: float | None = None,
    layout: str = "BHSD",
    return_lse: bool = False,
    return_stats: bool = False,
    backend: str = "auto",
) -> Any:
    """`softmax(scale * q @ k.T) @ v` over the chosen blocks. There is no backward pass.

    Args:
        q: `[B, Hq, Sq, D]`, a torch tensor or a NumPy array: float16 or bfloat16, and on the host
            also float32. Head sizes are multiples of 8 up to 256.
        k: `[B, Hk, Sk, D]`, where `Hq` is a multiple of `Hk`.
        v: `[B, Hk, Sk, Dv]`.
        blocks: `None` for exact attention, a `BlockMap` for exactly its blocks, `Budget`,
            `Within` or `MeanSim` to choose them in this call, or an earlier call's `stats.blocks`.
        is_causal: Query `i` sees keys up to `i + q_offset`.
        q_offset: An integer, or a sequence or tensor with one for each of the `B` sequences.
            `Sk - Sq` serves a KV cache.
        scale: By default `1 / sqrt(D)`.
        layout: `"BHSD"`, or `"BSHD"` where the tokens come before the heads.
        backend: `"auto"` computes where the data lives; or `"host"`, `"hip"` or `"cuda"`.

    Returns:
        The output, `[B, Hq, Sq, Dv]` or its BSHD form, of q's kind and dtype. `return_lse` adds
        the float32 `[B, Hq, Sq]` natural log-sum-exp, and `return_stats` then adds an
        `AttentionStats`. A query with no key gives zeros and an LSE of minus infinity.
    """
    options = _options(layout, is_causal, q_offset, scale, backend)
    return_lse = as_flag("return_lse", return_lse)
    return_stats = as_flag("return_stats", return_stats)
    operands = q, k, v
    operations = operations_for(operands)
    used: BlockMap | Selection | None = None
    if isinstance(blocks, Within) and _sample_is_all(q, layout):
        blocks = None

    if blocks is None or isinstance(blocks, (BlockMap, MeanSim)):
        out, lse, kept = operations.attention(operands, blocks, options, return_lse, return_stats)
        if return_stats and kept is not None:
            arrays = kept.block_map, kept.lut, kept.valid_block_num
            used = BlockMap(*arrays, kept.blkq, kept.blkk, _causal_mask(q, k, options))
    else:
        out, lse, block_map, order = operations.budget_attention(
            operands, _budget_request(blocks), options, return_lse, return_stats
        )
        if return_stats:
            used = Selection(block_map, order, _causal_mask(q, k, options))

    if return_stats:
        return (out, lse, AttentionStats(used)) if return_lse else (out, AttentionStats(used))
    return (out, lse) if return_lse else out


def _sample_is_all(q: Array, layout: str) -> bool:
    """Whether the queries that `Within` would compute exactly are all that there are."""
    return getattr(q, "ndim", 0) == 4 and q.shape[1 if layout == "BSHD" else 2] <= SAMPLES


def _budget_request(blocks: Any) -> BudgetRequest:
    if isinstance(blocks, Budget):
        return BudgetRequest("density", blocks.density, tuple(blocks.dense_ranges), blocks.order)
    if isinstance(blocks, Within):
        return BudgetRequest("rel_l1", blocks.rel_l1, tuple(blocks.dense_ranges), blocks.order)
    if isinstance(blocks, Selection):
        return BudgetRequest("block_map", 0.0, (), blocks.order, blocks.block_map)
    raise TypeError(
        "blocks must be None, a BlockMap, a Selection, a MeanSim, a Budget or a Within, not "
        f"{type(blocks).__name__}. BlockMap.from_mask takes a mask of blocks; masks of single "
        "tokens are not supported."
    )


def _options(
    layout: str, is_causal: bool, q_offset: Series, scale: float | None, backend: str
) -> Options:
    is_causal = as_flag("is_causal", is_causal)
    return Options(layout, is_causal, as_q_offset(q_offset, is_causal), scale, backend)


def _causal_mask(q: Array, k: Array, options: Options) -> CausalMask | None:
    if not options.is_causal:
        return None
    # A density may be read after the caller has advanced its offsets in place.
    offset = options.q_offset.clone() if is_tensor(options.q_offset) else options.q_offset
    tokens = options.layout.index("S")
    return CausalMask(q.shape[tokens], k.shape[tokens], offset)
