"""Ranks the blocks of the ordered tokens, and chooses those to keep."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import Head
from host_ref.budget.blocks import BLKK, BLKQ, choose_highest
from host_ref.budget.estimate import SAMPLES, blocks_to_keep, measure
from host_ref.budget.rank import FORCED, HIDDEN, Ranking, rank_blocks
from host_ref.geometry import Range, count_blocks, dense_tokens
from host_ref.mask import Mask, Masks, each_mask, only_kept


@np.errstate(all="ignore")
def select_blocks(
    q: NDArray,
    k: NDArray,
    v: NDArray,
    order: tuple[NDArray, NDArray] | None = None,
    *,
    density: float = 1.0,
    rel_l1: float | None = None,
    block_map: NDArray | None = None,
    dense_ranges: Sequence[Range] = (),
    masks: Masks = None,
    scale: float | None = None,
    softcap: float = 0.0,
) -> tuple[NDArray, NDArray]:
    """The uint8 map of the ordered tokens' blocks, and the `log2_weights` for `attention`.

    The blocks are those of `block_map` if it is given, else enough for `rel_l1`, else `density`.
    """
    batch, q_heads, sq, dim = q.shape
    kv_heads, sk = k.shape[1:3]
    group = q_heads // kv_heads
    scale = dim**-0.5 if scale is None else scale
    head = Head(scale, softcap)
    q_order, k_order = order or [np.broadcast_to(range(x.shape[2]), x.shape[:3]) for x in (q, k)]
    dense_q, dense_k = dense_tokens(dense_ranges, sq), dense_tokens(dense_ranges, sk)
    kept = np.empty((batch, q_heads, count_blocks(sq, BLKQ), count_blocks(sk, BLKK)), np.uint8)
    log2_weights = np.empty(kept.shape)

    def reordered(b: int, h: int, mask: Mask) -> tuple[list[NDArray], Head, Mask]:
        keys = k_order[b, h // group]
        flags = mask.kept[keys]
        kv = [only_kept(x[b, h // group, keys], flags) for x in (k, v)]
        return [q[b, h, q_order[b, h]], *kv], head, mask._replace(kept=flags)

    for b, mask in enumerate(each_mask(masks, q, k)):
        rankings = []
        for h in range(q_heads):
            dense = dense_q[q_order[b, h]], dense_k[k_order[b, h // group]]
            rankings.append(rank_blocks(*reordered(b, h, mask), *dense))

        if block_map is not None:
            chosen = list(block_map[b] != 0)
        elif rel_l1 is None:
            chosen = [_choose(x, int(density * np.count_nonzero(x.priorities))) for x in rankings]
        elif sq <= SAMPLES:  # The estimate would cost as much as dense attention.
            chosen = [x.priorities != HIDDEN for x in rankings]
        else:
            curves = [measure(*reordered(b, h, mask), x, h) for h, x in enumerate(rankings)]
            chosen = list(map(_choose, rankings, blocks_to_keep(curves, rel_l1)))

        for h, ranking in enumerate(rankings):
            visible = ranking.priorities != HIDDEN
            kept[b, h] = visible & chosen[h] | ranking.partial
            log2_weights[b, h] = np.where(visible & (kept[b, h] == 0), ranking.log_weight, -np.inf)
    return kept, log2_weights


def _choose(ranking: Ranking, count: int) -> NDArray:
    return choose_highest(ranking.priorities, max(count, int((ranking.priorities == FORCED).sum())))
