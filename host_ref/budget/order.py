"""An order of tokens in which each block holds like ones.

Tokens are alike if their logits are. So a token's features are its logits against a few probes from
the other side, and the tokens are halved again and again, each time into two clusters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.budget.blocks import BLKK, BLKQ, choose_highest, spread_sample
from host_ref.geometry import Range, count_blocks, dense_tokens
from host_ref.mask import Masks, each_mask, only_kept

PROBES = 64
# The share of a token's mean logit that is taken off. A softmax ignores a query's. A key's counts,
# but in full it would drown out which queries the key suits.
QUERY_CENTRING, KEY_CENTRING = 1.0, 0.375
CALIBRATION_TOKENS = 16
STEPS_IN_DEVIATION = 12  # Features have 7 bits.
SPLIT_SAMPLE = 256
SPLIT_ROUNDS = 8
PLACES, PLACES_IN_DEVIATION = 1024, 64


class Start(NamedTuple):
    order: NDArray  # The kept dense tokens, the other kept ones, and then the hidden
    dense: int
    kept: int

    def sample(self, count: int) -> NDArray:
        return self.order[spread_sample(count, max(self.kept, 1))]


@np.errstate(all="ignore")
def order_tokens(
    q: NDArray, k: NDArray, dense_ranges: Sequence[Range] = (), masks: Masks = None
) -> tuple[NDArray, NDArray]:
    """For q and for k, the int32 `[batch, heads, tokens]` token at each position."""
    q_order, k_order = np.empty(q.shape[:3], np.int32), np.empty(k.shape[:3], np.int32)
    group = q.shape[1] // k.shape[1]
    q_start = starting_order(dense_ranges, np.ones(q.shape[2], bool))
    for b, mask in enumerate(each_mask(masks, q, k)):
        k_start = starting_order(dense_ranges, mask.kept)
        for h in range(k.shape[1]):
            keys = only_kept(k[b, h], mask.kept)
            for g in range(h * group, (h + 1) * group):
                described = features(q[b, g], keys[k_start.sample(PROBES)], QUERY_CENTRING, q_start)
                q_order[b, g] = cluster(described, BLKQ, q_start)
            probes = q[b, h * group + np.arange(PROBES) % group, q_start.sample(PROBES)]
            k_order[b, h] = cluster(features(keys, probes, KEY_CENTRING, k_start), BLKK, k_start)
    return q_order, k_order


def starting_order(dense_ranges: Sequence[Range], kept: NDArray) -> Start:
    dense = dense_tokens(dense_ranges, len(kept)) & kept
    return Start(np.lexsort((~dense, ~kept)), int(dense.sum()), int(kept.sum()))


def features(x: NDArray, probes: NDArray, centring: float, start: Start) -> NDArray:
    """`[tokens, PROBES]` whole numbers from 0 to 127, in float32, where their sums are exact."""
    logits = x.astype(np.float32) @ probes.astype(np.float32).T
    logits -= logits.sum(1, keepdims=True) * np.float32(centring / PROBES)
    typical = start.sample(CALIBRATION_TOKENS)
    logits -= logits[typical].mean(0)
    gain = np.float32(STEPS_IN_DEVIATION) / np.abs(logits[typical]).mean()
    # With few bits, the gain seldom depends on the order of the sums.
    gain = (gain.view(np.uint32) & np.uint32(0xFFF00000)).view(np.float32)
    return np.floor(np.fmin(np.fmax(logits * gain + np.float32(64.5), 0), 127))


def cluster(described: NDArray, block_rows: int, start: Start) -> NDArray:
    """The blocks of kept tokens that hold no dense one are halved until they stand alone."""
    order = start.order.copy()
    fixed = count_blocks(start.dense, block_rows)
    free = count_blocks(start.kept, block_rows) - fixed
    for depth in range(max(free - 1, 0).bit_length()):
        edges = (fixed + (np.arange(2 ** (depth + 1) + 1) * free >> depth + 1)) * block_rows
        edges = np.minimum(edges, start.kept)
        for first, middle, end in zip(edges[:-1:2], edges[1::2], edges[2::2], strict=True):
            if first < middle < end:
                tokens = order[first:end]
                ahead = choose_highest(_places(described[tokens]), middle - first)
                order[first:end] = np.concatenate([tokens[ahead], tokens[~ahead]])
    return order


def _places(described: NDArray) -> NDArray:
    """Where each token lies along the line between two clusters, which 2-means finds."""
    sample = described[np.arange(SPLIT_SAMPLE) * len(described) // SPLIT_SAMPLE]
    centre = np.floor(sample.mean(0) + np.float32(0.5))
    sample = sample - centre
    to_bytes = np.float32(127) / np.maximum(np.abs(sample).sum(0).max(), np.float32(1))
    ahead = np.arange(SPLIT_SAMPLE) < SPLIT_SAMPLE // 2
    for _ in range(SPLIT_ROUNDS):
        sides = np.where(ahead, 1, -1).astype(np.float32)
        line = np.floor(sides @ sample * to_bytes + np.float32(0.5))
        ahead = sample @ line > 0
    # The sample's mean distance along the line is about |line|² / (to_bytes * SPLIT_SAMPLE).
    gain = to_bytes * np.float32(PLACES_IN_DEVIATION * SPLIT_SAMPLE) / np.maximum(line @ line, 1)
    return np.floor(np.clip((described - centre) @ line * gain + PLACES // 2, 0, PLACES - 1))
