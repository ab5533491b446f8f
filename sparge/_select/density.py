"""The share of the visible blocks that a map keeps."""

import numpy as np

from sparge._core.arrays import Array, to_numpy
from sparge._masks.visibility import Visibility
from sparge._select.order import TokenOrder


def density(
    block_map: Array,
    blkq: int,
    blkk: int,
    visibility: Visibility | None,
    order: TokenOrder | None = None,
) -> float:
    """Waits for the device. With no visible block at all, the density is 0."""
    maps = to_numpy(block_map)
    if visibility is None:
        return int(np.count_nonzero(maps)) / maps.size
    k_order = None if order is None else to_numpy(order.k)
    kept = total = 0
    for b, mask in enumerate(mask for x in visibility.sub_batches() for mask in x.masks):
        flags = mask.kept[None]
        if k_order is not None:  # They follow their keys, so each KV head has its own.
            flags = mask.kept.take(k_order[b, :, : len(mask.kept)], mode="clip")
        for heads, row in zip(np.split(maps[b % len(maps)], len(flags)), flags, strict=True):
            visible = mask._replace(kept=row).visible(blkq, blkk)
            nq, nk = visible.shape
            kept += int(np.count_nonzero(heads[:, :nq, :nk] * visible))
            total += int(np.count_nonzero(visible)) * len(heads)
    return kept / max(total, 1)
