"""`Within`: the error of a sample of queries on a ladder of densities, and the rung to stand on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import Head
from host_ref.budget.blocks import (
    BLKK,
    BLKQ,
    block_means,
    in_blocks,
    log_total,
    spread_sample,
    weigh_blocks,
)
from host_ref.budget.rank import HIDDEN, Ranking
from host_ref.mask import Mask

# Each group of sampled queries is measured in its own few columns of V.
GROUPS, GROUP_QUERIES, COLUMNS = 16, 32, 8
SAMPLES = GROUPS * GROUP_QUERIES
DENSITY_LEVELS, OCTAVES = 32, 7  # The densities rise evenly in the logarithm, up to 1.
HEAD_LIMIT = 1.35  # The most for one head, as a multiple of the error that the user names
DENSE_FROM = 0.92  # Above this density, stand-ins cost about what skipping saves.
MOST_LOG_WEIGHT, LEAST_MASS = 20, 2.0**-16  # Of a query's whole mass; they keep errors finite.


class Curve(NamedTuple):
    kept: NDArray  # [DENSITY_LEVELS] blocks
    error: NDArray  # [DENSITY_LEVELS]: the sum of |out - exact| over the sample, plus its standard error
    size: float  # The sum of |exact|


def measure(qkv: Sequence[NDArray], head: Head, mask: Mask, ranking: Ranking, salt: int) -> Curve:
    """For one head's ordered tokens."""
    q, k, v = qkv
    falling = -np.sort(-ranking.levels[ranking.levels != HIDDEN])
    if not len(falling):
        return Curve(np.zeros(DENSITY_LEVELS), np.zeros(DENSITY_LEVELS), 0.0)
    densities = np.exp2((np.arange(DENSITY_LEVELS) / (DENSITY_LEVELS - 1) - 1) * OCTAVES)
    thresholds = falling[np.maximum((densities * len(falling)).astype(int), 1) - 1]
    kept = np.searchsorted(-falling, -thresholds, "right")

    values, mean_values = in_blocks(v, BLKK), block_means(v, BLKK, mask.kept)
    errors, size = np.empty((GROUPS, GROUP_QUERIES, DENSITY_LEVELS)), 0.0
    for group, queries in enumerate(spread_sample(SAMPLES, len(q), salt).reshape(-1, GROUPS).T):
        first = group * (v.shape[1] // COLUMNS) // GROUPS * COLUMNS
        columns = slice(first, first + COLUMNS)
        seen = mask.sees(queries)
        shares, log_mass, mean_logit = weigh_blocks(q[queries], k, head, mask.kept, seen)
        levels = ranking.levels[queries // BLKQ]
        visible = (levels != HIDDEN) & seen.any(1, keepdims=True)
        total = log_total(log_mass, visible)

        mass = np.where(visible, np.exp2(log_mass - total), 0)
        parts = mass[..., None] * (shares.swapaxes(0, 1) @ values[..., columns]).swapaxes(0, 1)
        exact = parts.sum(1, keepdims=True)
        log_weight = mean_logit + ranking.log_weight[queries // BLKQ] - total
        weight = np.where(visible, np.exp2(np.fmin(log_weight, MOST_LOG_WEIGHT)), 0)
        skipped = (levels[:, None] < thresholds[:, None]).astype(np.float32)
        gained_mass = skipped @ (weight - mass)[..., None]
        gained = skipped @ (weight[..., None] * mean_values[:, columns] - parts)
        wrong = (gained - exact * gained_mass) / np.maximum(1 + gained_mass, LEAST_MASS)
        errors[group] = np.abs(wrong).sum(2)
        size += float(np.abs(exact).sum())
    return Curve(kept, errors.sum((0, 1)) + errors.std((0, 1)) * SAMPLES**0.5, size)


def blocks_to_keep(curves: Sequence[Curve], rel_l1: float) -> list[int]:
    """For each head of a sequence.

    All stand on the lowest rung at which their errors together are allowed, save that a head
    climbs on until its own error is within the limit.
    """
    limit = HEAD_LIMIT * rel_l1
    finite = [curve for curve in curves if np.isfinite(curve.size)]
    error = sum(
        (np.fmin(curve.error, limit * curve.size) for curve in finite), np.zeros(DENSITY_LEVELS)
    )
    common = _crossing(error, rel_l1 * sum(curve.size for curve in finite))
    counts = []
    for curve in curves:
        rung = max(common, _crossing(curve.error, limit * curve.size))
        count, visible = (
            np.ceil(np.interp(rung, np.arange(DENSITY_LEVELS), curve.kept)),
            curve.kept[-1],
        )
        counts.append(int(visible if count > DENSE_FROM * visible else count))
    return counts


def _crossing(error: NDArray, allowed: float) -> float:
    """The place on the ladder from which on the error is allowed.

    Between rungs the square of the error is taken to be linear. That is right for unrelated
    errors, and cautious where some blocks matter more than others.
    """
    failing = np.flatnonzero(~(error[:-1] <= allowed))
    if not len(failing):
        return 0.0
    rung = failing[-1]
    part = (1 - (allowed / error[rung]) ** 2) / (1 - (error[rung + 1] / error[rung]) ** 2)
    return float(rung + np.fmax(np.fmin(part, 1), 0))
