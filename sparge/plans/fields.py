"""What all plans share: the common parts of kernel parameters, and workspace layout."""

from typing import Any

from sparge.options import DenseRanges
from sparge.problem import Problem, Strides

# The kernels' `Series`: the address of one float64 for each head or sequence, or 0 and one value.
DeviceSeries = tuple[int, float]
SMALLEST_SCALE = 1e-30  # Below this a scale may round to zero in the exponent.


def series_fields(*paths: str) -> list[str]:
    """The fields that a `DeviceSeries` fills, for each `Series` named."""
    return [f"{path}.{field}" for path in paths for field in ("each", "all")]


def padded_dim(dim: int) -> int:
    """Kernels are compiled for multiples of 64, and treat the extra columns as zeros."""
    return -(-dim // 64) * 64


def set_geometry(geometry: Any, problem: Problem, blkq: int, blkk: int) -> None:
    for name in ("is_causal", "batch", "q_heads", "kv_heads", "sq", "sk"):
        setattr(geometry, name, getattr(problem, name))
    geometry.blkq, geometry.blkk = blkq, blkk
    geometry.nq, geometry.nk = problem.map_shape(blkq, blkk)[2:]


def set_strides(tensor: Any, strides: Strides) -> None:
    tensor.batch_stride, tensor.head_stride, tensor.token_stride = strides


def set_ranges(ranges: Any, dense_ranges: DenseRanges, tokens: int) -> int:
    """Cuts slices to these tokens, and to what no earlier one covers. Returns the tokens in all."""
    covered = total = 0
    for start, stop, _ in sorted(slice(*x).indices(tokens) for x in dense_ranges):
        if (start := max(start, covered)) < stop:
            ranges.starts[ranges.count], ranges.stops[ranges.count] = start, stop
            ranges.count += 1
            covered, total = stop, total + stop - start
    return total


class Workspace:
    """Lays several arrays out in one allocation."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, size: int) -> int:
        offset = self.size
        self.size += -(-size // 256) * 256
        return offset
