"""`MeanSim` as a `Selector`."""

import math

import numpy as np

import host_ref
from sparge._attention.args import AttentionArgs
from sparge._attention.blocks import BlockLayout, SparseBlocks
from sparge._attention.host import map_of
from sparge._attention.inputs import DeviceInputs, HostInputs
from sparge._attention.problem import Problem
from sparge._core.checks import check_count, read_values
from sparge._core.memory import require_host_memory
from sparge._runtime.device import Device
from sparge._runtime.sending import send
from sparge._runtime.session import Session
from sparge._select.checks import check_varlen
from sparge._select.meansim.plan import BlockMapPlan, plan_blockmap
from sparge._select.meansim.rule import THRESHOLDS, MeanSimRule

_ESTIMATED = "softcap", "scale_q", "scale_k"  # The options that the scores depend on


class MeanSimSelector:
    """It chooses the map, the LUT and the counts."""

    def __init__(self, rule: MeanSimRule) -> None:
        self.rule = rule
        # The thresholds as `DeviceValues`, if each is one number. That spares a warm call `send`.
        similarity = math.nan if rule.simthreshd1 is None else rule.simthreshd1
        topk = math.nan if rule.topk is None else rule.topk
        are_scalars = float is type(similarity) is type(rule.cdfthreshd) is type(topk)
        self._scalars = (0, similarity, 0, rule.cdfthreshd, 0, topk) if are_scalars else ()
        is_topk = type(rule.topk) is float and rule.topk > 0 and rule.simthreshd1 is None
        needs_similarity = not (is_topk or (type(similarity) is float and similarity < 0))
        options = rule.attention_sink, rule.smooth_k, rule.as_spargeattn
        self._flags = *options, is_topk, needs_similarity

    def check(self, problem: Problem, args: AttentionArgs) -> None:
        rule = self.rule
        if problem.total_q and rule.as_spargeattn:
            raise ValueError(
                "as_spargeattn is set, but SpargeAttn has no rule for varlen sequences. Leave it "
                "out, or pass a padded batch."
            )
        if problem.total_q:
            check_varlen(args, problem.map_shape(rule.blkq, rule.blkk), rule.dense_ranges)
        for name in () if self._scalars else THRESHOLDS:
            check_count(name, getattr(rule, name), problem.q_heads, "query heads", problem.place)

    def on_host(self, problem: Problem, inputs: HostInputs) -> SparseBlocks:
        rule = self.rule
        layout = BlockLayout(problem, problem.batch, problem.q_heads, rule.blkq, rule.blkk)
        shape = problem.map_shape(rule.blkq, rule.blkk)
        one_head = 16 * max(problem.sq, problem.sk) * max(problem.dim, problem.v_dim, 64)
        require_host_memory(6 * math.prod(shape) + one_head, "The block map")
        settings = vars(rule) | {x: y for x, y in inputs.options.items() if x in _ESTIMATED}
        settings.update({name: read_values(settings[name]) for name in THRESHOLDS})
        block_map = np.zeros(shape, np.uint8)
        for sub_batch, (q, k, *_) in inputs.sub_batches():
            found = host_ref.blockmap(q, k, masks=sub_batch.masks, scale=problem.scale, **settings)
            map_of(sub_batch, block_map, layout)[:] = found
        lut, counts = host_ref.encode_lut(block_map)
        return SparseBlocks(layout, inputs, lut, counts, chosen=(block_map, lut, counts))

    def plan(self, device: Device, problem: Problem, want_map: bool) -> BlockMapPlan:
        rule = self.rule
        sizes = rule.blkq, rule.blkk, rule.dense_ranges
        return plan_blockmap(device, problem, *sizes, *self._flags, want_map)

    def on_gpu(
        self, session: Session, plan: BlockMapPlan, inputs: DeviceInputs, workspace: int
    ) -> SparseBlocks:
        thresholds: tuple[float, ...] = self._scalars
        for name in () if thresholds else THRESHOLDS:
            thresholds += send(session, getattr(self.rule, name), plan.layout.map_heads)
        return plan.launch(session, inputs, thresholds, workspace)
