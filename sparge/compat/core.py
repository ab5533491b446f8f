"""SpargeAttn's attention functions, with their arguments, defaults and results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparge.compat._translate import DEFAULT_BLOCKS, as_call, as_map, as_rule, attend, sage2_blocks

__all__ = [
    "block_sparse_sage2_attn_cuda",
    "spas_sage2_attn_meansim_cuda",
    "spas_sage2_attn_meansim_topk_cuda",
    "spas_sage_attn_meansim_cuda",
    "spas_sage_attn_meansim_topk_cuda",
]


def _meansim_functions(name: str, is_sage2: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The SageAttention2 functions may quantize to 8 bits, and use blocks of 64 x 128 on Hopper."""
    sizes = sage2_blocks if is_sage2 else lambda q: DEFAULT_BLOCKS

    def by_cdf(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        smooth_k: bool = True,
        simthreshd1: Any = 0.6,
        cdfthreshd: Any = 0.98,
        pvthreshd: Any = 50,
        attention_sink: bool = False,
        tensor_layout: str = "HND",
        output_dtype: torch.dtype = torch.float16,
        return_sparsity: bool = False,
    ) -> Any:
        """The output, and with `return_sparsity` the fraction of blocks that was skipped."""
        rule = as_rule(q, sizes(q), simthreshd1, cdfthreshd, None, attention_sink, smooth_k)
        call = as_call(q, k, v, tensor_layout, attn_mask, dropout_p, is_causal, scale)
        return attend(call, rule, is_sage2, pvthreshd, tensor_layout, output_dtype, return_sparsity)

    def by_topk(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        smooth_k: bool = True,
        simthreshd1: Any = -0.1,
        cdfthreshd: Any = None,
        topk: Any = 0.5,
        pvthreshd: Any = 50,
        attention_sink: bool = False,
        tensor_layout: str = "HND",
        output_dtype: torch.dtype = torch.float16,
        return_sparsity: bool = False,
    ) -> Any:
        """Like the function without `topk` in its name, but keeps a fixed fraction of blocks."""
        rule = as_rule(q, sizes(q), simthreshd1, cdfthreshd, topk, attention_sink, smooth_k)
        call = as_call(q, k, v, tensor_layout, attn_mask, dropout_p, is_causal, scale)
        return attend(call, rule, is_sage2, pvthreshd, tensor_layout, output_dtype, return_sparsity)

    by_cdf.__name__ = by_cdf.__qualname__ = f"{name}_cuda"
    by_topk.__name__ = by_topk.__qualname__ = f"{name}_topk_cuda"
    return by_cdf, by_topk


spas_sage2_attn_meansim_cuda, spas_sage2_attn_meansim_topk_cuda = _meansim_functions(
    "spas_sage2_attn_meansim", is_sage2=True
)
spas_sage_attn_meansim_cuda, spas_sage_attn_meansim_topk_cuda = _meansim_functions(
    "spas_sage_attn_meansim", is_sage2=False
)


def block_sparse_sage2_attn_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_id: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    smooth_k: bool = True,
    pvthreshd: Any = 50,
    attention_sink: bool = False,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype = torch.float16,
    return_sparsity: bool = False,
) -> Any:
    """Attends where `mask_id` is not zero. Its shape tells blocks of 128 x 64 from 64 x 128.

    `smooth_k` has no effect: with a given map it changes only the rounding, which sparge does in
    its own way.
    """
    call = as_call(q, k, v, tensor_layout, None, dropout_p, False, scale)
    blocks = None if mask_id is None else as_map(call, mask_id, attention_sink)
    return attend(call, blocks, True, pvthreshd, tensor_layout, output_dtype, return_sparsity)
