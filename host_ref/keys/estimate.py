"""`Within`: measures the error of sampled queries at a few levels, and interpolates between them.

A level is a share of the keys that are not computed anyway. Its odds, `share / (1 - share)`, grow
by one factor from level to level, and the error then falls by about one factor too.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import Head
from host_ref.budget.estimate import GROUPS
from host_ref.keys.choose import Segment, Summary
from host_ref.keys.draw import ScoredHead
from host_ref.keys.sample import PAIRS, sample_pairs
from host_ref.keys.scores import count_probes, logits_of
from host_ref.keys.values import draw_columns, margin_for_large_values

LEVELS, FIRST_LOG_ODDS, LOG_ODDS_STEP = 6, -7, 1.6
STEEPEST = 8  # The most by which the error is taken to fall from one level to the next
# Of the sample, added to its error. Queries that keep their order have errors with longer tails.
STANDARD_ERRORS, STANDARD_ERRORS_IN_ORDER = 1.25, 2
DENSE_FROM = 0.92  # Above this density, lists cost about what skipping saves.


def keys_for_error(
    qkv: Sequence[NDArray],
    options: Head,
    head: ScoredHead,
    segment: Segment,
    is_real: NDArray,
    rel_l1: float,
) -> float:
    """`is_real` says which of the reordered queries are not padding."""
    q, k, v = qkv
    scales = [segment.scale_for(_keys_at(segment, level)) for level in range(LEVELS)]
    probes = count_probes(head.mask.is_positional, q.shape[1])
    pairs = list(sample_pairs(q, probes, segment, is_real, options.indices[1]))
    queries = np.concatenate([x.queries for x in pairs])
    p = np.where(head.mask.sees(queries), logits_of(q[queries], k, options), -np.inf)
    p = np.exp2(p - np.fmax(p.max(1, keepdims=True), np.finfo(np.float32).min))
    columns = draw_columns(v, head.mask.kept)
    errors, size = np.empty((PAIRS, LEVELS)), 0.0
    for i, (pair, of_pair) in enumerate(zip(pairs, p.reshape(PAIRS, 2, -1), strict=True)):
        if i == 0 or pair.block is not pairs[i - 1].block:
            weights, terms = _draw_levels(head, pair.block, scales)
        values = columns[i % GROUPS]
        exact, out = _average(of_pair, values), _average(weights * of_pair, values)
        out = out * (1 - terms.sum(2, keepdims=True)) + terms @ values
        errors[i] = np.abs(out - exact).sum(2) @ pair.weights
        size += float(np.abs(exact).sum(1) @ pair.weights)
    standard_errors = STANDARD_ERRORS_IN_ORDER if head.mask.is_positional else STANDARD_ERRORS
    margin = standard_errors * errors.std(0) * PAIRS**0.5
    relative = (errors.sum(0) + margin) / np.fmax(size, 2.0**-120)
    allowed = rel_l1 / margin_for_large_values(head.value_scores[head.mask.kept])
    keys = _keys_at(segment, _level_for(relative, allowed))
    return segment.visible if keys > DENSE_FROM * segment.visible else keys


def _keys_at(segment: Segment, level: float) -> float:
    share = 1 / (1 + np.exp2(-FIRST_LOG_ODDS - LOG_ODDS_STEP * level))
    return float(segment.curve[0] + share * (segment.visible - segment.curve[0]))


def _average(p: NDArray, values: NDArray) -> NDArray:
    row_sum = p.sum(-1, keepdims=True)
    return np.where(row_sum == 0, 0, p @ values / row_sum)


def _draw_levels(
    head: ScoredHead, block: Summary, scales: Sequence[float]
) -> tuple[NDArray, NDArray]:
    """`[LEVELS, 1, sk]` each: the keys' weights, and their terms of the residual."""
    sampled, (factors, residual_scales) = (
        head.keys(block.m_block).sampled,
        block.draw(np.array(scales)),
    )
    weights, terms = zip(*(head.draw(block.m_block, sampled, x) for x in factors), strict=True)
    return np.array(weights)[:, None], (np.array(terms) * residual_scales[:, None])[:, None]


def _level_for(errors: NDArray, allowed: float) -> float:
    """The fractional level from which on the error is allowed. The outer steps are extrapolated."""
    failing = np.flatnonzero(~(errors <= allowed))
    level = failing[-1] if len(failing) else 0
    falls = np.log2(np.fmin(np.fmax(errors[:-1] / errors[1:], 1), STEEPEST))
    fall = falls[min(level, LEVELS - 2)]
    steps = np.log2(errors[level] / allowed) / fall
    if not len(failing):
        return float(np.fmax(steps, -1))
    if level == LEVELS - 1:
        return float(level + np.fmin(steps, np.inf))
    # Where each step falls further than the one before, log(error) lies above its chord.
    bend = np.clip(np.diff(falls)[max(level - 1, 0)], 0, fall)
    steps = np.fmin(steps, 1)
    return float(level + np.fmin(steps + steps * (1 - steps) * bend / (2 * fall), 1))
