"""Classifying on the host: `host_ref`, for any kind of array."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

import host_ref
from host_ref.geometry import count_blocks
from host_ref.token_mask import BLKK, BLKQ, FIRST_STORED, classify_row, key_extents, row_offsets
from sparge._classify.sources import Sources
from sparge._core.arrays import from_numpy, to_numpy
from sparge._core.memory import require_host_memory
from sparge._masks.tables import MaskTables, bias_of_head


@np.errstate(all="ignore")
def classify(sources: Sources, room: int | None) -> MaskTables:
    """As `forward.classify`."""
    batch, heads, sq, sk = sources.shape
    shape = batch, heads, count_blocks(sq, BLKQ), count_blocks(sk, BLKK)
    require_host_memory(10 * math.prod(shape) + 32 * BLKQ * sk, "Classifying the mask")
    tensor, ranges, known = (x if x is None else to_numpy(x) for x in sources[3:])
    offsets = row_offsets(tensor) if tensor is not None and sources.has_bias else None
    function = None
    if sources.function is not None:
        function = sources.function._program.evaluator([*map(to_numpy, sources.function._tables)])

    blocks, stored = np.empty(shape, np.int32), []
    for b, h, m_block in np.ndindex(shape[:3]):
        blocks[b, h, m_block], words = classify_row(
            m_block,
            sq,
            sk,
            partial(_is_seen, function, tensor, b, h) if sources.has_bits else None,
            None if offsets is None else bias_of_head(tensor, offsets, (b, h), sq, sk),
            None if ranges is None else ranges[b % len(ranges)],
            None if known is None else known[b, h, m_block],
        )
        stored.append(words)
    count = sum(map(len, stored))
    blocks[blocks == FIRST_STORED] += np.arange(count, dtype=np.int32)
    spare = np.zeros((max(room or count, 1) - count, BLKQ), np.uint64)
    bits = np.concatenate([*stored, spare]).view(np.int64)
    lut, counts = host_ref.encode_lut(blocks)
    tables = MaskTables(blocks, key_extents(blocks), lut, counts, bits, offsets)
    return tables.map_arrays(lambda x: from_numpy(x, sources.place))


def _is_seen(
    function: Callable | None, mask: NDArray | None, b: int, h: int, queries: NDArray, keys: NDArray
) -> NDArray:
    seen = np.True_ if function is None else function(0, b, h, queries, keys, 0) != 0
    if mask is None:
        return np.asarray(seen)
    return seen & mask[tuple(x % n for x, n in zip((b, h, queries, keys), mask.shape, strict=True))]
