"""Attention over the kept blocks, one Q block at a time, in float32."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from host_ref.geometry import causal_offsets, visible_blocks
from host_ref.lut import decode_lut


class StandIns(NamedTuple):
    """One more key for each K block, which no mask hides."""

    keys: NDArray  # [batch, kv heads, nk, dim]
    values: NDArray
    bias: NDArray  # [batch, q heads, nq, nk], added to the logits; minus infinity hides one


@np.errstate(all="ignore")  # NaN and infinity pass through, as on the GPU.
def attention(
    q: NDArray,
    k: NDArray,
    v: NDArray,
    lut: NDArray | None = None,
    valid_block_num: NDArray | None = None,
    *,
    stand_ins: StandIns | None = None,
    blkq: int = 128,
    blkk: int = 64,
    is_causal: bool = False,
    q_offset: ArrayLike = 0,
    scale: float | None = None,
) -> tuple[NDArray, NDArray]:
    """The output, in q's dtype, and the float32 LSE. Without a LUT every block is kept.

    The LUT and the counts broadcast over batch and heads.
    """
    batch, q_heads, sq, dim = q.shape
    kv_heads, sk = k.shape[1:3]
    scale = dim**-0.5 if scale is None else scale
    out = np.zeros((batch, q_heads, sq, v.shape[-1]), q.dtype)
    lse = np.full((batch, q_heads, sq), -np.inf, np.float32)

    for b, offset in enumerate(causal_offsets(batch, is_causal, q_offset)):
        n_visible = visible_blocks(sq, sk, blkq, blkk, offset)
        for kv_head, heads in enumerate(np.arange(q_heads).reshape(kv_heads, -1)):
            keys, values = (np.ascontiguousarray(x[b, kv_head], np.float32) for x in (k, v))
            for h in heads:
                for q_block, visible in enumerate(n_visible):
                    if lut is None or valid_block_num is None:
                        blocks = np.arange(visible)
                    else:
                        row = b % lut.shape[0], h % lut.shape[1], q_block
                        blocks = decode_lut(lut[row], valid_block_num[row], visible)
                    key_index = (blocks[:, None] * blkk + np.arange(blkk)).ravel()
                    key_index = key_index[key_index < sk]
                    if key_index.size == 0 and stand_ins is None:
                        continue
                    rows = slice(q_block * blkq, min((q_block + 1) * blkq, sq))
                    queries = q[b, h, rows].astype(np.float32) * np.float32(scale)
                    logits = queries @ _gather(keys, key_index).T
                    if offset is not None:
                        _mask_future(logits, rows.start + offset, key_index)
                    seen = _gather(values, key_index)
                    if stand_ins is not None:
                        more = queries @ stand_ins.keys[b, kv_head].T
                        more += stand_ins.bias[b, h, q_block]
                        logits = np.concatenate([logits, more], axis=1)
                        seen = np.concatenate([seen, stand_ins.values[b, kv_head]])
                    out[b, h, rows], lse[b, h, rows] = _weigh(logits, seen)
    return out, lse


def _gather(x: NDArray, index: NDArray) -> NDArray:
    """`x[index]`, with no copy where the rows are neighbours."""
    if index.size and (np.diff(index) == 1).all():
        return x[index[0] : index[-1] + 1]
    return x.take(index, axis=0)


def _mask_future(logits: NDArray, diagonal: int, key_index: NDArray) -> None:
    """Row `r` sees keys up to `diagonal + r`."""
    late = np.flatnonzero(key_index > diagonal)
    hidden = key_index[late] > diagonal + np.arange(len(logits))[:, None]
    logits[:, late] = np.where(hidden, -np.inf, logits[:, late])


def _weigh(logits: NDArray, values: NDArray) -> tuple[NDArray, NDArray]:
    """`softmax(logits) @ values` and the LSE. Overwrites the logits."""
    top = logits.max(axis=1, keepdims=True)
    top[np.isneginf(top)] = 0  # A query with no key.
    logits -= top
    weights = np.exp(logits, out=logits)
    total = weights.sum(axis=1, keepdims=True)
    return np.where(total == 0, 0, weights @ values / total), (top + np.log(total))[:, 0]
