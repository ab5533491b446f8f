"""`out=`: the caller's array for the output."""

import warnings
from collections.abc import Sequence

from sparge._attention.problem import Problem, describe, refined
from sparge._core.arrays import Array, Place, check_strided, dtype_name, is_gpu, is_tensor, place_of
from sparge._core.checks import check_place
from sparge._core.errors import SlowPathWarning


def check_out(out: Array, shape: Sequence[int], dtype: str, place: Place) -> None:
    check_strided("out", out)
    check_place("out", "out", place_of("out", out), place)
    if tuple(out.shape) != tuple(shape):
        raise ValueError(
            f"out has shape {list(out.shape)}, but the output has {list(shape)}. Check the layout."
        )
    if dtype_name(out.dtype) != dtype:
        raise TypeError(f"out is {dtype_name(out.dtype)}, but the output is {dtype}.")
    steps = out.stride() if is_tensor(out) else out.strides
    repeats = any([step == 0 and size > 1 for step, size in zip(steps, shape, strict=True)])
    if repeats or not (is_tensor(out) or out.flags.writeable):
        raise ValueError("out is read-only or broadcast. Pass an array that can be written.")


def with_out(problem: Problem, out: Array, operands: Sequence[Array]) -> Problem:
    """It has `out_strides` if the kernels can write to `out` itself."""
    check_out(out, problem.out_shape, problem.out_dtype, problem.place)
    if problem.backend == "host" or not is_gpu(problem.place):
        return problem
    own = describe([out] * 2, problem.layout, False, None, problem.backend)
    if own.in_place[0] and all(out.data_ptr() != x.data_ptr() for x in operands):
        strides = own.q_strides.as_varlen() if problem.total_q else own.q_strides
        return refined(problem, out_strides=strides)
    warnings.warn(
        "The output is copied to out on each call. To be written in place, out must be none of "
        "q, k and v. It needs a contiguous last axis, and an address and strides that are "
        "multiples of 16 bytes.",
        SlowPathWarning,
        stacklevel=1,
    )
    return problem


def copy_to(out: Array, result: Array) -> None:
    check_out(out, result.shape, dtype_name(result.dtype), place_of("The output", result))
    out[...] = result
