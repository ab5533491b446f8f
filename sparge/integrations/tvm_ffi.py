"""Global functions for TVM-FFI. They wrap their inputs as torch tensors, and torch allocates."""

import ctypes
import math
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from sparge._core.extras import from_extra

with from_extra("tvm-ffi"):
    import torch
    import tvm_ffi
    from torch import Tensor

from sparge._attention.api import attention
from sparge._select.selectors import MeanSim

__all__ = ["register"]


def register() -> None:
    """Adds `sparge.attn_fwd` and `sparge.sparse_attn_fwd`. A second call does no harm."""
    tvm_ffi.register_global_func("sparge.attn_fwd", _attn_fwd, override=True)
    tvm_ffi.register_global_func("sparge.sparse_attn_fwd", _sparse_attn_fwd, override=True)


def _attn_fwd(q: Any, k: Any, v: Any, causal: bool, sm_scale: float) -> tuple[Any, Any]:
    """Exact attention of `[B, H, N, D]` tensors, on the FFI environment's stream.

    Returns:
        `m`, the float32 `[B, H, N]` log-sum-exp in base 2, and the output.
    """
    return _forward((q, k, v), None, causal, sm_scale)


def _sparse_attn_fwd(
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    sm_scale: float,
    simthreshd1: Any = None,
    cdfthreshd: Any = None,
    topk: Any = None,
) -> tuple[Any, Any]:
    """`_attn_fwd` over the blocks that `MeanSim` keeps.

    A threshold is `None` for its default, a number, or an array or tensor with one for each head.
    """
    given = {"simthreshd1": simthreshd1, "cdfthreshd": cdfthreshd, "topk": topk}
    rule = MeanSim(**{name: _as_threshold(name, x) for name, x in given.items() if x is not None})
    return _forward((q, k, v), rule, causal, sm_scale)


def _forward(operands: tuple[Any, ...], rule: MeanSim | None, causal: bool, scale: float) -> Any:
    q, k, v = (_as_tensor(name, x) for name, x in zip("qkv", operands, strict=True))
    with _callers_stream(q.device), torch.autocast(q.device.type, enabled=False):
        out, lse = attention(q, k, v, rule, is_causal=causal, scale=scale, return_lse=True)
        return tvm_ffi.from_dlpack(lse.mul_(math.log2(math.e))), tvm_ffi.from_dlpack(out)


def _as_tensor(name: str, x: Any) -> Tensor:
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"{name} must be a DLPack tensor, not {type(x).__name__}.")
    is_bare = isinstance(x, tvm_ffi.Tensor) and not x.__chandle__()
    return _borrow(name, x) if is_bare else torch.from_dlpack(x)


def _borrow(name: str, x: Any) -> Tensor:
    """Compiled callers pass a bare `DLTensor*`. Its `__dlpack__` would crash."""
    dtype, kind = getattr(torch, str(x.dtype), None), x.device.type
    if dtype is None or kind not in ("cpu", "cuda", "rocm") or 0 in x.shape or min(x.strides) < 0:
        raise ValueError(
            f"{name} is {x.dtype} {list(x.shape)} on {x.device}, but needs a floating-point type, "
            "no empty or reversed axis, and a place on the CPU or a GPU."
        )
    last = sum((size - 1) * step for size, step in zip(x.shape, x.strides, strict=True))
    size = (last + 1) * dtype.itemsize
    if kind == "cpu":
        memory = torch.frombuffer((ctypes.c_byte * size).from_address(x.data_ptr()), dtype=dtype)
    else:
        fields = {"shape": (size,), "typestr": "|u1", "data": (x.data_ptr(), False), "version": 2}
        holder = SimpleNamespace(__cuda_array_interface__=fields)
        memory = torch.as_tensor(holder, device=torch.device("cuda", x.device.index)).view(dtype)
    return memory.as_strided(x.shape, x.strides)


def _as_threshold(name: str, x: Any) -> Any:
    if isinstance(x, tvm_ffi.Array):
        return list(x)
    return x if isinstance(x, (int, float)) else _as_tensor(name, x)


def _callers_stream(device: torch.device) -> AbstractContextManager[Any]:
    if device.type != "cuda":
        return nullcontext()
    kind = "rocm" if torch.version.hip else "cuda"
    if handle := tvm_ffi.get_raw_stream(tvm_ffi.device(kind, device.index)):
        return torch.cuda.stream(torch.cuda.ExternalStream(handle, device))
    return torch.cuda.stream(torch.cuda.default_stream(device))
