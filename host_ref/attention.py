"""Attention over the kept blocks, one Q block at a time, in float32."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from host_ref.geometry import block_means, block_sizes, count_blocks
from host_ref.lut import decode_lut
from host_ref.mask import Mask, Masks, each_mask, only_kept
from host_ref.quantize import Smoothing, head_scales, round_keys, round_tokens, round_values
from host_ref.softmax import TILE_KEYS, Rounding, mask_skipped_tiles, soft_cap, softmax_v, with_sink

# f(score, batch, head, q_idx, kv_idx, kv_head) on float32 and int32 arrays that broadcast
ScoreMod = Callable[..., NDArray]
# For each Q block: its queries, and their output and LSE
Results = Iterator[tuple[slice, tuple[ArrayLike, ArrayLike]]]


class Keys(NamedTuple):
    """One KV head in float32."""

    k: NDArray
    v: NDArray
    smoothing: Smoothing | None  # Under `precision`, what was done to `k` before it was rounded
    first_mean: int  # The row where the block means begin, one for each K block


class KeyList(NamedTuple):
    """The single keys that a Q block takes beside its K blocks. All its queries see each."""

    keys: NDArray
    log_weights: NDArray  # Added to their logits
    out_factor: float = 1  # out = out_factor * out + residual
    residual: NDArray | None = None


NO_KEYS = KeyList(np.zeros(0, int), np.zeros(0))


class Head(NamedTuple):
    """The options of one query head."""

    scale: float
    softcap: float = 0.0
    pvthreshd: float = np.inf
    rounding: Rounding | None = None
    score_mod: ScoreMod | None = None
    indices: tuple[int, int, int] = (0, 0, 0)  # (batch, head, kv_head) for `score_mod`

    def only_scales(self, mask: Mask) -> bool:
        """Whether a logit is its score times a positive number."""
        has_bias = mask.token_mask is not None and mask.token_mask.bias is not None
        return self.scale > 0 and not (self.softcap or self.score_mod or has_bias)

    def call(self, function: ScoreMod, scores: NDArray, queries: NDArray, keys: NDArray) -> NDArray:
        b, h, kv_head = np.array(self.indices, np.int32)
        positions = queries[:, None].astype(np.int32), keys[None].astype(np.int32)
        return function(scores, b, h, *positions, kv_head)


@np.errstate(all="ignore")  # NaN and infinity pass through, as on the GPU.
def attention(
    q: NDArray,
    k: NDArray,
    v: NDArray,
    lut: NDArray | None = None,
    valid_block_num: NDArray | None = None,
    *,
    blkq: int = 128,
    blkk: int = 64,
    order: tuple[NDArray, NDArray] | None = None,
    log2_weights: NDArray | None = None,
    key_lists: Sequence[Sequence[Sequence[KeyList]]] | None = None,
    masks: Masks = None,
    scale: float | None = None,
    softcap: float = 0.0,
    score_mod: ScoreMod | None = None,
    first_sequence: int = 0,
    precision: str | None = None,
    pvthreshd: ArrayLike = np.inf,
    sinks: ArrayLike = -np.inf,
    scale_q: ArrayLike = 1,
    scale_k: ArrayLike = 1,
    scale_v: ArrayLike = 1,
    out_dtype: np.dtype | None = None,
) -> tuple[NDArray, NDArray]:
    """The output, by default in q's dtype, and the float32 LSE. Without a LUT every block is kept.

    The LUT and the counts broadcast over batch and heads. `pvthreshd`, `sinks` and the fp8 scales
    are one number or one for each head. `score_mod` counts sequences from `first_sequence`.
    With `order`, the blocks are those of the queries and keys in that order. With `log2_weights`,
    `[batch, heads, nq, nk]`, each block's mean key and value count as `2**log2_weights` more keys.
    `key_lists` has an entry for each sequence, head and Q block.
    """
    batch, q_heads, sq, dim = q.shape
    kv_heads = k.shape[1]
    scales = head_scales(dim**-0.5 if scale is None else scale, scale_q, scale_k, q_heads, kv_heads)
    thresholds, sinks = np.broadcast_to(pvthreshd, q_heads), np.broadcast_to(sinks, q_heads)
    value_scales = np.broadcast_to(np.asarray(scale_v, np.float32), kv_heads)
    is_fp8 = q.itemsize == 1
    out = np.empty((batch, q_heads, sq, v.shape[-1]), q.dtype if out_dtype is None else out_dtype)
    lse = np.empty((batch, q_heads, sq), np.float32)

    for b, own_mask in enumerate(each_mask(masks, q, k)):
        for kv_head, heads in enumerate(np.arange(q_heads).reshape(kv_heads, -1)):
            tokens = slice(None) if order is None else order[1][b, kv_head]
            kept, values = own_mask.kept[tokens], v[b, kv_head, tokens]
            if is_fp8:
                values = values.astype(np.float32) * value_scales[kv_head]
            keys = prepare_keys(k[b, kv_head, tokens], values, kept, log2_weights is not None)
            if precision:
                keys = _quantize(keys, q[b, heads], kept, precision, key_lists is not None)
            for h in heads:
                mask = own_mask.of_head(h)._replace(kept=kept)
                blocks = listed_blocks(lut, valid_block_num, (b, h), mask, blkq, blkk)
                indices = first_sequence + b, h, kv_head
                head = Head(scales[h], softcap, thresholds[h], None, score_mod, indices)
                if is_fp8 or precision == "int8_fp8":
                    is_integer = not is_fp8 and head.only_scales(mask)
                    head = head._replace(rounding="integer exp" if is_integer else "e4m3")
                queries = np.arange(sq) if order is None else order[0][b, h]
                lists: Iterable[KeyList] = [NO_KEYS] * len(blocks)
                if key_lists is not None:
                    lists = key_lists[b][h]
                elif log2_weights is not None:
                    lists = (list_means(keys, x) for x in log2_weights[b, h])
                parts = zip(keys_of_q_blocks(blocks, mask, blkq, blkk), lists, strict=True)
                attended = _attend(q[b, h, queries], keys, parts, mask, head, out.dtype)
                for rows, results in attended:
                    out[b, h, queries[rows]], lse[b, h, queries[rows]] = with_sink(
                        *results, sinks[h]
                    )
    return out, lse


def prepare_keys(k: NDArray, v: NDArray, kept: NDArray, has_means: bool) -> Keys:
    """With `has_means`, their block means follow K and V."""
    if not has_means:
        k, v = (np.ascontiguousarray(x, np.float32) for x in (k, v))
        return Keys(k, v, None, len(k))
    k, v = only_kept(k, kept), only_kept(v, kept)
    k, v = (
        _concatenate_tiles([x.astype(np.float32), block_means(x, TILE_KEYS, kept)]) for x in (k, v)
    )
    return Keys(k, v, None, count_blocks(len(kept), TILE_KEYS) * TILE_KEYS)


def _quantize(keys: Keys, q: NDArray, kept: NDArray, precision: str, has_lists: bool) -> Keys:
    """`q` has all queries that read these keys."""
    has_means = len(keys.k) > keys.first_mean
    real = _concatenate_tiles([kept, block_sizes(kept, TILE_KEYS) > 0][: 1 + has_means])
    k, v = (only_kept(_concatenate_tiles([x]), real) for x in (keys.k, keys.v))
    smoothing = Smoothing.find(q, k[: len(kept)][kept])
    k = (round_tokens if has_lists else round_keys)(only_kept(smoothing.of_keys(k), real))
    if precision == "int8_fp8":
        v = round_values(v, np.abs(v[: len(kept)]).max(0))
    return Keys(k, v, smoothing, keys.first_mean)


def list_means(keys: Keys, log2_weights: NDArray) -> KeyList:
    """The means of the blocks that a Q block skips."""
    skipped = np.flatnonzero(log2_weights != -np.inf)
    return KeyList(keys.first_mean + skipped, log2_weights[skipped] * np.log(2))


def listed_blocks(
    lut: NDArray | None,
    counts: NDArray | None,
    head: tuple[int, int],
    mask: Mask,
    blkq: int,
    blkk: int,
) -> Sequence[NDArray | None]:
    """Each Q block's K blocks, or None for all. `head` is that of a sequence, `(b, h)`."""
    ends = mask.key_range(blkq)[1] // blkk + 1
    if lut is None or counts is None:
        return [None] * len(ends)
    row = head[0] % lut.shape[0], head[1] % lut.shape[1]
    return [*map(decode_lut, lut[row], counts[row], ends)]


def keys_of_q_blocks(
    blocks: Sequence[NDArray | None], mask: Mask, blkq: int, blkk: int
) -> Iterator[tuple[slice, NDArray]]:
    """Each Q block's queries, and the keys in its K blocks that one of them may see."""
    for i, (listed, first, last) in enumerate(zip(blocks, *mask.key_range(blkq), strict=True)):
        rows = slice(i * blkq, min((i + 1) * blkq, mask.sq))
        if listed is None:
            index = np.arange(first, last + 1)
        else:
            index = (listed[:, None] * blkk + np.arange(blkk)).ravel()
            index = index[(first <= index) & (index <= last)]
        real = index[mask.kept[index]]
        yield rows, mask.token_mask.in_visible_blocks(rows.start, real) if mask.token_mask else real


def finish_logits(
    logits: NDArray, queries: NDArray, real: NDArray, key_list: KeyList, mask: Mask, head: Head
) -> NDArray:
    """In place, all that follows the soft cap. The columns are the `real` keys, then the listed."""
    if head.score_mod is not None:
        logits[:] = head.call(head.score_mod, logits, queries, np.r_[real, key_list.keys])
    logits[:, len(real) :] += key_list.log_weights
    if mask.token_mask:
        mask.token_mask.apply(logits[:, : len(real)], queries, real)
    if mask.is_positional:
        _apply_band_mask(logits, mask, queries, real)
    return logits


def _attend(
    q: NDArray,
    keys: Keys,
    parts: Iterable[tuple[tuple[slice, NDArray], KeyList]],
    mask: Mask,
    head: Head,
    dtype: np.dtype,
) -> Results:
    """Attention for one head. `parts` has each Q block's `keys_of_q_blocks`, and its list."""
    for (rows, real), key_list in parts:
        index = np.concatenate([real, key_list.keys])
        if not index.size:
            yield rows, (0, -np.inf)
            continue

        k, v = _gather(keys, index)
        logits = soft_cap(_logits(q[rows], k, keys.smoothing, head.scale), head.softcap)
        finish_logits(logits, np.arange(rows.start, rows.stop), real, key_list, mask, head)
        if head.pvthreshd < np.inf:
            mask_skipped_tiles(logits, index, head.pvthreshd)
        out, lse = softmax_v(logits, index, v, head.rounding)
        if head.rounding:
            out = _saturated(out, dtype)
        if key_list.residual is not None:  # A correction that would overflow is left out.
            corrected = out * key_list.out_factor + key_list.residual
            out = np.where(np.isfinite(corrected.astype(dtype)), corrected, out)
        yield rows, (out, lse)


def _logits(q: NDArray, k: NDArray, smoothing: Smoothing | None, scale: float) -> NDArray:
    q = q.astype(np.float32)
    if smoothing is None:
        return (q * np.float32(scale)) @ k.T
    scores = round_tokens(smoothing.of_queries(q)) @ k.T + (q @ smoothing.mean_key)[:, None]
    return scores * np.float32(scale)


def _saturated(out: NDArray, dtype: np.dtype) -> NDArray:
    """Rounding P to 8 bits can lift an output past V's largest value, and so past float16's."""
    largest = np.finfo(np.float16).max
    is_near = (dtype == np.float16) & (np.abs(out) * 0.875 <= largest)
    return np.where(is_near, out.clip(-largest, largest), out)


def _apply_band_mask(logits: NDArray, mask: Mask, queries: NDArray, keys: NDArray) -> None:
    first, last = mask.first_key(queries)[:, None], mask.last_key(queries)[:, None]
    for edge, bound, beyond in ((first[-1], first, np.less), (last[0], last, np.greater)):
        if (columns := np.flatnonzero(beyond(keys, edge))).size:
            run = slice(columns[0], columns[-1] + 1)
            np.copyto(logits[:, run], -np.inf, where=beyond(keys[run], bound))


def _gather(keys: Keys, index: NDArray) -> tuple[NDArray, NDArray]:
    """These keys and values, as views if the indices are consecutive."""
    if (np.diff(index) == 1).all():
        run = slice(index[0], index[-1] + 1)
        return keys.k[run], keys.v[run]
    return keys.k.take(index, axis=0), keys.v.take(index, axis=0)


def _concatenate_tiles(arrays: Iterable[NDArray]) -> NDArray:
    """Concatenates the arrays, each padded with zeros to a multiple of `TILE_KEYS` rows."""
    pairs = ((x, np.zeros((-len(x) % TILE_KEYS, *x.shape[1:]), x.dtype)) for x in arrays)
    return np.concatenate([x for pair in pairs for x in pair])
