"""Defining torch custom ops, whose flat arguments are written and read by name.

An op takes no None inside a list and no union, so a `ScalarOrArray` crosses as two arguments: a
list of numbers, with None as NaN, and an optional tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl

from sparge._core.checks import ScalarOrArray
from sparge._core.derivatives import refuse_derivatives

Flat = dict[str, Any]  # An op's arguments
_LIBRARY = torch.library.Library("sparge", "FRAGMENT")


def define_op(
    name: str,
    parameters: str,
    results: int,
    run: Callable[[Flat], Any],
    fake: Callable[[Flat], Any],
    **options: Any,
) -> Any:
    """`parameters` are as in a schema. `fake` gives the `results` tensors empty, for tracing."""
    names = names_in(parameters)

    def by_name(function: Callable[[Flat], Any]) -> Callable[..., Any]:
        return lambda *values: function(dict(zip(names, values, strict=True)))

    returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    options = {"mutates_args": (), "schema": f"({parameters}) -> {returned}", **options}
    op = torch.library.custom_op(f"sparge::{name}", by_name(run), **options)
    op.register_fake(by_name(fake))
    op.register_vmap(partial(_call_for_each, op, results))
    _check_before_autograd(op)
    return op


def names_in(parameters: str) -> list[str]:
    return [parameter.split()[-1] for parameter in parameters.split(", ")]


def _check_before_autograd(op: Any) -> None:
    """In the op itself, which each nested transform reaches in turn, as does a recorded graph."""
    autograd = make_autograd_impl(op._opoverload, op)  # It follows a later `register_autograd`.

    def checked(keys: Any, *values: Any) -> Any:
        refuse_derivatives(values)
        return autograd(keys, *values)

    for key in ("AutogradCPU", "AutogradCUDA"):
        _LIBRARY.impl(op._opoverload, checked, key, with_keyset=True)


def _call_for_each(op: Any, results: int, info: Any, axes: Sequence[Any], *values: Any) -> Any:
    """The rule for vmap. An op with no results writes to its first argument."""
    if not results and axes[0] is None:
        raise ValueError("vmap maps an input, but not out. Map out too, or leave it out.")
    if not info.batch_size:
        raise ValueError("vmap maps an empty axis, but sparge needs at least one entry.")

    def call(index: int) -> Any:
        pairs = zip(values, axes, strict=True)
        return op(*[x.select(axis, index) if isinstance(axis, int) else x for x, axis in pairs])

    each = [call(index) for index in range(info.batch_size)]
    if results <= 1:
        return (torch.stack(each), 0) if results else (None, None)
    return tuple(map(torch.stack, zip(*each, strict=True))), (0,) * results


# Being an op, this raises when a backward pass runs, and not when torch.compile traces one.
@torch.library.custom_op("sparge::no_backward", mutates_args=())
def no_backward(grad: Tensor, shape: list[int], name: str, other: str) -> Tensor:
    raise RuntimeError(f"{name} has no backward pass. Detach its inputs, or train with {other}.")


no_backward.register_fake(lambda grad, shape, name, other: grad.new_empty(shape))


def refuse_backward(op: Any, name: str, other: str) -> None:
    """`name` is what users call, and `other` what they can train with."""

    def remember_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]

    def backward(ctx: Any, grad: Tensor, *other_grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.needs_input_grad, ctx.shapes, strict=True)
        return tuple(no_backward(grad, x, name, other) if needed else None for needed, x in inputs)

    op.register_autograd(backward, setup_context=remember_shapes)


def pick(kind: Any, flat: Flat) -> Any:
    """The named tuple of this kind, from the arguments that have its fields' names."""
    return kind(*[flat[name] for name in kind._fields])


def value_parameters(kind: str, *names: str) -> str:
    return ", ".join(f"{kind}[]? {name}, Tensor? {name}_tensor" for name in names)


def flatten_values(**named_values: ScalarOrArray) -> Flat:
    flat: Flat = {}
    for name, values in named_values.items():
        if values is None or isinstance(values, Tensor):
            flat[name], flat[f"{name}_tensor"] = None, values
        else:
            numbers = values if isinstance(values, tuple) else (values,)
            flat[name] = [math.nan if x is None else x for x in numbers]
            flat[f"{name}_tensor"] = None
    return flat


def read_flat_values(flat: Flat, name: str) -> ScalarOrArray:
    """A tuple, a tensor or None."""
    if flat[name] is None:
        return flat[f"{name}_tensor"]
    return tuple(None if isinstance(x, float) and math.isnan(x) else x for x in flat[name])
