"""`sparge._gemm.forward` as torch custom ops, for torch.compile and autograd to see."""

import torch
from torch import Tensor

from sparge._core.arrays import dtype_name, is_gpu
from sparge._core.checks import ScalarOrArray
from sparge._core.derivatives import is_differentiated
from sparge._core.torch_ops import (
    Flat,
    define_op,
    flatten_values,
    pick,
    read_flat_values,
    refuse_backward,
    value_parameters,
)
from sparge._gemm import forward
from sparge._gemm.problem import Operands, Segments, Settings, result_dtype

_PARAMETERS = (
    "Tensor x, Tensor weights, Tensor? x_scales, Tensor? weight_scales, "
    "bool are_lengths, bool column_major, str? out_dtype, str backend, "
    + value_parameters("SymInt", *Segments._fields)
)


def segment_gemm(
    operands: Operands, out: Tensor | None, segments: Segments, settings: Settings
) -> Tensor:
    lists = flatten_values(bounds=segments.bounds, weight_indices=segments.weight_indices)
    if out is None:
        return _segment_gemm(*operands, *settings, **lists)
    if is_differentiated([x for x in (*operands, out) if x is not None]):
        raise RuntimeError(
            "sparge.segment_gemm has no backward pass, and writing to out would hide that. Call it "
            "under torch.no_grad(), or detach its arguments."
        )
    _segment_gemm_into(out, *operands, *settings, **lists)
    return out


def _read_list(flat: Flat, name: str) -> ScalarOrArray:
    values = read_flat_values(flat, name)
    is_on_host = isinstance(values, Tensor) and not is_gpu(values.device)
    return tuple(values.tolist()) if is_on_host else values


def _run(flat: Flat, out: Tensor | None = None) -> Tensor:
    segments = Segments(*[_read_list(flat, name) for name in Segments._fields])
    return forward.segment_gemm(pick(Operands, flat), out, segments, pick(Settings, flat))


def _run_into(flat: Flat) -> None:
    _run(flat, flat["out"])


def _fake(flat: Flat) -> Tensor:
    x, columns = flat["x"], flat["weights"].shape[1 if flat["column_major"] else -1]
    dtype = getattr(torch, result_dtype(dtype_name(x.dtype), flat["out_dtype"], None))
    return x.new_empty((x.shape[0], columns), dtype=dtype)


_segment_gemm = define_op("segment_gemm", _PARAMETERS, 1, _run, _fake)
_segment_gemm_into = define_op(
    "segment_gemm_into",
    f"Tensor(a!) out, {_PARAMETERS}",
    0,
    _run_into,
    lambda flat: None,
    mutates_args=("out",),
)
refuse_backward(_segment_gemm, "sparge.segment_gemm", "torch.matmul")
