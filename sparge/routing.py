"""Whether a call runs at once or goes through torch's dispatcher."""

import sys
from collections.abc import Sequence
from typing import Any

from sparge import calls
from sparge.arrays import Array, is_tensor


def operations_for(arrays: Sequence[Array], tables: Sequence[Array] = ()) -> Any:
    """`calls`, unless torch must see the call: to compile it, or to refuse its gradient."""
    torch = sys.modules.get("torch")
    if torch is None:
        return calls
    traced = torch.compiler.is_compiling()
    inputs = (*arrays, *tables) if tables else arrays
    if not traced and torch.autograd.forward_ad._current_level >= 0:
        _refuse_tangents(torch, inputs)
    if torch.is_grad_enabled():
        for x in inputs:
            traced |= getattr(x, "requires_grad", False)
    if not traced or not all([is_tensor(x) for x in arrays]):
        return calls
    from sparge.integrations import torch_ops

    return torch_ops


def _refuse_tangents(torch: Any, arrays: Sequence[Array]) -> None:
    """Forward-mode differentiation would otherwise take the result for a constant."""
    unpack = torch.autograd.forward_ad.unpack_dual
    if any(is_tensor(x) and unpack(x).tangent is not None for x in arrays):
        raise RuntimeError("sparge cannot be differentiated. Detach its inputs.")
