"""Which keys, and so which K blocks, the queries of one sequence see."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.geometry import NO_WINDOW, Window, count_blocks


class Mask(NamedTuple):
    """Query `i` sees the kept keys from `i + q_offset - left` to `i + q_offset + right`."""

    sq: int
    kept: NDArray  # bool [sk]. The other keys and their values may hold anything.
    is_causal: bool = False  # Makes `right` 0
    q_offset: int = 0
    window: Window = NO_WINDOW  # (left, right)

    @property
    def is_positional(self) -> bool:
        return self.is_causal or self.window != NO_WINDOW

    @property
    def right(self) -> int | None:
        return 0 if self.is_causal else self.window[1]

    def first_key(self, queries: NDArray) -> NDArray:
        """By position alone, as is `last_key`."""
        if (left := self.window[0]) is None:
            return np.zeros_like(queries)
        return np.maximum(queries + (self.q_offset - left), 0)

    def last_key(self, queries: NDArray) -> NDArray:
        if self.right is None:
            return np.full_like(queries, len(self.kept) - 1)
        return np.clip(queries + (self.q_offset + self.right), -1, len(self.kept) - 1)

    def sees(self, queries: NDArray) -> NDArray:
        """`[queries, sk]`, with one row for all where position plays no part."""
        if not self.is_positional:
            return self.kept[None]
        keys = np.arange(len(self.kept), dtype=np.int32)
        seen = self.kept & (keys <= self.last_key(queries).astype(np.int32)[:, None])
        return seen if self.window[0] is None else seen & (keys >= self.first_key(queries)[:, None])

    @property
    def last_kept(self) -> int:
        return int(np.flatnonzero(self.kept).max(initial=-1))

    def reach(self, blkq: int) -> tuple[NDArray, NDArray]:
        """For each Q block, the first and the last key that one of its queries may see."""
        first, last = self._ends(blkq)
        return self.first_key(first), np.minimum(self.last_key(last), self.last_kept)

    def visible(self, blkq: int, blkk: int) -> NDArray:
        """`[nq, nk]`: whether the K block holds a kept key within the Q block's reach."""
        first, last = self.reach(blkq)
        kept_before = np.r_[0, np.cumsum(self.kept)].astype(np.int32)
        start = kept_before[np.minimum(first, len(self.kept)), None]
        stop = kept_before[last + 1, None]
        edges = np.r_[kept_before[:-1:blkk], kept_before[-1]]
        # Counted in kept keys, the reach and the block are two intervals that must overlap.
        return (start < edges[1:]) & (edges[:-1] < stop) & (start < stop) & (np.diff(edges) > 0)

    def sink(self, blkk: int) -> NDArray:
        """`[nk]`: the block of the first kept key."""
        return self._columns(blkk) == self.kept.argmax() // blkk

    def diagonal(self, blkq: int, blkk: int) -> NDArray:
        """`[nq, nk]`: the blocks from that of the first query's last key on."""
        last = np.minimum(self.last_key(self._ends(blkq)[0]), self.last_kept)
        return self._columns(blkk) >= last[:, None] // blkk

    def cut(self, blkq: int, blkk: int) -> NDArray:
        """`[nq, nk]`: of the visible blocks, those that position may hide in part."""
        early = self._columns(blkk) * blkk < self.first_key(self._ends(blkq)[1])[:, None]
        return early if self.right is None else early | self.diagonal(blkq, blkk)

    def _ends(self, blkq: int) -> tuple[NDArray, NDArray]:
        """The first and the last query of each Q block."""
        first = np.arange(0, self.sq, blkq)
        return first, np.minimum(first + blkq, self.sq) - 1

    def _columns(self, blkk: int) -> NDArray:
        return np.arange(count_blocks(len(self.kept), blkk))


Masks = Sequence[Mask] | None  # One for each sequence; None if all see all.


def each_mask(masks: Masks, q: NDArray, k: NDArray) -> Sequence[Mask]:
    return masks or [Mask(q.shape[2], np.ones(k.shape[2], bool))] * len(q)


def only_kept(x: NDArray, kept: NDArray) -> NDArray:
    """`[tokens, dim]` with zeros for the hidden rows."""
    return x if kept.all() else np.where(kept[:, None], x, np.zeros((), x.dtype))
