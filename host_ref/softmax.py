"""`softmax(logits) @ values`, with the two steps that depend on tiles: PV skip and fp8 P."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from host_ref.quantize import E4M3_MAX, integer_exp2, round_e4m3

LOG2_E = np.float32(1.442695)
TILE_QUERIES, TILE_KEYS = 64, 64
# Of P. With "integer exp", the row sums are those of the rounded P.
Rounding = Literal["e4m3", "integer exp"]


def soft_cap(logits: NDArray, softcap: float) -> NDArray:
    """`softcap * tanh(logits / softcap)`. A `softcap` of 0 means no cap."""
    return np.float32(softcap) * np.tanh(logits / np.float32(softcap)) if softcap else logits


def mask_skipped_tiles(logits: NDArray, keys: NDArray, pvthreshd: float) -> None:
    """Masks tiles where all queries have `tile_max + pvthreshd <= row_max` so far, in base 2."""
    tile, tile_max = _tile_maxima(logits, keys)
    before = np.maximum.accumulate(tile_max, axis=1)[:, :-1]
    skipped = np.zeros(tile_max.shape, bool)
    skipped[:, 1:] = tile_max[:, 1:] * LOG2_E + np.float32(pvthreshd) <= before * LOG2_E
    for rows in (slice(i, i + TILE_QUERIES) for i in range(0, len(logits), TILE_QUERIES)):
        logits[rows, skipped[rows, tile].all(0)] = -np.inf


def softmax(logits: NDArray, sink: float = -np.inf) -> NDArray:
    """Zeros for a row that is all masked."""
    row_max = _or_zero(logits.max(axis=1, keepdims=True, initial=sink))
    p = np.exp(logits - row_max)
    row_sum = p.sum(axis=1, keepdims=True) + np.exp(np.float32(sink) - row_max)
    return p / np.where(row_sum == 0, 1, row_sum)


def softmax_v(
    logits: NDArray, keys: NDArray, values: NDArray, rounding: Rounding | None = None
) -> tuple[NDArray, NDArray]:
    """The output and the LSE. `keys` has the key index of each column. Overwrites the logits."""
    row_max = _or_zero(logits.max(axis=1, keepdims=True))
    logits -= row_max
    rounded = _quantized_p(logits, keys, rounding) if rounding else None
    p = rounded if rounded is not None and rounding == "integer exp" else np.exp(logits, out=logits)
    row_sum = p.sum(axis=1, keepdims=True)
    out = (p if rounded is None else rounded) @ values / row_sum
    return np.where(row_sum == 0, 0, out), (row_max + np.log(row_sum))[:, 0]


def with_sink(out: ArrayLike, lse: ArrayLike, sink: float) -> tuple[ArrayLike, ArrayLike]:
    """The output and the LSE with one more key, whose logit is `sink` and whose value is 0."""
    if sink == -np.inf:
        return out, lse
    whole = np.logaddexp(lse, np.float32(sink))
    return out * np.exp(lse - whole)[..., None], whole


def _quantized_p(logits: NDArray, keys: NDArray, rounding: Rounding) -> NDArray:
    """`exp(logits)` rounded to e4m3, scaled so that each row's maximum in each tile is 448."""
    tile, tile_max = _tile_maxima(logits, keys)
    logits = logits - _or_zero(tile_max)[:, tile]
    if rounding == "integer exp":
        rounded = integer_exp2(logits * LOG2_E)
    else:
        rounded = round_e4m3(np.exp(logits) * E4M3_MAX)
    return rounded * (np.exp(tile_max) / E4M3_MAX)[:, tile]


def _tile_maxima(logits: NDArray, keys: NDArray) -> tuple[NDArray, NDArray]:
    """The tile of each column, and each row's largest logit in each tile."""
    starts = np.diff(keys // TILE_KEYS, prepend=-1) != 0
    return np.cumsum(starts) - 1, np.maximum.reduceat(logits, np.flatnonzero(starts), axis=1)


def _or_zero(row_max: NDArray) -> NDArray:
    """0 for a fully masked row, where `logits - row_max` would be NaN."""
    return np.where(np.isneginf(row_max), np.float32(0), row_max)
