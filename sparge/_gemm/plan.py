"""The plan for a segment GEMM: its program, its grid and its one launch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from host_ref.geometry import count_blocks
from sparge._attention.kernels.features import check_fp8
from sparge._attention.kernels.warp import count_chiplets
from sparge._core.dtypes import FP8_DTYPES
from sparge._gemm.problem import NAMES, Access, GemmProblem
from sparge._runtime.arch import require_tuned
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program
from sparge._runtime.launcher import Launcher
from sparge._runtime.params import new_params

HOPPER_THREADS, HOPPER_COLUMNS, HOPPER_SHARED_BYTES = 384, 256, 193 * 1024
CDNA_THREADS, CDNA_GROUPS_PER_UNIT = 256, 2


def gemm_program(
    target: str, dtype: str, out_dtype: str, accesses: Sequence[Access], cluster: int = 1
) -> Program:
    """`accesses` are those of x, the weights and the result."""
    names = "x_access", "weight_access", "out_access"
    constants: tuple[tuple[str, int | str], ...] = (("input", dtype),)
    constants += tuple(zip(names, map(int, accesses), strict=True))
    if target != "sm_90a":
        return Program("gemm/warp/gemm.hip", out_dtype, constants)
    more = ("cluster", cluster), ("shared_bytes", HOPPER_SHARED_BYTES)
    return Program("gemm/sm90/gemm.hip", out_dtype, constants + more)


class GemmPlan:
    """For bounds and weight indices with so many bytes each."""

    def __init__(self, device: Device, problem: GemmProblem, *integer_bytes: int) -> None:
        require_tuned(device.target, device.name, "The segment GEMM")
        if problem.dtype in FP8_DTYPES:
            check_fp8(device, "x", problem.dtype)
        is_hopper = device.target == "sm_90a"
        whole = new_params("Sm90GemmParams" if is_hopper else "GemmParams")
        p = whole.common if is_hopper else whole
        for name in ("rows", "columns", "depth", "segments", "weight_count"):
            setattr(p, name, getattr(problem, name))
        for name, (strides, _) in zip(NAMES, problem.matrices, strict=True):
            field = getattr(p, name)
            field.matrix_stride, field.row_stride, field.depth_stride = strides
        p.bounds.bytes, p.weight_indices.bytes = integer_bytes
        p.bounds_are_lengths, p.clears_gaps = problem.are_lengths, not problem.has_out

        accesses = [x.access for x in problem.matrices]
        self.slow_paths = [
            _too_ragged(name)
            for name, x in zip(NAMES, accesses, strict=True)
            if x == Access.ONE_BY_ONE
        ]
        maps: dict[int, Any] = {}
        if is_hopper:
            maps = _tensor_maps(whole, problem)
            if 1 not in maps and accesses[1] == Access.ALONG_ROWS:
                self.slow_paths.append(_TRANSPOSING)
            pairs = len(maps) == 2 and count_blocks(p.columns, HOPPER_COLUMNS) % 2 == 0
            cluster = 1 + pairs  # Two workgroups with tiles side by side share x.
            p.workers = device.compute_units // cluster
            grid = p.workers * cluster, HOPPER_THREADS, HOPPER_SHARED_BYTES
        else:
            cluster, p.chiplets = 1, count_chiplets(device)
            p.workers = device.compute_units * CDNA_GROUPS_PER_UNIT
            grid = p.workers, CDNA_THREADS, 0

        def point_at(arrays: Sequence[int]) -> None:
            for index, tensor_map in maps.items():
                tensor_map.point_at(arrays[index])

        given = (f"{x}.data" for x in (*NAMES, "bounds", "weight_indices"))
        self._launcher = Launcher(p, given, point_at=point_at)
        program = gemm_program(device.target, problem.dtype, problem.out_dtype, accesses, cluster)
        self._launch = device.bind(program, "segment_gemm", whole, *grid)

    def launch(self, stream: int, arrays: Sequence[int], bounds: int, weight_indices: int) -> None:
        self._launcher.run([self._launch], stream, (*arrays, bounds, weight_indices), 0, arrays)


plan_gemm = lru_cache(maxsize=256)(GemmPlan)

_TRANSPOSING = (
    "FP8 weights with d_out contiguous are transposed by threads, since this GPU's matrix unit "
    "cannot. Store them as [count, d_out, d_in], and pass weight_column_major=True."
)


def _too_ragged(name: str) -> str:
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
