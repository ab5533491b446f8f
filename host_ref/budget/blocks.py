"""What all steps share: block sizes, token samples, block means and the softmax of each block.

In all steps, the rows of masked keys and values are zeros.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import Head
from host_ref.geometry import divisors, in_blocks
from host_ref.softmax import LOG2_E, soft_cap

BLKQ, BLKK = 128, 64


def stratified_sample(count: int, tokens: int, salt: int = 0) -> NDArray:
    """One pseudo-random token from each of `count` equal intervals."""
    interval = np.arange(count)
    jitter = (interval + salt * count) * 2654435761 % 2**32 >> 16
    return ((interval << 16) + jitter) * tokens // (count << 16)


class BlockSoftmax(NamedTuple):
    """`[rows, nk]`: for each query and K block. Logits and logarithms are in base 2."""

    p: NDArray  # [rows, nk, BLKK]: the softmax within the block
    block_lse: NDArray  # The log-sum-exp of its logits
    mean_logit: NDArray


def block_softmax(
    rows: NDArray, k: NDArray, head: Head, kept: NDArray, seen: NDArray
) -> BlockSoftmax:
    """`seen` is the mask, `[rows or 1, keys]`. `mean_logit` ignores it and covers all `kept`."""
    keys = in_blocks(k, BLKK).reshape(-1, k.shape[1])
    logits = rows.astype(np.float32) @ keys.T * np.float32(head.scale * LOG2_E)
    mean_logit = logits.reshape(len(rows), -1, BLKK).sum(2) / divisors(kept, BLKK)
    logits, mean_logit = (soft_cap(x, head.softcap * float(LOG2_E)) for x in (logits, mean_logit))
    np.copyto(logits[:, : len(k)], -np.inf, where=~seen)
    logits[:, len(k) :] = -np.inf
    logits = logits.reshape(len(rows), -1, BLKK)
    row_max = np.maximum(logits.max(2), np.finfo(np.float32).min)
    p = np.exp2(logits - row_max[..., None])
    row_sum = p.sum(2)
    block_lse = row_max + np.log2(row_sum)
    return BlockSoftmax(p / np.maximum(row_sum, 1)[..., None], block_lse, mean_logit)


def row_lse(block_lse: NDArray, visible: NDArray) -> NDArray:
    """`[rows, 1]`: each row's LSE over its visible blocks."""
    return np.logaddexp2.reduce(np.where(visible, block_lse, -np.inf), axis=1, keepdims=True)


def choose_highest(priorities: NDArray, wanted: int) -> NDArray:
    """True for the `wanted` highest priorities. On a tie the earlier one wins."""
    chosen = np.zeros(priorities.size, bool)
    chosen[np.argsort(-priorities.astype(np.int16), axis=None, kind="stable")[:wanted]] = True
    return chosen.reshape(priorities.shape)
