"""`blockmap`."""

from collections.abc import Callable, Sequence
from typing import Any

from host_ref.geometry import Window
from sparge._attention import masked
from sparge._attention.args import as_args
from sparge._core.arrays import Array
from sparge._core.checks import ScalarOrArray, as_real
from sparge._core.torch_modes import autocast
from sparge._masks.spec import as_mask
from sparge._masks.varlen import with_batch_axis
from sparge._masks.visibility import remember_mask
from sparge._select.meansim.rule import NO_RANGES, as_rule
from sparge._select.results import BlockMap, operations_for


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
    mask_mod: Callable[..., Any] | None = None,
    attn_mask: Any = None,
    key_ranges: Array | None = None,
) -> BlockMap:
    """Predict which blocks of the attention matrix matter. Every back end gives the same bits.

    `MeanSim` describes the thresholds, the block sizes and the arguments from `attention_sink` to
    `dense_ranges`; `attention` describes the rest. The map's arrays are of q's kind and on its
    device. Hidden keys play no part. Varlen sequences get the map of a padded batch,
    `[n, Hq, blocks of max_seqlen_q, blocks of max_seqlen_k]`, with zeros outside a sequence.
    """
    flags = attention_sink, smooth_k, as_spargeattn
    rule = as_rule(simthreshd1, cdfthreshd, topk, blkq, blkk, *flags, dense_ranges)
    varlen = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    mask = as_mask(is_causal, q_offset, window_size, kv_lens, key_padding_mask, *varlen)
    if cu_seqlens_q is not None and getattr(q, "ndim", 0) == 3:
        (q, k), layout = with_batch_axis((q, k), layout), "BSHD"
    scale = None if scale is None else as_real("scale", scale)
    args = as_args(layout, scale, backend, mask, softcap=softcap, scale_q=scale_q, scale_k=scale_k)
    operands = autocast((q, k))
    if not (None is mask_mod is attn_mask is key_ranges):
        order = masked.add_token_mask(q, k, args, mask_mod, attn_mask, key_ranges)
        operands = operands if order is None else masked.in_order(operands, order, layout)
    block_map, lut, counts = operations_for(operands).blockmap(operands, rule, args)
    visibility = remember_mask(q, k, layout, args.mask)
    return BlockMap(block_map, lut, counts, rule.blkq, rule.blkk, visibility)
