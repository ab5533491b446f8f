"""MLA that runs at once, on the host or on a GPU."""

import numpy as np

import host_ref.mla
from host_ref.mla import SCHEDULE_FIELDS
from sparge._core.arrays import Array, from_numpy, numpy_dtype
from sparge._mla import host
from sparge._mla.plan import plan_mla
from sparge._mla.problem import Inputs, Settings, describe, result_shapes
from sparge._runtime.session import Session, open_session

Results = tuple[Array, ...]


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
        lists = _send(session, None, inputs.topk_length, None, inputs.cache_seqlens, None)
        plan.schedule(session.stream, lists, partitions.data_ptr(), num_splits.data_ptr())
        return session.deliver(partitions), session.deliver(num_splits)


def attend(inputs: Inputs, settings: Settings, partitions: Array | None) -> Results:
    """The output and the LSE, and in prefill the largest logits."""
    problem = describe(inputs, settings)
    shapes = result_shapes(inputs.q.shape, problem.is_prefill)[: 2 + problem.is_prefill]
    kinds = list(zip(shapes, (problem.dtype, "float32", "float32"), strict=False))
    if problem.is_empty:
        return tuple(from_numpy(np.empty(x, numpy_dtype(kind)), problem.place) for x, kind in kinds)
    if problem.backend == "host":
        results = zip(host.attend(problem, inputs), shapes, strict=False)
        return tuple(from_numpy(x.reshape(shape), problem.place) for x, shape in results)

    with open_session(problem.backend, problem.place) as session:
        plan = plan_mla(session.device, problem)
        buffers = [session.empty(*kind) for kind in kinds]
        addresses = session.operands(problem, inputs[:2]) + _send(session, *inputs[2:])
        splits = partitions is not None and plan.partitions > 1
        plan.launch(
            session.stream,
            addresses,
            [*(x.data_ptr() for x in buffers), 0][:3],
            session.address_of(partitions) if splits else 0,
            session.scratch(plan.workspace_bytes) if splits else 0,
        )
        return tuple(map(session.deliver, buffers))


def _send(session: Session, *arrays: Array | None) -> list[int]:
    return [0 if x is None else session.address_of(x) for x in arrays]
