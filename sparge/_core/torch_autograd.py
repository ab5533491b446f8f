"""A backward pass for our custom ops that says that there is none."""

from typing import Any

import torch
from torch import Tensor


# Being an op, this raises when a backward pass runs, and not when torch.compile traces one.
@torch.library.custom_op("sparge::no_backward", mutates_args=())
def _no_backward(grad: Tensor, shape: list[int], name: str, other: str) -> Tensor:
    raise RuntimeError(f"{name} has no backward pass. Detach its inputs, or train with {other}.")


_no_backward.register_fake(lambda grad, shape, name, other: grad.new_empty(shape))


def refuse_backward(op: Any, name: str, other: str) -> None:
    """`name` is what users call, and `other` what they can train with."""

    def remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, grad: Tensor, *other_grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.needs_input_grad, ctx.shapes, strict=True)
        return tuple(_no_backward(grad, x, name, other) if needed else None for needed, x in inputs)

    op.register_autograd(backward, setup_context=remember_shapes)
