"""The GPU back ends: find the plan, give it memory, launch it."""

from collections.abc import Sequence

from sparge._attention.args import BudgetRequest, BudgetResults, Options
from sparge._attention.plan import choose_main_loop, plan_attention, with_heads_as_queries
from sparge._attention.problem import Blocks, MapArrays, Problem
from sparge._attention.quantize import NO_POOLING, plan_widening
from sparge._core.arrays import Array, Place, native_backend
from sparge._runtime import support
from sparge._runtime.sending import send, send_options
from sparge._runtime.session import Buffer, Session, open_session
from sparge._select.budget.order import plan_order
from sparge._select.budget.plan import plan_budget
from sparge._select.meansim.plan import BlockMapPlan, MapAddresses, plan_blockmap
from sparge._select.order import TokenOrder
from sparge._select.selectors import MeanSim


def blockmap(
    problem: Problem, operands: Sequence[Array], rule: MeanSim, options: Options
) -> MapArrays:
    with open_session(problem.backend, problem.place) as session:
        plan = _plan_rule(session, problem, rule)
        buffers, outputs = _map_buffers(session, plan)
        plan.launch(
            session.stream,
            session.operands(problem, operands),
            send_options(session, problem, options),
            _send_thresholds(session, rule, problem.q_heads),
            outputs,
            session.scratch(plan.workspace_bytes),
        )
        return _deliver_map(session, buffers)


def encode_lut(block_map: Array, place: Place) -> tuple[Array, Array]:
    with open_session(native_backend(place), place) as session:
        lut = session.empty(block_map.shape, "int32")
        counts = session.empty(block_map.shape[:-1], "int32")
        addresses = session.packed(block_map), lut.data_ptr(), counts.data_ptr()
        support.encode_lut(session.device, session.stream, block_map.shape, *addresses)
        return session.deliver(lut), session.deliver(counts)


def attention(
    problem: Problem,
    operands: Sequence[Array],
    blocks: Blocks | MeanSim | None,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> tuple[Array, Array | None, Blocks | None]:
    if isinstance(blocks, MeanSim):
        return _attend_by_rule(problem, operands, blocks, options, want_lse, want_blocks)
    with open_session(problem.backend, problem.place) as session:
        if blocks is None:
            planned = with_heads_as_queries(problem) if problem.sq == 1 else problem
            plan = plan_attention(session.device, planned, 1, 1, 128, 128, problem.rows_are_alike)
            lut = 0, 0
        else:
            batch, heads, _ = blocks.valid_block_num.shape
            layout = batch, heads, blocks.blkq, blocks.blkk
            plan = plan_attention(session.device, problem, *layout, False)
            lut = session.packed(blocks.lut), session.packed(blocks.valid_block_num)
        out, lse, results = _result_buffers(session, problem, want_lse)
        addresses = session.operands(problem, operands)
        sent = send_options(session, problem, options, results)
        workspace = session.scratch(plan.workspace_bytes) if plan.workspace_bytes else 0
        plan.quantize(session.stream, addresses, sent, workspace)
        plan.launch(session.stream, addresses, sent, lut, results, workspace)
        return session.deliver(out), None if lse is None else session.deliver(lse), blocks


def _attend_by_rule(
    problem: Problem,
    operands: Sequence[Array],
    rule: MeanSim,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> tuple[Array, Array | None, Blocks | None]:
    with open_session(problem.backend, problem.place) as session:
        layout = problem.batch, problem.q_heads, rule.blkq, rule.blkk
        even = problem.rows_are_alike and _keeps_even_rows(rule)
        plan = plan_attention(session.device, problem, *layout, even)
        selection = _plan_rule(session, problem, rule)
        out, lse, results = _result_buffers(session, problem, want_lse)
        stream, addresses = session.stream, session.operands(problem, operands)
        sent = send_options(session, problem, options, results)
        thresholds = _send_thresholds(session, rule, problem.q_heads)

        # An allocation costs nearly as much as a launch, so one serves both plans and the map.
        extra = selection.workspace_bytes if want_blocks else selection.bytes_with_map
        workspace = session.scratch(plan.workspace_bytes + extra)
        behind = workspace + plan.workspace_bytes
        if want_blocks:
            buffers, outputs = _map_buffers(session, selection)
        else:
            outputs = selection.map_within(behind)
        is_pooled = plan.quantizer is not None and not rule.smooth_k
        pooled = selection.pooled(behind) if is_pooled else NO_POOLING
        plan.quantize(stream, addresses, sent, workspace, pooled)
        selection.launch(stream, addresses, sent, thresholds, outputs, behind, is_pooled)
        plan.launch(stream, addresses, sent, outputs[1:], results, workspace)
        used = (
            Blocks(*_deliver_map(session, buffers), rule.blkq, rule.blkk) if want_blocks else None
        )
        return session.deliver(out), None if lse is None else session.deliver(lse), used


def budget_attention(
    problem: Problem,
    operands: Sequence[Array],
    request: BudgetRequest,
    options: Options,
    want_lse: bool,
    want_blocks: bool,
) -> BudgetResults:
    with open_session(problem.backend, problem.place) as session:
        choose_main_loop(session.device, problem)  # It may refuse FP8, which widening would hide.
        widening = plan_widening(session.device, problem) if problem.is_fp8 else None
        wide = widening.problem if widening else problem
        plan = plan_budget(session.device, wide, request.aim, request.dense_ranges)
        out, lse, results = _result_buffers(session, problem, want_lse)
        block_map = session.empty(plan.map_shape, "uint8")
        stream, addresses = session.stream, session.operands(problem, operands)
        sent = send_options(session, problem, options, results)
        if widening:
            copies = session.scratch(widening.workspace_bytes)
            addresses = widening.launch(stream, addresses, sent, copies)

        order, found = request.order, []
        if request.finds_order(problem.keeps_order):
            ordering = plan_order(session.device, wide, request.dense_ranges)
            found = [session.empty(shape, "int32") for shape in problem.order_shapes]
            orders = [x.data_ptr() for x in found]
            # Ordering is done before the other plan starts, so they share their memory.
            workspace = session.scratch(max(plan.workspace_bytes, ordering.workspace_bytes))
            ordering.launch(stream, addresses, sent, orders, workspace)
        else:
            orders = [session.packed(order.q), session.packed(order.k)] if order else [0, 0]
            workspace = session.scratch(plan.workspace_bytes)

        given_map = 0 if request.block_map is None else session.packed(request.block_map)
        maps = given_map, block_map.data_ptr()
        plan.launch(stream, addresses, sent, orders, request.goal, maps, results, workspace)
        delivered = session.deliver(out), None if lse is None else session.deliver(lse)
        if not want_blocks:
            return *delivered, None, None
        order = TokenOrder(*map(session.deliver, found)) if found else order
        return *delivered, session.deliver(block_map), order


def _result_buffers(
    session: Session, problem: Problem, want_lse: bool
) -> tuple[Buffer, Buffer | None, tuple[int, int]]:
    """The output, the LSE and their addresses."""
    out = session.empty(problem.out_shape, problem.out_dtype)
    lse = session.empty(problem.lse_shape, "float32") if want_lse else None
    return out, lse, (out.data_ptr(), 0 if lse is None else lse.data_ptr())


def _keeps_even_rows(rule: MeanSim) -> bool:
    """Whether it is known to keep as many blocks in each row."""
    is_topk = type(rule.topk) is float and rule.topk > 0 and rule.simthreshd1 is None
    return is_topk and not (rule.dense_ranges or rule.as_spargeattn)


def _plan_rule(session: Session, problem: Problem, rule: MeanSim) -> BlockMapPlan:
    flags = rule.attention_sink, rule.smooth_k, rule.as_spargeattn
    return plan_blockmap(session.device, problem, rule.blkq, rule.blkk, *flags, rule.dense_ranges)


def _map_buffers(session: Session, plan: BlockMapPlan) -> tuple[Sequence[Buffer], MapAddresses]:
    block_map, lut = session.empty(plan.shape, "uint8"), session.empty(plan.shape, "int32")
    counts = session.empty(plan.shape[:3], "int32")
    return (block_map, lut, counts), (block_map.data_ptr(), lut.data_ptr(), counts.data_ptr())


def _deliver_map(session: Session, buffers: Sequence[Buffer]) -> MapArrays:
    block_map, lut, counts = buffers
    return session.deliver(block_map), session.deliver(lut), session.deliver(counts)


def _send_thresholds(session: Session, rule: MeanSim, heads: int) -> Sequence[float]:
    return (
        send(session, rule.simthreshd1, heads)
        + send(session, rule.cdfthreshd, heads)
        + send(session, rule.topk, heads)
    )
