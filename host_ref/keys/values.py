"""`Within`: what the outliers among V's columns and tokens mean for the estimate."""

import numpy as np
from numpy.typing import NDArray

from host_ref.budget.blocks import stratified_sample
from host_ref.budget.draw import draw_by_magnitude
from host_ref.budget.estimate import COLUMNS
from host_ref.keys.choose import GRID

SAMPLED_VALUES = 32
LARGE_VALUE = 14  # The value score of about five times the typical norm
OUTLIER_NORM = 44  # An outlier counts for this value score: 1,000 times the typical norm.
MARGIN = 48


def draw_columns(v: NDArray, kept: NDArray) -> list[NDArray]:
    """The weighted columns of each group of pairs. Large columns get more groups, at less weight.

    Each group leaves out another of its 8. A GPU puts ones there, which give it the sums of P.
    """
    first, end = kept.argmax(), len(kept) - kept[::-1].argmax()
    sample = v[first + stratified_sample(SAMPLED_VALUES, int(end - first))]
    drawn = zip(*draw_by_magnitude(np.abs(sample).sum(0)), strict=True)
    return [
        np.float32(weight) * np.delete(v[:, start : start + COLUMNS], group % COLUMNS, 1)
        for group, (start, weight) in enumerate(drawn)
    ]


def margin_for_large_values(value_scores: NDArray) -> float:
    """By how much to lower the allowed error: `1 + MARGIN * sqrt(sum(large**2)) / sum(norms)`.

    A query whose list lacks its best keys gives too much weight to the others. If one of those has
    a large value, a few such queries hold most of the error, and a sample is likely to miss them.
    """
    norms = GRID[np.minimum(value_scores, OUTLIER_NORM)]
    return float(
        1 + MARGIN * np.linalg.norm(norms[value_scores >= LARGE_VALUE]) / max(norms.sum(), 1)
    )
