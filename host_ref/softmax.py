"""`softmax(logits) @ values`, and the two variants that work tile by tile."""

import numpy as np
from numpy.typing import NDArray

from host_ref.quantize import E4M3_MOST, round_e4m3

LOG2_E = np.float32(1.442695)
TILE_QUERIES, TILE_KEYS = 64, 64


def soft_cap(logits: NDArray, softcap: float) -> NDArray:
    """0 is no cap."""
    return np.float32(softcap) * np.tanh(logits / np.float32(softcap)) if softcap else logits


def drop_faint_tiles(logits: NDArray, keys: NDArray, pvthreshd: float) -> None:
    """Hides each tile that, for all its queries, lies `pvthreshd` below the tiles before it."""
    tile, tops = _tile_tops(logits, keys)
    before = np.maximum.accumulate(tops, axis=1)[:, :-1]
    faint = np.zeros(tops.shape, bool)
    faint[:, 1:] = tops[:, 1:] * LOG2_E + np.float32(pvthreshd) <= before * LOG2_E
    for rows in (slice(i, i + TILE_QUERIES) for i in range(0, len(logits), TILE_QUERIES)):
        logits[rows, faint[rows, tile].all(0)] = -np.inf


def weigh(
    logits: NDArray, keys: NDArray, values: NDArray, rounds_weights: bool
) -> tuple[NDArray, NDArray]:
    """The output and the LSE. `keys` numbers the columns. Overwrites the logits."""
    top = _or_zero(logits.max(axis=1, keepdims=True))
    logits -= top
    rounded = _rounded_weights(logits, keys) if rounds_weights else None
    weights = np.exp(logits, out=logits)
    total = weights.sum(axis=1, keepdims=True)
    out = (weights if rounded is None else rounded) @ values / total
    return np.where(total == 0, 0, out), (top + np.log(total))[:, 0]


def _rounded_weights(logits: NDArray, keys: NDArray) -> NDArray:
    """`exp(logits)`, through e4m3 with the largest of each tile's row as 448."""
    tile, tops = _tile_tops(logits, keys)
    rounded = round_e4m3(np.exp(logits - _or_zero(tops)[:, tile]) * E4M3_MOST)
    return rounded * (np.exp(tops) / E4M3_MOST)[:, tile]


def _tile_tops(logits: NDArray, keys: NDArray) -> tuple[NDArray, NDArray]:
    """The tile of each column, and each row's largest logit in each tile."""
    starts = np.diff(keys // TILE_KEYS, prepend=-1) != 0
    return np.cumsum(starts) - 1, np.maximum.reduceat(logits, np.flatnonzero(starts), axis=1)


def _or_zero(top: NDArray) -> NDArray:
    """What to subtract from logits, of which all may be hidden."""
    return np.where(np.isneginf(top), np.float32(0), top)
