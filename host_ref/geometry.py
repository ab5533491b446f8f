"""Which K blocks each Q block can see."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Range = tuple[int, int | None]  # The start and stop of a slice of tokens
Window = tuple[int | None, int | None]  # Keys to the left and to the right; None is unbounded.
NO_WINDOW: Window = (None, None)


def count_blocks(length: int, block_rows: int) -> int:
    """The number of blocks that cover `length` rows. The last may be short."""
    return -(-length // block_rows)


def block_sizes(tokens: int, block_rows: int) -> NDArray:
    return np.minimum(tokens - np.arange(0, tokens, block_rows), block_rows)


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


def first_diagonal_block(sq: int, sk: int, blkq: int, blkk: int, q_offset: int) -> NDArray:
    """For each Q block, the first K block that holds some query's last visible key."""
    return np.clip(np.arange(0, sq, blkq) + q_offset, 0, sk - 1) // blkk


def causal_offsets(batch: int, is_causal: bool, q_offset: ArrayLike) -> list[int | None]:
    """Each sequence's `q_offset`, or `None` without a causal mask."""
    return [int(offset) if is_causal else None for offset in np.broadcast_to(q_offset, batch)]
