"""torch's modes: autocast, and the tracers and transforms that must see a call as an op."""

import sys
from collections.abc import Sequence
from typing import Any

from sparge._core.arrays import Array, Place, has_values, is_tensor, refuse_proxy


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
    """Whether torch must see the call: to record or transform it, or to differentiate it."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    is_needed = _is_watching(torch) or torch.autograd.forward_ad._current_level >= 0
    plain, has_grad = torch.Tensor, torch.is_grad_enabled()
    for x in (*arrays, *tables) if tables else arrays:
        if type(x) is plain:
            is_needed |= has_grad and x.requires_grad
        elif isinstance(x, plain):
            is_needed |= has_grad and x.requires_grad
            is_needed = is_needed or not (x.is_nested or has_values(x))
        else:
            refuse_proxy("An input", x)
    return is_needed and all([is_tensor(x) for x in arrays])


def needs_gradient(arrays: Sequence[Any]) -> bool:
    is_wanted = any(is_tensor(x) and x.requires_grad for x in arrays)
    return is_wanted and sys.modules["torch"].is_grad_enabled()


def is_traced() -> bool:
    """Whether torch records or transforms the running code, or runs it on fake tensors."""
    torch = sys.modules.get("torch")
    if torch is None or not _is_watching(torch):
        return False
    if _has_tracer(torch):
        return True
    keys = torch._C._TorchDispatchModeKey  # Other dispatch modes only look on.
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def is_in_graph(x: Array) -> bool:
    """Whether code can neither read this tensor's values nor keep results that come from it."""
    if is_traced() or not has_values(x):
        return True
    return is_capturing(x.device)


def is_capturing(place: Place) -> bool:
    """Whether a CUDA graph records what is launched there."""
    is_cuda = place is not None and place.type == "cuda"
    return is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing()


def _is_watching(torch: Any) -> bool:
    return _has_tracer(torch) or torch._C._len_torch_dispatch_stack() > 0


def _has_tracer(torch: Any) -> bool:
    """torch.compile, torch.export, torch.jit.trace, torch.func, or make_fx with `pre_dispatch`."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )
