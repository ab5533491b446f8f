"""The backward pass on the host: `host_ref`, for any kind and layout of array."""

from collections.abc import Sequence

import numpy as np

import host_ref
from sparge._attention import host
from sparge._attention.args import AttentionArgs
from sparge._attention.backward.results import Results
from sparge._attention.blocks import SparseBlocks
from sparge._core.arrays import Array, from_numpy, to_numpy
from sparge._core.shapes import as_bhsd


def on_host(blocks: SparseBlocks, args: AttentionArgs, results: Results) -> Sequence[Array]:
    problem, options = blocks.layout.problem, dict(blocks.inputs.options)
    if args.score_mod is not None:
        slope = args.score_mod._program.derivative()
        options["score_mod_slope"] = slope.evaluator([*map(to_numpy, args.tables)])
    d_out = as_bhsd(to_numpy(results.d_out), problem.layout)
    d_lse = np.zeros(d_out.shape[:3]) if results.d_lse is None else to_numpy(results.d_lse)
    shapes = (as_bhsd(x, problem.layout).shape for x in blocks.inputs.operands)
    gradients = [np.zeros(shape, d_out.dtype) for shape in shapes]
    dq, dk, dv = (as_bhsd(x, problem.layout) for x in gradients)
    for sub_batch, (q, k, v) in blocks.inputs.sub_batches():
        queries, keys = sub_batch.queries, sub_batch.keys
        options |= host.arguments_of(sub_batch, blocks)
        dq[:, :, queries], dk[:, :, keys], dv[:, :, keys] = host_ref.attention_backward(
            q, k, v, d_out[:, :, queries], d_lse[:, :, queries], **options
        )
    return [from_numpy(x, problem.place) for x in gradients]
