"""The plan for a segment GEMM: its program, its grid and its one launch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from host_ref.geometry import count_blocks
from sparge._core.dtypes import FP8_DTYPES
from sparge._gemm.problem import NAMES, Access, GemmProblem
from sparge._runtime.arch import (
    Arch,
    Kernel,
    Support,
    arch_of,
    first_supported,
    supports_fp8,
    written_for,
)
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program
from sparge._runtime.launcher import Launcher
from sparge._runtime.params import new_params

MATRICES = (*NAMES, "x_scales", "weight_scales")


class GemmKernel(Kernel):
    """`params` is the `GemmParams` within `whole`. `maps` has a tensor map by operand number."""

    file: str
    threads: int
    shared_bytes = 0  # Dynamic
    cluster = 1
    maps: dict[int, Any]
    slow_paths: list[str]

    @classmethod
    def supports(cls, arch: Arch, problem: GemmProblem) -> Support:
        return problem.dtype not in FP8_DTYPES or supports_fp8(arch, "x", problem.dtype)


class Sm90Gemm(GemmKernel):
    mma, file, threads, shared_bytes = ("wgmma",), "gemm/sm90/gemm.hip", 384, 193 * 1024
    TILE_COLUMNS = 256

    def __init__(self, device: Device, problem: GemmProblem) -> None:
        self.whole = new_params("Sm90GemmParams")
        self.params, self.maps = self.whole.common, _tensor_maps(self.whole, problem)
        transposes = 1 not in self.maps and problem.matrices[1].access == Access.ALONG_ROWS
        self.slow_paths = [_TRANSPOSING] * transposes
        if len(self.maps) == 2 and count_blocks(problem.columns, self.TILE_COLUMNS) % 2 == 0:
            self.cluster = 2  # Two workgroups with tiles side by side share x.
        self.params.workers = device.compute_units // self.cluster


class WarpGemm(GemmKernel):
    mma, file, threads = ("mfma",), "gemm/warp/gemm.hip", 256
    GROUPS_PER_UNIT = 2

    def __init__(self, device: Device, problem: GemmProblem) -> None:
        self.whole = self.params = new_params("GemmParams")
        self.maps, self.slow_paths = {}, []
        self.params.chiplets = device.arch.count_chiplets(device.compute_units)
        self.params.workers = device.compute_units * self.GROUPS_PER_UNIT


KERNELS = Sm90Gemm, WarpGemm


def gemm_program(
    target: str,
    dtype: str,
    out_dtype: str,
    accesses: Sequence[Access],
    cluster: int = 1,
    block_scales: bool = False,
) -> Program:
    """`accesses` are those of x, the weights and the result."""
    names = "x_access", "weight_access", "out_access"
    constants: tuple[tuple[str, int | str], ...] = (
        ("input", dtype),
        ("block_scales", block_scales),
    )
    constants += tuple(zip(names, map(int, accesses), strict=True))
    kernel = written_for(arch_of(target), KERNELS)[0]
    constants += ("cluster", cluster), ("shared_bytes", kernel.shared_bytes)
    return Program(kernel.file, out_dtype, constants)


class GemmPlan:
    """For bounds and weight indices with so many bytes each."""

    def __init__(self, device: Device, problem: GemmProblem, *integer_bytes: int) -> None:
        kind: Any = first_supported(device.arch, KERNELS, problem, "The segment GEMM")
        kernel = kind(device, problem)
        p = kernel.params
        for name in ("rows", "columns", "depth", "segments", "weight_count"):
            setattr(p, name, getattr(problem, name))
        for name, (strides, _) in zip(MATRICES, problem.matrices + problem.scales, strict=False):
            field = getattr(p, name)
            field.matrix_stride, field.row_stride, field.depth_stride = strides
        p.bounds.bytes, p.weight_indices.bytes = integer_bytes
        p.bounds_are_lengths, p.clears_gaps = problem.are_lengths, not problem.has_out

        accesses = [x.access for x in problem.matrices]
        unaligned = [x for x, y in zip(NAMES, accesses, strict=True) if y == Access.ONE_BY_ONE]
        self.slow_paths = [*map(_why_unaligned, unaligned), *kernel.slow_paths]

        def point_at(arrays: Sequence[int]) -> None:
            for index, tensor_map in kernel.maps.items():
                tensor_map.point_at(arrays[index])

        given = (f"{x}.data" for x in (*MATRICES, "bounds", "weight_indices"))
        self._launcher = Launcher(p, given, point_at=point_at)
        dtypes = problem.dtype, problem.out_dtype
        program = gemm_program(
            device.target, *dtypes, accesses, kernel.cluster, bool(problem.scales)
        )
        grid = p.workers * kernel.cluster, kernel.threads, kernel.shared_bytes
        self._launch = device.bind(program, "segment_gemm", kernel.whole, *grid)

    def launch(self, stream: int, arrays: Sequence[int], bounds: int, weight_indices: int) -> None:
        self._launcher.run([self._launch], stream, (*arrays, bounds, weight_indices), 0, arrays)


plan_gemm = lru_cache(maxsize=256)(GemmPlan)

_TRANSPOSING = (
    "FP8 weights with d_out contiguous are transposed by threads, since this GPU's matrix unit "
    "cannot. Store them as [count, d_out, d_in], and pass weight_column_major=True."
)


def _why_unaligned(name: str) -> str:
    axis = "one of its matrix axes" if name == "weights" else "its last axis"
    return (
        f"{name} is accessed one element at a time. For full speed {axis} must be contiguous, and "
        "that axis, its address and its other strides must be multiples of 16 bytes."
    )


def _tensor_maps(params: Any, problem: GemmProblem) -> dict[int, Any]:
    """For those of x and the weights that TMA can load, as gemm/sm90/pipeline.h decides."""
    from sparge._runtime.cuda import TensorMap

    is_fp8, maps = problem.dtype in FP8_DTYPES, {}
    sizes = (problem.rows, 1), (problem.columns, max(problem.weight_count, 1))
    for index, (rows, count) in enumerate(sizes):
        (matrix, row, depth), access = problem.matrices[index]
        if access == Access.ALONG_DEPTH:
            shape, step = (problem.depth // (1 + is_fp8), rows), row
        elif access == Access.ALONG_ROWS and not is_fp8:
            shape, step = (rows, problem.depth), depth
        else:
            continue
        field, strides = getattr(params, NAMES[index]), (step // 2, matrix // 2, 0)
        maps[index] = TensorMap(field, (*shape, count, 1), strides, box=(64, 64, 1, 1))
    return maps
