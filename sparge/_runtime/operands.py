"""The shapes, dtypes and strides of an operation's arrays, and the back end that it runs on."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparge._core.arrays import (
    Array,
    Place,
    check_strided,
    describe_place,
    dtype_name,
    is_gpu,
    native_backend,
)
from sparge._core.checks import check_choice
from sparge._core.errors import UnsupportedError
from sparge._runtime.device import present_backend

MAIN_LOOPS = "triton", "cuda-mma"  # Back ends that name a main loop of attention
BACKENDS = ("auto", "host", "hip", "cuda", *MAIN_LOOPS)
ALIGNMENT = 16  # Bytes that a kernel reads at once.
Description = TypeVar("Description")


class Operand(NamedTuple):
    name: str
    shape: Sequence[int]
    dtype: Any
    place: Place
    strides: Sequence[int] | None  # In elements; None for NumPy
    is_aligned: bool  # Whether its address is

    @property
    def gpu_strides(self) -> list[int] | None:
        """None unless it is on a GPU. An axis of one element may carry any stride, and gets 0."""
        if self.strides is None or not is_gpu(self.place):
            return None
        return [step * (size > 1) for step, size in zip(self.strides, self.shape, strict=True)]


def describe_with(
    check: Callable[..., Description],
    names: Sequence[str],
    arrays: Sequence[Array],
    *options: Any,
    required: int = 3,
) -> Description:
    """Calls `check(*options, *signatures)`, which can be cached. `named` makes them operands.

    All but the first `required` may be None. This runs on every call, so it only collects.
    """
    signatures: list[Any] = []
    try:
        for x in arrays:
            if x is None and len(signatures) >= required:
                signatures.append(None)
            elif isinstance(x, np.ndarray):
                signatures.append((x.shape, x.dtype, None, None, True))
            else:
                is_aligned = not x.data_ptr() % ALIGNMENT
                signatures.append((x.shape, x.dtype, x.device, x.stride(), is_aligned))
    except (AttributeError, RuntimeError, TypeError):
        for index, x in enumerate(arrays):
            if x is not None or index < required:
                check_strided(names[index], x)
        raise
    return check(*options, *signatures)


def named(names: Sequence[str], signatures: Sequence[Any]) -> dict[str, Operand]:
    """Those that are not None."""
    return {name: Operand(name, *x) for name, x in zip(names, signatures, strict=False) if x}


def check_axes(x: Operand, *axes: int | str) -> list[int]:
    """Each axis is a size, or else a name. Returns the sizes of those with a name."""
    pairs = list(zip(x.shape, axes, strict=False))
    if len(x.shape) != len(axes) or any(n != axis for n, axis in pairs if type(axis) is int):
        needed = ", ".join(map(str, axes))
        raise ValueError(f"{x.name} has shape {list(x.shape)}, but needs [{needed}].")
    return [n for n, axis in pairs if type(axis) is str]


def check_arrays(
    given: Mapping[str, Operand], needs: Mapping[str, Sequence[Any]]
) -> dict[str, int]:
    """`needs` has a dtype and then the axes. Returns the size of each given array's named axis."""
    sizes = {}
    for name, (dtype, *axes) in needs.items():
        if name not in given:
            continue
        if (found := dtype_name(given[name].dtype)) != dtype:
            raise TypeError(f"{name} is {found}, but must be {dtype}. Cast it.")
        for size in check_axes(given[name], *axes):
            sizes[name] = size
    return sizes


def byte_strides(x: Operand, element: int) -> tuple[bool, tuple[int, ...]]:
    """Whether it can be read in place, and its outer strides if so, or else those of a copy."""
    if (steps := x.gpu_strides) and x.is_aligned and steps[-1] == 1:
        outer = tuple(step * element for step in steps[:-1])
        if not any(step % ALIGNMENT for step in outer):
            return True, outer
    return False, tuple(element * math.prod(x.shape[i:]) for i in range(1, len(x.shape)))


def choose_backend(operands: Sequence[Operand], backend: str) -> str:
    """The host, or a GPU's vendor: "triton" names a main loop, which runs on either's."""
    first, place = operands[0].name, operands[0].place
    for x in operands:
        if x.place != place:
            mixed = x.place is None or place is None
            raise (TypeError if mixed else ValueError)(
                f"{first} is {describe_place(place)} and {x.name} is {describe_place(x.place)}, "
                "but they must be of one kind and on one device."
            )
    native = native_backend(place)
    if backend == "triton":
        return native if is_gpu(place) else present_backend(place) or "cuda"
    vendor = backend.removesuffix("-mma")
    if is_gpu(place) and vendor not in ("auto", "host", native):
        raise ValueError(
            f'backend is "{backend}", but the tensors are on a {native} GPU. Pass backend="auto".'
        )
    return native if backend == "auto" else vendor


def asked_loop(backend: str) -> str:
    """One of the `MAIN_LOOPS`, or "auto". `SPARGE_BACKEND` applies only to `backend="auto"`."""
    if backend == "auto":
        backend = os.environ.get("SPARGE_BACKEND") or backend
        check_choice("SPARGE_BACKEND", backend, ("auto", *MAIN_LOOPS))
    return backend if backend in MAIN_LOOPS else "auto"


def check_tuned_backend(backend: str, what: str, others: Sequence[str] = ()) -> None:
    if backend in MAIN_LOOPS:
        name = "Triton" if backend == "triton" else backend
        raise UnsupportedError(
            f'The {name} back end does not take {what}. Pass backend="auto", or on a GPU that has '
            'no kernel for it backend="host".'
        )
    check_choice("backend", backend, (*(x for x in BACKENDS if x not in MAIN_LOOPS), *others))
