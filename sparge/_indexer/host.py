"""The indexer on the host."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from host_ref import indexer
from host_ref.geometry import count_blocks
from sparge._core.arrays import to_numpy
from sparge._core.memory import require_host_memory
from sparge._indexer.problem import IndexerProblem, Inputs


def run(problem: IndexerProblem, inputs: Inputs) -> NDArray:
    """`[rows, topk]` or `[rows, width]`."""
    shape = problem.batch * problem.sq, problem.topk or problem.width
    require_host_memory(4 * shape[0] * shape[1], "The indexer")
    result = np.full(shape, -1, np.int32) if problem.topk else np.full(shape, -np.inf, np.float32)
    arrays = Inputs(*(x if x is None else to_numpy(x) for x in inputs))
    for row, (start, logits) in zip(result, _rows(problem, arrays), strict=True):
        values = start + indexer.top_keys(logits, problem.topk) if problem.topk else logits
        row[0 if problem.starts_at_first_key else start :][: len(values)] = values
    return result


def _rows(problem: IndexerProblem, x: Inputs) -> Iterator[tuple[int, NDArray]]:
    """Each query's first key, and the logits from there on."""
    shape = problem.batch, problem.sq
    starts = np.zeros(shape, int) if x.starts is None else x.starts.clip(0, problem.tokens)[None]
    ends = x.ends.astype(np.int64).reshape(problem.batch, -1)
    if not problem.has_end_for_each:
        ends = ends - np.arange(problem.sq)[::-1]
    limits = starts * problem.starts_at_first_key + problem.width
    ends = ends.clip(starts, np.minimum(limits, problem.tokens))
    q, weights = x.q.reshape(*shape, *x.q.shape[-2:]), x.weights.reshape(*shape, -1)
    for b in range(problem.batch):
        if x.block_table is None:
            assert x.scales is not None
            keys, scales, exists = x.keys, x.scales, np.ones(problem.tokens, bool)
        else:
            pages = x.block_table[b, : count_blocks(ends[b].max(), problem.page_size)]
            keys, scales, exists = indexer.read_pages(x.keys[:, :, 0], pages, q.dtype)
        rows = indexer.logits(q[b], weights[b], keys, scales, starts[b], ends[b])
        for start, end, logits in zip(starts[b], ends[b], rows, strict=True):
            yield start, np.where(exists[start:end], logits, -np.inf)
