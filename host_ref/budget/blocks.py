"""What all steps share: the block sizes, samples of tokens, and a few rows against every key."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.geometry import block_sizes

BLKQ, BLKK = 128, 64
LOG2_E = np.float32(1.442695)


def spread_sample(count: int, tokens: int, salt: int = 0) -> NDArray:
    """One token from each of `count` equal stretches, at a place that looks random."""
    stretch = np.arange(count)
    jitter = (stretch + salt * count) * 2654435761 % 2**32 >> 16
    return ((stretch << 16) + jitter) * tokens // (count << 16)


def in_blocks(x: NDArray, block_rows: int) -> NDArray:
    """`[tokens, dim]` as float32 `[blocks, block_rows, dim]`, padded with zeros."""
    padded = np.pad(x.astype(np.float32), ((0, -len(x) % block_rows), (0, 0)))
    return padded.reshape(-1, block_rows, x.shape[1])


def block_means(x: NDArray, block_rows: int) -> NDArray:
    """Rounded to x's dtype. A mean that is not finite is 0, so that a weight of 0 hides it."""
    means = in_blocks(x, block_rows).sum(1) / block_sizes(len(x), block_rows)[:, None]
    return np.where(np.isfinite(means), means, 0).astype(x.dtype).astype(np.float32)


class BlockWeights(NamedTuple):
    """Of each row and K block. Logits and logarithms are in base 2."""

    shares: NDArray  # [rows, nk, BLKK]: the softmax within the block
    log_mass: NDArray  # The log-sum-exp of its logits
    mean_logit: NDArray


def weigh_blocks(rows: NDArray, k: NDArray, scale: float, last_key: NDArray) -> BlockWeights:
    """Each row sees the keys up to its `last_key`. The mean logit is that of all keys."""
    keys = in_blocks(k, BLKK)
    logits = rows.astype(np.float32) @ keys.reshape(-1, k.shape[1]).T * np.float32(scale * LOG2_E)
    mean_logit = logits.reshape(len(rows), -1, BLKK).sum(2) / block_sizes(len(k), BLKK)
    np.copyto(logits, -np.inf, where=np.arange(logits.shape[1]) > last_key[:, None])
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
