"""Global functions for TVM-FFI. torch carries their tensors and allocates their results."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

from sparge.api import attention
from sparge.selectors import MeanSim


def register() -> None:
    """Adds `sparge.attn_fwd` and `sparge.sparse_attn_fwd`. A second call does no harm."""
    for function in (attn_fwd, sparse_attn_fwd):
        tvm_ffi.register_global_func(f"sparge.{function.__name__}", function, override=True)


def attn_fwd(q: Any, k: Any, v: Any, causal: bool, sm_scale: float) -> tuple[Any, Any]:
    """Exact attention of `[B, H, N, D]` tensors, on the FFI environment's stream.

    Returns:
        `m`, the float32 `[B, H, N]` log-sum-exp in base 2, and the output.
    """
    return _forward((q, k, v), None, causal, sm_scale)


def sparse_attn_fwd(
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    sm_scale: float,
    simthreshd1: Any = None,
    cdfthreshd: Any = None,
    topk: Any = None,
) -> tuple[Any, Any]:
    """`attn_fwd` over the blocks that `MeanSim` keeps.

    A threshold is `None` for its default, a number, or an array or tensor with one for each head.
    """
    given = {"simthreshd1": simthreshd1, "cdfthreshd": cdfthreshd, "topk": topk}
    rule = MeanSim(**{name: _as_series(name, x) for name, x in given.items() if x is not None})
    return _forward((q, k, v), rule, causal, sm_scale)


def _forward(operands: tuple[Any, ...], rule: MeanSim | None, causal: bool, scale: float) -> Any:
    q, k, v = (_as_tensor(name, x) for name, x in zip("qkv", operands, strict=True))
    with _callers_stream(q.device), torch.autocast(q.device.type, enabled=False):
        out, lse = attention(q, k, v, rule, is_causal=causal, scale=scale, return_lse=True)
        return tvm_ffi.from_dlpack(lse.mul_(math.log2(math.e))), tvm_ffi.from_dlpack(out)


def _as_tensor(name: str, x: Any) -> Tensor:
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"{name} must be a DLPack tensor, not {type(x).__name__}.")
    return torch.from_dlpack(x)


def _as_series(name: str, x: Any) -> Any:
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
