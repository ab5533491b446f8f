"""FlashMLA's functions. Arrays are torch tensors or NumPy arrays, all of one kind and place."""

import math
from typing import Any

from host_ref.mla_cache import V4, V32, V_DIM
from sparge._core.arrays import (
    Array,
    cast,
    check_strided,
    dtype_name,
    has_dtype,
    is_array,
    narrowed,
    place_of,
)
from sparge._core.checks import as_flag, as_integer, as_real
from sparge._core.out import check_out
from sparge._core.torch_modes import needs_dispatcher
from sparge._mla import forward
from sparge._mla.problem import Inputs, Settings
from sparge._mla.schedule import FlashMLASchedMeta, as_metadata, find_partitions
from sparge._runtime.operands import check_tuned_backend

_FORMAT_NAMES = {"V32": V32, "V4": V4}  # SGLang's


def flash_mla_with_kvcache(
    q: Array,
    k_cache: Array,
    block_table: Array | None,
    cache_seqlens: Array | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Array,
    num_splits: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Array | None = None,
    attn_sink: Array | None = None,
    extra_k_cache: Array | None = None,
    extra_indices_in_kvcache: Array | None = None,
    topk_length: Array | None = None,
    extra_topk_length: Array | None = None,
    out: Array | None = None,
    enable_batch_invariant: bool = False,
    *,
    descale_q: Array | None = None,
    descale_k: Array | None = None,
    kv_format: str | None = None,
    use_legacy: bool = False,
    indices_are_positions: bool = False,
    split_keys: bool = True,
    backend: str = "auto",
) -> tuple[Array, Array]:
    """Decoding: each query attends to its indices, or else to its whole sequence.

    Args:
        q: `[batch, sq, heads, dim]`, with a `dim` of 576 or 512, in bfloat16 or float16. e4m3
            counts as bfloat16, and implies `is_fp8_kvcache`.
        k_cache: `[pages, page_size, 1, dim]` in q's dtype. With `is_fp8_kvcache` q is bfloat16, and
            a row has 656 or 584 bytes as from `pack_fp8_cache`, or 576 of plain e4m3.
        block_table: `[batch, most pages]`. Not used where the indices are slots.
        cache_seqlens: `[batch]`. Likewise.
        head_dim_v: 512.
        tile_scheduler_metadata: From `get_mla_metadata`. It serves all calls with these shapes.
        softmax_scale: Positive; by default `dim ** -0.5`.
        causal: The queries are their sequence's last tokens, and see none after their own.
        indices: `[batch, sq, topk]`, each a slot of the cache: `page * page_size + offset`.
            One that is negative or out of range is left out.
        attn_sink: float32 `[heads]`, a logit with no value. It leaves the LSE as it is.
        extra_k_cache: More keys, in k_cache's format and with any page size.
        extra_indices_in_kvcache: `[batch, sq, extra_topk]`, always slots of that cache.
        topk_length: `[batch]`: only so many of a query's indices count.
        extra_topk_length: The same for the extra indices.
        out: The output's array, which is written and returned.
        enable_batch_invariant: The same as `split_keys=False`.
        descale_q: One positive float32, in an array. The real q is `q * descale_q`.
        descale_k: The same for the caches.
        kv_format: "V32" or "V4". It is only checked, since the cache's shape says as much.
        use_legacy: Chooses among FlashMLA's kernels, so here it changes nothing.
        indices_are_positions: They are positions in the sequence, found through the block table.
        split_keys: Whether a sequence may be split among workgroups. Without that, its bits
            do not depend on the rest of the batch.

    Indices, tables and lengths are int32, or int64, which is converted first.

    Returns:
        The output `[batch, sq, heads, 512]`, and the natural-log LSE `[batch, heads, sq]` in
        float32. A query with no key gives zeros and plus infinity.
    """
    meta = as_metadata(tile_scheduler_metadata, num_splits)
    is_causal = as_flag("causal", causal)
    if not _uses_table(indices, as_flag("indices_are_positions", indices_are_positions), is_causal):
        block_table = cache_seqlens = None
    elif block_table is None or cache_seqlens is None:
        cause = "Without indices" if indices is None else "With indices_are_positions"
        raise ValueError(f"{cause}, block_table and cache_seqlens are needed. Pass both.")
    _check_v_dim("head_dim_v", head_dim_v)
    check_tuned_backend(backend, "MLA")
    if kv_format is not None:
        _check_format_name(kv_format, k_cache)
    is_fp8 = as_flag("is_fp8_kvcache", is_fp8_kvcache)
    if has_dtype(q, "float8_e4m3fn"):
        q, is_fp8 = cast(q, "bfloat16"), True
    scale = _default_scale(q) if softmax_scale is None else as_real("softmax_scale", softmax_scale)
    settings = Settings(scale, is_causal, is_fp8, False, backend)
    inputs = Inputs(
        q=q,
        k_cache=k_cache,
        indices=narrowed(indices),
        topk_length=narrowed(topk_length),
        block_table=narrowed(block_table),
        cache_seqlens=narrowed(cache_seqlens),
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=narrowed(extra_indices_in_kvcache),
        extra_topk_length=narrowed(extra_topk_length),
        descale_q=_with_one_axis(descale_q),
        descale_k=_with_one_axis(descale_k),
    )
    _check_out(out, q)

    operations, partitions = _operations(inputs, out), None
    is_invariant = as_flag("enable_batch_invariant", enable_batch_invariant)
    if as_flag("split_keys", split_keys) and not is_invariant:
        partitions = find_partitions(meta, operations, inputs, settings)
    return operations.attend(inputs, settings, partitions, out)[:2]


def flash_mla_sparse_fwd(
    q: Array,
    kv: Array,
    indices: Array,
    sm_scale: float,
    d_v: int = V_DIM,
    attn_sink: Array | None = None,
    topk_length: Array | None = None,
    out: Array | None = None,
    *,
    extra_k_cache: Array | None = None,
    extra_indices_in_kvcache: Array | None = None,
    extra_topk_length: Array | None = None,
    return_log2_lse: bool | None = None,
    use_legacy: bool = False,
    backend: str = "auto",
) -> tuple[Array, Array, Array]:
    """Prefill: each query attends to its indices.

    Args:
        q: `[sq, heads, dim]`, with a `dim` of 576 or 512, in bfloat16 or float16.
        kv: `[tokens, 1, dim]` in q's dtype, or any cache that decoding takes. Bytes mean FP8.
        indices: `[sq, 1, topk]`. One that is negative or out of range is left out.
        sm_scale: Positive.
        d_v: 512.
        attn_sink: float32 `[heads]`, a logit with no value. It changes only the output.
        topk_length: `[sq]`: only so many of a query's indices count.
        return_log2_lse: The largest logits and the LSE are in base 2.

    The other arguments are as in decoding.

    Returns:
        The output `[sq, heads, 512]`, the largest logits `[sq, heads]` and the natural-log LSE
        `[sq, heads]`. A query with no key gives zeros, minus infinity and plus infinity.
    """
    _check_v_dim("d_v", d_v)
    place_of("indices", indices)
    check_tuned_backend(backend, "MLA")
    in_base_2 = return_log2_lse is not None and as_flag("return_log2_lse", return_log2_lse)
    settings = Settings(as_real("sm_scale", sm_scale), False, False, True, backend)
    inputs = Inputs(
        q=q,
        k_cache=kv,
        indices=narrowed(indices),
        topk_length=narrowed(topk_length),
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=narrowed(extra_indices_in_kvcache),
        extra_topk_length=narrowed(extra_topk_length),
    )
    _check_out(out, q)
    out, lse, max_logits = _operations(inputs, out).attend(inputs, settings, None, out)
    if in_base_2:
        max_logits, lse = max_logits / math.log(2), lse / math.log(2)
    return out, max_logits, lse


def _uses_table(indices: Array | None, are_positions: bool, is_causal: bool) -> bool:
    if indices is None and are_positions:
        raise ValueError("indices_are_positions is set, but indices is None. Pass the indices.")
    if indices is not None and is_causal and not are_positions:
        raise ValueError(
            "causal is set, but the indices are slots of the cache, which have no order. Leave "
            "later tokens out of them, or pass positions and indices_are_positions=True."
        )
    return indices is None or are_positions


def _check_v_dim(name: str, value: int) -> None:
    if as_integer(name, value) != V_DIM:
        raise ValueError(
            f"{name} is {value}, but the values are the {V_DIM} latents. Pass {V_DIM}."
        )


def _check_format_name(name: str, cache: Array) -> None:
    check_strided("k_cache", cache)
    if name not in _FORMAT_NAMES or tuple(cache.shape[-1:]) != (_FORMAT_NAMES[name].width,):
        known = " and ".join(f'"{x}" with {form.width}' for x, form in _FORMAT_NAMES.items())
        raise ValueError(
            f"kv_format is {name!r} and k_cache has shape {list(cache.shape)}, but sparge reads "
            f"{known} bytes in a row. Convert a cache in any other format to bfloat16."
        )


def _default_scale(q: Array) -> float:
    """A q of any other size is refused later."""
    is_v4 = is_array(q) and tuple(q.shape[-1:]) == (V4.qk_dim,)
    return (V4 if is_v4 else V32).qk_dim ** -0.5


def _with_one_axis(x: Array | None) -> Array | None:
    return x[None] if x is not None and is_array(x) and x.ndim == 0 else x


def _check_out(out: Array | None, q: Array) -> None:
    if out is not None:
        place = place_of("q", q)
        check_out(out, (*q.shape[:-1], V_DIM), dtype_name(q.dtype), place)


def _operations(inputs: Inputs, out: Array | None) -> Any:
    if not needs_dispatcher([x for x in (*inputs, out) if x is not None]):
        return forward
    from sparge._mla import torch_ops

    return torch_ops
