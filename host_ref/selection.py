"""Block scores, their softmax and the choice of K blocks: steps 4 and 5 of the block-map rule.

The arithmetic is that of `hip_kernels/select/meansim/score.h` and `cutoff.h`.
"""

import numpy as np
from numpy.typing import NDArray

from host_ref.softmax import LOG2_E

LARGEST = np.finfo(np.float32).max
TANH_LIMIT = np.float32(4.9)  # A little beyond it, the continued fraction exceeds 1.
EXP_BITS = 31  # In fixed point, exp(0) is 2**31.
# 2**f on [0, 1], highest power first. No coefficient is negative and their sum is at most 2, so
# a higher score never gets a lower exp, whatever the rounding.
EXP2_POLYNOMIAL = np.array(
    [0.0018671183, 0.009017055, 0.055799894, 0.24016446, 0.6931513, 1.0], np.float32
)


def scores(pooled_q: NDArray, pooled_k: NDArray, scale: float, softcap: float) -> NDArray:
    """`scale * pooled_q @ pooled_k.T`, summed left to right, capped and made finite."""
    s = np.zeros((len(pooled_q), len(pooled_k)), np.float32)
    for q_column, k_column in zip(pooled_q.T, np.ascontiguousarray(pooled_k.T), strict=True):
        s += q_column[:, None] * k_column
    score = s * np.float32(scale)
    return np.nan_to_num(capped(score, softcap) if softcap else score, nan=-float(LARGEST))


def capped(score: NDArray, softcap: float) -> NDArray:
    """`softcap * tanh(score / softcap)`, by Lambert's continued fraction for tanh."""
    x = np.fmin(np.fmax(score / np.float32(softcap), -TANH_LIMIT), TANH_LIMIT)
    y = x * x
    a, b, c, d, e, f = np.array([378, 17325, 135135, 28, 3150, 62370], np.float32)
    return np.float32(softcap) * (x * (((y + a) * y + b) * y + c) / (((d * y + e) * y + f) * y + c))


def fixed_point_exp(score: NDArray, row_max: NDArray) -> NDArray:
    """`exp(score - row_max)` in fixed point, so that sums do not depend on their order."""
    exponent = np.maximum((score - row_max) * LOG2_E, np.float32(-EXP_BITS - 1))
    whole = np.floor(exponent)
    fraction = exponent - whole
    power = np.zeros_like(fraction)
    for coefficient in EXP2_POLYNOMIAL:
        power = power * fraction + coefficient
    return np.ldexp(power, whole.astype(np.int32) + EXP_BITS).astype(np.int64)


def choose(
    score: NDArray,
    candidate: NDArray,
    ranked: NDArray,
    cdfthreshd: float,
    topk: float,
    stops_short: bool = False,
) -> NDArray:
    """In each row, the highest-scoring candidates, by top-k or by the CDF of their softmax.

    Top-k keeps `floor(topk * ranked)` blocks. With `stops_short`, the block at which the CDF
    passes `cdfthreshd` is left out.
    """
    score = np.where(candidate, score, np.float32(-np.inf))
    if topk > 0:
        weight = candidate.astype(np.int64)
        target = np.floor(np.float32(topk) * ranked.astype(np.float32)).astype(np.float64)
    elif cdfthreshd < 1:
        weight = fixed_point_exp(score, score.max(axis=1, keepdims=True, initial=-LARGEST))
        total = weight.sum(axis=1).astype(np.float64)
        passed = np.minimum(np.floor(cdfthreshd * total) + 1, total)
        target = passed if stops_short else np.ceil(cdfthreshd * total)
    else:
        return candidate

    order = np.argsort(-score, axis=1, kind="stable")
    in_order = np.take_along_axis(weight, order, axis=1)
    taken = np.cumsum(in_order, axis=1) - in_order < np.maximum(target, 1)[:, None]
    if stops_short and not topk > 0:
        taken = np.arange(taken.shape[1]) < np.maximum(taken.sum(axis=1, keepdims=True) - 1, 1)
    chosen = np.empty_like(candidate)
    np.put_along_axis(chosen, order, taken, axis=1)
    return chosen & candidate
