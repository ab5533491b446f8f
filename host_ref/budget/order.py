"""An order of tokens in which each block holds like ones.

Tokens are alike if their logits are. So a token's features are its logits against a few probes from
the other side, and the tokens are halved again and again, each time into two clusters.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from host_ref.budget.blocks import BLKK, BLKQ, choose_highest, spread_sample
from host_ref.geometry import Range, count_blocks, dense_tokens

PROBES = 64
# The share of a token's mean logit that is taken off. A softmax ignores a query's. A key's counts,
# but in full it would drown out which queries the key suits.
QUERY_CENTRING, KEY_CENTRING = 1.0, 0.375
CALIBRATION_TOKENS = 16
STEPS_IN_DEVIATION = 12  # Features have 7 bits.
SPLIT_SAMPLE = 256
SPLIT_ROUNDS = 8
PLACES, PLACES_IN_DEVIATION = 1024, 64


@np.errstate(all="ignore")
def order_tokens(
    q: NDArray, k: NDArray, dense_ranges: Sequence[Range] = ()
) -> tuple[NDArray, NDArray]:
    """For q and for k, the int32 `[batch, heads, tokens]` token at each position."""
    q_order, k_order = np.empty(q.shape[:3], np.int32), np.empty(k.shape[:3], np.int32)
    group = q.shape[1] // k.shape[1]
    dense_q, dense_k = (dense_tokens(dense_ranges, x.shape[2]) for x in (q, k))
    q_probes, k_probes = (spread_sample(PROBES, x.shape[2]) for x in (q, k))
    for b, h in np.ndindex(q.shape[:2]):
        described = features(q[b, h], k[b, h // group, k_probes], QUERY_CENTRING)
        q_order[b, h] = cluster(described, BLKQ, dense_q)
    for b, h in np.ndindex(k.shape[:2]):
        probes = q[b, h * group + np.arange(PROBES) % group, q_probes]
        k_order[b, h] = cluster(features(k[b, h], probes, KEY_CENTRING), BLKK, dense_k)
    return q_order, k_order


def features(x: NDArray, probes: NDArray, centring: float) -> NDArray:
    """`[tokens, PROBES]` whole numbers from 0 to 127, in float32, where their sums are exact."""
    logits = x.astype(np.float32) @ probes.astype(np.float32).T
    logits -= logits.sum(1, keepdims=True) * np.float32(centring / PROBES)
    typical = spread_sample(CALIBRATION_TOKENS, len(x))
    logits -= logits[typical].mean(0)
    gain = np.float32(STEPS_IN_DEVIATION) / np.abs(logits[typical]).mean()
    # With few bits, the gain seldom depends on the order of the sums.
    gain = (gain.view(np.uint32) & np.uint32(0xFFF00000)).view(np.float32)
    return np.floor(np.fmin(np.fmax(logits * gain + np.float32(64.5), 0), 127))


def cluster(described: NDArray, block_rows: int, dense: NDArray) -> NDArray:
    """Dense tokens come first. The blocks that hold none are then halved until they stand alone."""
    order = np.argsort(~dense, kind="stable")
    fixed = count_blocks(int(dense.sum()), block_rows)
    free = count_blocks(len(order), block_rows) - fixed
    for depth in range(max(free - 1, 0).bit_length()):
        edges = (fixed + (np.arange(2 ** (depth + 1) + 1) * free >> depth + 1)) * block_rows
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
