"""Token masks: any mask, classed in blocks of 128 queries and 64 keys.

A word is a uint64 with a bit for each key of a block, for one query.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.geometry import count_blocks

BLKQ, BLKK = 128, 64
# A block's entry. PARTIAL is hidden in part by the key ranges alone. An entry from FIRST_STORED on
# is partial too, and has the words `bits[entry - FIRST_STORED]`.
EMPTY, FULL, PARTIAL, FIRST_STORED = range(4)
HIDING_BIAS = -9984  # An additive value of at most this hides a key. It is -10000 in bfloat16.
_BITS_BELOW = np.array([2**n - 1 for n in range(BLKK + 1)], np.uint64)
_WHOLE = _BITS_BELOW[-1]

# From `[n, 1]` queries and `[1, m]` keys to bools that broadcast to `[n, m]`
Predicate = Callable[[NDArray, NDArray], NDArray]


class Bias(NamedTuple):
    """One head's additive mask. Its axes have the full length."""

    values: NDArray
    row_offsets: NDArray  # A softmax ignores these, so a key whose bias equals its row's is plain.

    def at(self, queries: NDArray, keys: NDArray) -> NDArray:
        """Less the row offsets, and minus infinity for a hidden key."""
        values = self.values[queries, keys].astype(np.float32)
        return np.where(values <= HIDING_BIAS, -np.inf, values - self.row_offsets[queries])


class HeadMask(NamedTuple):
    """The token mask of one head of one sequence. Its arrays may have room for more tokens."""

    blocks: NDArray  # [nq, nk] entries
    bits: NDArray | None = None  # [stored, BLKQ] words. With a bias they mark the plain keys.
    key_ranges: NDArray | None = None  # [sq, 2]
    bias: Bias | None = None

    def sees(self, queries: NDArray, sk: int) -> NDArray:
        """bool `[queries, sk]`. A key with a bias counts as hidden."""
        entries = self.blocks[queries // BLKQ]
        words = np.where(entries == EMPTY, np.uint64(0), _WHOLE)
        if self.bits is not None:
            rows, columns = np.nonzero(entries >= FIRST_STORED)
            stored = entries[rows, columns] - FIRST_STORED
            words[rows, columns] = self.bits[stored, queries[rows] % BLKQ]
        if self.key_ranges is not None:
            words &= _range_words(self.key_ranges[queries], words.shape[1])
        return unpack_words(words)[:, :sk]

    def in_visible_blocks(self, query: int, keys: NDArray) -> NDArray:
        """Those of the keys whose block is not empty for this query's Q block."""
        return keys[self.blocks[query // BLKQ, keys // BLKK] != EMPTY]

    def apply(self, logits: NDArray, queries: NDArray, keys: NDArray) -> None:
        """To `[queries, keys]` logits of one Q block."""
        columns = np.flatnonzero(self.blocks[queries[0] // BLKQ, keys // BLKK] != FULL)
        keys, part = keys[columns], logits[:, columns]
        mask = self
        if self.bias is not None:
            bias = self.bias.at(queries[:, None], keys)
            part, mask = np.where(bias == -np.inf, bias, part + bias), self._replace(bits=None)
        seen = mask.sees(queries, self.blocks.shape[1] * BLKK)[:, keys]
        logits[:, columns] = np.where(seen, part, -np.inf)


def row_offsets(bias: NDArray) -> NDArray:
    """Each row's largest value, or 0 if that is infinite or hides its key."""
    highest = np.fmax.reduce(bias, axis=-1).astype(np.float32)
    return np.where((highest > HIDING_BIAS) & (highest < np.inf), highest, np.float32(0))


def classify_row(
    m_block: int,
    sq: int,
    sk: int,
    is_seen: Predicate | None = None,
    bias: Bias | None = None,
    key_ranges: NDArray | None = None,
    known: NDArray | None = None,
) -> tuple[NDArray, NDArray]:
    """One Q block's entries, with FIRST_STORED for each stored block, and those blocks' words.

    Where `known`, `[nk]`, is EMPTY or FULL, that holds in place of `is_seen`. The last query and
    the last key fill their short blocks. A block is EMPTY if one source hides all of it, but not
    if `key_ranges` hide one part and another source the rest.
    """
    nk = count_blocks(sk, BLKK)
    queries = np.minimum(m_block * BLKQ + np.arange(BLKQ), sq - 1)[:, None]
    real = _range_words(np.array([[0, sk]]), nk)
    in_range = real if key_ranges is None else _range_words(key_ranges[queries[:, 0]], nk)
    known = np.where(in_range.any(0), PARTIAL if known is None else known, EMPTY)
    words = np.tile(np.where(known == EMPTY, np.uint64(0), _WHOLE), (BLKQ, 1))
    is_empty, open_blocks = known == EMPTY, np.flatnonzero(known == PARTIAL)
    keys = np.minimum(open_blocks[:, None] * BLKK + np.arange(BLKK), sk - 1).reshape(1, -1)
    if bias is not None:
        values = bias.at(queries, keys)
        words[:, open_blocks] = _pack_words(values == 0)
        is_empty[open_blocks] = ~_pack_words(values != -np.inf).any(0)
    elif is_seen is not None:
        words[:, open_blocks] = _pack_words(
            np.broadcast_to(is_seen(queries, keys), (BLKQ, keys.size))
        )
        is_empty = ~words.any(0)
    classes = is_empty, (words != _WHOLE).any(0), (in_range != real).any(0)
    entries = np.select(classes, (EMPTY, FIRST_STORED, PARTIAL), FULL).astype(np.int32)
    return entries, words.T[entries == FIRST_STORED]


def key_extents(blocks: NDArray) -> NDArray:
    """`[..., 2]`: the first key of each row's first block that is not empty, and the last's end."""
    is_seen = blocks != EMPTY
    bounds = is_seen.argmax(-1), is_seen.shape[-1] - is_seen[..., ::-1].argmax(-1)
    return (np.stack(bounds, -1) * BLKK * is_seen.any(-1, keepdims=True)).astype(np.int32)


def unpack_words(words: NDArray) -> NDArray:
    return np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little").view(bool)


def _pack_words(flags: NDArray) -> NDArray:
    return np.ascontiguousarray(np.packbits(flags, axis=-1, bitorder="little")).view(np.uint64)


def _range_words(key_ranges: NDArray, nk: int) -> NDArray:
    below = _BITS_BELOW[np.clip(key_ranges[..., None] - np.arange(nk) * BLKK, 0, BLKK)]
    return below[:, 1] & ~below[:, 0]
