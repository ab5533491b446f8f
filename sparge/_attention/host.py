"""The forward pass on the host: `host_ref`, for any kind and layout of array."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import host_ref
from host_ref.geometry import count_blocks
from host_ref.quantize import dequantize
from sparge._attention.args import FP8_SCALES, OPTIONS, AttentionArgs
from sparge._attention.blocks import BlockLayout, SparseBlocks
from sparge._attention.inputs import HostInputs
from sparge._attention.pages import read_pages
from sparge._attention.problem import Problem
from sparge._core.arrays import Array, from_numpy, numpy_dtype, to_numpy
from sparge._core.checks import read_values
from sparge._core.memory import require_host_memory
from sparge._core.shapes import as_bhsd
from sparge._masks.visibility import SubBatch


def require_memory(problem: Problem) -> None:
    """Counts the results, and the float32 work on one head."""
    element, width = 4 if problem.dtype == "float32" else 2, max(problem.dim, problem.v_dim, 64)
    size = 2 * element * math.prod(problem.out_shape) + 16 * problem.sk * width
    require_host_memory(size, "Attention")


def read_inputs(problem: Problem, operands: Sequence[Array], args: AttentionArgs) -> HostInputs:
    options = {name: getattr(args, name) for name in args.given}
    options |= {name: read_values(x) for name, x in options.items() if OPTIONS[name].per}
    if args.score_mod is not None:
        options["score_mod"] = args.score_mod._program.evaluator([*map(to_numpy, args.tables)])
    (q, *kv), mask = [as_bhsd(to_numpy(x), problem.layout) for x in operands], args.mask
    if args.block_table is not None:
        kv, mask = read_pages(kv, args.block_table, mask, problem.sk)
    if problem.kv.fp8_dtype:
        scales = [options.pop(name, 1) for name in FP8_SCALES[1:]]
        kv = [dequantize(x, scale, q.dtype) for x, scale in zip(kv, scales, strict=False)]
    return HostInputs([q, *kv], mask, options)


def forward(blocks: SparseBlocks, want_lse: bool) -> tuple[Array, Array | None]:
    inputs, problem = blocks.inputs, blocks.layout.problem
    options = inputs.options | {"out_dtype": numpy_dtype(problem.out_dtype)}
    out = np.zeros(problem.out_shape, options["out_dtype"])  # For a query outside all sequences
    lse = np.full(problem.lse_shape, -np.inf, np.float32)
    if "sinks" in options:  # They are all that a sequence with no keys has.
        for sub_batch in inputs.visibility.sub_batches():
            lse[:, :, sub_batch.queries] = options["sinks"].reshape(-1, 1)
    for sub_batch, (q, k, v) in inputs.sub_batches():
        queries = sub_batch.queries
        as_bhsd(out, problem.layout)[:, :, queries], lse[:, :, queries] = host_ref.attention(
            q, k, v, **options, **arguments_of(sub_batch, blocks)
        )
    return from_numpy(out, problem.place), from_numpy(lse, problem.place) if want_lse else None


def arguments_of(sub_batch: SubBatch, blocks: SparseBlocks) -> dict[str, Any]:
    """Those that give `host_ref` its masks and its blocks."""
    layout, sequences = blocks.layout, sub_batch.sequences
    given: dict[str, Any] = {"masks": sub_batch.masks, "first_sequence": sequences.start}
    given["scale"] = layout.problem.scale
    if blocks.lut is not None:
        rows = sequences if layout.map_batch > 1 else slice(None)
        given |= {"lut": blocks.lut[rows], "valid_block_num": blocks.counts[rows]}
        given |= {"blkq": layout.blkq, "blkk": layout.blkk}
    if blocks.log2_weights is not None:
        given["log2_weights"] = map_of(sub_batch, blocks.log2_weights, layout)
    if blocks.key_lists:
        given["key_lists"] = blocks.key_lists[sequences]
    if blocks.q_order is not None:
        given["order"] = order_of(sub_batch, blocks.q_order, blocks.k_order)
    return given


def map_of(sub_batch: SubBatch, whole: NDArray, layout: BlockLayout) -> NDArray:
    """Its view of an array that has an entry for each block of the padded batch."""
    mask = sub_batch.masks[0]
    nq, nk = count_blocks(mask.sq, layout.blkq), count_blocks(len(mask.kept), layout.blkk)
    return whole[sub_batch.sequences, :, :nq, :nk]


def order_of(sub_batch: SubBatch, q_order: NDArray, k_order: NDArray) -> tuple[NDArray, NDArray]:
    """Its views of the orders of the padded batch."""
    mask, sequences = sub_batch.masks[0], sub_batch.sequences
    return q_order[sequences, :, : mask.sq], k_order[sequences, :, : len(mask.kept)]
