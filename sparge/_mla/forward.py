"""MLA that runs at once, on the host or on a GPU."""

import warnings

import numpy as np

import host_ref.mla
from host_ref.mla import SCHEDULE_FIELDS
from host_ref.mla_cache import V4
from sparge._core.arrays import Array, from_numpy, numpy_dtype
from sparge._core.errors import SlowPathWarning
from sparge._core.out import copy_to
from sparge._mla import host
from sparge._mla.plan import plan_mla
from sparge._mla.problem import Inputs, MlaProblem, Settings, describe, result_shapes
from sparge._runtime.byte_pages import aligned_pages
from sparge._runtime.session import Session, open_session

Results = tuple[Array, ...]
_OPERANDS = "q", "k_cache", "extra_k_cache"
_LENGTHS = "topk_length", "cache_seqlens", "extra_topk_length"
_LISTS = tuple(name for name in Inputs._fields if name not in _OPERANDS)


def schedule(inputs: Inputs, settings: Settings) -> Results:
    """The partitions and `num_splits`. The host is one partition."""
    problem = describe(inputs, settings)
    if problem.backend == "host" or problem.is_empty:
        made = host_ref.mla.schedule([0] * problem.batch, 1)
        return tuple(from_numpy(x, problem.place) for x in made)
    with open_session(problem.backend, problem.place) as session:
        plan = plan_mla(session.device, problem)
        partitions = session.empty((plan.partitions + 1, SCHEDULE_FIELDS), "int32")
        num_splits = session.empty((problem.batch + 1,), "int32")
        addresses = [*_send(session, inputs, _LENGTHS).values()]
        plan.schedule(session.stream, addresses, partitions.data_ptr(), num_splits.data_ptr())
        return session.deliver(partitions), session.deliver(num_splits)


def attend(
    inputs: Inputs, settings: Settings, partitions: Array | None, out: Array | None = None
) -> Results:
    """The output and the LSE, and in prefill the largest logits."""
    problem = describe(inputs, settings, out)
    shapes = result_shapes(inputs.q.shape, problem.is_prefill)[: 2 + problem.is_prefill]
    kinds = list(zip(shapes, (problem.dtype, "float32", "float32"), strict=False))
    if problem.is_empty:
        results = [from_numpy(np.empty(x, numpy_dtype(kind)), problem.place) for x, kind in kinds]
    elif problem.backend == "host":
        made = zip(host.attend(problem, inputs), shapes, strict=False)
        results = [from_numpy(x.reshape(shape), problem.place) for x, shape in made]
    else:
        results = _launch(problem, inputs, kinds, partitions, out)
    if out is not None and results[0] is not out:
        copy_to(out, results[0])
    return tuple(results) if out is None else (out, *results[1:])


def _launch(
    problem: MlaProblem,
    inputs: Inputs,
    kinds: list[tuple[tuple[int, ...], str]],
    partitions: Array | None,
    out: Array | None,
) -> list[Array]:
    with open_session(problem.backend, problem.place) as session:
        plan = plan_mla(session.device, problem)
        operands = [x for name in _OPERANDS if (x := getattr(inputs, name)) is not None]
        if problem.form is V4:
            caches = zip(operands[1:], problem.in_place[1:], strict=True)
            operands[1:] = [x if in_place else aligned_pages(x) for x, in_place in caches]
        addresses = _send(session, inputs, _LISTS)
        addresses.update(zip(_OPERANDS, session.operands(problem, operands), strict=False))
        buffers = [_output_buffer(session, problem, inputs.q, out, kinds[0])]
        buffers += [session.empty(*kind) for kind in kinds[1:]]
        splits = partitions is not None and plan.partitions > 1
        plan.launch(
            session.stream,
            [*addresses.values()],
            [*(x.data_ptr() for x in buffers), 0][:3],
            session.address_of(partitions) if splits else 0,
            session.scratch(plan.workspace_bytes) if splits else 0,
        )
        return [*map(session.deliver, buffers)]


def _output_buffer(
    session: Session,
    problem: MlaProblem,
    q: Array,
    out: Array | None,
    kind: tuple[tuple[int, ...], str],
) -> Array:
    if out is not None and problem.writes_out:
        if out.data_ptr() == q.data_ptr():
            raise ValueError("out is q, which is read while it is written. Pass another.")
        return session.written(out)
    if out is not None and problem.on_gpu:
        warnings.warn(
            "The output is copied to out on each call. To be written in place, out needs a "
            "contiguous last axis, and an address and strides that are multiples of 16 bytes.",
            SlowPathWarning,
            stacklevel=1,
        )
    return session.empty(*kind)


def _send(session: Session, inputs: Inputs, names: tuple[str, ...]) -> dict[str, int]:
    """An address for every input. Only those with these names are not null."""
    return {
        name: 0 if x is None or name not in names else session.address_of(x)
        for name, x in zip(Inputs._fields, inputs, strict=True)
    }
