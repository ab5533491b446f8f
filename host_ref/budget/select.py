"""Ranks the blocks of the ordered tokens, and chooses those to keep."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import Head
from host_ref.budget.blocks import BLKK, BLKQ, choose_highest
from host_ref.budget.draw import draw_columns, draw_queries
from host_ref.budget.estimate import SAMPLES, blocks_to_keep, measure
from host_ref.budget.outliers import exposure, find_outliers
from host_ref.budget.rank import FORCED, HIDDEN, Ranking, rank_blocks
from host_ref.geometry import KEYS, QUERIES, Range, count_blocks, dense_tokens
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
    dense_last_queries: int = 0,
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
    dense_q, dense_k = dense_tokens(dense_ranges, QUERIES, sq), dense_tokens(dense_ranges, KEYS, sk)
    kept = np.empty((batch, q_heads, count_blocks(sq, BLKQ), count_blocks(sk, BLKK)), np.uint8)
    log2_weights = np.empty(kept.shape)
    # With fewer queries, the estimate would cost as much as dense attention.
    is_measured = block_map is None and rel_l1 is not None and sq > SAMPLES

    def reordered(b: int, h: int, mask: Mask) -> tuple[list[NDArray], Mask]:
        keys = k_order[b, h // group]
        flags = mask.kept[keys]
        kv = [only_kept(x[b, h // group, keys], flags) for x in (k, v)]
        return [q[b, h, q_order[b, h]], *kv], mask.of_head(h)._replace(kept=flags)

    for b, mask in enumerate(each_mask(masks, q, k)):
        is_last = mask.holds_last_queries(BLKQ, dense_last_queries)
        is_dense, is_real = dense_q | is_last.repeat(BLKQ)[:sq], ~mask.padding()
        rankings, curves = [], []
        for h in range(q_heads):
            qkv, ordered_mask = reordered(b, h, mask)
            dense = is_dense[q_order[b, h]], dense_k[k_order[b, h // group]]
            outliers = find_outliers(qkv[2]) if is_measured else None
            log_excess = outliers.log_excess if outliers else 0.0
            rankings.append(rank_blocks(qkv, head, ordered_mask, *dense, log_excess))
            if outliers:
                exposed = exposure(qkv[0], qkv[1], head, ordered_mask, outliers)
                drawn = draw_queries(exposed, is_real[q_order[b, h]], h)
                columns = draw_columns(qkv[2], ordered_mask.kept, outliers.log_excess)
                curves.append(measure(qkv, head, ordered_mask, rankings[h], drawn, columns))

        if block_map is not None:
            chosen = list(block_map[b] != 0)
        elif rel_l1 is None:
            chosen = [_choose(x, _budget(x, density, is_last)) for x in rankings]
        elif is_measured:
            chosen = list(map(_choose, rankings, blocks_to_keep(curves, rel_l1)))
        else:
            chosen = [x.priorities != HIDDEN for x in rankings]

        for h, ranking in enumerate(rankings):
            visible = ranking.priorities != HIDDEN
            kept[b, h] = visible & chosen[h] | ranking.partial
            log2_weights[b, h] = np.where(visible & (kept[b, h] == 0), ranking.log_weight, -np.inf)
    return kept, log2_weights


def _budget(ranking: Ranking, density: float, is_last: NDArray) -> int:
    """The blocks of the last queries come on top of it if they would take more than half."""
    visible, last = (np.count_nonzero(x) for x in (ranking.priorities, ranking.priorities[is_last]))
    on_top = last if last > density * visible / 2 else 0
    return int(density * (visible - on_top)) + int(on_top)


def _choose(ranking: Ranking, count: int) -> NDArray:
    return choose_highest(ranking.priorities, max(count, int((ranking.priorities == FORCED).sum())))
