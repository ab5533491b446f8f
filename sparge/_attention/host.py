"""The host back end: `host_ref`, for any kind and layout of array."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import host_ref
from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.geometry import count_blocks
from host_ref.quantize import widen
from sparge._attention.args import BudgetRequest, BudgetResults, Options
from sparge._attention.problem import Blocks, MapArrays, Problem
from sparge._attention.variants import Variant
from sparge._core.arrays import Array, Place, from_numpy, numpy_dtype, to_numpy
from sparge._core.checks import ScalarOrArray, read_values
from sparge._core.memory import require_host_memory
from sparge._core.shapes import as_bhsd
from sparge._masks.spec import Masks
from sparge._masks.visibility import Part, Visibility
from sparge._select.order import TokenOrder
from sparge._select.selectors import MeanSim


def blockmap(
    problem: Problem, operands: Sequence[Array], rule: MeanSim, options: Options
) -> MapArrays:
    _require_memory(problem, rule)
    variant = options.variant or Variant()
    block_map = np.zeros(problem.map_shape(rule.blkq, rule.blkk), np.uint8)
    for part, qk in _parts(problem, operands[:2], options):
        _blocks_of(part, block_map, rule.blkq, rule.blkk)[:] = host_ref.blockmap(
            *qk,
            simthreshd1=read_values(rule.simthreshd1),
            cdfthreshd=read_values(rule.cdfthreshd),
            topk=read_values(rule.topk),
            blkq=rule.blkq,
            blkk=rule.blkk,
            masks=part.sights,
            attention_sink=rule.attention_sink,
            smooth_k=rule.smooth_k,
            as_spargeattn=rule.as_spargeattn,
            dense_ranges=rule.dense_ranges,
            scale=problem.scale,
            softcap=problem.softcap,
            scale_q=_read(variant.scale_q, 1),
            scale_k=_read(variant.scale_k, 1),
        )
    return from_numpy(block_map, problem.place), *encode_lut(block_map, problem.place)


def encode_lut(block_map: Array, place: Place) -> tuple[Array, Array]:
    lut, counts = host_ref.encode_lut(to_numpy(block_map))
    return from_numpy(lut, place), from_numpy(counts, place)


def attention(
    problem: Problem,
    operands: Sequence[Array],
    blocks: Blocks | MeanSim | None,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> tuple[Array, Array | None, Blocks | None]:
    _require_memory(problem, None)
    if isinstance(blocks, MeanSim):
        blocks = Blocks(*blockmap(problem, operands, blocks, options), blocks.blkq, blocks.blkk)
    variant = options.variant or Variant()
    hook = problem.hook.evaluator([*map(to_numpy, variant.tables)]) if problem.hook else None
    results = _Results(problem)
    for part, qkv in _parts(problem, operands, options):
        out, lse = host_ref.attention(
            *qkv,
            **_listed(part, blocks),
            masks=part.sights,
            scale=problem.scale,
            softcap=problem.softcap,
            score_mod=hook,
            first_sequence=part.sequences.start,
            precision=problem.precision,
            pvthreshd=_read(variant.pvthreshd, math.inf),
            scale_q=_read(variant.scale_q, 1),
            scale_k=_read(variant.scale_k, 1),
            scale_v=_read(variant.scale_v, 1),
            out_dtype=numpy_dtype(problem.out_dtype),
        )
        results.store(part, out, lse)
    return *results.deliver(want_lse), blocks


def budget_attention(
    problem: Problem,
    operands: Sequence[Array],
    request: BudgetRequest,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> BudgetResults:
    _require_memory(problem, None)
    entries = math.prod(problem.map_shape(BLKQ, BLKK))
    require_host_memory(
        2 * entries + 16 * entries // problem.batch + 4096 * problem.sk, "The ranking"
    )
    variant = options.variant or Variant()
    results, block_map = _Results(problem), np.zeros(problem.map_shape(BLKQ, BLKK), np.uint8)
    orders = [to_numpy(request.order.q), to_numpy(request.order.k)] if request.order else []
    if finds_order := request.finds_order(problem.keeps_order):
        orders = [
            np.tile(np.arange(n, dtype=np.int32), (b, h, 1)) for b, h, n in problem.order_shapes
        ]

    for part, qkv in _parts(problem, operands, options):
        if problem.is_fp8:
            scales = (_read(x, 1) for x in (variant.scale_q, variant.scale_k, variant.scale_v))
            qkv = [widen(*x, numpy_dtype(problem.out_dtype)) for x in zip(qkv, scales, strict=True)]
        q, k, v = qkv
        order = [
            whole[part.sequences, :, : x.shape[2]] for whole, x in zip(orders, qkv, strict=False)
        ]
        if finds_order:
            found = host_ref.budget.order_tokens(q, k, request.dense_ranges, part.sights)
            order[0][:], order[1][:] = found
        goal: Any = request.goal
        if request.block_map is not None:
            goal = _blocks_of(part, to_numpy(request.block_map), BLKQ, BLKK)
        out, lse, _blocks_of(part, block_map, BLKQ, BLKK)[:] = host_ref.budget.attention(
            q,
            k,
            v,
            (order[0], order[1]) if order else None,
            **{request.aim: goal},
            dense_ranges=request.dense_ranges,
            masks=part.sights,
            scale=problem.scale,
            softcap=problem.softcap,
            precision=problem.precision,
            pvthreshd=_read(variant.pvthreshd, math.inf),
        )
        results.store(part, out, lse)

    used = (
        TokenOrder(*(from_numpy(x, problem.place) for x in orders))
        if finds_order
        else request.order
    )
    return *results.deliver(want_lse), from_numpy(block_map, problem.place), used


class _Results:
    """A query that no part stores has no key."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._out = np.zeros(problem.out_shape, numpy_dtype(problem.out_dtype))
        self._lse = np.full(problem.lse_shape, -np.inf, np.float32)

    def store(self, part: Part, out: NDArray, lse: NDArray) -> None:
        as_bhsd(self._out, self._problem.layout)[:, :, part.queries] = out
        self._lse[:, :, part.queries] = lse

    def deliver(self, want_lse: bool) -> tuple[Array, Array | None]:
        place = self._problem.place
        return from_numpy(self._out, place), from_numpy(self._lse, place) if want_lse else None


def _parts(
    problem: Problem, operands: Sequence[Array], options: Options
) -> Iterator[tuple[Part, list[NDArray]]]:
    """Those that have both queries and keys, each with its BHSD operands."""
    q, *kv = (as_bhsd(to_numpy(x), problem.layout) for x in operands)
    sizes = len(q), q.shape[2], kv[0].shape[2]
    visibility = Visibility(*sizes, problem.is_causal, options.q_offset, options.masks or Masks())
    for part in visibility.parts():
        arrays = [q[:, :, part.queries], *(x[:, :, part.keys] for x in kv)]
        if all(x.size for x in arrays):
            yield part, arrays


def _blocks_of(part: Part, block_map: NDArray, blkq: int, blkk: int) -> NDArray:
    sight = part.sights[0]
    nq, nk = count_blocks(sight.sq, blkq), count_blocks(len(sight.kept), blkk)
    return block_map[part.sequences, :, :nq, :nk]


def _listed(part: Part, blocks: Blocks | None) -> dict[str, Any]:
    """A given map as arguments of `host_ref.attention`."""
    if blocks is None:
        return {}
    sequences = part.sequences if len(blocks.lut) > 1 else slice(None)
    lut, counts = (to_numpy(x[sequences]) for x in (blocks.lut, blocks.valid_block_num))
    return {"lut": lut, "valid_block_num": counts, "blkq": blocks.blkq, "blkk": blocks.blkk}


def _read(series: ScalarOrArray, default: float) -> NDArray:
    return read_values(default if series is None else series)


def _require_memory(problem: Problem, rule: MeanSim | None) -> None:
    """Counts the results, and the float32 work on one head."""
    width = max(problem.dim, problem.v_dim, 64)
    if rule:
        entries = math.prod(problem.map_shape(rule.blkq, rule.blkk))
        size = 6 * entries + 16 * max(problem.sq, problem.sk) * width
    else:
        element = 4 if problem.dtype == "float32" else 2
        size = 2 * element * math.prod(problem.out_shape) + 16 * problem.sk * width
    require_host_memory(size, "The block map" if rule else "Attention")
