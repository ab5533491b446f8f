"""The share of the visible blocks that a map keeps."""

from typing import Any

import numpy as np

from sparge._attention.args import Options
from sparge._core.arrays import Array, is_tensor, to_numpy
from sparge._core.shapes import to_bhsd
from sparge._masks.spec import Masks
from sparge._masks.visibility import Visibility
from sparge._select.order import TokenOrder


def remember_visibility(q: Array, k: Array, options: Options) -> Visibility | None:
    """With copies of the arrays: a density may be read after the caller has changed them."""
    if not options.is_causal and options.masks is None:
        return None
    (batch, _, sq, _), (_, _, sk, _) = (to_bhsd(x.shape, options.layout) for x in (q, k))
    masks = Masks() if options.masks is None else Masks(*[_copy(x) for x in options.masks])
    return Visibility(batch, sq, sk, options.is_causal, _copy(options.q_offset), masks)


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
    for b, sight in enumerate(sight for part in visibility.parts() for sight in part.sights):
        flags = sight.kept[None]
        if k_order is not None:  # They follow their keys, so each KV head has its own.
            flags = sight.kept.take(k_order[b, :, : len(sight.kept)], mode="clip")
        for heads, row in zip(np.split(maps[b % len(maps)], len(flags)), flags, strict=True):
            visible = sight._replace(kept=row).visible(blkq, blkk)
            nq, nk = visible.shape
            kept += int(np.count_nonzero(heads[:, :nq, :nk] * visible))
            total += int(np.count_nonzero(visible)) * len(heads)
    return kept / max(total, 1)


def _copy(x: Any) -> Any:
    return x.clone() if is_tensor(x) else x.copy() if isinstance(x, np.ndarray) else x
