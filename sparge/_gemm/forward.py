"""A segment GEMM that runs at once, on the host or on a GPU."""

import sys
import warnings

import numpy as np

from sparge._core.arrays import Array, from_numpy, is_tensor, numpy_dtype
from sparge._core.errors import SlowPathWarning
from sparge._gemm import host
from sparge._gemm.plan import plan_gemm
from sparge._gemm.problem import Segments, Settings, describe
from sparge._runtime.sending import send_integers
from sparge._runtime.session import open_session


def segment_gemm(
    x: Array, weights: Array, out: Array | None, segments: Segments, settings: Settings
) -> Array:
    problem = describe(x, weights, out, segments, settings)
    shape = problem.rows, problem.columns
    if 0 in shape:
        empty = np.empty(shape, numpy_dtype(problem.out_dtype))
        return from_numpy(empty, problem.place) if out is None else out
    if out is not None:
        _check_writable(out, x, weights)
    if problem.backend == "host":
        return host.segment_gemm(problem, x, weights, out, segments)

    with open_session(problem.backend, problem.place) as session:
        bounds, indices = (send_integers(session, values) for values in segments)
        plan = plan_gemm(session.device, problem, bounds[1], indices[1])
        for reason in plan.slow_paths:
            warnings.warn(reason, SlowPathWarning, stacklevel=1)
        if out is not None and problem.on_gpu:
            addresses = session.operands(problem, (x, weights, out))
            plan.launch(session.stream, addresses, bounds[0], indices[0])
            sys.modules["torch"].autograd.graph.increment_version(out)
            return out
        result = session.empty(shape, problem.out_dtype)
        addresses = [*session.operands(problem, (x, weights)), result.data_ptr()]
        plan.launch(session.stream, addresses, bounds[0], indices[0])
        if out is None:
            return session.deliver(result)
        out[:] = session.deliver(result)
        return out


def _check_writable(out: Array, *inputs: Array) -> None:
    if not is_tensor(out) and not out.flags.writeable:
        raise ValueError("out is read-only. Pass an array that can be written, or leave out out.")
    start = (lambda x: x.data_ptr()) if is_tensor(out) else (lambda x: x.ctypes.data)
    if start(out) in map(start, inputs):
        raise ValueError("out is x or weights, which are read while it is written. Pass another.")
