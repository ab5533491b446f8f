"""Scores: bytes that count quarters of an octave.

A key's score for a Q block is the logarithm of the attention that the block's probes give it. For
`Within`, its value score grows with the norm of its value. For `Budget` it is 0, which spares a
pass over V.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import Head
from host_ref.budget.blocks import BLKK, BLKQ, stratified_sample
from host_ref.mask import Mask
from host_ref.softmax import LOG2_E, soft_cap

STEPS_IN_OCTAVE, MAX_SCORE, MAX_VALUE_SCORE = 4, 191, 31
# A value of over 100 times the typical norm is always kept: its score is the highest priority. The
# queries that attend to it may be too few for any sample, and yet hold most of the error.
OUTLIER = 255
SCORE_OF_LSE = 128
LSE_STRIDE = 16  # The LSE only weighs a block's probes against each other, so a sample is enough.
# A query's attention differs from its probe's, so chances are flatter than that. Without it an
# attention call has up to 2% less error, but a whole model has more.
INVERSE_TEMPERATURE = 0.9
TYPICAL_VALUES = 8
BLOCKS_AT_ONCE = 32


def count_probes(is_positional: bool, dim: int) -> int:
    """Queries that keep their order differ more within a block. The cost grows with `dim`."""
    return 4 if dim <= (128 if is_positional else 64) else 2


def hashed(first: int, second: NDArray) -> NDArray:
    """32 pseudo-random bits, of which the highest are the best."""
    x = (first * 0x9E3779B1 + second.astype(np.uint64) * 0x85EBCA77) % 2**32
    return ((x ^ x >> 16) * 0x2C1B3C6D % 2**32).astype(np.uint32)


def logits_of(rows: NDArray, k: NDArray, head: Head) -> NDArray:
    """In base 2, for a float32 `k`."""
    return soft_cap(rows.astype(np.float32) @ k.T * np.float32(head.scale), head.softcap) * LOG2_E


def score_keys(q: NDArray, k: NDArray, head: Head, mask: Mask) -> NDArray:
    """uint8 `[nq, sk]`, for queries that are already reordered."""
    probes = pool_probes(q, count_probes(mask.is_positional, q.shape[1]))
    samples = np.arange(len(k) // LSE_STRIDE + 1)
    samples = samples * LSE_STRIDE + (hashed(0, samples) >> 28)
    samples = samples[samples < len(k)]
    first, last = (x[:, None, None] for x in mask.key_range(BLKQ))
    in_visible_block = mask.visible(BLKQ, BLKK)[:, None]
    scores = np.empty((len(probes), len(k)), np.uint8)
    for rows in (slice(i, i + BLOCKS_AT_ONCE) for i in range(0, len(probes), BLOCKS_AT_ONCE)):
        logits = logits_of(probes[rows].reshape(-1, q.shape[1]), k, head)
        logits = logits.reshape(-1, probes.shape[1], len(k)) * np.float32(INVERSE_TEMPERATURE)
        sampled = logits[..., samples]
        seen = mask.kept[samples] & (first[rows] <= samples) & (samples <= last[rows])
        seen &= in_visible_block[rows][..., samples // BLKK]
        sampled = np.where(seen & ~np.isnan(sampled), sampled, -np.inf)
        lse = np.logaddexp2.reduce(sampled, 2, keepdims=True)
        offsets = SCORE_OF_LSE - np.rint(STEPS_IN_OCTAVE * np.where(np.isfinite(lse), lse, 0))
        highest = np.fmax.reduce(logits * STEPS_IN_OCTAVE + offsets, 1)
        scores[rows] = np.rint(np.fmin(np.fmax(highest, 0), MAX_SCORE))
    return scores


def pool_probes(q: NDArray, count: int) -> NDArray:
    """`[nq, count, dim]`: the means of equal parts of each Q block, in q's dtype."""
    finite = np.nan_to_num(q.astype(np.float32), nan=0, posinf=0, neginf=0)
    probes = []
    for block in np.split(finite, range(BLKQ, len(q), BLKQ)):
        edges = np.arange(count + 1) * len(block) // count
        probes.append([block[a : max(b, a + 1)].mean(0) for a, b in pairwise(edges)])
    return np.array(probes).astype(q.dtype)


def score_values(v: NDArray, kept: NDArray) -> NDArray:
    """uint8 `[sk]`: `4 * log2(sqrt(1 + 4 * norm**2 / typical_norm**2))`."""
    squares = np.square(v).sum(1)
    first, end = kept.argmax(), len(kept) - kept[::-1].argmax()
    sample = squares[first + stratified_sample(TYPICAL_VALUES, int(end - first))]
    sample = sample[(sample >= 2.0**-120) & (sample < 2.0**120)]
    gain = 4 / np.exp2(np.log2(sample).mean()) if len(sample) else 0
    steps = np.log2(1 + squares * gain) * (STEPS_IN_OCTAVE / 2)
    scores = np.fmin(np.fmax(steps + 0.5, 0), MAX_VALUE_SCORE).astype(np.uint8)
    return np.where(scores < MAX_VALUE_SCORE, scores, np.uint8(OUTLIER))
