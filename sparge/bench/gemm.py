"""`sparge-bench segment-gemm`: random inputs for a segment GEMM, and its peers."""

from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import click

import sparge
from sparge._core.arrays import is_gpu, to_numpy
from sparge._core.memory import require_host_memory
from sparge.bench.check import relative_l1
from sparge.bench.command import POSITIVE
from sparge.bench.contest import OURS, Contest, common_options, hold
from sparge.bench.machine import Machine

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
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


class Case:
    """The rows are cut at random places. The peers of FP8 multiply the same values in bfloat16."""

    def __init__(self, machine: Machine, shape: Shape) -> None:
        import torch

        self.shape, device = shape, machine.place or "cpu"
        if not is_gpu(machine.place):
            size = (
                shape.rows * (shape.d_in + shape.d_out) + shape.segments * shape.d_in * shape.d_out
            )
            require_host_memory(8 * size, "The segment GEMM")
        cuts = torch.randint(0, shape.rows + 1, (shape.segments - 1,)).sort().values
        self.bounds = [0, *cuts.tolist(), shape.rows]
        self.indptr = torch.tensor(self.bounds, dtype=torch.int32, device=device)
        dtype = getattr(torch, DTYPES[shape.dtype])
        sides = (shape.d_in, shape.d_out)[:: -1 if shape.column_major else 1]
        x = torch.randn(shape.rows, shape.d_in, device=device).to(dtype)
        weights = torch.randn(shape.segments, *sides, device=device).to(dtype)
        self.ours = partial(
            sparge.segment_gemm,
            x,
            weights,
            seg_indptr=self.indptr,
            weight_column_major=shape.column_major,
            backend=machine.backend,
        )
        self.flop = 2 * shape.rows * shape.d_in * shape.d_out
        wide = dtype if x.element_size() == 2 else torch.bfloat16
        self.x, self.weights = x.to(wide), (weights.mT if shape.column_major else weights).to(wide)

    def grouped_mm(self) -> Any:
        import torch

        return torch._grouped_mm(self.x, self.weights, self.indptr[1:])

    def one_by_one(self) -> Any:
        """This one must know the bounds on the host."""
        import torch

        out = self.x.new_empty(self.shape.rows, self.shape.d_out)
        for weight, (first, end) in zip(self.weights, pairwise(self.bounds), strict=True):
            torch.matmul(self.x[first:end], weight, out=out[first:end])
        return out

    def measure_error(self) -> float:
        import torch

        out = self.ours()
        rows = [slice(max(end - SAMPLED_ROWS, first), end) for first, end in pairwise(self.bounds)]
        exact = [self.x[x].float() @ w.float() for x, w in zip(rows, self.weights, strict=True)]
        return relative_l1(to_numpy(torch.cat([out[x] for x in rows])), to_numpy(torch.cat(exact)))

    def contest(self) -> Contest:
        contest = Contest(asdict(self.shape), self.flop, {OURS: self.ours}, self.measure_error)
        suffix = "" if self.shape.dtype in ("bf16", "fp16") else ", in bfloat16"
        contest.enter(GROUPED_MM + suffix, self.grouped_mm)
        contest.enter(f"torch.matmul for each segment{suffix}", self.one_by_one)
        return contest


@click.command("segment-gemm")
@click.option("--segments", type=POSITIVE, default=8, help="Each has a weight of its own.")
@click.option("--rows", type=click.IntRange(1, 2**29), help="[default: 32768 on a GPU, else 512]")
@click.option("--d-in", type=POSITIVE, help="[default: 4096 on a GPU, else 256]")
@click.option("--d-out", type=POSITIVE, help="[default: as --d-in]")
@click.option("--dtype", type=click.Choice(list(DTYPES)), default="bf16")
@click.option(
    "--column-major/--row-major",
    default=None,
    help="Of the weights.  [default: row-major; FP8: column-major]",
)
@common_options
def command(**args: Any) -> None:  # fmt: skip
    """Measure segment_gemm beside torch's grouped and plain products."""

    def contests(machine: Machine) -> list[Contest]:
        rows, d_in = (32768, 4096) if is_gpu(machine.place) else (512, 256)
        rows, d_in, dtype = args["rows"] or rows, args["d_in"] or d_in, args["dtype"]
        is_fp8 = dtype.startswith("e")
        column_major = is_fp8 if args["column_major"] is None else args["column_major"]
        shape = Shape(args["segments"], rows, d_in, args["d_out"] or d_in, dtype, column_major)
        return [Case(machine, shape).contest()]

    hold(args, contests)
