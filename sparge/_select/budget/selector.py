"""`Budget`, `Within` and `Selection` as a `Selector`."""

import math
from typing import Any, NamedTuple

import numpy as np

import host_ref
from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.quantize import dequantize
from sparge._attention.args import FP8_SCALES, AttentionArgs
from sparge._attention.blocks import BlockLayout, SelectPlan, SparseBlocks
from sparge._attention.copies import OnCopies
from sparge._attention.host import map_of, order_of
from sparge._attention.inputs import DeviceInputs, HostInputs
from sparge._attention.problem import Problem
from sparge._core.arrays import Array, native_backend, numpy_dtype, place_of, to_numpy
from sparge._core.checks import DenseRanges, check_place
from sparge._core.memory import require_host_memory
from sparge._masks.spec import MaskSpec
from sparge._runtime.device import Device
from sparge._runtime.session import Session
from sparge._select.budget.plan import Aim, BudgetPlan, plan_budget
from sparge._select.checks import check_varlen
from sparge._select.order import TokenOrder


class BudgetSelector(NamedTuple):
    """It chooses the map, and the orders of q and k if it finds them."""

    aim: Aim
    goal: float = 0.0  # The density or the error
    dense_ranges: DenseRanges = ()
    dense_last_queries: int = 0
    order: TokenOrder | None = None
    block_map: Array | None = None

    def finds_order(self, is_positional: bool) -> bool:
        return self.order is None and self.block_map is None and not is_positional

    def check(self, problem: Problem, args: AttentionArgs) -> None:
        if problem.total_q:
            check_varlen(args, problem.map_shape(BLKQ, BLKK), self.dense_ranges)
        if self.order is not None:
            _check_order(self.order, problem, args.mask)
        if self.block_map is not None:
            shape = problem.map_shape(BLKQ, BLKK)
            check_reused("The selection", "blocks", self.block_map, shape, problem)

    def on_host(self, problem: Problem, inputs: HostInputs) -> SparseBlocks:
        layout = BlockLayout(problem, problem.batch, problem.q_heads, BLKQ, BLKK)
        entries = math.prod(shape := problem.map_shape(BLKQ, BLKK))
        size = 14 * entries + 16 * entries // problem.batch + 4096 * problem.sk
        require_host_memory(size, "The ranking")
        inputs = _dequantized(inputs, problem.out_dtype) if problem.is_fp8 else inputs
        block_map, log2_weights = np.zeros(shape, np.uint8), np.empty(shape)
        orders = [to_numpy(self.order.q), to_numpy(self.order.k)] if self.order else []
        if finds_order := self.finds_order(problem.is_positional):
            orders = [
                np.tile(np.arange(n, dtype=np.int32), (b, h, 1)) for b, h, n in problem.token_shapes
            ]

        for sub_batch, (q, k, v) in inputs.sub_batches():
            order = order_of(sub_batch, *orders) if orders else None
            if order and finds_order:
                found = host_ref.budget.order_tokens(q, k, self.dense_ranges, sub_batch.masks)
                order[0][:], order[1][:] = found
            settings: dict[str, Any] = {self.aim: self.goal, "scale": problem.scale}
            settings["softcap"] = inputs.options.get("softcap", 0.0)
            if self.block_map is not None:
                settings["block_map"] = map_of(sub_batch, to_numpy(self.block_map), layout)
            settings |= {"dense_ranges": self.dense_ranges, "masks": sub_batch.masks}
            settings["dense_last_queries"] = self.dense_last_queries
            kept, weights = (map_of(sub_batch, x, layout) for x in (block_map, log2_weights))
            kept[:], weights[:] = host_ref.budget.select_blocks(q, k, v, order, **settings)

        lut, counts = host_ref.encode_lut(block_map)
        q_order, k_order = orders or (None, None)
        chosen = [block_map, *orders] if finds_order else [block_map]
        return SparseBlocks(layout, inputs, lut, counts, log2_weights, q_order, k_order, chosen)

    def plan(self, device: Device, problem: Problem, want_map: bool) -> SelectPlan:
        if problem.is_fp8:  # Block means need more bits than FP8 has.
            return OnCopies(self).plan(device, problem, want_map)
        finds_order = self.finds_order(problem.is_positional)
        dense = self.dense_ranges, self.dense_last_queries
        return plan_budget(device, problem, self.aim, *dense, finds_order)

    def on_gpu(
        self, session: Session, plan: Any, inputs: DeviceInputs, workspace: int
    ) -> SparseBlocks:
        if not isinstance(plan, BudgetPlan):
            return OnCopies(self).on_gpu(session, plan, inputs, workspace)
        order = [*map(session.address_of, (self.order.q, self.order.k))] if self.order else [0, 0]
        given_map = 0 if self.block_map is None else session.address_of(self.block_map)
        return plan.launch(session, inputs, order, self.goal, given_map, workspace)


def _dequantized(inputs: HostInputs, dtype: str) -> HostInputs:
    """FP8 inputs in 16 bits, with their scales applied."""
    options = dict(inputs.options)
    scaled = zip(inputs.operands, [options.pop(name, 1) for name in FP8_SCALES], strict=True)
    return HostInputs([dequantize(*x, numpy_dtype(dtype)) for x in scaled], inputs.mask, options)


def _check_order(order: TokenOrder, problem: Problem, mask: MaskSpec) -> None:
    if problem.is_positional:
        cause = "a token mask" if problem.token_mask else "a window"
        cause = "a causal mask" if problem.is_causal else cause
        raise ValueError(f"Under {cause} tokens keep their order. Leave the order out.")
    sides = zip("qk", (order.q, order.k), (mask.cu_seqlens_q, mask.cu_seqlens_k), strict=True)
    for (name, x, starts), shape in zip(sides, problem.token_shapes, strict=True):
        check_reused(f"The order of {name}", "order", x, shape, problem)
        # On a GPU this would wait. There a damaged order reads nothing outside the tensors.
        if native_backend(problem.place) != "host":
            continue
        lengths = [shape[2]] * shape[0] if starts is None else np.diff(starts)
        for rows, length in zip(to_numpy(x), lengths, strict=True):
            if (np.sort(rows[:, :length]) != np.arange(length)).any():
                raise ValueError(
                    f"The order of {name} must list each token from 0 to {length - 1} once in each "
                    "head, but does not."
                )


def check_reused(what: str, name: str, x: Array, shape: tuple[int, ...], problem: Problem) -> None:
    check_place(what, name, place_of(what, x), problem.place)
    if tuple(x.shape) != shape:
        raise ValueError(
            f"{what} has shape {list(x.shape)}, but these tensors need {list(shape)}. "
            "Take it from a call with the same batch, heads and lengths."
        )
