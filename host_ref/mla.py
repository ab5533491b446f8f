"""Attention over a paged latent cache, its FP8 format, and the schedule that splits its keys."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from host_ref.geometry import count_blocks
from host_ref.quantize import E4M3_MAX
from host_ref.softmax import softmax_v

V_DIM, QK_DIM = 512, 576  # A token is 512 latent elements, also used as V, then 64 of RoPE.
SCALES, ROPE_AT, FP8_TOKEN_BYTES = 4, 528, 656
SMALLEST_SCALE = 2.0**-100
TILE_KEYS = 64
SEQUENCE_COST = 1  # The fixed cost of starting a sequence, in tiles
SCHEDULE_FIELDS = 6  # Those of `Partition` in params.h


@np.errstate(all="ignore")
def pack_fp8(tokens: NDArray) -> NDArray:
    """`[..., 576]` as `[..., 656]` bytes. `scale = 2**ceil(log2(absmax / 448))`."""
    import ml_dtypes

    outer = tokens.shape[:-1]
    groups = tokens[..., :V_DIM].astype(np.float32).reshape(*outer, SCALES, V_DIM // SCALES)
    needed = np.maximum(np.abs(groups).max(-1).astype(np.float64) / E4M3_MAX, SMALLEST_SCALE)
    scales = np.where(np.isfinite(needed), 2 ** np.ceil(np.log2(needed)), np.nan).astype(np.float32)
    values = (groups / scales[..., None]).astype(ml_dtypes.float8_e4m3fn).reshape(*outer, V_DIM)
    fields = values, scales, tokens[..., V_DIM:].astype(ml_dtypes.bfloat16)
    return np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in fields], -1)


def unpack_fp8(tokens: NDArray) -> NDArray:
    """`[n, 656]` bytes as `[n, 576]` in bfloat16."""
    import ml_dtypes

    tokens = np.ascontiguousarray(tokens)
    values = tokens[:, :V_DIM].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    values *= tokens[:, V_DIM:ROPE_AT].view(np.float32).repeat(V_DIM // SCALES, 1)
    rope = tokens[:, ROPE_AT:].view(ml_dtypes.bfloat16)
    return np.concatenate([values.astype(rope.dtype), rope], 1)


def list_lengths(
    batch: int, topk: int, topk_length: NDArray | None, lengths: NDArray | None, capacity: int
) -> NDArray:
    """How many keys each sequence attends to. `topk == 0` means dense attention."""
    given, limit = (topk_length, topk) if topk else (lengths, capacity)
    return np.full(batch, limit) if given is None else np.clip(given, 0, limit)


@np.errstate(all="ignore")
def attention(
    q: NDArray,
    cache: NDArray,
    scale: float,
    *,
    indices: NDArray | None = None,
    topk_length: NDArray | None = None,
    block_table: NDArray | None = None,
    lengths: NDArray | None = None,
    is_causal: bool = False,
    sinks: NDArray | None = None,
) -> tuple[NDArray, NDArray, NDArray]:
    """The output, and the LSE and the largest logit as `[batch, heads, sq]`.

    `q` is `[batch, sq, heads, 576]` and `cache` is `[pages, page_size, 576 or 656]`. With a block
    table the indices are positions in the sequence, and without one they are slots of the cache.
    """
    (batch, sq, heads, _), (pages, page_size, width) = q.shape, cache.shape
    capacity = 0 if block_table is None else block_table.shape[1] * page_size
    topk = 0 if indices is None else indices.shape[2]
    counts = list_lengths(batch, topk, topk_length, lengths, capacity)
    out = np.zeros((batch, sq, heads, V_DIM), q.dtype)
    lse, max_logits = (np.full((batch, heads, sq), x, np.float32) for x in (np.inf, -np.inf))
    for b, query in np.ndindex(batch, sq):
        entries = np.arange(counts[b]) if indices is None else indices[b, query, : counts[b]]
        if block_table is None or lengths is None:
            page, token = np.divmod(entries, max(page_size, 1))
        else:
            end = min(int(lengths[b]), capacity) - is_causal * (sq - 1 - query)
            page, token = np.divmod(entries[(entries >= 0) & (entries < end)], page_size)
            page = block_table[b, page]
        found = (page >= 0) & (page < pages) & (token < page_size)
        if not found.any():
            continue
        keys = cache[page[found], token[found]]
        keys = (unpack_fp8(keys) if width == FP8_TOKEN_BYTES else keys).astype(np.float32)
        logits = q[b, query].astype(np.float32) @ keys.T * np.float32(scale)
        max_logits[b, :, query] = logits.max(1)
        o, row_lse = softmax_v(logits, entries, keys[:, :V_DIM], quantizes_p=False)
        out[b, query] = o if sinks is None else o / (1 + np.exp(sinks - row_lse))[:, None]
        lse[b, :, query] = row_lse
    return out, lse, max_logits


def schedule(counts: Sequence[int], partitions: int) -> tuple[NDArray, NDArray]:
    """Divides the sequences, with `counts` keys each, into partitions of equal cost.

    Returns the rows of `Partition`, and `num_splits`, the running sum of the sequences' splits.
    """
    costs = [SEQUENCE_COST + max(count_blocks(int(count), TILE_KEYS), 1) for count in counts]
    quota = max(count_blocks(sum(costs), partitions), SEQUENCE_COST + 1)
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
