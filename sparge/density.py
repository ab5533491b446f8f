"""The share of the visible blocks that a map keeps."""

from typing import Any

import numpy as np

from sparge.arrays import Array, is_tensor, to_numpy
from sparge.masks import Masks
from sparge.request import Options
from sparge.shapes import to_bhsd
from sparge.visibility import Visibility


def remember_visibility(q: Array, k: Array, options: Options) -> Visibility | None:
    """With copies of the arrays: a density may be read after the caller has changed them."""
    if not options.is_causal and options.masks is None:
        return None
    (batch, _, sq, _), (_, _, sk, _) = (to_bhsd(x.shape, options.layout) for x in (q, k))
    masks = Masks() if options.masks is None else Masks(*[_copy(x) for x in options.masks])
    return Visibility(batch, sq, sk, options.is_causal, _copy(options.q_offset), masks)


def density(block_map: Array, blkq: int, blkk: int, visibility: Visibility | None) -> float:
    """Waits for the device. With no visible block at all, the density is 0."""
    maps = to_numpy(block_map)
    if visibility is None:
        return int(np.count_nonzero(maps)) / maps.size
    kept = total = 0
    for b, sight in enumerate(sight for part in visibility.parts() for sight in part.sights):
        visible = sight.visible(blkq, blkk)
        nq, nk = visible.shape
        kept += int(np.count_nonzero(maps[b % len(maps), :, :nq, :nk] * visible))
        total += int(np.count_nonzero(visible)) * maps.shape[1]
    return kept / max(total, 1)


def _copy(x: Any) -> Any:
    return x.clone() if is_tensor(x) else x.copy() if isinstance(x, np.ndarray) else x
