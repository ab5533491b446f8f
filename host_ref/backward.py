"""The gradients of `attention`, one Q block at a time, in float32."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from host_ref.attention import (
    NO_KEYS,
    Head,
    KeyList,
    Keys,
    ScoreMod,
    finish_logits,
    keys_of_q_blocks,
    list_means,
    listed_blocks,
    prepare_keys,
)
from host_ref.geometry import divisors
from host_ref.mask import Mask, Masks, each_mask, only_kept
from host_ref.softmax import TILE_KEYS, soft_cap, softmax


@np.errstate(all="ignore")  # NaN and infinity pass through, as on the GPU.
def attention_backward(
    q: NDArray,
    k: NDArray,
    v: NDArray,
    d_out: NDArray,
    d_lse: NDArray,
    lut: NDArray | None = None,
    valid_block_num: NDArray | None = None,
    *,
    blkq: int = 128,
    blkk: int = 64,
    order: tuple[NDArray, NDArray] | None = None,
    log2_weights: NDArray | None = None,
    masks: Masks = None,
    scale: float | None = None,
    softcap: float = 0.0,
    score_mod: ScoreMod | None = None,
    score_mod_slope: ScoreMod | None = None,
    first_sequence: int = 0,
    sinks: ArrayLike = -np.inf,
) -> tuple[NDArray, NDArray, NDArray]:
    """dQ, dK and dV, from the gradients of the output and of the LSE.

    The other arguments are those of `attention`, and count as constants. `score_mod_slope` is the
    derivative of `score_mod` by the score.
    """
    scale = q.shape[3] ** -0.5 if scale is None else scale
    dq, dk, dv = (np.zeros_like(x) for x in (q, k, v))
    for b, own_mask in enumerate(each_mask(masks, q, k)):
        for kv_head, heads in enumerate(np.arange(q.shape[1]).reshape(k.shape[1], -1)):
            tokens = slice(None) if order is None else order[1][b, kv_head]
            kept, has_means = own_mask.kept[tokens], log2_weights is not None
            keys = prepare_keys(k[b, kv_head, tokens], v[b, kv_head, tokens], kept, has_means)
            sums = np.zeros_like(keys.k), np.zeros_like(keys.v)
            for h in heads:
                mask = own_mask.of_head(h)._replace(kept=kept)
                indices = first_sequence + b, h, kv_head
                head = Head(scale, softcap, score_mod=score_mod, indices=indices)
                queries = np.arange(q.shape[2]) if order is None else order[0][b, h]
                blocks = listed_blocks(lut, valid_block_num, (b, h), mask, blkq, blkk)
                for i, (rows, real) in enumerate(keys_of_q_blocks(blocks, mask, blkq, blkk)):
                    means = (
                        NO_KEYS if log2_weights is None else list_means(keys, log2_weights[b, h, i])
                    )
                    at = b, h, queries[rows]
                    given = (x[at].astype(np.float32) for x in (q, d_out, d_lse))
                    part = (
                        rows,
                        real,
                        means,
                        mask,
                        head,
                        score_mod_slope,
                        np.broadcast_to(sinks, q.shape[1])[h],
                    )
                    dq[at] = _differentiate_q_block(given, keys, sums, *part)
            for gradient, total in zip((dk, dv), sums, strict=True):
                gradient[b, kv_head, tokens] = _with_means(total, kept, keys.first_mean, has_means)
    return dq, dk, dv


def _differentiate_q_block(
    given: Iterable[NDArray],
    keys: Keys,
    sums: tuple[NDArray, NDArray],
    rows: slice,
    real: NDArray,
    means: KeyList,
    mask: Mask,
    head: Head,
    score_mod_slope: ScoreMod | None,
    sink: float,
) -> NDArray:
    """Returns dQ, and adds to the `sums` for dK and dV."""
    q, d_out, d_lse = given
    index, queries = np.concatenate([real, means.keys]), np.arange(rows.start, rows.stop)
    k, v = keys.k[index], keys.v[index]
    capped = soft_cap(q * np.float32(head.scale) @ k.T, head.softcap)
    slope = head.scale * (1 - (capped / head.softcap) ** 2 if head.softcap else 1)
    if score_mod_slope is not None:
        slope = slope * head.call(score_mod_slope, capped, queries, index)
    p = softmax(finish_logits(capped, queries, real, means, mask, head), sink)

    has_keys = p.sum(axis=1) != 0  # The others may hold anything.
    q, d_out, d_lse = (only_kept(x, has_keys) for x in (q, d_out, d_lse[:, None]))
    dp = d_out @ v.T
    delta = (p * dp).sum(axis=1, keepdims=True) - d_lse
    ds = np.where(p == 0, 0, p * (dp - delta) * slope)
    sums[0][index] += ds.T @ q
    sums[1][index] += p.T @ d_out
    return ds @ k


def _with_means(total: NDArray, kept: NDArray, first_mean: int, has_means: bool) -> NDArray:
    """A mean's gradient goes to the kept keys of its block in equal parts."""
    if not has_means:
        return total
    counts = divisors(kept, TILE_KEYS)
    shares = total[first_mean : first_mean + len(counts)] / counts[:, None]
    return only_kept(total[: len(kept)] + shares.repeat(TILE_KEYS, 0)[: len(kept)], kept)
