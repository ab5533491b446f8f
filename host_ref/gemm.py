"""Segment GEMM: each segment of rows times its own weight, summed in float32."""

import numpy as np
from numpy.typing import NDArray

SCALE_BLOCK = 128


def clamped_indptr(bounds: NDArray, are_lengths: bool, rows: int) -> NDArray:
    """The segments' offsets, made non-decreasing and at most `rows`."""
    bounds = np.clip(bounds.astype(np.int64), 0, rows)
    if are_lengths:
        return np.minimum(np.cumsum([0, *bounds]), rows)
    return np.maximum.accumulate(bounds)


@np.errstate(all="ignore")
def segment_gemm(
    x: NDArray,
    weights: NDArray,
    indptr: NDArray,
    weight_indices: NDArray | None,
    out: NDArray,
    x_scales: NDArray | None = None,
    weight_scales: NDArray | None = None,
) -> None:
    """For weights `[count, d_in, d_out]`. A segment whose weight does not exist gets zeros.

    The scales are for blocks of 1 x 128 of x, and of 128 x 128 of a weight.
    """
    for segment in np.flatnonzero(np.diff(indptr)):
        rows = slice(indptr[segment], indptr[segment + 1])
        weight = segment if weight_indices is None else weight_indices[segment]
        if not 0 <= weight < len(weights):
            out[rows] = 0
            continue
        a, b = x[rows].astype(np.float32), weights[weight].astype(np.float32)
        if x_scales is not None and weight_scales is not None:
            depth, columns = (np.arange(side) // SCALE_BLOCK for side in b.shape)
            a *= x_scales[rows, depth]
            b *= weight_scales[weight][depth[:, None], columns]
        out[rows] = a @ b
