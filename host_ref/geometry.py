"""Tokens in blocks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Range = tuple[int, int | None]  # The start and stop of a slice of tokens
Window = tuple[int | None, int | None]  # Keys to the left and to the right; None is unbounded.
NO_WINDOW: Window = (None, None)


def count_blocks(length: int, block_rows: int) -> int:
    """The number of blocks that cover `length` rows. The last may be short."""
    return -(-length // block_rows)


def block_sizes(kept: NDArray, block_rows: int) -> NDArray:
    """How many kept tokens each block has."""
    return np.add.reduceat(kept, np.arange(0, len(kept), block_rows), dtype=np.int64)


def divisors(kept: NDArray, block_rows: int) -> NDArray:
    """For the blocks' means, which are 0 where nothing is kept."""
    return np.maximum(block_sizes(kept, block_rows), 1)


def dense_tokens(ranges: Sequence[Range], tokens: int) -> NDArray:
    """Whether each token lies in one of the ranges."""
    dense = np.zeros(tokens, bool)
    for start, stop in ranges:
        dense[start:stop] = True
    return dense


def any_in_block(flags: NDArray, block_rows: int) -> NDArray:
    return np.logical_or.reduceat(flags, np.arange(0, len(flags), block_rows))


def visible_blocks(sq: int, sk: int, blkq: int, blkk: int, q_offset: int | None) -> NDArray:
    """For each Q block, how many leading K blocks hold a key that one of its queries sees.

    Query `i` sees keys up to `i + q_offset`. `None` means no causal mask.
    """
    last_query = np.minimum(np.arange(0, sq, blkq) + blkq, sq) - 1
    last_key = last_query + (sk if q_offset is None else q_offset)
    return np.clip(last_key, -1, sk - 1) // blkk + 1
