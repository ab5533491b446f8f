"""The block-map rule, as `docs/dev/block-map.md` states it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from host_ref.geometry import KEYS, QUERIES, Range, any_in_block, count_blocks, dense_tokens
from host_ref.mask import Masks, each_mask
from host_ref.pooling import mean_key, pool
from host_ref.quantize import head_scales
from host_ref.selection import choose, scores

CDF_SIMILARITY = 0.6  # What `simthreshd1=None` means with a CDF.
SCORES_AT_ONCE = 2**16  # Bounds the working memory, and keeps it in cache.


@np.errstate(all="ignore")  # Overflow and NaN have specified results.
def blockmap(
    q: NDArray,
    k: NDArray,
    *,
    simthreshd1: ArrayLike | None = None,
    cdfthreshd: ArrayLike = 0.98,
    topk: ArrayLike | None = None,
    blkq: int = 128,
    blkk: int = 64,
    masks: Masks = None,
    attention_sink: bool = False,
    smooth_k: bool = False,
    as_spargeattn: bool = False,
    dense_ranges: Sequence[Range] = (),
    scale: float | None = None,
    softcap: float = 0.0,
    scale_q: ArrayLike = 1,
    scale_k: ArrayLike = 1,
) -> NDArray:
    """The uint8 `[batch, q heads, nq, nk]` map of the blocks to compute.

    A threshold is one number or one for each query head; NaN means `None`. The scales of fp8
    inputs are one number or one for each head.
    """
    batch, q_heads, sq, dim = q.shape
    kv_heads, sk = k.shape[1:3]
    nq, nk = count_blocks(sq, blkq), count_blocks(sk, blkk)
    scales = head_scales(dim**-0.5 if scale is None else scale, scale_q, scale_k, q_heads, kv_heads)
    similarities, cdfs, topks = (
        np.broadcast_to(np.asarray(threshold, np.float64), q_heads)
        for threshold in (simthreshd1, cdfthreshd, topk)
    )
    defaults = np.where(topks > 0, -np.inf, CDF_SIMILARITY)
    similarities = np.where(np.isnan(similarities), defaults, similarities).astype(np.float32)
    needs_similarity = bool((similarities >= 0).any())

    kept = np.empty((batch, q_heads, nq, nk), np.uint8)
    dense_q_blocks = any_in_block(dense_tokens(dense_ranges, QUERIES, sq), blkq)
    step = max(1, SCORES_AT_ONCE // nk)
    for b, mask in enumerate(each_mask(masks, q, k)):
        dense_k_blocks = any_in_block(dense_tokens(dense_ranges, KEYS, sk) & mask.kept, blkk)
        always = dense_q_blocks[:, None] | dense_k_blocks | attention_sink & mask.sink(blkk)
        if mask.is_causal:
            always = always | mask.diagonal(blkq, blkk)

        for kv_head, heads in enumerate(np.arange(q_heads).reshape(kv_heads, -1)):
            keys = k[b, kv_head].astype(np.float32)
            if smooth_k:
                keys -= mean_key(keys, blkk, mask.kept)
            pooled_k = pool(keys, blkk, mask.kept, needs_similarity)
            for h in heads:
                if h == 0 or mask.differs_by_head:
                    visible = mask.of_head(h).visible(blkq, blkk)
                    whole = visible & ~mask.of_head(h).cut_by_token_mask(blkq, blkk)
                    ranked = np.full(nq, nk) if as_spargeattn else visible.sum(1)
                pooled_q = pool(q[b, h].astype(np.float32), blkq, None, needs_similarity)
                similar_q = pooled_q.similarity > similarities[h]
                similar_k = pooled_k.similarity > similarities[h]
                if as_spargeattn:
                    similar_q[sq // blkq :] = similar_k[sk // blkk :] = False
                for rows in (slice(start, start + step) for start in range(0, nq, step)):
                    candidate = whole[rows] & similar_k & similar_q[rows, None]
                    score = scores(pooled_q.rows[rows], pooled_k.rows, scales[h], softcap)
                    chosen = choose(
                        score, candidate, ranked[rows], cdfs[h], topks[h], as_spargeattn
                    )
                    kept[b, h, rows] = visible[rows] & (chosen | ~candidate | always[rows])
    return kept
