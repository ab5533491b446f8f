"""`blockmap` and `attention`."""

from collections.abc import Callable, Sequence
from typing import Any

from host_ref.budget.estimate import SAMPLES
from host_ref.geometry import Window
from sparge._attention.args import BudgetRequest, Options, as_options
from sparge._attention.routing import operations_for
from sparge._attention.variants import as_variant, check_selector
from sparge._core.arrays import Array, dtype_name
from sparge._core.checks import ScalarOrArray, as_flag
from sparge._core.dtypes import FP8_DTYPES
from sparge._core.torch_modes import autocast
from sparge._masks.spec import as_masks, is_flat, with_batch_axis
from sparge._score_mod import ScoreMod
from sparge._select.density import remember_visibility
from sparge._select.results import AttentionStats, BlockMap, Selection
from sparge._select.selectors import NO_RANGES, Budget, MeanSim, Within, mean_sim


def blockmap(
    q: Array,
    k: Array,
    *,
    simthreshd1: ScalarOrArray = None,
    cdfthreshd: ScalarOrArray = 0.98,
    topk: ScalarOrArray = None,
    blkq: int = 128,
    blkk: int = 64,
    layout: str = "BHSD",
    is_causal: bool = False,
    q_offset: ScalarOrArray = 0,
    attention_sink: bool = False,
    smooth_k: bool = False,
    as_spargeattn: bool = False,
    dense_ranges: Sequence[Any] = NO_RANGES,
    scale: float | None = None,
    backend: str = "auto",
    kv_lens: ScalarOrArray = None,
    key_padding_mask: Array | None = None,
    cu_seqlens_q: ScalarOrArray = None,
    cu_seqlens_k: ScalarOrArray = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    scale_q: ScalarOrArray = None,
    scale_k: ScalarOrArray = None,
) -> BlockMap:
    """Predict which blocks of the attention matrix matter. Every back end gives the same bits.

    `MeanSim` describes the thresholds, the block sizes and the arguments from `attention_sink` to
    `dense_ranges`; `attention` describes the rest. The map's arrays are of q's kind and on its
    device. Hidden keys play no part. Packed sequences get the map of a padded batch,
    `[n, Hq, blocks of max_seqlen_q, blocks of max_seqlen_k]`, with zeros outside a sequence.
    """
    flags = attention_sink, smooth_k, as_spargeattn
    rule = mean_sim(simthreshd1, cdfthreshd, topk, blkq, blkk, *flags, dense_ranges)
    masks = as_masks(
        kv_lens,
        key_padding_mask,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        window_size,
    )
    variant = as_variant(softcap, None, None, None, scale_q, scale_k, None, None)
    if masks is not None and is_flat(q, masks):
        (q, k), layout = with_batch_axis((q, k), layout), "BSHD"
    options = as_options(layout, is_causal, q_offset, scale, backend, masks, variant)
    operands = autocast((q, k))
    block_map, lut, counts = operations_for(operands).blockmap(operands, rule, options)
    visibility = remember_visibility(q, k, options)
    return BlockMap(block_map, lut, counts, rule.blkq, rule.blkk, visibility)


def attention(
    q: Array,
    k: Array,
    v: Array,
    blocks: BlockMap | Selection | MeanSim | Budget | Within | None = None,
    *,
    is_causal: bool = False,
    q_offset: ScalarOrArray = 0,
    scale: float | None = None,
    layout: str = "BHSD",
    return_lse: bool = False,
    return_stats: bool = False,
    backend: str = "auto",
    kv_lens: ScalarOrArray = None,
    key_padding_mask: Array | None = None,
    cu_seqlens_q: ScalarOrArray = None,
    cu_seqlens_k: ScalarOrArray = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | ScoreMod | None = None,
    precision: str | None = None,
    pvthreshd: ScalarOrArray = None,
    scale_q: ScalarOrArray = None,
    scale_k: ScalarOrArray = None,
    scale_v: ScalarOrArray = None,
    out_dtype: Any = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` over the chosen blocks. There is no backward pass.

    Args:
        q: `[B, Hq, Sq, D]`, a torch tensor or a NumPy array: float16 or bfloat16, and on the host
            also float32; or fp8 (e4m3 or e5m2, OCP or FNUZ).
            Head sizes are multiples of 8 up to 256.
        k: `[B, Hk, Sk, D]`, where `Hq` is a multiple of `Hk`.
        v: `[B, Hk, Sk, Dv]`.
        blocks: `None` for exact attention, a `BlockMap` for exactly its blocks, `Budget`,
            `Within` or `MeanSim` to choose them in this call, or an earlier call's `stats.blocks`.
        is_causal: Query `i` sees keys up to `i + q_offset`.
        q_offset: An integer, or a sequence or tensor with one for each of the `B` sequences.
            `Sk - Sq` serves a KV cache.
        scale: By default `1 / sqrt(D)`.
        layout: `"BHSD"`, or `"BSHD"` where the tokens come before the heads.
        backend: `"auto"` computes where the data lives; or `"host"`, `"hip"`, `"cuda"` or
            `"triton"`.
        kv_lens: Each sequence keeps its first so many keys: integers, given as for `q_offset`.
            Hidden keys and values may hold anything.
        key_padding_mask: bool `[B, Sk]`, where `B` may be 1. True keeps a key.
        cu_seqlens_q, cu_seqlens_k: The `n + 1` bounds of `n` packed sequences, each computed as if
            called alone. q, k and v then have a batch of 1, or are `[tokens, heads, dim]`.
        max_seqlen_q, max_seqlen_k: At least the longest packed sequence. Pass them where
            `cu_seqlens` is on a GPU: it is not read, so the default is all the tokens.
        window_size: `(left, right)`: query `i` sees the keys from `i + q_offset - left` to
            `i + q_offset + right`. -1 or `None` is no bound, and `is_causal` makes `right` 0.
        softcap: Turns a logit `x` into `softcap * tanh(x / softcap)`. `None` or 0 is off.
        score_mod: `f(score, batch, head, q_idx, kv_idx)` as in FlexAttention, or a `ScoreMod`.
            It comes after the cap and before the masks, and `q_idx` lacks `q_offset`. A sixth
            parameter gets the KV head. `blocks` must be `None` or a `BlockMap`.
        precision: `"int8_fp8"` rounds Q and K to int8, and the weights and V to fp8.
        pvthreshd: Drop a tile whose logits all lie this far, in base 2, below the largest so far.
            One number, or one for each query head.
        scale_q, scale_k, scale_v: For fp8 inputs, whose real values are the stored ones times
            these. One number, or one for each of that tensor's heads.
        out_dtype: For fp8 inputs: bfloat16, the default, or float16.

    Returns:
        The output, `[B, Hq, Sq, Dv]` or its BSHD form, of q's kind and dtype. `return_lse` adds
        the float32 `[B, Hq, Sq]` natural log-sum-exp, and `return_stats` then adds an
        `AttentionStats`. A query with no key gives zeros and an LSE of minus infinity.
        `[tokens, heads, dim]` inputs give `[tokens, Hq, Dv]` and an LSE of `[Hq, tokens]`.
    """
    masks = as_masks(
        kv_lens,
        key_padding_mask,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        window_size,
    )
    variant = as_variant(
        softcap, score_mod, precision, pvthreshd, scale_q, scale_k, scale_v, out_dtype
    )
    if flat := masks is not None and is_flat(q, masks):
        (q, k, v), layout = with_batch_axis((q, k, v), layout), "BSHD"
    options = as_options(layout, is_causal, q_offset, scale, backend, masks, variant)
    return_lse = as_flag("return_lse", return_lse)
    return_stats = as_flag("return_stats", return_stats)
    operands = autocast((q, k, v))
    if variant is None:
        operations = operations_for(operands)
    else:
        operations = operations_for(operands, variant.tables)
        if isinstance(blocks, (MeanSim, Budget, Within, Selection)):
            check_selector(blocks, variant)
    used: BlockMap | Selection | None = None
    if isinstance(blocks, Within) and _sample_is_all(q, options):
        blocks = None

    if blocks is None or isinstance(blocks, (BlockMap, MeanSim)):
        out, lse, kept = operations.attention(operands, blocks, options, return_lse, return_stats)
        if return_stats and kept is not None:
            arrays = kept.block_map, kept.lut, kept.valid_block_num
            used = BlockMap(*arrays, kept.blkq, kept.blkk, remember_visibility(q, k, options))
    else:
        out, lse, block_map, order = operations.budget_attention(
            operands, _budget_request(blocks), options, return_lse, return_stats
        )
        if return_stats:
            used = Selection(block_map, order, remember_visibility(q, k, options))

    if flat:
        out, lse = out[0], lse[0] if return_lse else None
    if return_stats:
        return (out, lse, AttentionStats(used)) if return_lse else (out, AttentionStats(used))
    return (out, lse) if return_lse else out


def _sample_is_all(q: Array, options: Options) -> bool:
    """Whether the queries that `Within` would compute exactly are all that there are.

    Plain attention then takes its place, save for fp8 inputs, whose weights that would round.
    """
    if getattr(q, "ndim", 0) != 4 or dtype_name(q.dtype) in FP8_DTYPES:
        return False
    most = None if options.masks is None else options.masks.max_seqlen_q
    return (q.shape[1 if options.layout == "BSHD" else 2] if most is None else most) <= SAMPLES


def _budget_request(blocks: Any) -> BudgetRequest:
    if isinstance(blocks, Budget):
        return BudgetRequest("density", blocks.density, tuple(blocks.dense_ranges), blocks.order)
    if isinstance(blocks, Within):
        return BudgetRequest("rel_l1", blocks.rel_l1, tuple(blocks.dense_ranges), blocks.order)
    if isinstance(blocks, Selection):
        return BudgetRequest("block_map", 0.0, (), blocks.order, blocks.block_map)
    raise TypeError(
        "blocks must be None, a BlockMap, a Selection, a MeanSim, a Budget or a Within, not "
        f"{type(blocks).__name__}. BlockMap.from_mask takes a mask of blocks; for masks of single "
        "tokens there are kv_lens, key_padding_mask, window_size and score_mod."
    )
