"""MLA on the host."""

from numpy.typing import NDArray

import host_ref.mla
from sparge._core.arrays import to_numpy
from sparge._mla.problem import Inputs, MlaProblem


def attend(problem: MlaProblem, inputs: Inputs) -> tuple[NDArray, ...]:
    q, cache = map(to_numpy, inputs[:2])
    indices, topk_length, table, lengths, sinks = (
        x if x is None else to_numpy(x) for x in inputs[2:]
    )
    q, cache = (q[:, None], cache[None]) if problem.is_prefill else (q, cache)
    return host_ref.mla.attention(
        q,
        cache[:, :, 0],
        problem.scale,
        indices=indices,
        topk_length=topk_length,
        block_table=table,
        lengths=lengths,
        is_causal=problem.is_causal,
        sinks=sinks,
    )
