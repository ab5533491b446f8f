"""The forward pass when it runs at once. `torch_ops` has the same function for torch to trace."""

from collections.abc import Sequence

from sparge._attention import host
from sparge._attention.args import AttentionArgs
from sparge._attention.blocks import Selector
from sparge._attention.checks import describe_call
from sparge._attention.decoding import for_pages
from sparge._attention.first_use import check_first_use
from sparge._attention.given import with_token_mask
from sparge._attention.inputs import send_inputs
from sparge._attention.out import with_out
from sparge._attention.plan import plan_attention
from sparge._core.arrays import Array, from_numpy
from sparge._runtime.arch import MEASURED
from sparge._runtime.session import open_session

Results = tuple[Array, Array | None, Sequence[Array]]  # The output, the LSE and what was chosen


def attention(
    operands: Sequence[Array],
    selector: Selector,
    args: AttentionArgs,
    want_lse: bool,
    want_map: bool,
) -> Results:
    problem, selector = describe_call(operands, args), with_token_mask(selector, args)
    selector.check(problem, args)
    if args.out is not None:
        problem = with_out(problem, args.out, operands)
    if problem.backend == "host":
        host.require_memory(problem)
        blocks = selector.on_host(problem, host.read_inputs(problem, operands, args))
        chosen = [
            x if x is None else from_numpy(x, problem.place) for x in blocks.chosen if want_map
        ]
        return *host.forward(blocks, want_lse), chosen

    chooser = for_pages(selector, problem) if problem.kv.is_paged else selector
    with open_session(problem.backend, problem.place) as session:
        # Planning comes first, so that a refusal comes before any allocation or launch.
        selection = chooser.plan(session.device, problem, want_map)
        plan = plan_attention(session.device, selection.layout)
        if session.device.arch.state != MEASURED:
            for layout in (selection.layout, *selection.later_layouts):
                check_first_use(session.device, layout)
        if problem.out_strides is None:
            out = session.empty(problem.out_shape, problem.out_dtype)
        else:
            out = session.written(args.out)
        lse = session.empty(problem.lse_shape, "float32") if want_lse else None
        out_and_lse = out.data_ptr(), 0 if lse is None else lse.data_ptr()
        inputs = send_inputs(session, problem, operands, args, out_and_lse)
        # An allocation costs nearly as much as a launch, so one serves both plans.
        reserved = plan.workspace_bytes
        for layout in selection.later_layouts:
            reserved = max(reserved, plan_attention(session.device, layout).workspace_bytes)
        size = reserved + selection.workspace_bytes
        workspace = session.scratch(size) if size else 0
        blocks = chooser.on_gpu(session, selection, inputs, workspace + reserved)
        plan.launch(session, blocks, out_and_lse, workspace)
        for slab in blocks.later_slabs:
            plan = plan_attention(session.device, slab.layout)
            if blocks.inputs.quantized:  # The first slab made these copies.
                slab.inputs = blocks.inputs
            plan.launch(session, slab, out_and_lse, workspace)
        chosen = [x if x is None else session.deliver(x) for x in blocks.chosen if want_map]
        return session.deliver(out), None if lse is None else session.deliver(lse), chosen
