"""Reorders tokens so that each block holds similar ones.

Two tokens are similar if their logits are. So a query's features are its logits against a few probe
keys, and a key's against probe queries. `cluster` orders the tokens by those.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.budget.blocks import BLKK, BLKQ, stratified_sample
from host_ref.budget.cluster import FEATURE_ZERO, cluster
from host_ref.geometry import KEYS, QUERIES, Range, count_blocks, dense_tokens
from host_ref.mask import Masks, each_mask, only_kept

PROBES = 64
# features = logits - centring * mean(logits). The softmax ignores a query's mean logit. A key's
# mean matters, but at full size it would hide which queries attend to that key.
QUERY_CENTRING, KEY_CENTRING = 1.0, 0.375
CALIBRATION_TOKENS = 16
STEPS_IN_DEVIATION = 12  # Quantization steps of a 7-bit feature per mean absolute deviation


class InitialOrder(NamedTuple):
    order: NDArray  # The kept dense tokens, the other kept ones, and then the masked ones
    dense: int
    kept: int

    def sample(self, count: int) -> NDArray:
        return self.order[stratified_sample(count, max(self.kept, 1))]


def order_tokens(
    q: NDArray, k: NDArray, dense_ranges: Sequence[Range] = (), masks: Masks = None
) -> tuple[NDArray, NDArray]:
    """For q and for k, the int32 `[batch, heads, tokens]` token at each position."""
    return order_queries(q, k, dense_ranges, masks, True), order_keys(q, k, dense_ranges, masks)


@np.errstate(all="ignore")
def order_queries(
    q: NDArray, k: NDArray, dense_ranges: Sequence[Range], masks: Masks, refines: bool = False
) -> NDArray:
    """`refines` adds a stage and rounds of 2-means, which pay where whole K blocks are chosen."""
    order, group = np.empty(q.shape[:3], np.int32), q.shape[1] // k.shape[1]
    start = initial_order(dense_ranges, QUERIES, np.ones(q.shape[2], bool))
    for b, mask in enumerate(each_mask(masks, q, k)):
        sample = initial_order(dense_ranges, KEYS, mask.kept).sample(PROBES)
        for h in range(q.shape[1]):
            probes = only_kept(k[b, h // group, sample], mask.kept[sample])
            order[b, h] = _ordered(q[b, h], probes, QUERY_CENTRING, BLKQ, start, refines)
    return order


@np.errstate(all="ignore")
def order_keys(q: NDArray, k: NDArray, dense_ranges: Sequence[Range], masks: Masks) -> NDArray:
    order, group = np.empty(k.shape[:3], np.int32), q.shape[1] // k.shape[1]
    sample = initial_order(dense_ranges, QUERIES, np.ones(q.shape[2], bool)).sample(PROBES)
    for b, mask in enumerate(each_mask(masks, q, k)):
        start = initial_order(dense_ranges, KEYS, mask.kept)
        for h in range(k.shape[1]):
            probes = q[b, h * group + np.arange(PROBES) % group, sample]
            order[b, h] = _ordered(k[b, h], probes, KEY_CENTRING, BLKK, start, True)
    return order


def initial_order(dense_ranges: Sequence[Range], side: str, kept: NDArray) -> InitialOrder:
    dense = dense_tokens(dense_ranges, side, len(kept)) & kept
    return InitialOrder(np.lexsort((~dense, ~kept)), int(dense.sum()), int(kept.sum()))


def _ordered(
    x: NDArray,
    probes: NDArray,
    centring: float,
    block_rows: int,
    start: InitialOrder,
    refines: bool,
) -> NDArray:
    """Clusters the kept tokens. Blocks with a dense token stay as they are."""
    order = start.order.copy()
    free = order[count_blocks(start.dense, block_rows) * block_rows : start.kept]
    if len(free):
        free[:] = free[cluster(features(x[free], probes, centring), refines)]
    return order


def features(x: NDArray, probes: NDArray, centring: float) -> NDArray:
    """`[tokens, PROBES]` whole numbers from -64 to 63, in float32.

    A token or a probe that is not finite counts in no mean, so it spoils no other token's features.
    """
    logits = x.astype(np.float32) @ probes.astype(np.float32).T
    is_finite = np.isfinite(logits)
    mean = np.where(is_finite, logits, 0).sum(1) / is_finite.sum(1, np.float32)
    logits = np.where(is_finite, logits, mean[:, None]) - mean[:, None] * np.float32(centring)
    typical = stratified_sample(CALIBRATION_TOKENS, len(x))
    typical = typical[np.isfinite(mean[typical])]
    share = np.float32(1) / np.float32(len(typical))  # With a plain 1, NumPy 1 gives a float64.
    logits -= logits[typical].sum(0) * share
    gain = np.float32(STEPS_IN_DEVIATION * PROBES) / (np.abs(logits[typical]).sum() * share)
    # With few bits, the gain seldom depends on the order of the sums.
    logits *= (gain.view(np.uint32) & np.uint32(0xFFF00000)).view(np.float32)
    logits[~np.isfinite(mean)] = 0
    return np.rint(np.fmin(np.fmax(logits, -FEATURE_ZERO), 127 - FEATURE_ZERO))
