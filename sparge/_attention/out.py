"""`out=`: whether attention's kernels can write to the caller's array."""

import warnings
from collections.abc import Sequence

from sparge._attention.problem import Problem, describe, refined
from sparge._core.arrays import Array, is_gpu
from sparge._core.errors import SlowPathWarning
from sparge._core.out import check_out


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
