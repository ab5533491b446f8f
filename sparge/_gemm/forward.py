"""A segment GEMM that runs at once, on the host or on a GPU."""

import warnings

import numpy as np

from sparge._core.arrays import Array, from_numpy, is_tensor, numpy_dtype
from sparge._core.errors import SlowPathWarning
from sparge._core.out import check_writable
from sparge._gemm import host
from sparge._gemm.plan import plan_gemm
from sparge._gemm.problem import Operands, Segments, Settings, describe
from sparge._runtime.sending import send_integers
from sparge._runtime.session import open_session


def segment_gemm(
    operands: Operands, out: Array | None, segments: Segments, settings: Settings
) -> Array:
    problem = describe(operands, out, segments, settings)
    shape = problem.rows, problem.columns
    if 0 in shape:
        empty = np.empty(shape, numpy_dtype(problem.out_dtype))
        return from_numpy(empty, problem.place) if out is None else out
    if out is not None:
        check_writable(out)
        _check_apart(out, *operands[:2])
    if problem.backend == "host":
        return host.segment_gemm(problem, operands, out, segments)

    with open_session(problem.backend, problem.place) as session:
        bounds, indices = (send_integers(session, values) for values in segments)
        plan = plan_gemm(session.device, problem, bounds[1], indices[1])
        for reason in plan.slow_paths:
            warnings.warn(reason, SlowPathWarning, stacklevel=1)
        writes_out = out is not None and problem.on_gpu
        result = session.written(out) if writes_out else session.empty(shape, problem.out_dtype)
        x, weights, *scales = session.operands(problem, [x for x in operands if x is not None])
        arrays = x, weights, result.data_ptr(), *(scales or (0, 0))
        plan.launch(session.stream, arrays, bounds[0], indices[0])
        if writes_out:
            return out
        if out is None:
            return session.deliver(result)
        out[:] = session.deliver(result)
        return out


def _check_apart(out: Array, *inputs: Array) -> None:
    start = (lambda x: x.data_ptr()) if is_tensor(out) else (lambda x: x.ctypes.data)
    if start(out) in map(start, inputs):
        raise ValueError("out is x or weights, which are read while it is written. Pass another.")
