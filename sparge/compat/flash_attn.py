"""FlashAttention 2's functions, with its bottom-right causal mask and one more keyword, `blocks`.

`deterministic` and `num_splits` have no effect: results always repeat, and sparge picks its splits.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparge._attention.api import attention
from sparge._core.errors import UnsupportedError
from sparge.compat._kv_cache import append, rotate

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    blocks: Any = None,
) -> Any:
    """On `[batch, tokens, heads, dim]`. `return_attn_probs` gives `(out, lse, None)`."""
    _refuse_dropout(dropout_p)
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    out, lse = _attend(q, k, v, blocks, k.shape[1] - q.shape[1], *options)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    blocks: Any = None,
) -> Any:
    """On `[tokens, heads, dim]`. With `block_table`, k and v are `[pages, tokens, heads, dim]`."""
    _refuse_dropout(dropout_p)
    lengths = cu_seqlens_k.diff()
    given = {
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
    }
    if block_table is None:
        given["cu_seqlens_k"] = cu_seqlens_k
    else:
        given |= {"block_table": block_table, "kv_lens": lengths}
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    out, lse = _attend(q, k, v, blocks, lengths - cu_seqlens_q.diff(), *options, **given)
    return (out, lse, None) if return_attn_probs else out


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    blocks: Any = None,
) -> Any:
    """Writes any k and v into the caches at `cache_seqlens`, and attends to the caches."""
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("To append to the caches, pass all of k, v and cache_seqlens.")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("For a rotary embedding, pass all of rotary_cos, rotary_sin, k and v.")
    if block_table is not None and cache_batch_idx is not None:
        raise ValueError("Pass block_table or cache_batch_idx, but not both.")
    batch = len(q)
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    room = k_cache.shape[1] * (1 if table is None else table.shape[1])
    lengths = room if cache_seqlens is None else cache_seqlens

    if k is not None and v is not None:
        first = torch.zeros(batch, dtype=torch.long, device=q.device).add_(lengths)[:, None]
        positions = first + torch.arange(k.shape[1], device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            angles = rotary_cos, rotary_sin, rotary_interleaved
            steps = torch.arange(q.shape[1], device=q.device) * _is_positional(causal, window_size)
            q, k = rotate(q, first + steps, *angles), rotate(k, positions, *angles)
        append((k_cache, v_cache), (k, v), positions, table)
        lengths = lengths + k.shape[1]

    given: dict[str, Any] = {"block_table": table, "kv_lens": lengths}
    if cache_leftpad is not None:
        given["key_padding_mask"] = torch.arange(room, device=q.device) >= cache_leftpad[:, None]
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    out, lse = _attend(q, k_cache, v_cache, blocks, lengths - q.shape[1], *options, **given)
    return (out, lse) if return_softmax_lse else out


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise UnsupportedError(f"dropout_p is {dropout_p}, but sparge has no dropout. Pass 0.")


def _is_positional(causal: bool, window_size: Any) -> bool:
    return bool(causal) or any([side >= 0 for side in window_size])


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Any,
    offset: int | Tensor,
    scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    **given: Any,
) -> tuple[Tensor, Tensor]:
    """`offset` is each sequence's keys less its queries."""
    scale, v_dim = q.shape[-1] ** -0.5 if scale is None else scale, v.shape[-1]
    q, k, v = (pad(x, (0, -x.shape[-1] % 8)) if x.shape[-1] % 8 else x for x in (q, k, v))
    if _is_positional(causal, window_size):
        window = [max(int(side), -1) for side in window_size]
        given |= {"is_causal": bool(causal), "window_size": window, "q_offset": offset}
    if alibi_slopes is not None:
        batch = len(q) if q.ndim == 4 else len(given["cu_seqlens_q"]) - 1
        slopes = alibi_slopes.detach().expand(batch, -1).contiguous()
        offsets = torch.zeros(batch, dtype=torch.int32, device=q.device).add_(offset)
        given["score_mod"] = lambda x, b, h, i, j: x - slopes[b, h] * abs(i + offsets[b] - j)
    out, lse = attention(
        q, k, v, blocks, scale=scale, layout="BSHD", softcap=softcap, return_lse=True, **given
    )
    return out[..., :v_dim] if v_dim % 8 else out, lse
