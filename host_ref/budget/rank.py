"""How much error each block of a head would leave if its means stood in for it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.budget.blocks import BLKK, BLKQ, block_means, in_blocks, log_total, weigh_blocks
from host_ref.geometry import any_in_block, block_sizes, first_diagonal_block, visible_blocks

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
    diagonal: NDArray  # Visible, but not to every query: no stand-in may take its place
    log_weight: NDArray  # In base 2: for how many keys a stand-in counts


def rank_blocks(
    q: NDArray, k: NDArray, scale: float, offset: int | None, dense_q: NDArray, dense_k: NDArray
) -> Ranking:
    """For one head's ordered tokens. `offset` is that of the causal mask, if there is one."""
    sq, sk = len(q), len(k)
    sizes = block_sizes(sk, BLKK)
    column = np.arange(len(sizes))
    visible = column < visible_blocks(sq, sk, BLKQ, BLKK, offset)[:, None]

    pooled = block_means(q, BLKQ)
    log_mass, unevenness, shortfall = np.empty((3, *visible.shape), np.float32)
    for rows in (slice(i, i + ROWS_AT_ONCE) for i in range(0, len(pooled), ROWS_AT_ONCE)):
        shares, log_mass[rows], mean = weigh_blocks(pooled[rows], k, scale, np.array([sk - 1]))
        unevenness[rows] = np.square(shares).sum(2) - EXPLAINED / sizes
        shortfall[rows] = log_mass[rows] - mean - np.log2(sizes)

    log_error = log_mass - log_total(log_mass, visible) + _log_spread(k)
    log_weight = np.log2(sizes) + np.zeros(visible.shape)
    forced = any_in_block(dense_q, BLKQ)[:, None] | any_in_block(dense_k, BLKK)
    if offset is None:
        log_error += np.log2(unevenness) / 2
        log_weight += np.fmin(np.fmax(BONUS_SHARE * shortfall, 0), MOST_BONUS)
        diagonal = np.zeros_like(visible)
    else:  # No bonus: the pooled query would carry later tokens into the weights.
        diagonal = visible & (column >= first_diagonal_block(sq, sk, BLKQ, BLKK, offset)[:, None])
        forced = forced | diagonal | (column == 0)

    steps = np.fmin(np.fmax(log_error * LEVELS_IN_OCTAVE + LEVEL_OF_ONE, HIDDEN + 1), FORCED - 1)
    levels = np.where(forced, FORCED, steps.astype(np.int32)) * visible
    levels[np.arange(len(levels)), levels.argmax(1)] = FORCED
    return Ranking(levels * visible, diagonal, log_weight)


def _log_spread(k: NDArray) -> NDArray:
    """Of each block's keys around their mean."""
    blocks, sizes = in_blocks(k, BLKK), block_sizes(len(k), BLKK)
    square = np.square(blocks).sum((1, 2)) / sizes
    variance = square - np.square(blocks.sum(1)).sum(1) / sizes**2
    return np.log2(np.fmax(variance, square * LEAST_SPREAD)) / 2
