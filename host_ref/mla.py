"""Attention over a paged latent cache, and the schedule that splits its keys."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.geometry import count_blocks
from host_ref.mla_cache import V_DIM, CacheFormat, read_tokens
from host_ref.softmax import softmax_v

TILE_KEYS = 64
SEQUENCE_COST = 1  # The fixed cost of starting a sequence, in tiles
SCHEDULE_FIELDS = 6  # Those of `Partition` in params.h


class Keys(NamedTuple):
    """A cache, and which of its tokens each query attends to.

    With a block table the indices are positions in the sequence, and without one they are slots
    of the cache. With no indices, a query attends to its whole sequence.
    """

    cache: NDArray  # [pages, page_size, width]
    form: CacheFormat
    indices: NDArray | None = None  # [batch, sq, topk]
    topk_length: NDArray | None = None  # [batch]
    block_table: NDArray | None = None  # [batch, most pages]
    lengths: NDArray | None = None  # [batch]

    def of_query(self, sequence: int, query: int, hidden: int) -> NDArray:
        """`[keys, qk_dim]`. It cannot see the last `hidden` tokens of its sequence."""
        pages, page_size, _ = self.cache.shape
        entries = None if self.indices is None else self.indices[sequence, query].astype(np.int64)
        if entries is not None and self.topk_length is not None:
            entries = entries[: max(self.topk_length[sequence], 0)]
        if self.block_table is None or self.lengths is None:
            assert entries is not None
            page, index = np.divmod(entries, max(page_size, 1))
        else:
            end = min(int(self.lengths[sequence]), self.block_table.shape[1] * page_size) - hidden
            entries = np.arange(end) if entries is None else entries
            page, index = np.divmod(entries[(entries >= 0) & (entries < end)], page_size)
            page = self.block_table[sequence, page]
        found = (page >= 0) & (page < pages) & (index < page_size)
        return read_tokens(self.cache, self.form, page[found], index[found])


@np.errstate(all="ignore")
def attention(
    q: NDArray,
    caches: Sequence[Keys],
    scale: float,
    *,
    is_causal: bool = False,
    sinks: NDArray | None = None,
    value_scale: float = 1,
) -> tuple[NDArray, NDArray, NDArray]:
    """The output, and the LSE and the largest logit as `[batch, heads, sq]`."""
    batch, sq, heads, _ = q.shape
    out = np.zeros((batch, sq, heads, V_DIM), q.dtype)
    lse, max_logits = (np.full((batch, heads, sq), x, np.float32) for x in (np.inf, -np.inf))
    for b, query in np.ndindex(batch, sq):
        hidden = is_causal * (sq - 1 - query)
        keys = np.concatenate([x.of_query(b, query, hidden) for x in caches]).astype(np.float32)
        if not len(keys):
            continue
        logits = q[b, query].astype(np.float32) @ keys.T * np.float32(scale)
        max_logits[b, :, query] = logits.max(1)
        o, row_lse = softmax_v(logits, np.arange(len(keys)), keys[:, :V_DIM])
        o *= value_scale
        out[b, query] = o if sinks is None else o / (1 + np.exp(sinks - row_lse))[:, None]
        lse[b, :, query] = row_lse
    return out, lse, max_logits


def partition_cost(costs: Sequence[int], partitions: int) -> int:
    """An even share. Equal sequences stay whole if that adds a sixteenth at most."""
    even = max(count_blocks(sum(costs), partitions), SEQUENCE_COST + 1)
    if len(set(costs)) != 1:
        return even
    whole = count_blocks(even, costs[0]) * costs[0]
    return whole if whole <= even + even // 16 else even


def schedule(counts: Sequence[int], partitions: int) -> tuple[NDArray, NDArray]:
    """Divides the sequences, with `counts` keys each, into partitions of equal cost.

    Returns the rows of `Partition`, and `num_splits`, the running sum of the sequences' splits.
    """
    costs = [SEQUENCE_COST + max(count_blocks(int(count), TILE_KEYS), 1) for count in counts]
    quota = partition_cost(costs, partitions)
    rows = np.zeros((partitions + 1, SCHEDULE_FIELDS), np.int32)
    rows[:, 0] = len(costs)
    num_splits, slots, split_sequences = [0], 0, 0
    for sequence, (cost, end) in enumerate(zip(costs, accumulate(costs), strict=True)):
        start, cuts = end - cost, 0
        for partition in range(count_blocks(start, quota), count_blocks(end, quota)):
            tile = max(partition * quota - start - SEQUENCE_COST, 0)
            cuts += tile > 0
            rows[partition, :3] = sequence, tile, slots + cuts if tile else 0
        if cuts:
            rows[split_sequences, 3:] = sequence, slots, cuts + 1
            slots, split_sequences = slots + cuts + 1, split_sequences + 1
        num_splits.append(num_splits[-1] + cuts + 1)
    return rows, np.array(num_splits, np.int32)
