"""`out=`: checks of the caller's array for a result."""

from collections.abc import Sequence

from sparge._core.arrays import Array, Place, check_strided, dtype_name, is_tensor, place_of
from sparge._core.checks import check_place


def check_out(out: Array, shape: Sequence[int], dtype: str, place: Place) -> None:
    check_strided("out", out)
    check_place("out", "out", place_of("out", out), place)
    if tuple(out.shape) != tuple(shape):
        raise ValueError(
            f"out has shape {list(out.shape)}, but the output has {list(shape)}. Check the layout."
        )
    if dtype_name(out.dtype) != dtype:
        raise TypeError(f"out is {dtype_name(out.dtype)}, but the output is {dtype}.")
    check_writable(out)


def check_writable(out: Array) -> None:
    steps = out.stride() if is_tensor(out) else out.strides
    repeats = any([step == 0 and size > 1 for step, size in zip(steps, out.shape, strict=True)])
    if repeats or not (is_tensor(out) or out.flags.writeable):
        raise ValueError("out is read-only or broadcast. Pass an array that can be written.")


def copy_to(out: Array, result: Array) -> None:
    check_out(out, result.shape, dtype_name(result.dtype), place_of("The output", result))
    out[...] = result
