"""From a key's score to its chance, the draw, and the residual. The draw is exact on any device."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.attention import KeyList
from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.geometry import any_in_block
from host_ref.keys.scores import OUTLIER, hashed
from host_ref.mask import Mask

RUN = 16  # Consecutive keys that are drawn together
BEFORE_DIAGONAL = 32  # Under a causal mask, keys that are kept whatever their score
# weight = 1 + shrinkage * (1 / chance - 1), and the residual makes up for the bias. Queries that
# keep their order are far from their probes, and there less variance is worth more.
CAUSAL_SHRINKAGE = 0.75


class BlockKeys(NamedTuple):
    """bool `[sk]` each, for one Q block. Each is a part of the one before."""

    visible: NDArray
    listable: NDArray  # Outside the K blocks that a mask's edge crosses, which go into the LUT
    sampled: NDArray  # Left to chance. Every other visible key is computed, with weight 1.


class ScoredHead:
    """One head's scores, with the keys that each Q block may draw."""

    def __init__(self, scores: NDArray, value_scores: NDArray, mask: Mask, dense: NDArray) -> None:
        self.scores, self.value_scores, self.mask = scores, value_scores, mask
        self._ranges, self._partial = mask.key_range(BLKQ), mask.partial(BLKQ, BLKK)
        self._visible, self._eligible = mask.visible(BLKQ, BLKK), ~dense
        self._eligible[mask.kept.argmax()] &= not mask.is_causal  # The attention sink

    def keys(self, m_block: int) -> BlockKeys:
        mask, (first, last) = self.mask, (x[m_block] for x in self._ranges)
        keys = np.arange(len(mask.kept))
        visible = mask.kept & (first <= keys) & (keys <= last)
        visible &= self._visible[m_block].repeat(BLKK)[: len(keys)]
        listable = visible & ~self._partial[m_block].repeat(BLKK)[: len(keys)]
        sampled = listable & self._eligible
        if mask.is_causal:
            sampled &= keys < m_block * BLKQ + min(mask.q_offset, len(keys)) - BEFORE_DIAGONAL
        return BlockKeys(visible, listable, sampled)

    def priorities(self, m_block: int) -> NDArray:
        return np.minimum(self.scores[m_block], OUTLIER - self.value_scores) + self.value_scores

    def draw(self, m_block: int, sampled: NDArray, factor: float) -> tuple[NDArray, NDArray]:
        """Each key's weight, which is 0 unless it is drawn, and its term of the residual."""
        expected = decode(self.priorities(m_block)) * np.float32(factor)
        miss_chance = np.where(sampled, np.fmax(1 - expected, 0), 0)
        missed = _missed(miss_chance, m_block)
        shrinkage = np.float32(CAUSAL_SHRINKAGE if self.mask.is_causal else 1)
        weights = np.where(missed, 0, 1 + shrinkage * miss_chance / (1 - miss_chance))
        terms = np.where(missed, 1 - miss_chance, -shrinkage * miss_chance)
        inverse_norms = (127 * 4 - self.value_scores.astype(np.int32) << 21).view(np.float32)
        return weights, terms * inverse_norms


def decode(scores: NDArray) -> NDArray:
    """`2**(score / 4 - 63)`, linear between powers of two."""
    return (scores.astype(np.int32) << 21 | 64 << 23).view(np.float32)


def _missed(miss_chance: NDArray, m_block: int) -> NDArray:
    """Systematic sampling: a key is missed where the running sum passes a whole number."""
    runs = np.pad(miss_chance, (0, -len(miss_chance) % RUN)).reshape(-1, RUN)
    starts = (hashed(m_block, np.arange(len(runs))) >> 9) * 2.0**-23
    wholes = np.floor(starts[:, None] - runs.cumsum(1, np.float64))
    return np.diff(wholes, prepend=0).ravel()[: len(miss_chance)] < 0


class Drawn(NamedTuple):
    """What one Q block computes."""

    key_list: KeyList
    in_lut: NDArray  # [nk], like `in_map`
    in_map: NDArray
    counts: tuple[int, int]  # Of the computed keys, and of the visible ones


def draw_block(head: ScoredHead, m_block: int, v: NDArray, draw: NDArray) -> Drawn:
    """`draw` is the Q block's factor and residual scale. `v` is float32."""
    (factor, residual_scale), (visible, listable, sampled) = draw, head.keys(m_block)
    if not factor < np.inf:
        listable = sampled = np.zeros_like(visible)
    weights, terms = head.draw(m_block, sampled, factor)
    listed, whole = listable & (weights > 0), visible & ~listable
    terms *= residual_scale
    key_list = KeyList(np.flatnonzero(listed), np.log(weights[listed]), 1 - terms.sum(), terms @ v)
    counts = int((listed | whole).sum()), int(visible.sum())
    return Drawn(key_list, any_in_block(whole, BLKK), any_in_block(listed | whole, BLKK), counts)
