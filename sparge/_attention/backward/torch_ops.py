"""The backward pass of an attention op, as a torch custom op of its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparge._attention.backward.results import Results
from sparge._attention.backward.run import attention_backward
from sparge._attention.blocks import Selector
from sparge._attention.torch_args import ARGS_SCHEMA, read_args
from sparge._core.arrays import dtype_name
from sparge._core.dtypes import FP8_DTYPES
from sparge._core.shapes import as_bhsd
from sparge._core.torch_ops import Flat, define_op, names_in, no_backward, pick, refuse_backward

_ARGS = names_in(ARGS_SCHEMA)
_RESULTS = "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse"


class SameBlocks(NamedTuple):
    """How the backward pass gets the blocks of the forward pass again."""

    schema: str  # Of what it keeps
    keep: Callable[[Flat, Sequence[Tensor]], Sequence[Any]]  # From the arguments and the choice
    selector: Callable[[Flat], Selector]  # From what it kept. It raises if there is no gradient.


def register_backward(op: Any, name: str, schema: str, blocks: SameBlocks) -> None:
    names, backward_op = names_in(schema), _define_backward_op(f"{name}_backward", blocks)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        flat = dict(zip(names, inputs, strict=True))
        values = *inputs[:3], *blocks.keep(flat, output[2:]), *map(flat.get, _ARGS), *output[:2]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[2:])
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in values])
        ctx.constants = [None if isinstance(x, Tensor) else x for x in values]
        ctx.shapes = [getattr(x, "shape", None) for x in inputs]

    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: Any) -> tuple[Any, ...]:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        *given, out, lse = [constant if x is None else x for x, constant in pairs]
        d_out = out.new_zeros(out.shape) if d_out is None else d_out
        others = [*zip(names, ctx.shapes, ctx.needs_input_grad, strict=True)][3:]

        def gradient(name: str, shape: Sequence[int]) -> Tensor:
            if name != "sinks_tensor":
                return _refuse(name, shape, d_out)
            flat = dict(zip(_ARGS, given[-len(_ARGS) :], strict=True))
            return _sinks_gradient(flat[name], flat["layout"], Results(out, lse, d_out, d_lse))

        rest = [gradient(x, shape) if is_needed else None for x, shape, is_needed in others]
        return *backward_op(*given, out, lse, d_out, d_lse), *rest

    op.register_autograd(backward, setup_context=save)


def _define_backward_op(name: str, blocks: SameBlocks) -> Any:
    def run(flat: Flat) -> Sequence[Tensor]:
        operands, args = [flat[x] for x in "qkv"], read_args(flat)
        if args.block_table is not None:
            raise RuntimeError(
                "sparge.attention has no backward pass for a paged cache. To train, pass k and v "
                "as a padded or a varlen batch."
            )
        if dtype_name(flat["k"].dtype) in FP8_DTYPES:
            raise RuntimeError(
                "sparge.attention has no backward pass for FP8 inputs. To train, pass them in 16 "
                'bits, with precision="int8_fp8" for a forward pass in 8.'
            )
        if args.pvthreshd is not None:
            raise RuntimeError(
                "sparge.attention has no backward pass for pvthreshd. To train, leave it out."
            )
        return tuple(attention_backward(operands, blocks.selector(flat), args, pick(Results, flat)))

    def fake(flat: Flat) -> Sequence[Tensor]:
        return tuple(flat[x].new_empty(flat[x].shape) for x in "qkv")

    parameters = f"Tensor q, Tensor k, Tensor v, {blocks.schema}, {ARGS_SCHEMA}, {_RESULTS}"
    op = define_op(name, parameters, 3, run, fake)
    refuse_backward(op, "The gradient of sparge.attention", "the math back end of torch's SDPA")
    return op


def _sinks_gradient(sinks: Tensor, layout: str, results: Results) -> Tensor:
    """d_sink = sum of exp(sink - lse) * (d_lse - dot(d_out, out)), over a head's queries."""
    out, lse, d_out, d_lse = results
    delta = as_bhsd(out.float() * d_out.float(), layout).sum(3)
    terms = (sinks.float().reshape(-1, 1) - lse).exp() * (
        -delta if d_lse is None else d_lse - delta
    )
    of_heads = terms.where(lse > -math.inf, 0).sum((0, 2))  # Less the queries of no sequence
    return of_heads.sum_to_size(sinks.shape).to(sinks.dtype)


def _refuse(parameter: str, shape: Sequence[int], d_out: Tensor) -> Tensor:
    kinds = {"table": "A table of score_mod", "mask_": "attn_mask"}
    what = kinds.get(parameter[:5], parameter.removesuffix("_tensor"))
    return no_backward(d_out, shape, f"{what} needs a gradient, for which sparge", "FlexAttention")
