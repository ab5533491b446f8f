"""The mean token of each block."""

import numpy as np
from numpy.typing import NDArray

from host_ref.geometry import divisors


def in_blocks(x: NDArray, block_rows: int) -> NDArray:
    """`[tokens, dim]` as float32 `[blocks, block_rows, dim]`, padded with zeros."""
    padded = np.pad(x.astype(np.float32), ((0, -len(x) % block_rows), (0, 0)))
    return padded.reshape(-1, block_rows, x.shape[1])


def block_means(x: NDArray, block_rows: int, kept: NDArray) -> NDArray:
    """Rounded to x's dtype. A mean that is not finite is 0, so that `0 * mean` is 0."""
    means = in_blocks(x, block_rows).sum(1) / divisors(kept, block_rows)[:, None]
    return np.where(np.isfinite(means), means, 0).astype(x.dtype).astype(np.float32)
