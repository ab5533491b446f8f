"""The steps in turn: arrange the tokens, rank the blocks, choose, and attend with stand-ins."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from host_ref.attention import StandIns
from host_ref.attention import attention as attend
from host_ref.budget.blocks import BLKK, BLKQ, block_means, choose_highest
from host_ref.budget.estimate import blocks_to_keep, measure
from host_ref.budget.rank import FORCED, HIDDEN, Ranking, rank_blocks
from host_ref.geometry import Range, causal_offsets, count_blocks, dense_tokens
from host_ref.lut import encode_lut


@np.errstate(all="ignore")
def attention(
    q: NDArray,
    k: NDArray,
    v: NDArray,
    order: tuple[NDArray, NDArray] | None = None,
    *,
    density: float = 1.0,
    rel_l1: float | None = None,
    block_map: NDArray | None = None,
    dense_ranges: Sequence[Range] = (),
    is_causal: bool = False,
    q_offset: ArrayLike = 0,
    scale: float | None = None,
) -> tuple[NDArray, NDArray, NDArray]:
    """The output, the LSE and the uint8 map of the ordered tokens' blocks.

    The blocks are those of `block_map` if it is given, else enough for `rel_l1`, else `density`.
    """
    batch, q_heads, sq, dim = q.shape
    kv_heads, sk = k.shape[1:3]
    group = q_heads // kv_heads
    scale = dim**-0.5 if scale is None else scale
    q_order, k_order = order or [np.broadcast_to(range(x.shape[2]), x.shape[:3]) for x in (q, k)]
    dense_q, dense_k = dense_tokens(dense_ranges, sq), dense_tokens(dense_ranges, sk)
    out = np.empty((batch, q_heads, sq, v.shape[3]), q.dtype)
    lse = np.empty(out.shape[:3], np.float32)
    kept = np.empty((batch, q_heads, count_blocks(sq, BLKQ), count_blocks(sk, BLKK)), np.uint8)

    def arranged(b: int, h: int) -> tuple[NDArray, NDArray, NDArray]:
        keys = b, h // group, k_order[b, h // group]
        return q[b, h, q_order[b, h]], k[keys], v[keys]

    for b, offset in enumerate(causal_offsets(batch, is_causal, q_offset)):
        rankings = []
        for h in range(q_heads):
            dense = dense_q[q_order[b, h]], dense_k[k_order[b, h // group]]
            rankings.append(rank_blocks(*arranged(b, h)[:2], scale, offset, *dense))

        if block_map is not None:
            chosen = list(block_map[b] != 0)
        elif rel_l1 is not None:
            curves = [measure(arranged(b, h), x, scale, offset, h) for h, x in enumerate(rankings)]
            chosen = list(map(_choose, rankings, blocks_to_keep(curves, rel_l1)))
        else:
            chosen = [_choose(x, int(density * np.count_nonzero(x.levels))) for x in rankings]

        for h, ranking in enumerate(rankings):
            visible = ranking.levels != HIDDEN
            kept[b, h] = visible & chosen[h] | ranking.diagonal
            log_weight = np.where(visible & (kept[b, h] == 0), ranking.log_weight, -np.inf)
            results = _attend(arranged(b, h), kept[b, h], log_weight, scale, offset)
            out[b, h, q_order[b, h]], lse[b, h, q_order[b, h]] = results
    return out, lse, kept


def _choose(ranking: Ranking, count: int) -> NDArray:
    return choose_highest(ranking.levels, max(count, int((ranking.levels == FORCED).sum())))


def _attend(
    qkv: Sequence[NDArray], kept: NDArray, log_weight: NDArray, scale: float, offset: int | None
) -> tuple[NDArray, NDArray]:
    q, k, v = (x[None, None] for x in qkv)
    parts = block_means(k[0, 0], BLKK), block_means(v[0, 0], BLKK), log_weight * np.log(2)
    out, lse = attend(
        q,
        k,
        v,
        *encode_lut(kept[None, None]),
        stand_ins=StandIns(*(x[None, None] for x in parts)),
        blkq=BLKQ,
        blkk=BLKK,
        is_causal=offset is not None,
        q_offset=offset or 0,
        scale=scale,
    )
    return out[0, 0], lse[0, 0]
