"""Scores the keys of each head, chooses their chances, and draws them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import Head
from host_ref.budget.blocks import BLKQ
from host_ref.budget.estimate import SAMPLES
from host_ref.geometry import KEYS, QUERIES, Range, any_in_block, count_blocks, dense_tokens
from host_ref.keys.choose import Segment, summarize
from host_ref.keys.draw import Drawn, ScoredHead, draw_block
from host_ref.keys.estimate import keys_for_error
from host_ref.keys.scores import score_keys, score_values
from host_ref.mask import Mask, only_kept


class Chances(NamedTuple):
    """All that decides the draw in one sequence. The arrays may have room for more tokens."""

    scores: NDArray  # uint8 [q_heads, nq, keys]
    value_scores: NDArray  # uint8 [kv_heads, keys]
    draws: NDArray  # float32 [q_heads, nq, 2]: each Q block's factor and residual scale

    def of_head(self, h: int, mask: Mask, dense_ranges: Sequence[Range]) -> ScoredHead:
        sk, kv_head = len(mask.kept), h * len(self.value_scores) // len(self.scores)
        scores = self.scores[h, :, :sk], self.value_scores[kv_head, :sk]
        return ScoredHead(*scores, mask.of_head(h), dense_tokens(dense_ranges, KEYS, sk))


class Goal(NamedTuple):
    is_error: bool
    amount: float  # The density, or the error
    dense_ranges: Sequence[Range]
    dense_last_queries: int
    segment_q_blocks: int


@np.errstate(all="ignore")
def choose_chances(
    qkv: Sequence[NDArray],
    q_order: NDArray,
    mask: Mask,
    options: Head,
    goal: Goal,
    to: Chances,
) -> None:
    """For one sequence, whose arrays are `[heads, tokens, dim]`."""
    group, sk = len(qkv[0]) // len(qkv[1]), len(mask.kept)
    is_last = mask.holds_last_queries(BLKQ, goal.dense_last_queries)
    dense_queries = dense_tokens(goal.dense_ranges, QUERIES, mask.sq)
    for h, queries in enumerate(qkv[0]):
        if h % group == 0:
            k, v = (only_kept(x[h // group], mask.kept).astype(np.float32) for x in qkv[1:])
            if goal.is_error:
                to.value_scores[h // group, :sk] = score_values(v, mask.kept)
        tokens = q_order[h, : mask.sq]
        q, is_real = queries[tokens], ~mask.padding()[tokens]
        is_dense = is_last | any_in_block(dense_queries[tokens], BLKQ)
        to.scores[h, : len(is_dense), :sk] = score_keys(q, k, options, mask.of_head(h))
        head = to.of_head(h, mask, goal.dense_ranges)
        blocks = [summarize(head, i, x) for i, x in enumerate(is_dense)]
        for first in range(0, len(blocks), goal.segment_q_blocks):
            segment = Segment(blocks[first : first + goal.segment_q_blocks])
            if not goal.is_error:
                keys = segment.keys_for_density(goal.amount, is_last)
            elif mask.sq <= SAMPLES:
                keys = segment.visible
            else:
                own = options._replace(indices=(0, h, h // group))
                keys = keys_for_error((q, k, v), own, head, segment, is_real, goal.amount)
            to.draws[h, first : first + len(segment.blocks)] = segment.draws(keys)


def draw_keys(
    v: NDArray, mask: Mask, dense_ranges: Sequence[Range], chances: Chances
) -> Iterator[list[Drawn]]:
    """The Q blocks of each head of one sequence."""
    for h, draws in enumerate(chances.draws):
        head = chances.of_head(h, mask, dense_ranges)
        values = only_kept(v[h * len(v) // len(chances.draws)], mask.kept).astype(np.float32)
        if mask.is_positional:  # A term of 0 does not cancel a later token's NaN or infinity.
            values[~np.isfinite(values)] = 0
        with np.errstate(all="ignore"):
            drawn = [
                draw_block(head, i, values, draws[i]) for i in range(count_blocks(mask.sq, BLKQ))
            ]
        yield drawn
