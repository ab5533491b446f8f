"""A segment GEMM's arguments become one validated description, for every back end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from host_ref.gemm import SCALE_BLOCK
from host_ref.geometry import count_blocks
from sparge._core.arrays import Array, Place, describe_place, dtype_name
from sparge._core.checks import ScalarOrArray
from sparge._core.dtypes import FP8_DTYPES, GPU_DTYPES, output_dtype
from sparge._core.shapes import MAX_STRIDE, MAX_TOKENS
from sparge._runtime.operands import (
    ALIGNMENT,
    Operand,
    check_arrays,
    choose_backend,
    describe_with,
    named,
)

NAMES = ("x", "weights", "out")
_OPERAND_NAMES = "x", "weights", "x[1]", "weights[1]"
_ALL_NAMES = (*_OPERAND_NAMES, "out")


class Operands(NamedTuple):
    x: Array
    weights: Array
    x_scales: Array | None = None  # Both or neither
    weight_scales: Array | None = None


class Segments(NamedTuple):
    """Each is a tuple, or a tensor that is read where it lies."""

    bounds: ScalarOrArray
    weight_indices: ScalarOrArray | None


class Settings(NamedTuple):
    are_lengths: bool
    column_major: bool
    out_dtype: str | None
    backend: str


class Access(IntEnum):
    """Along which axis an array can be read 16 bytes at a time. As in gemm/staging.h."""

    ALONG_DEPTH, ALONG_ROWS, ONE_BY_ONE = range(3)


class Matrices(NamedTuple):
    """`[matrices, rows, depth]` as a kernel finds it. Weights have a row for each output column."""

    strides: tuple[int, ...]  # In bytes
    access: Access


@dataclass(frozen=True, eq=False)
class GemmProblem:
    rows: int
    depth: int
    columns: int
    weight_count: int
    segments: int
    dtype: str
    out_dtype: str
    are_lengths: bool
    column_major: bool
    has_out: bool
    place: Place
    backend: str  # Never "auto"
    on_gpu: bool  # Whether the arrays are. Otherwise `matrices` describes contiguous copies.
    matrices: tuple[Matrices, ...]  # Of x, the weights and the result
    scales: tuple[Matrices, ...]  # Of x and the weights, or none

    names = _OPERAND_NAMES
    in_place = (True,) * len(names)


def result_dtype(dtype: str, asked: str | None, of_out: str | None) -> str:
    return asked or of_out or output_dtype(dtype)


def describe(
    operands: Operands, out: Array | None, segments: Segments, settings: Settings
) -> GemmProblem:
    bounds, indices = segments
    counts = len(bounds), None if indices is None else len(indices)
    arrays = *operands, out
    problem = describe_with(_describe, _ALL_NAMES, arrays, settings, *counts, required=2)
    name = "seg_lens" if settings.are_lengths else "seg_indptr"
    if isinstance(bounds, tuple):
        _check_bounds(name, bounds, problem)
    else:
        _check_tensor(name, bounds, problem)
    if isinstance(indices, tuple):
        _check_indices(indices, problem)
    elif indices is not None:
        _check_tensor("weight_indices", indices, problem)
    return problem


@lru_cache(maxsize=256)
def _describe(
    settings: Settings, bounds: int, indices: int | None, *signatures: Any
) -> GemmProblem:
    given = named(_ALL_NAMES, signatures)
    x, weights, out = given["x"], given["weights"], given.get("out")
    backend = choose_backend([*given.values()], settings.backend)
    dtype, out_dtype = _check_dtypes(x, weights, out, settings.out_dtype)
    rows, depth, columns = _check_shapes(x, weights, out, settings.column_major)
    segments = bounds - (not settings.are_lengths)
    _check_counts(segments, indices, weights.shape[0])
    tiles = (count_blocks(rows, 128) + segments + 2) * count_blocks(columns, 128)
    if max(rows, depth, columns, tiles, weights.shape[0]) > MAX_TOKENS:
        raise ValueError(
            f"{segments:,} segments of x {list(x.shape)} and weights {list(weights.shape)} are too "
            f"large: each axis, and the 128 x 128 tiles, may number {MAX_TOKENS:,}. Split the call."
        )

    element = 1 if dtype in FP8_DTYPES else 2
    result = out or Operand("out", (rows, columns), None, None, None, True)
    return GemmProblem(
        rows=rows,
        depth=depth,
        columns=columns,
        weight_count=weights.shape[0],
        segments=segments,
        dtype=dtype,
        out_dtype=out_dtype,
        are_lengths=settings.are_lengths,
        column_major=settings.column_major,
        has_out=out is not None,
        place=x.place,
        backend=backend,
        on_gpu=x.gpu_strides is not None,
        matrices=(
            _as_matrices(x, element, False),
            _as_matrices(weights, element, not settings.column_major),
            _as_matrices(result, 2, False),
        ),
        scales=_describe_scales(given, dtype, settings.column_major) if "x[1]" in given else (),
    )


def _check_dtypes(
    x: Operand, weights: Operand, out: Operand | None, asked: str | None
) -> tuple[str, str]:
    dtype, of_out = dtype_name(x.dtype), dtype_name(out.dtype) if out else None
    if (other := dtype_name(weights.dtype)) != dtype:
        raise TypeError(f"x is {dtype} and weights is {other}, but they must have one dtype.")
    if asked and of_out and asked != of_out:
        raise TypeError(f"out is {of_out}, but out_dtype is {asked}. Leave out_dtype out.")
    out_dtype = result_dtype(dtype, asked, of_out)
    if out_dtype not in GPU_DTYPES or dtype not in (out_dtype, *FP8_DTYPES):
        raise TypeError(
            f"segment_gemm cannot make {out_dtype} from {dtype}. It takes float16 or bfloat16 and "
            "gives the same, or takes e4m3 or e5m2 and gives either of those. Cast the arrays."
        )
    return dtype, out_dtype


def _check_shapes(
    x: Operand, weights: Operand, out: Operand | None, column_major: bool
) -> tuple[int, int, int]:
    axes = "[count, d_out, d_in]" if column_major else "[count, d_in, d_out]"
    if (
        len(x.shape) != 2
        or len(weights.shape) != 3
        or weights.shape[1 + column_major] != x.shape[1]
    ):
        raise ValueError(
            f"x has shape {list(x.shape)} and weights has {list(weights.shape)}, but they need "
            f"[rows, d_in] and, with weight_column_major={column_major}, {axes}."
        )
    (rows, depth), columns = x.shape, weights.shape[2 - column_major]
    if not depth:
        raise ValueError(f"x has shape {list(x.shape)}, but needs at least one column.")
    if out and tuple(out.shape) != (rows, columns):
        raise ValueError(f"out has shape {list(out.shape)}, but needs {[rows, columns]}.")
    if out and out.strides and rows * columns > 1:
        axes_by_step = sorted(x for x in zip(out.strides, out.shape, strict=True) if x[1] > 1)
        if not axes_by_step[0][0] or any(a * n > b for (a, n), (b, _) in pairwise(axes_by_step)):
            raise ValueError(
                f"out has strides {list(out.strides)}, so its rows may share memory. Pass a tensor "
                "that is not expanded, or leave out out."
            )
    return rows, depth, columns


def _describe_scales(
    given: dict[str, Operand], dtype: str, column_major: bool
) -> tuple[Matrices, ...]:
    if dtype not in FP8_DTYPES:
        raise TypeError(f"x is {dtype}, but block scales are for FP8. Multiply them in first.")
    (rows, depth), (count, *sides) = given["x"].shape, given["weights"].shape
    needs = {
        "x[1]": ("float32", rows, count_blocks(depth, SCALE_BLOCK)),
        "weights[1]": ("float32", count, *(count_blocks(side, SCALE_BLOCK) for side in sides)),
    }
    check_arrays(given, needs)
    x, weights = (given[name] for name in needs)
    return _as_matrices(x, 4, False), _as_matrices(weights, 4, not column_major)


def _check_counts(segments: int, indices: int | None, weights: int) -> None:
    if segments < 0:
        raise ValueError("seg_indptr is empty, but needs one value more than there are segments.")
    if indices is not None and indices != segments:
        raise ValueError(f"weight_indices has {indices} values, but there are {segments} segments.")
    if weights < (segments if indices is None else min(segments, 1)):
        raise ValueError(
            f"There are {segments} segments but {weights} weights. Pass one weight for each, or "
            "weight_indices to share them."
        )


def _check_tensor(name: str, tensor: Array, problem: GemmProblem) -> None:
    if tensor.device != problem.place:
        raise ValueError(
            f"{name} is a tensor on {tensor.device}, but x is {describe_place(problem.place)}. "
            f"Move {name} there, or pass a list."
        )
    if (dtype := dtype_name(tensor.dtype)) not in ("int32", "int64"):
        raise TypeError(f"{name} is {dtype}, but on a GPU must be int32 or int64. Cast it.")


def _check_bounds(name: str, bounds: Sequence[int], problem: GemmProblem) -> None:
    lengths = bounds if problem.are_lengths else [b - a for a, b in pairwise(bounds)]
    if min(lengths, default=0) < 0:
        raise ValueError(f"{name} gives a segment {min(lengths)} rows, but none may be negative.")
    first = 0 if problem.are_lengths else bounds[0]
    if first or sum(lengths) > problem.rows:
        raise ValueError(
            f"{name} covers the rows from {first} to {first + sum(lengths)}, but x has "
            f"{problem.rows}. The segments must start at row 0, and end within x."
        )


def _check_indices(indices: Sequence[int], problem: GemmProblem) -> None:
    for index in (min(indices), max(indices)) if indices else ():
        if not 0 <= index < problem.weight_count:
            raise ValueError(
                f"weight_indices holds {index}, but the weights are numbered from 0 to "
                f"{problem.weight_count - 1}."
            )


def _as_matrices(x: Operand, element: int, is_transposed: bool) -> Matrices:
    contiguous = [math.prod(x.shape[i + 1 :]) for i in range(len(x.shape))]
    matrix, *steps = [element * step for step in [0, *(x.gpu_strides or contiguous)][-3:]]
    sizes = [element * size for size in x.shape[-2:]]
    (row, depth), (rows, length) = (pair[:: -1 if is_transposed else 1] for pair in (steps, sizes))

    def are_whole(*counts: int) -> bool:
        aligned = x.is_aligned or x.gpu_strides is None
        return aligned and not any(n % ALIGNMENT or n >= MAX_STRIDE for n in (matrix, *counts))

    access = Access.ONE_BY_ONE
    if depth == element and are_whole(row, length):
        access = Access.ALONG_DEPTH
    elif len(x.shape) == 3 and row == element and are_whole(depth, rows):
        access = Access.ALONG_ROWS  # Not for x or the result, whose tiles start at any row
    return Matrices((matrix, row, depth), access)
