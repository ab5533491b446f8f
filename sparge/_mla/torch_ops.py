"""`sparge._mla.forward` as torch custom ops, for torch.compile and autograd to see."""

import torch
from torch import Tensor

from host_ref.mla import SCHEDULE_FIELDS
from sparge._core.arrays import is_gpu, native_backend
from sparge._core.out import copy_to
from sparge._core.torch_ops import Flat, define_op, pick, refuse_backward
from sparge._mla import forward
from sparge._mla.plan import count_partitions
from sparge._mla.problem import Inputs, Settings, count_row_groups, result_shapes
from sparge._runtime.device import open_device

_PARAMETERS = (
    f"Tensor q, Tensor k_cache, {', '.join(f'Tensor? {x}' for x in Inputs._fields[2:])}, "
    "float scale, bool is_causal, bool is_fp8, bool is_prefill, str backend"
)


def schedule(inputs: Inputs, settings: Settings) -> tuple[Tensor, ...]:
    return _schedule(*inputs, *settings)


def attend(
    inputs: Inputs, settings: Settings, partitions: Tensor | None, out: Tensor | None
) -> tuple[Tensor, ...]:
    result, *others = _attend(partitions, *inputs, *settings)
    if out is None:
        return result, *others
    copy_to(out, result)
    return out, *others


def _run_schedule(flat: Flat) -> tuple[Tensor, ...]:
    return forward.schedule(pick(Inputs, flat), pick(Settings, flat))


def _run_attend(flat: Flat) -> tuple[Tensor, ...]:
    results = forward.attend(pick(Inputs, flat), pick(Settings, flat), flat["partitions"])
    return results if flat["is_prefill"] else (*results, results[1].new_empty(0))


def _fake_schedule(flat: Flat) -> tuple[Tensor, ...]:
    q, indices, settings = flat["q"], flat["indices"], pick(Settings, flat)
    backend = native_backend(q.device) if settings.backend == "auto" else settings.backend
    partitions = 1
    if backend != "host" and q.numel():
        device = open_device(backend, q.device.index if is_gpu(q.device) else 0)
        groups = count_row_groups(int(q.shape[1]), int(q.shape[2]), indices is not None)
        partitions = count_partitions(device, groups)
    shapes = (partitions + 1, SCHEDULE_FIELDS), (q.shape[0] + 1,)
    return tuple(q.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _fake_attend(flat: Flat) -> tuple[Tensor, ...]:
    q = flat["q"]
    out, *others = result_shapes(q.shape, flat["is_prefill"])
    return q.new_empty(out), *(q.new_empty(shape, dtype=torch.float32) for shape in others)


_schedule = define_op("mla_schedule", _PARAMETERS, 2, _run_schedule, _fake_schedule)
_attend = define_op("mla", f"Tensor? partitions, {_PARAMETERS}", 3, _run_attend, _fake_attend)
refuse_backward(_attend, "sparge.mla", "torch.nn.functional.scaled_dot_product_attention")
