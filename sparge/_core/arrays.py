"""NumPy arrays and torch tensors behind one set of functions. Never imports torch itself."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any  # A NumPy array or a torch tensor
Place = Any  # Where an array lives: a torch.device, or None for NumPy


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def is_array(x: object) -> bool:
    return is_tensor(x) or isinstance(x, np.ndarray)


def is_compiling() -> bool:
    """Whether torch.compile is tracing this code."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def has_values(x: Array) -> bool:
    """Of a tensor: false if it is fake, on the meta device, or a wrapper of other tensors."""
    torch = sys.modules["torch"]
    is_subclass = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (is_subclass or x.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(x))


def refuse_proxy(name: str, x: object) -> None:
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.fx.Proxy):
        raise TypeError(
            f"{name} is a Proxy, but torch.fx.symbolic_trace cannot look into sparge. Call it from "
            "a function that is marked with torch.fx.wrap, or use torch.export."
        ) from None


def place_of(name: str, x: object) -> Place:
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return x.device
    if isinstance(x, np.ndarray):
        return None
    refuse_proxy(name, x)
    raise TypeError(
        f"{name} must be a torch tensor or a NumPy array, not {type(x).__name__}."
    ) from None


def check_strided(name: str, x: Array) -> None:
    if place_of(name, x) is not None and (x.is_nested or x.layout != sys.modules["torch"].strided):
        raise TypeError(f"{name} must be a plain strided tensor, not sparse or nested.") from None


def without_repeats(x: Array) -> Array:
    """Each axis along which it was only expanded gets a length of 1."""
    steps = x.stride() if is_tensor(x) else x.strides
    return x[tuple([slice(1) if step == 0 else slice(None) for step in steps])]


def with_four_axes(x: Array) -> Array:
    """A view with axes of 1 in front. One with more axes keeps them."""
    return x[(None,) * (4 - x.ndim)]


def is_gpu(place: Place) -> bool:
    return place is not None and place.type == "cuda"  # torch says "cuda" on ROCm too.


def current_stream(place: Place) -> int:
    """The public `torch.cuda.current_stream` would take a tenth of our time for a call."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(place.index)


def native_backend(place: Place) -> str:
    """The back end that computes where the data lives."""
    if place is None or place.type == "cpu":
        return "host"
    if is_gpu(place):
        return "hip" if sys.modules["torch"].version.hip else "cuda"
    raise ValueError(f"sparge cannot compute on {place}. Move the tensors to the CPU or to a GPU.")


def describe_place(place: Place) -> str:
    return "a NumPy array" if place is None else f"a tensor on {place}"


def dtype_name(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def numpy_dtype(name: str) -> np.dtype:
    if _bits_dtype(name):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def _bits_dtype(name: str) -> str | None:
    """For a dtype that NumPy lacks: the integer dtype in which it crosses to and from torch."""
    return "int16" if name == "bfloat16" else "uint8" if name.startswith("float8_") else None


def to_numpy(x: Array) -> NDArray:
    """Shares the memory of a host array; waits for the device otherwise."""
    if not is_tensor(x):
        return np.asarray(x)
    if not has_values(x := x.detach()):
        raise TypeError(
            "sparge must read a tensor's values here, but it is fake, on the meta device or "
            "wrapped, as by torch.func. Do this outside the traced or transformed function."
        )
    x = x.cpu()
    if bits := _bits_dtype(name := dtype_name(x.dtype)):
        return x.view(getattr(sys.modules["torch"], bits)).numpy().view(numpy_dtype(name))
    return x.numpy()


def from_numpy(x: NDArray, place: Place) -> Array:
    if place is None:
        return x
    torch = sys.modules["torch"]
    if bits := _bits_dtype(x.dtype.name):
        return torch.from_numpy(x.view(bits)).view(getattr(torch, x.dtype.name)).to(place)
    return torch.from_numpy(x).to(place)


def moved(x: Array, device: Any) -> Array:
    """As a tensor on a torch device, or with `None` as a NumPy array."""
    if device is not None:
        import torch

        if is_tensor(x):
            return x.detach().to(device)  # A tracer would take what NumPy returns for a constant.
        device = torch.device(device)
    return from_numpy(to_numpy(x), device)


def zeros_beside(x: Array, shape: tuple[int, ...], dtype: str) -> Array:
    """Of x's kind and in its place, with no copy from the host."""
    if is_tensor(x):
        return x.new_zeros(shape, dtype=getattr(sys.modules["torch"], dtype))
    return np.zeros(shape, dtype)


def cast(x: Array, dtype: str) -> Array:
    if is_tensor(x):
        return x.to(getattr(sys.modules["torch"], dtype))
    return x.astype(numpy_dtype(dtype))


def contiguous(x: Array, dtype: str) -> Array:
    if is_tensor(x):
        return x.to(getattr(sys.modules["torch"], dtype)).contiguous()
    return np.ascontiguousarray(x, x.dtype if x.dtype.name == dtype else dtype)


def has_dtype(x: Array, dtype: str) -> bool:
    """False for anything but an array."""
    if is_tensor(x):
        return x.dtype is getattr(sys.modules["torch"], dtype)
    return isinstance(x, np.ndarray) and x.dtype.name == dtype


def narrowed(x: Array) -> Array:
    """int64 indices or lengths in int32, where one out of range stays so. Anything else is kept."""
    return cast(x.clip(-1, 2**31 - 1), "int32") if has_dtype(x, "int64") else x


def like(x: Array, other: Array) -> Array:
    """As the other's kind of array. Both lie on the host, or on one device."""
    return x if is_tensor(x) == is_tensor(other) else moved(x, place_of("other", other))
