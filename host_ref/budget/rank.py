"""How much error each block of a head would leave if its means stood in for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import Head
from host_ref.budget.blocks import BLKK, BLKQ, block_means, in_blocks, log_total, weigh_blocks
from host_ref.geometry import any_in_block, divisors
from host_ref.mask import Mask

HIDDEN, FORCED = 0, 4095  # The levels of a block that is not visible, and of one that must be kept
LEVELS_IN_OCTAVE, LEVEL_OF_ONE = 32, 3072
# A stand-in with a key's worth of weight for each of its keys always falls short. It makes up this
# share of the pooled query's shortfall, in the logarithm, since the real queries differ from that.
BONUS_SHARE, MOST_BONUS = 0.75, 8.0
EXPLAINED = 0.9  # Of the part of a block's squared weights that an even spread would have
LEAST_SPREAD = 2.0**-16  # Of the keys' mean square. Less is lost in rounding.
ROWS_AT_ONCE = 128


class Ranking(NamedTuple):
    """`[nq, nk]` each."""

    levels: NDArray  # The logarithm of the expected error, in steps
    cut: NDArray  # Visible, but not to every query: no stand-in may take its place
    log_weight: NDArray  # In base 2: for how many keys a stand-in counts


def rank_blocks(
    qkv: Sequence[NDArray], head: Head, mask: Mask, dense_q: NDArray, dense_k: NDArray
) -> Ranking:
    """For one head's ordered tokens."""
    (q, k, _), kept = qkv, mask.kept
    sizes, visible = divisors(kept, BLKK), mask.visible(BLKQ, BLKK)
    cut = visible & mask.cut(BLKQ, BLKK)

    pooled = block_means(q, BLKQ, np.ones(len(q), bool))
    log_mass, unevenness, shortfall = np.empty((3, *visible.shape), np.float32)
    for rows in (slice(i, i + ROWS_AT_ONCE) for i in range(0, len(pooled), ROWS_AT_ONCE)):
        shares, log_mass[rows], mean = weigh_blocks(pooled[rows], k, head, kept, kept[None])
        unevenness[rows] = np.square(shares).sum(2) - EXPLAINED / sizes
        shortfall[rows] = log_mass[rows] - mean - np.log2(sizes)

    log_error = log_mass - log_total(log_mass, visible) + _log_spread(k, sizes)
    log_weight = np.log2(sizes) + np.zeros(visible.shape)
    forced = cut | any_in_block(dense_q, BLKQ)[:, None] | any_in_block(dense_k & kept, BLKK)
    if mask.is_causal:  # No bonus: the pooled query would carry later tokens into the weights.
        forced |= mask.sink(BLKK)
    else:
        log_error += np.log2(unevenness) / 2
        log_weight += np.fmin(np.fmax(BONUS_SHARE * shortfall, 0), MOST_BONUS)

    steps = np.fmin(np.fmax(log_error * LEVELS_IN_OCTAVE + LEVEL_OF_ONE, HIDDEN + 1), FORCED - 1)
    levels = np.where(forced, FORCED, steps.astype(np.int32)) * visible
    levels[np.arange(len(levels)), levels.argmax(1)] = FORCED
    return Ranking(levels * visible, cut, log_weight)


def _log_spread(k: NDArray, sizes: NDArray) -> NDArray:
    """Of each block's keys around their mean."""
    blocks = in_blocks(k, BLKK)
    square = np.square(blocks).sum((1, 2)) / sizes
    variance = square - np.square(blocks.sum(1)).sum(1) / sizes**2
    return np.log2(np.fmax(variance, square * LEAST_SPREAD)) / 2
