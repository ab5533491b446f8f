"""torch's modes: autocast, and whether a call must go through the dispatcher."""

import sys
from collections.abc import Sequence
from typing import Any

from sparge._core.arrays import Array, is_tensor


def autocast(arrays: Sequence[Array]) -> Sequence[Array]:
    """Under `torch.autocast`, in its dtype, as torch's own attention takes them."""
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled():
        return arrays
    return tuple([_autocast(torch, x) for x in arrays])


def _autocast(torch: Any, x: Array) -> Array:
    if not is_tensor(x) or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return x
    kind = x.device.type
    is_on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if is_on else x


def needs_dispatcher(arrays: Sequence[Array], tables: Sequence[Array] = ()) -> bool:
    """Whether torch must see the call: to compile it, or to refuse its gradient."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    traced = torch.compiler.is_compiling()
    inputs = (*arrays, *tables) if tables else arrays
    if not traced and torch.autograd.forward_ad._current_level >= 0:
        _refuse_tangents(torch, inputs)
    if torch.is_grad_enabled():
        for x in inputs:
            traced |= getattr(x, "requires_grad", False)
    return traced and all([is_tensor(x) for x in arrays])


def _refuse_tangents(torch: Any, arrays: Sequence[Array]) -> None:
    """Forward-mode differentiation would otherwise take the result for a constant."""
    unpack = torch.autograd.forward_ad.unpack_dual
    if any(is_tensor(x) and unpack(x).tangent is not None for x in arrays):
        raise RuntimeError("sparge cannot be differentiated. Detach its inputs.")
