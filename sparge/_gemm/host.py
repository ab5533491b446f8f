"""The segment GEMM on the host."""

import numpy as np

import host_ref.gemm
from sparge._core.arrays import Array, from_numpy, numpy_dtype, to_numpy
from sparge._core.memory import require_host_memory
from sparge._gemm.problem import GemmProblem, Operands, Segments


def segment_gemm(
    problem: GemmProblem, operands: Operands, out: Array | None, segments: Segments
) -> Array:
    rows, depth, columns = problem.rows, problem.depth, problem.columns
    require_host_memory(6 * rows * columns + 4 * depth * (rows + columns), "The segment GEMM")
    bounds, indices = (None if x is None else to_numpy(x) for x in segments)
    assert bounds is not None
    indptr = host_ref.gemm.clamped_indptr(bounds, problem.are_lengths, rows)
    x, weights = map(to_numpy, operands[:2])
    x_scales, weight_scales = (None if y is None else to_numpy(y) for y in operands[2:])
    if problem.column_major:
        weights = weights.swapaxes(1, 2)
        weight_scales = None if weight_scales is None else weight_scales.swapaxes(1, 2)
    result = np.zeros((rows, columns), numpy_dtype(problem.out_dtype))
    host_ref.gemm.segment_gemm(x, weights, indptr, indices, result, x_scales, weight_scales)
    if out is None:
        return from_numpy(result, problem.place)
    covered = slice(indptr[0], indptr[-1])
    out[covered] = from_numpy(result[covered], problem.place)
    return out
