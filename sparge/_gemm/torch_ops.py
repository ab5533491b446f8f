"""`sparge._gemm.calls` as torch custom ops, for torch.compile and autograd to see."""

from typing import Any

import torch
from torch import Tensor

from sparge._base.arrays import dtype_name, is_gpu
from sparge._base.options import Series
from sparge._base.torch_autograd import refuse_backward
from sparge._gemm import calls
from sparge._gemm.problem import Segments, Settings, result_dtype

# A list is either a tensor or numbers.
_ARGUMENTS = (
    "Tensor x, Tensor weights, Tensor? bounds, SymInt[]? listed_bounds, Tensor? weight_indices, "
    "SymInt[]? listed_indices, bool are_lengths, bool column_major, str? out_dtype, str backend"
)


def segment_gemm(
    x: Tensor, weights: Tensor, out: Tensor | None, segments: Segments, settings: Settings
) -> Tensor:
    flat = x, weights, *_split(segments.bounds), *_split(segments.weight_indices), *settings
    if out is None:
        return _segment_gemm(*flat)
    if torch.is_grad_enabled() and any([array.requires_grad for array in (x, weights, out)]):
        raise RuntimeError(
            "sparge.segment_gemm has no backward pass, and writing to out would hide that. Call it "
            "under torch.no_grad(), or detach its arguments."
        )
    _segment_gemm_into(out, *flat)
    return out


def _split(series: Series) -> tuple[Tensor | None, list[int] | None]:
    return (None, list(series)) if isinstance(series, tuple) else (series, None)


def _join(tensor: Tensor | None, listed: list[int] | None) -> Series:
    if tensor is None:
        return None if listed is None else tuple(listed)
    return tensor if is_gpu(tensor.device) else tuple(tensor.tolist())


def _call(out: Tensor | None, x: Tensor, weights: Tensor, *flat: Any) -> Tensor:
    segments = Segments(_join(*flat[:2]), _join(*flat[2:4]))
    return calls.segment_gemm(x, weights, out, segments, Settings(*flat[4:]))


@torch.library.custom_op(
    "sparge::segment_gemm", mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor"
)
def _segment_gemm(*flat: Any) -> Tensor:
    return _call(None, *flat)


@_segment_gemm.register_fake
def _result_shape(x: Tensor, weights: Tensor, *flat: Any) -> Tensor:
    settings = Settings(*flat[4:])
    dtype = getattr(torch, result_dtype(dtype_name(x.dtype), settings.out_dtype, None))
    return x.new_empty((x.shape[0], weights.shape[1 if settings.column_major else -1]), dtype=dtype)


@torch.library.custom_op(
    "sparge::segment_gemm_into",
    mutates_args=("out",),
    schema=f"(Tensor(a!) out, {_ARGUMENTS}) -> ()",
)
def _segment_gemm_into(out: Tensor, *flat: Any) -> None:
    _call(out, *flat)


refuse_backward(_segment_gemm, "sparge.segment_gemm", "torch.matmul")
