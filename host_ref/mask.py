"""Which keys, and so which K blocks, the queries of one sequence see."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.geometry import NO_WINDOW, Window, count_blocks
from host_ref.token_mask import BLKK, BLKQ, EMPTY, FULL, HeadMask, key_extents


class Mask(NamedTuple):
    """Query `i` sees the kept keys from `i + q_offset - left` to `i + q_offset + right`.

    A token mask hides more. It may differ between heads, so the methods need a mask `of_head`.
    """

    sq: int
    kept: NDArray  # bool [sk]. The other keys and their values may hold anything.
    is_causal: bool = False  # Makes `right` 0
    q_offset: int = 0
    window: Window = NO_WINDOW  # (left, right)
    token_masks: Sequence[HeadMask] = ()  # One for each query head, or one for all

    def of_head(self, h: int) -> "Mask":
        return self._replace(token_masks=[self.token_masks[h]]) if self.differs_by_head else self

    @property
    def differs_by_head(self) -> bool:
        return len(self.token_masks) > 1

    @property
    def token_mask(self) -> HeadMask | None:
        if not self.token_masks:
            return None
        (only,) = self.token_masks
        return only

    @property
    def is_positional(self) -> bool:
        return self.is_causal or self.window != NO_WINDOW or bool(self.token_masks)

    @property
    def right(self) -> int | None:
        return 0 if self.is_causal else self.window[1]

    def first_key(self, queries: NDArray) -> NDArray:
        """Each query's first key. Like `last_key`, it ignores `kept` and takes tensors."""
        if (left := self.window[0]) is None:
            return queries * 0
        return (queries + (self.q_offset - left)).clip(min=0)

    def last_key(self, queries: NDArray) -> NDArray:
        if self.right is None:
            return queries * 0 + (len(self.kept) - 1)
        return (queries + (self.q_offset + self.right)).clip(-1, len(self.kept) - 1)

    def sees(self, queries: NDArray) -> NDArray:
        """The bool mask `[queries, sk]`, or `[1, sk]` if it is the same for all queries."""
        if not self.is_positional:
            return self.kept[None]
        keys = np.arange(len(self.kept), dtype=np.int32)
        seen = self.kept & (keys <= self.last_key(queries).astype(np.int32)[:, None])
        if self.token_mask:
            seen &= self.token_mask.sees(queries, len(keys))
        return seen if self.window[0] is None else seen & (keys >= self.first_key(queries)[:, None])

    @property
    def last_kept(self) -> int:
        return int(np.flatnonzero(self.kept).max(initial=-1))

    def padding(self) -> NDArray:
        """`[sq]`: the queries whose own key is hidden, as in self-attention on a padded batch."""
        keys, sk = np.arange(self.sq) + self.q_offset, len(self.kept)
        has_own_key = (self.is_causal or self.sq == sk) & (keys >= 0) & (keys < sk)
        return has_own_key & ~self.kept.take(keys, mode="clip")

    def holds_last_queries(self, blkq: int, count: int) -> NDArray:
        """`[nq]`: under a causal mask, the blocks of the last `count` queries before padding."""
        first, end = self._query_range(blkq)[0], min(self.last_kept + 1 - self.q_offset, self.sq)
        return (self.is_causal and count > 0) & (first < end) & (first + blkq > end - count)

    def key_range(self, blkq: int) -> tuple[NDArray, NDArray]:
        """For each Q block, the first and the last key that one of its queries may see."""
        first, last = self._query_range(blkq)
        bounds = self.first_key(first), np.minimum(self.last_key(last), self.last_kept)
        if not self.token_mask:
            return bounds
        start, stop = key_extents(self.token_mask.blocks)[first // BLKQ].T
        return np.maximum(bounds[0], start), np.minimum(bounds[1], stop - 1)

    def visible(self, blkq: int, blkk: int) -> NDArray:
        """`[nq, nk]`: whether the K block holds a kept key in the Q block's `key_range`, and is
        not empty under the token mask."""
        first, last = self.key_range(blkq)
        kept_before = np.r_[0, np.cumsum(self.kept)].astype(np.int32)
        start = kept_before[np.minimum(first, len(self.kept)), None]
        stop = kept_before[last + 1, None]
        edges = np.r_[kept_before[:-1:blkk], kept_before[-1]]
        # Counted in kept keys, the key range and the block are two intervals that must overlap.
        visible = (start < edges[1:]) & (edges[:-1] < stop) & (start < stop) & (np.diff(edges) > 0)
        return visible & self._has_other_than(EMPTY, blkq, blkk) if self.token_mask else visible

    def sink(self, blkk: int) -> NDArray:
        """`[nk]`: the block of the first kept key."""
        return self._k_blocks(blkk) == self.kept.argmax() // blkk

    def diagonal(self, blkq: int, blkk: int) -> NDArray:
        """`[nq, nk]`: K blocks at or after the one with the last key of the first query."""
        last = np.minimum(self.last_key(self._query_range(blkq)[0]), self.last_kept)
        return self._k_blocks(blkk) >= last[:, None] // blkk

    def partial(self, blkq: int, blkk: int) -> NDArray:
        """`[nq, nk]`: the blocks that a positional mask may hide in part or whole."""
        early = self._k_blocks(blkk) * blkk < self.first_key(self._query_range(blkq)[1])[:, None]
        by_band = early if self.right is None else early | self.diagonal(blkq, blkk)
        return by_band | self.cut_by_token_mask(blkq, blkk)

    def cut_by_token_mask(self, blkq: int, blkk: int) -> NDArray:
        """`[nq, nk]`, or one False: the blocks that are not full under the token mask."""
        return self._has_other_than(FULL, blkq, blkk) if self.token_mask else np.array([[False]])

    def _has_other_than(self, entry: int, blkq: int, blkk: int) -> NDArray:
        flags = self.token_masks[0].blocks[self._query_range(blkq)[0] // BLKQ] != entry
        in_blocks = np.logical_or.reduceat(flags, np.arange(0, flags.shape[1], blkk // BLKK), 1)
        return in_blocks[:, : count_blocks(len(self.kept), blkk)]

    def _query_range(self, blkq: int) -> tuple[NDArray, NDArray]:
        """The first and the last query of each Q block."""
        first = np.arange(0, self.sq, blkq)
        return first, np.minimum(first + blkq, self.sq) - 1

    def _k_blocks(self, blkk: int) -> NDArray:
        return np.arange(count_blocks(len(self.kept), blkk))


Masks = Sequence[Mask] | None  # One for each sequence; None means no mask.


def each_mask(masks: Masks, q: NDArray, k: NDArray) -> Sequence[Mask]:
    return masks or [Mask(q.shape[2], np.ones(k.shape[2], bool))] * len(q)


def only_kept(x: NDArray, kept: NDArray) -> NDArray:
    """`[tokens, dim]` with the rows that are not `kept` set to zero."""
    return x if kept.all() else np.where(kept[:, None], x, np.zeros((), x.dtype))
