"""What all steps share: the block sizes, samples of tokens, and a few rows against every key.

In all steps, the rows of hidden keys and values are zeros.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import Head
from host_ref.geometry import divisors
from host_ref.softmax import LOG2_E, soft_cap

BLKQ, BLKK = 128, 64


def spread_sample(count: int, tokens: int, salt: int = 0) -> NDArray:
    """One token from each of `count` equal stretches, at a place that looks random."""
    stretch = np.arange(count)
    jitter = (stretch + salt * count) * 2654435761 % 2**32 >> 16
    return ((stretch << 16) + jitter) * tokens // (count << 16)


def in_blocks(x: NDArray, block_rows: int) -> NDArray:
    """`[tokens, dim]` as float32 `[blocks, block_rows, dim]`, padded with zeros."""
    padded = np.pad(x.astype(np.float32), ((0, -len(x) % block_rows), (0, 0)))
    return padded.reshape(-1, block_rows, x.shape[1])


def block_means(x: NDArray, block_rows: int, kept: NDArray) -> NDArray:
    """Rounded to x's dtype. A mean that is not finite is 0, so that a weight of 0 hides it."""
    means = in_blocks(x, block_rows).sum(1) / divisors(kept, block_rows)[:, None]
    return np.where(np.isfinite(means), means, 0).astype(x.dtype).astype(np.float32)


class BlockWeights(NamedTuple):
    """Of each row and K block. Logits and logarithms are in base 2."""

    shares: NDArray  # [rows, nk, BLKK]: the softmax within the block
    log_mass: NDArray  # The log-sum-exp of its logits
    mean_logit: NDArray


def weigh_blocks(
    rows: NDArray, k: NDArray, head: Head, kept: NDArray, seen: NDArray
) -> BlockWeights:
    """`seen`, `[rows or 1, keys]`, has each row's keys. The mean logit is that of all `kept`."""
    keys = in_blocks(k, BLKK).reshape(-1, k.shape[1])
    logits = rows.astype(np.float32) @ keys.T * np.float32(head.scale * LOG2_E)
    mean_logit = logits.reshape(len(rows), -1, BLKK).sum(2) / divisors(kept, BLKK)
    logits, mean_logit = (soft_cap(x, head.softcap * float(LOG2_E)) for x in (logits, mean_logit))
    np.copyto(logits[:, : len(k)], -np.inf, where=~seen)
    logits[:, len(k) :] = -np.inf
    logits = logits.reshape(len(rows), -1, BLKK)
    top = np.maximum(logits.max(2), np.finfo(np.float32).min)
    weights = np.exp2(logits - top[..., None])
    mass = weights.sum(2)
    return BlockWeights(weights / np.maximum(mass, 1)[..., None], top + np.log2(mass), mean_logit)


def log_total(log_mass: NDArray, visible: NDArray) -> NDArray:
    """`[rows, 1]`: the logarithm of each row's whole mass."""
    return np.logaddexp2.reduce(np.where(visible, log_mass, -np.inf), axis=1, keepdims=True)


def choose_highest(levels: NDArray, wanted: int) -> NDArray:
    """True for the `wanted` highest levels, the earlier one first on a tie."""
    chosen = np.zeros(levels.size, bool)
    chosen[np.argsort(-levels.astype(np.int16), axis=None, kind="stable")[:wanted]] = True
    return chosen.reshape(levels.shape)
