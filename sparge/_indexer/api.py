"""DeepGEMM's functions for the indexer, and the top-k of their logits."""

from typing import Any

from sparge._core.arrays import Array, check_strided, narrowed, zeros_beside
from sparge._core.checks import as_count, as_flag
from sparge._core.torch_modes import needs_dispatcher
from sparge._indexer import forward
from sparge._indexer.problem import Inputs, Settings
from sparge._runtime.operands import check_tuned_backend


def fp8_mqa_logits(
    q: Array,
    kv: tuple[Array, Array],
    weights: Array,
    cu_seq_len_k_start: Array,
    cu_seq_len_k_end: Array,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    *,
    backend: str = "auto",
) -> Array:
    """Prefill: `logits[i, j] = scale[j] * sum_h weights[i, h] * relu(q[i, h] . k[j])`.

    Args:
        q: `[sq, heads, dim]` in e4m3, with up to 64 heads and a `dim` of up to 128.
        kv: The keys `[sk, dim]` in q's dtype, and their float32 scales `[sk]`.
        weights: float32 `[sq, heads]`.
        cu_seq_len_k_start: `[sq]`: the first key that each query sees.
        cu_seq_len_k_end: `[sq]`: one past its last.
        clean_logits: Whether the other keys get minus infinity, or else may hold anything.
        max_seqlen_k: If not 0, there are so many columns, and each row starts with its first key.

    Returns:
        float32 `[sq, sk]`.
    """
    inputs = _flat_inputs(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end)
    max_keys = as_count("max_seqlen_k", max_seqlen_k) or None
    return _run(inputs, Settings(max_keys, as_flag("clean_logits", clean_logits), 0, backend))


def fp8_paged_mqa_logits(
    q: Array,
    kv_cache: Array,
    weights: Array,
    context_lens: Array,
    block_table: Array,
    schedule_meta: Array | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Array | None = None,
    *,
    backend: str = "auto",
) -> Array:
    """Decoding: the same logits, of each sequence's keys in a paged cache.

    Args:
        q: `[batch, next_n, heads, dim]` in e4m3.
        kv_cache: uint8 `[pages, page_size, 1, dim + 4]`. A page has its keys in q's format, and
            then a float32 scale for each.
        weights: float32 `[batch * next_n, heads]`.
        context_lens: `[batch, next_n]`: the keys that each query sees. With `[batch]` the queries
            are their sequence's last tokens, and see none after their own.
        block_table: `[batch, most pages]`.
        schedule_meta: Not needed. The kernel divides the work by itself.
        max_context_len: The columns of the result. Later keys are left out.
        clean_logits: Whether hidden keys get minus infinity, or else may hold anything.
        indices: Not needed. It tells DeepGEMM which rows share their pages.

    Returns:
        float32 `[batch * next_n, max_context_len]`.
    """
    inputs = _paged_inputs(q, kv_cache, weights, context_lens, block_table)
    max_keys = as_count("max_context_len", max_context_len)
    return _run(inputs, Settings(max_keys, as_flag("clean_logits", clean_logits), 0, backend))


def get_paged_mqa_logits_metadata(
    context_lens: Array, block_kv: int, num_sms: int, indices: Array | None = None
) -> Array:
    """Zeros in the shape of DeepGEMM's schedule, for a server that keeps it in a buffer."""
    check_strided("context_lens", context_lens)
    return zeros_beside(context_lens, (as_count("num_sms", num_sms) + 1, 2), "int32")


def fp8_mqa_topk(
    q: Array,
    kv: tuple[Array, Array],
    weights: Array,
    cu_seq_len_k_start: Array,
    cu_seq_len_k_end: Array,
    topk: int,
    *,
    backend: str = "auto",
) -> Array:
    """The keys with the largest `fp8_mqa_logits`, which are never all in memory at once.

    Returns:
        int32 `[sq, topk]`: rows of the keys, ascending, and then -1 if a query sees fewer. The
        earlier of two equal logits wins, and a NaN is the largest.
    """
    inputs = _flat_inputs(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end)
    return _run(inputs, Settings(None, False, as_count("topk", topk, least=1), backend))


def fp8_paged_mqa_topk(
    q: Array,
    kv_cache: Array,
    weights: Array,
    context_lens: Array,
    block_table: Array,
    topk: int,
    *,
    backend: str = "auto",
) -> Array:
    """The same for `fp8_paged_mqa_logits`: int32 `[batch, next_n, topk]`, of positions."""
    inputs = _paged_inputs(q, kv_cache, weights, context_lens, block_table)
    return _run(inputs, Settings(None, False, as_count("topk", topk, least=1), backend))


def _flat_inputs(q: Array, kv: Any, weights: Array, starts: Array, ends: Array) -> Inputs:
    if not isinstance(kv, (tuple, list)) or len(kv) != 2:
        raise TypeError(f"kv is {type(kv).__name__}, but must be a pair: (keys, their scales).")
    keys, scales = kv
    check_strided("kv[1]", scales)
    check_strided("cu_seq_len_k_start", starts)
    scales = scales[:, 0] if tuple(scales.shape[1:]) == (1,) else scales
    return Inputs(q, keys, weights, narrowed(ends), narrowed(starts), scales)


def _paged_inputs(q: Array, cache: Array, weights: Array, lengths: Array, table: Array) -> Inputs:
    check_strided("block_table", table)
    return Inputs(q, cache, weights, narrowed(lengths), block_table=narrowed(table))


def _run(inputs: Inputs, settings: Settings) -> Array:
    check_tuned_backend(settings.backend, "the indexer")
    operations: Any = forward
    if needs_dispatcher([x for x in inputs if x is not None]):
        from sparge._indexer import torch_ops as operations
    return operations.run(inputs, settings)
