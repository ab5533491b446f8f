"""The backward pass on a GPU: its memory, the selector's launches, and then its own."""

from collections.abc import Sequence

from sparge._attention.args import AttentionArgs
from sparge._attention.backward.plan import BackwardLayout, Saved, plan_backward
from sparge._attention.backward.results import Results
from sparge._attention.blocks import Selector
from sparge._attention.given import keeps_every_block
from sparge._attention.inputs import send_inputs
from sparge._attention.problem import Problem, describe
from sparge._core.arrays import Array
from sparge._core.shapes import Strides, contiguous_strides
from sparge._runtime.session import Session


def on_gpu(
    session: Session,
    problem: Problem,
    operands: Sequence[Array],
    selector: Selector,
    args: AttentionArgs,
    results: Results,
) -> Sequence[Array]:
    selection = selector.plan(session.device, problem, False)
    d_out, strides = _send_d_out(session, problem, results.d_out)
    layout = BackwardLayout(problem, selection.layout, strides, not keeps_every_block(selector))
    plan = plan_backward(session.device, layout)
    gradients = [session.empty(shape, problem.dtype) for shape in layout.gradient_shapes()]
    inputs = send_inputs(session, problem, operands, args)
    workspace = session.scratch(plan.workspace_bytes + selection.workspace_bytes)
    blocks = selector.on_gpu(session, selection, inputs, workspace + plan.workspace_bytes)
    d_lse = 0 if results.d_lse is None else session.address_of(results.d_lse)
    saved = Saved(session.address_of(results.out), session.address_of(results.lse), d_out, d_lse)
    plan.launch(session, blocks, saved, [x.data_ptr() for x in gradients], workspace)
    return [session.deliver(x) for x in gradients]


def _send_d_out(session: Session, problem: Problem, d_out: Array) -> tuple[int, Strides]:
    """Its address and strides. Autograd chooses those, so a copy is no cause for a warning."""
    own = describe([d_out] * 2, problem.layout, False, None, problem.backend)
    if own.in_place[0]:
        address, strides = session.operands(own, [d_out])[0], own.q_strides
    else:
        address = session.aligned_address_of(d_out)
        strides = contiguous_strides(d_out.shape, problem.layout)
    return address, strides.as_varlen() if problem.total_q else strides
