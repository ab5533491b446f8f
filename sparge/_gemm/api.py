"""Multiplying each segment of rows by its own weight."""

from typing import Any

from sparge._core.arrays import Array, check_strided, is_tensor
from sparge._core.checks import ScalarOrArray, as_flag, as_integer, as_integers, count_values
from sparge._core.dtypes import as_out_dtype
from sparge._core.stored import Stored
from sparge._core.torch_modes import needs_dispatcher
from sparge._gemm import forward
from sparge._gemm.problem import Operands, Segments, Settings
from sparge._runtime.operands import check_tuned_backend

FLASHINFER_BACKENDS = ("sm80", "sm90")


def segment_gemm(
    x: Array | tuple[Array, Array],
    weights: Array | tuple[Array, Array],
    *,
    seg_lens: ScalarOrArray = None,
    seg_indptr: ScalarOrArray = None,
    weight_indices: ScalarOrArray = None,
    weight_column_major: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
    backend: str = "auto",
) -> Array:
    """`out[segment] = x[segment] @ weight` for each segment of rows, summed in float32.

    Args:
        x: `[rows, d_in]`, in float16, bfloat16, e4m3 or e5m2. In FP8 it may be a pair
            `(x, scales)`, with a float32 scale for each 1 x 128 block.
        weights: `[count, d_in, d_out]` in x's dtype, or with `weight_column_major`
            `[count, d_out, d_in]`. If x is a pair, so is this, with 128 x 128 blocks.
        seg_lens: The rows of each segment, which may be 0. Rows after the last are spare: they
            get zeros, or stay as they are in `out`.
        seg_indptr: In its place, the first row of each segment and then the end of the last.
        weight_indices: The weight of each segment; by default its own number.
        out: `[rows, d_out]`, which is written and returned.
        out_dtype: x's own, or for FP8 float16 or bfloat16, the default.

    The three lists may be int32 or int64 tensors on x's GPU, which are read there with no wait.
    """
    if (seg_lens is None) == (seg_indptr is None):
        raise ValueError("Pass either seg_lens or seg_indptr, to say where the segments lie.")
    are_lengths = seg_indptr is None
    segments = Segments(
        _as_list("seg_lens", seg_lens) if are_lengths else _as_list("seg_indptr", seg_indptr),
        None if weight_indices is None else _as_list("weight_indices", weight_indices),
    )
    check_tuned_backend(backend, "the segment GEMM")
    column_major = as_flag("weight_column_major", weight_column_major)
    settings = Settings(are_lengths, column_major, as_out_dtype(out_dtype), backend)
    operations: Any = forward
    operands = _as_operands(x, weights)
    if needs_dispatcher([array for array in (*operands, out) if array is not None]):
        from sparge._gemm import torch_ops as operations
    return operations.segment_gemm(operands, out, segments, settings)


class SegmentGEMMWrapper(Stored):
    """FlashInfer's class. sparge needs no workspace, and picks the kernel for the GPU itself."""

    def __init__(self, float_workspace_buffer: Array | None = None, backend: str = "auto") -> None:
        check_tuned_backend(backend, "the segment GEMM", FLASHINFER_BACKENDS)
        self._backend = backend

    def reset_workspace_buffer(
        self, float_workspace_buffer: Array, int_workspace_buffer: Array
    ) -> None:
        """There is none to replace."""

    def run(
        self,
        x: Array,
        weights: Array,
        batch_size: int,
        weight_column_major: bool,
        out: Array | None = None,
        seg_lens: ScalarOrArray = None,
        seg_indptr: ScalarOrArray = None,
        weight_indices: ScalarOrArray = None,
    ) -> Array:
        """`segment_gemm` for `batch_size` segments. As in FlashInfer, `seg_indptr` wins."""
        name, bounds = ("seg_lens", seg_lens) if seg_indptr is None else ("seg_indptr", seg_indptr)
        if bounds is not None:
            bounds = _as_list(name, bounds)
            needed = as_integer("batch_size", batch_size) + (seg_indptr is not None)
            if count_values(bounds) != needed:
                raise ValueError(
                    f"batch_size is {batch_size}, so {name} needs {needed} values, but it has "
                    f"{count_values(bounds)}. Slice it, or pass the number of segments."
                )
        return segment_gemm(
            x,
            weights,
            **{name: bounds},
            weight_indices=weight_indices,
            weight_column_major=weight_column_major,
            out=out,
            backend="auto" if self._backend in FLASHINFER_BACKENDS else self._backend,
        )

    forward = run

    def _state(self) -> dict[str, Any]:
        return {"backend": self._backend}


def _as_operands(x: Any, weights: Any) -> Operands:
    if not isinstance(x, tuple) and not isinstance(weights, tuple):
        return Operands(x, weights)
    for name, pair in (("x", x), ("weights", weights)):
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(
                f"With block scales both x and weights are pairs (tensor, scales), but {name} is "
                "not. Pass scales of 1 for a tensor that has none."
            )
        check_strided(f"{name}[1]", pair[1])
    return Operands(x[0], weights[0], x[1], weights[1])


def _as_list(name: str, value: Any) -> ScalarOrArray:
    if is_tensor(value):
        check_strided(name, value)
    values = as_integers(name, value)
    if not isinstance(values, tuple) and getattr(values, "ndim", 0) != 1:
        raise TypeError(f"{name} must be a list of integers, or an array of them with one axis.")
    return values
