"""`sparge._mla.calls` as torch custom ops, for torch.compile and autograd to see."""

from typing import Any

import torch
from torch import Tensor

from host_ref.mla import SCHEDULE_FIELDS
from sparge._base.arrays import is_gpu, native_backend
from sparge._base.torch_autograd import refuse_backward
from sparge._mla import calls
from sparge._mla.plan import count_partitions
from sparge._mla.problem import Inputs, Settings, count_row_groups, result_shapes
from sparge._runtime.device import open_device

_ARGUMENTS = (
    f"Tensor q, Tensor k_cache, {', '.join(f'Tensor? {x}' for x in Inputs._fields[2:])}, "
    "float scale, bool is_causal, bool is_fp8, bool is_prefill, str backend"
)


def schedule(inputs: Inputs, settings: Settings) -> tuple[Tensor, ...]:
    return _schedule(*inputs, *settings)


def attend(inputs: Inputs, settings: Settings, partitions: Tensor | None) -> tuple[Tensor, ...]:
    return _attend(partitions, *inputs, *settings)


def _unflatten(flat: tuple[Any, ...]) -> tuple[Inputs, Settings]:
    count = len(Inputs._fields)
    return Inputs(*flat[:count]), Settings(*flat[count:])


@torch.library.custom_op(
    "sparge::mla_schedule", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def _schedule(*flat: Any) -> tuple[Tensor, ...]:
    return calls.schedule(*_unflatten(flat))


@_schedule.register_fake
def _schedule_shapes(*flat: Any) -> tuple[Tensor, ...]:
    (q, _, indices, *_), settings = _unflatten(flat)
    backend = native_backend(q.device) if settings.backend == "auto" else settings.backend
    partitions = 1
    if backend != "host" and q.numel():
        device = open_device(backend, q.device.index if is_gpu(q.device) else 0)
        groups = count_row_groups(int(q.shape[1]), int(q.shape[2]), indices is not None)
        partitions = count_partitions(device, groups)
    shapes = (partitions + 1, SCHEDULE_FIELDS), (q.shape[0] + 1,)
    return tuple(q.new_empty(shape, dtype=torch.int32) for shape in shapes)


@torch.library.custom_op(
    "sparge::mla",
    mutates_args=(),
    schema=f"(Tensor? partitions, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
)
def _attend(partitions: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    out, lse, *max_logits = calls.attend(*_unflatten(flat), partitions)
    return out, lse, *(max_logits or [lse.new_empty(0)])


@_attend.register_fake
def _attend_shapes(partitions: Tensor | None, *flat: Any) -> tuple[Tensor, ...]:
    (q, *_), settings = _unflatten(flat)
    out, *others = result_shapes(q.shape, settings.is_prefill)
    return q.new_empty(out), *(q.new_empty(shape, dtype=torch.float32) for shape in others)


refuse_backward(_attend, "sparge.mla", "torch.nn.functional.scaled_dot_product_attention")
