"""Pooled rows and self-similarity: steps 1 to 3 of the block-map rule.

Every operation is one float32 operation, and every sum has a fixed order. The constants and the
orders are those of `hip_kernels/select/pool.h`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.geometry import block_sizes, divisors
from host_ref.mask import only_kept

VEC_ELEMENTS = 8  # Neighbouring elements of a row that one lane reads.
ROW_LANES = 8  # Lanes that share a row.
PARTIAL_SUMS = 8  # Interleaved partial sums over rows, or over blocks.


class Pooled(NamedTuple):
    rows: NDArray  # float32 [blocks, dim]
    similarity: NDArray  # float32 [blocks]


def pool(
    x: NDArray, block_rows: int, kept: NDArray | None = None, needs_similarity: bool = True
) -> Pooled:
    """Pool one head's float32 `[tokens, dim]` rows: all, or those that are `kept`.

    Without `needs_similarity`, a similarity that is not NaN may be given as 0.
    """
    tokens, dim = x.shape
    kept = np.ones(tokens, bool) if kept is None else kept
    sizes = divisors(kept, block_rows).astype(np.float32)
    padding = (0, -tokens % block_rows), (0, -dim % (VEC_ELEMENTS * ROW_LANES))
    x = only_kept(x, kept)
    blocks = (np.pad(x, padding) if np.any(padding) else x).reshape(len(sizes), block_rows, -1)

    means = _sum_rows(blocks) / sizes[:, None]
    if not needs_similarity and np.isfinite(means).all():
        return Pooled(means[:, :dim], np.zeros_like(sizes))
    mean_cosine = _squared_norm(_sum_rows(_unit_rows(blocks))) / (sizes * sizes)
    return Pooled(means[:, :dim], np.minimum(mean_cosine, np.float32(1)))


def mean_key(k: NDArray, blkk: int, kept: NDArray) -> NDArray:
    """One head's mean key, as the float64 weighted mean of its pooled rows."""
    sizes = block_sizes(kept, blkk)
    sums = pool(k, blkk, kept, needs_similarity=False).rows.astype(np.float64) * sizes[:, None]
    sums = np.concatenate([sums, np.zeros((-len(sums) % PARTIAL_SUMS, k.shape[1]))])
    return (_sum_rows(sums) / max(sizes.sum(), 1)).astype(np.float32)


def _sum_in_order(x: NDArray, axis: int) -> NDArray:
    """Left to right. `np.sum` leaves the order open."""
    terms = np.moveaxis(x, axis, 0)
    total = np.zeros(terms.shape[1:], x.dtype)
    for term in terms:
        total += term
    return total


def _sum_rows(x: NDArray) -> NDArray:
    """Sum `[..., rows, dim]` over its rows: row `r` goes to partial sum `r % PARTIAL_SUMS`."""
    interleaved = x.reshape(*x.shape[:-2], -1, PARTIAL_SUMS, x.shape[-1])
    return _sum_in_order(_sum_in_order(interleaved, axis=-3), axis=-2)


def _squared_norm(x: NDArray) -> NDArray:
    """Each lane sums the squares of its Vec128s; neighbouring lanes then add in pairs."""
    squares = (x * x).reshape(*x.shape[:-1], -1, ROW_LANES, VEC_ELEMENTS)
    lanes = _sum_in_order(_sum_in_order(squares, axis=-3), axis=-1)
    while lanes.shape[-1] > 1:
        lanes = lanes[..., 0::2] + lanes[..., 1::2]
    return lanes[..., 0]


def _unit_rows(x: NDArray) -> NDArray:
    """`x / |x|` for each row. A zero row stays zero."""
    squared = _squared_norm(x)
    # A power of two brings rows whose squares would underflow or overflow back into range.
    boost = np.select([squared < 2.0**-60, squared > 2.0**100], [2.0**90, 2.0**-80], 1)
    if (boost != 1).any():
        x = x * boost.astype(np.float32)[..., None]
        squared = _squared_norm(x)
    return x * _inverse_root(squared)[..., None]


def _inverse_root(x: NDArray) -> NDArray:
    """`1 / sqrt(x)` by Newton's method, from a guess made of the exponent's bits. Finite at 0."""
    y = (np.uint32(0x5F375A86) - (x.view(np.uint32) >> np.uint32(1))).view(np.float32)
    for _ in range(3):
        y = y * (np.float32(1.5) - np.float32(0.5) * x * y * y)
    return y
