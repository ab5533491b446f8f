"""Random inputs for `sparge-bench segment-gemm`, and its peers."""

from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch

import sparge
from host_ref.gemm import SCALE_BLOCK
from host_ref.geometry import count_blocks
from sparge._core.arrays import is_gpu, to_numpy
from sparge._core.memory import require_host_memory
from sparge.bench.check import relative_l1
from sparge.bench.command import GEMM_DTYPES
from sparge.bench.machine import Machine
from sparge.bench.op_benchmark import OURS, OpBenchmark

GROUPED_MM = "torch._grouped_mm"
SAMPLED_ROWS = 4  # Of each segment


@dataclass(frozen=True)
class Shape:
    segments: int
    rows: int
    d_in: int
    d_out: int
    dtype: str = "bf16"
    column_major: bool = False
    block_scales: bool = False


def _random_scales(x: Any, block_rows: int) -> Any:
    blocks = count_blocks(x.shape[-2], block_rows), count_blocks(x.shape[-1], SCALE_BLOCK)
    return 0.5 + torch.rand(*x.shape[:-2], *blocks, device=x.device)


def _scaled(x: Any, scales: Any) -> Any:
    rows, columns = x.shape[-2:]
    scales = scales.repeat_interleave(1 if x.ndim == 2 else SCALE_BLOCK, -2)[..., :rows, :]
    return x.float() * scales.repeat_interleave(SCALE_BLOCK, -1)[..., :columns]


class Case:
    """Segments have random lengths. For FP8, the peers multiply the same values in bfloat16."""

    def __init__(self, machine: Machine, shape: Shape) -> None:
        self.shape, device = shape, machine.place or "cpu"
        if not is_gpu(machine.place):
            size = shape.rows * (shape.d_in + shape.d_out)
            size += shape.segments * shape.d_in * shape.d_out
            require_host_memory(8 * size, "The segment GEMM")
        cuts = torch.randint(0, shape.rows + 1, (shape.segments - 1,)).sort().values
        self.bounds = [0, *cuts.tolist(), shape.rows]
        self.indptr = torch.tensor(self.bounds, dtype=torch.int32, device=device)
        dtype = getattr(torch, GEMM_DTYPES[shape.dtype])
        sides = (shape.d_in, shape.d_out)[:: -1 if shape.column_major else 1]
        x = torch.randn(shape.rows, shape.d_in, device=device).to(dtype)
        weights = torch.randn(shape.segments, *sides, device=device).to(dtype)
        wide = dtype if x.element_size() == 2 else torch.bfloat16
        operands: list[Any] = [x, weights]
        if shape.block_scales:
            operands = [(x, _random_scales(x, 1)), (weights, _random_scales(weights, SCALE_BLOCK))]
            x, weights = (_scaled(*pair) for pair in operands)
        self.ours = partial(
            sparge.segment_gemm,
            *operands,
            seg_indptr=self.indptr,
            weight_column_major=shape.column_major,
            backend=machine.backend,
        )
        self.flop = 2 * shape.rows * shape.d_in * shape.d_out
        self.x, self.weights = x.to(wide), (weights.mT if shape.column_major else weights).to(wide)

    def grouped_mm(self) -> Any:
        return torch._grouped_mm(self.x, self.weights, self.indptr[1:])

    def matmul_loop(self) -> Any:
        """Unlike the others, this needs the segments' bounds on the host."""
        out = self.x.new_empty(self.shape.rows, self.shape.d_out)
        for weight, (first, end) in zip(self.weights, pairwise(self.bounds), strict=True):
            torch.matmul(self.x[first:end], weight, out=out[first:end])
        return out

    def measure_error(self) -> float:
        out = self.ours()
        rows = [slice(max(end - SAMPLED_ROWS, first), end) for first, end in pairwise(self.bounds)]
        exact = [self.x[x].float() @ w.float() for x, w in zip(rows, self.weights, strict=True)]
        return relative_l1(to_numpy(torch.cat([out[x] for x in rows])), to_numpy(torch.cat(exact)))

    def benchmark(self) -> OpBenchmark:
        benchmark = OpBenchmark(
            asdict(self.shape), self.flop, {OURS: self.ours}, self.measure_error
        )
        suffix = "" if self.shape.dtype in ("bf16", "fp16") else ", in bfloat16"
        benchmark.add_peer(GROUPED_MM + suffix, self.grouped_mm)
        benchmark.add_peer(f"torch.matmul for each segment{suffix}", self.matmul_loop)
        return benchmark
