"""The LUT: each Q block's kept K blocks, delta-encoded and padded with zeros."""

import numpy as np
from numpy.typing import NDArray


def encode_lut(block_map: NDArray) -> tuple[NDArray, NDArray]:
    """The int32 LUT and valid-block counts of a map. Blocks {2, 3, 7} become [2, 1, 4, 0, ...]."""
    lut = np.zeros(block_map.shape, np.int32)
    counts = np.zeros(block_map.shape[:-1], np.int32)
    for row in np.ndindex(counts.shape):
        kept = np.flatnonzero(block_map[row])
        lut[row][: len(kept)] = np.diff(kept, prepend=0)
        counts[row] = len(kept)
    return lut, counts


def decode_lut(lut_row: NDArray, count: int, end: int) -> NDArray:
    """The blocks that one LUT row lists, up to the first that lies outside `range(end)`."""
    blocks = np.cumsum(lut_row[: max(count, 0)], dtype=np.int32)
    return blocks[np.logical_and.accumulate((blocks >= 0) & (blocks < end))]
