"""Counts and flags of the blocks of a token axis."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SIDES = QUERIES, KEYS = "queries", "keys"
# The start and stop of a slice of tokens, and perhaps the only one of the SIDES that it applies to
Range = tuple[int, int | None] | tuple[int, int | None, str]
Window = tuple[int | None, int | None]  # Keys to the left and to the right; None is unbounded.
NO_WINDOW: Window = (None, None)


def count_blocks(length: int, block_rows: int) -> int:
    """The number of blocks that cover `length` rows. The last may be short."""
    return -(-length // block_rows)


def block_sizes(kept: NDArray, block_rows: int) -> NDArray:
    """How many kept tokens each block has."""
    return np.add.reduceat(kept, np.arange(0, len(kept), block_rows), dtype=np.int64)


def divisors(kept: NDArray, block_rows: int) -> NDArray:
    """`max(block_sizes, 1)`, so that the mean of a block with no kept token is 0."""
    return np.maximum(block_sizes(kept, block_rows), 1)


def slices_of(ranges: Sequence[Range], side: str) -> list[slice]:
    return [slice(start, stop) for start, stop, *only in ranges if only in ([], [side])]


def dense_tokens(ranges: Sequence[Range], side: str, tokens: int) -> NDArray:
    """Whether each token of this side lies in one of the ranges."""
    dense = np.zeros(tokens, bool)
    for x in slices_of(ranges, side):
        dense[x] = True
    return dense


def any_in_block(flags: NDArray, block_rows: int) -> NDArray:
    return np.logical_or.reduceat(flags, np.arange(0, len(flags), block_rows))


def in_blocks(x: NDArray, block_rows: int) -> NDArray:
    """`[tokens, dim]` as float32 `[blocks, block_rows, dim]`, padded with zeros."""
    padded = np.pad(x.astype(np.float32), ((0, -len(x) % block_rows), (0, 0)))
    return padded.reshape(-1, block_rows, x.shape[1])


def block_means(x: NDArray, block_rows: int, kept: NDArray) -> NDArray:
    """Rounded to x's dtype. A mean that is not finite is 0, so that `0 * mean` is 0."""
    means = in_blocks(x, block_rows).sum(1) / divisors(kept, block_rows)[:, None]
    return np.where(np.isfinite(means), means, 0).astype(x.dtype).astype(np.float32)
