"""The backward pass when it runs at once. It takes the blocks as `forward.attention` does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import host_ref
from sparge._attention import forward, host
from sparge._attention.args import AttentionArgs
from sparge._attention.backward.plan import BackwardLayout, Saved, plan_backward
from sparge._attention.blocks import Selector, SparseBlocks
from sparge._attention.checks import describe_call
from sparge._attention.given import GivenMap, keeps_every_block, with_token_mask
from sparge._attention.inputs import send_inputs
from sparge._attention.problem import Problem, describe
from sparge._core.arrays import Array, from_numpy, to_numpy
from sparge._core.memory import require_host_memory
from sparge._core.shapes import Strides, as_bhsd, contiguous_strides
from sparge._runtime.session import Session, open_session


class Results(NamedTuple):
    """Those of the forward pass, and their gradients."""

    out: Array
    lse: Array
    d_out: Array
    d_lse: Array | None


def attention_backward(
    operands: Sequence[Array], selector: Selector, args: AttentionArgs, results: Results
) -> Sequence[Array]:
    """dQ, dK and dV. `selector` must give the blocks of the forward pass again."""
    is_rounded, args = args.precision is not None, args.without("precision")
    problem, selector = describe_call(operands, args), with_token_mask(selector, args)
    if keeps_every_block(selector):
        selector = GivenMap(packs_heads=False)
    if problem.backend == "host":
        require_host_memory(8 * sum(np.prod(x.shape) for x in operands), "The backward pass")
        blocks = selector.on_host(problem, host.read_inputs(problem, operands, args))
        return _on_host(blocks, args, results)
    if is_rounded:  # With the LSE of 8-bit logits, P would not sum to 1.
        out, lse, _ = forward.attention(operands, selector, args, True, False)
        results = results._replace(out=out, lse=lse)

    with open_session(problem.backend, problem.place) as session:
        return on_gpu(session, problem, operands, selector, args, results)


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


def _on_host(blocks: SparseBlocks, args: AttentionArgs, results: Results) -> Sequence[Array]:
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
