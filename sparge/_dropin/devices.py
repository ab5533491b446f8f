"""What sparge can do on a torch device. torch.compile takes each answer for a constant."""

from functools import cache

import torch

from sparge._attention.kernels import uses_triton
from sparge._core.arrays import native_backend
from sparge._runtime.device import open_device
from sparge._runtime.jit import triton
from sparge._runtime.operands import asked_loop
from sparge._support import BACKWARD, missing_at


@torch.compiler.assume_constant_result
def device_reason(device: torch.device) -> str | None:
    """Why every call there must fall back."""
    return _probe_device(device)


@torch.compiler.assume_constant_result
def lacks(device: torch.device, feature: str) -> bool:
    return feature in missing_at(device)


@torch.compiler.assume_constant_result
def trains_on(device: torch.device, dtype: str) -> bool:
    return not {BACKWARD, f"{BACKWARD} in {dtype}"} & {*missing_at(device)}


@cache
def _probe_device(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None if device.type == "cpu" else f"sparge cannot compute on {device.type}"
    try:
        if uses_triton(open_device(native_backend(device), device.index).arch, asked_loop("auto")):
            triton.version()
    except RuntimeError as error:
        return f"this GPU cannot be used ({str(error).partition('. ')[0]}). Run sparge-doctor"
    return None
