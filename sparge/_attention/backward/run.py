"""The backward pass when it runs at once. It takes the blocks as `forward.attention` does."""

from collections.abc import Sequence

import numpy as np

from sparge._attention import forward, host
from sparge._attention.args import AttentionArgs
from sparge._attention.backward.first_use import check_first_use
from sparge._attention.backward.gpu import on_gpu
from sparge._attention.backward.host import on_host
from sparge._attention.backward.results import Results
from sparge._attention.blocks import Selector
from sparge._attention.checks import describe_call
from sparge._attention.given import GivenMap, keeps_every_block, with_token_mask
from sparge._core.arrays import Array
from sparge._core.memory import require_host_memory
from sparge._runtime.arch import MEASURED
from sparge._runtime.session import open_session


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
        return on_host(blocks, args, results)
    if is_rounded:  # With the LSE of 8-bit logits, P would not sum to 1.
        out, lse, _ = forward.attention(operands, selector, args, True, False)
        results = results._replace(out=out, lse=lse)
    if args.sinks is not None:  # The kernels need no more of them than the LSE holds.
        problem = describe_call(operands, args := args.without("sinks"))

    with open_session(problem.backend, problem.place) as session:
        if session.device.arch.state != MEASURED:
            check_first_use(session.device, selector.plan(session.device, problem, False).layout)
        return on_gpu(session, problem, operands, selector, args, results)
