"""The indexer that runs at once, on the host or on a GPU."""

import numpy as np

from sparge._core.arrays import Array, from_numpy
from sparge._indexer import host
from sparge._indexer.plan import plan_indexer
from sparge._indexer.problem import Inputs, Settings, describe, result_kind
from sparge._runtime.byte_pages import aligned_pages
from sparge._runtime.session import open_session


def run(inputs: Inputs, settings: Settings) -> Array:
    problem = describe(inputs, settings)
    shape, dtype = result_kind(inputs, settings)
    if 0 in shape:
        return from_numpy(np.empty(shape, dtype), problem.place)
    if problem.backend == "host":
        return from_numpy(host.run(problem, inputs).reshape(shape), problem.place)

    with open_session(problem.backend, problem.place) as session:
        plan = plan_indexer(session.device, problem)
        pads = problem.is_paged and not problem.in_place[1]
        keys = aligned_pages(inputs.keys) if pads else inputs.keys
        addresses = session.operands(problem, (inputs.q, keys))
        addresses += [0 if x is None else session.address_of(x) for x in inputs[2:]]
        result = session.empty(shape, dtype)
        if problem.topk:
            logits = session.scratch(plan.workspace_bytes)
            plan.launch(session.stream, addresses, logits, result.data_ptr())
        else:
            plan.launch(session.stream, addresses, result.data_ptr(), 0)
        return session.deliver(result)
