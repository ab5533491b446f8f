"""The share of the visible blocks that a map keeps."""

from dataclasses import dataclass

import numpy as np

from host_ref.geometry import visible_blocks
from sparge.arrays import Array, to_numpy
from sparge.backends.host import host_offsets
from sparge.options import Series


@dataclass(frozen=True, eq=False)
class CausalMask:
    sq: int
    sk: int
    q_offset: Series


def density(block_map: Array, blkq: int, blkk: int, mask: CausalMask | None) -> float:
    """Waits for the device. With no visible block at all, the density is 0."""
    kept = to_numpy(block_map)
    if mask is None:
        return int(np.count_nonzero(kept)) / kept.size
    offsets = np.atleast_1d(host_offsets(mask.q_offset))
    counts = [visible_blocks(mask.sq, mask.sk, blkq, blkk, x) for x in offsets]
    visible = np.arange(kept.shape[-1]) < np.array(counts)[:, None, :, None]
    kept, visible = np.broadcast_arrays(kept, visible)
    return int(np.count_nonzero(kept & visible)) / max(int(np.count_nonzero(visible)), 1)
