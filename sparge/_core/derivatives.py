"""Whether torch differentiates through a tensor, in autograd or in a `torch.func` transform."""

import sys
from collections.abc import Sequence
from typing import Any

from sparge._core.arrays import Array, is_tensor


def is_differentiated(tensors: Sequence[Array]) -> bool:
    torch = sys.modules["torch"]
    if torch._C._are_functorch_transforms_active():
        return _is_differentiated_in_transform(torch, tensors)
    return _needs_gradient(torch, tensors) or _has_tangent(torch, tensors)


def is_differentiated_otherwise(tensors: Sequence[Array]) -> bool:
    """In forward mode or by `torch.func`, which an op's backward pass does not serve."""
    torch = sys.modules["torch"]
    if torch._C._are_functorch_transforms_active():
        return _is_differentiated_in_transform(torch, tensors)
    return _has_tangent(torch, tensors)


def refuse_derivatives(values: Sequence[Any]) -> None:
    """Those that a custom op lacks. In forward mode, torch would take its result for a constant."""
    torch = sys.modules["torch"]
    is_transformed = torch._C._are_functorch_transforms_active()
    if not is_transformed and torch.autograd.forward_ad._current_level < 0:
        return
    tensors = [x for x in values if is_tensor(x)]
    if _has_tangent(torch, tensors) or (is_transformed and _needs_gradient(torch, tensors)):
        raise RuntimeError(
            "sparge cannot be differentiated in forward mode or by torch.func. Detach its inputs."
        )


def _is_differentiated_in_transform(torch: Any, tensors: Sequence[Array]) -> bool:
    """A tensor shows only what the innermost transform does, so this takes them off one by one."""
    functorch = torch._C._functorch
    transform = torch._functorch.pyfunctorch.retrieve_current_functorch_interpreter()

    def is_wrapped(x: Array) -> bool:
        return functorch.maybe_get_level(x) == transform.level()

    wrapped = [x for x in tensors if is_wrapped(x)]
    if transform.key() == functorch.TransformType.Grad and _needs_gradient(torch, wrapped):
        return True
    if transform.key() == functorch.TransformType.Jvp and _has_tangent(torch, wrapped):
        return True
    unwrapped = [functorch.get_unwrapped(x) if is_wrapped(x) else x for x in tensors]
    with transform.lower():
        return is_differentiated(unwrapped)


def _needs_gradient(torch: Any, tensors: Sequence[Array]) -> bool:
    return torch.is_grad_enabled() and any([x.requires_grad for x in tensors])


def _has_tangent(torch: Any, tensors: Sequence[Array]) -> bool:
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level < 0 or _is_below_autograd(torch):
        return False
    return any([forward_ad.unpack_dual(x).tangent is not None for x in tensors])


def _is_below_autograd(torch: Any) -> bool:
    """As inside an op, where asking for a tangent fails an assertion in torch."""
    if torch.compiler.is_dynamo_compiling():
        return False
    key = torch._C.DispatchKey.AutogradFunctionality
    return torch._C._dispatch_tls_is_dispatch_key_excluded(key)
