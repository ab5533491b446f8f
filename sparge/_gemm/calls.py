"""A segment GEMM that runs at once, on the host or on a GPU."""

import sys
import warnings

import numpy as np

import host_ref.gemm
from sparge._core.arrays import Array, from_numpy, is_tensor, numpy_dtype, to_numpy
from sparge._core.errors import SlowPathWarning
from sparge._core.memory import require_host_memory
from sparge._gemm.plan import plan_gemm
from sparge._gemm.problem import GemmProblem, Segments, Settings, describe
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
        return _on_host(problem, x, weights, out, segments)

    with open_session(problem.backend, problem.place) as session:
        bounds, indices = (send_integers(session, series) for series in segments)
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


def _on_host(
    problem: GemmProblem, x: Array, weights: Array, out: Array | None, segments: Segments
) -> Array:
    rows, depth, columns = problem.rows, problem.depth, problem.columns
    require_host_memory(6 * rows * columns + 4 * depth * (rows + columns), "The segment GEMM")
    bounds, indices = (None if series is None else to_numpy(series) for series in segments)
    assert bounds is not None
    indptr = host_ref.gemm.clamped_indptr(bounds, problem.are_lengths, rows)
    matrices = to_numpy(weights).swapaxes(1, 2) if problem.column_major else to_numpy(weights)
    result = np.zeros((rows, columns), numpy_dtype(problem.out_dtype))
    host_ref.gemm.segment_gemm(to_numpy(x), matrices, indptr, indices, result)
    if out is None:
        return from_numpy(result, problem.place)
    covered = slice(indptr[0], indptr[-1])
    out[covered] = from_numpy(result[covered], problem.place)
    return out
