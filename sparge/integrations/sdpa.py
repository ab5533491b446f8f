"""Seeing the calls that a model makes to torch's `scaled_dot_product_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class OnAttention(torch.overrides.TorchFunctionMode):
    """Within this context, each such call becomes `handle(torch's function, *args, **kwargs)`."""

    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._nn.scaled_dot_product_attention:
            return self._handle(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def plain_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[list[Tensor], dict[str, Any]]:
    """The tensors, with four axes, and the options that make `sparge.attention` do the same."""
    if dropout_p:
        raise ValueError("It has dropout, which sparge lacks. Call model.eval() first.")
    if attn_mask is not None:
        is_causal |= _is_causal(attn_mask, query.shape[-2], key.shape[-2])
    qkv = [x[(None,) * (4 - x.ndim)].flatten(0, -4) for x in (query, key, value)]
    return qkv, {"is_causal": is_causal, "scale": scale}


def _is_causal(mask: Tensor, sq: int, sk: int) -> bool:
    """For a mask that hides nothing, or just the later keys."""
    seen = mask if mask.dtype == torch.bool else mask == 0
    if seen.all():
        return False
    hidden = ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min
    earlier = torch.ones(sq, sk, dtype=torch.bool, device=mask.device).tril()
    if torch.where(earlier, seen, hidden).all():
        return True
    raise ValueError(
        "It has a mask or bias other than the causal one, which a capture cannot hold. "
        "Run one sequence, with no padding and no cache."
    )
