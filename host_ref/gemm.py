"""Segment GEMM: each segment of rows times its own weight, summed in float32."""

import numpy as np
from numpy.typing import NDArray


def clamped_indptr(bounds: NDArray, are_lengths: bool, rows: int) -> NDArray:
    """The segments' offsets, made non-decreasing and at most `rows`."""
    bounds = np.clip(bounds.astype(np.int64), 0, rows)
    if are_lengths:
        return np.minimum(np.cumsum([0, *bounds]), rows)
    return np.maximum.accumulate(bounds)


@np.errstate(all="ignore")
def segment_gemm(
    x: NDArray, weights: NDArray, indptr: NDArray, weight_indices: NDArray | None, out: NDArray
) -> None:
    """For weights `[count, d_in, d_out]`. A segment whose weight does not exist gets zeros."""
    for segment in np.flatnonzero(np.diff(indptr)):
        rows = slice(indptr[segment], indptr[segment + 1])
        weight = segment if weight_indices is None else weight_indices[segment]
        if 0 <= weight < len(weights):
            out[rows] = x[rows].astype(np.float32) @ weights[weight].astype(np.float32)
        else:
            out[rows] = 0
