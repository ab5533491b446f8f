"""`forward.attention` on a given map as a torch custom op, for torch.compile and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparge._attention import forward
from sparge._attention.args import AttentionArgs
from sparge._attention.backward.torch_ops import SameBlocks, register_backward
from sparge._attention.given import GivenMap
from sparge._attention.torch_args import ARGS_SCHEMA, as_tensor, flatten_args, read_args
from sparge._core.arrays import dtype_name
from sparge._core.dtypes import output_dtype
from sparge._core.shapes import to_bhsd
from sparge._core.torch_ops import Flat, define_op, names_in


def attention(
    operands: Sequence[Tensor], given: GivenMap, args: AttentionArgs, want_lse: bool, want_map: bool
) -> forward.Results:
    blocks = as_tensor(given.lut), as_tensor(given.counts), given.blkq, given.blkk
    out, lse = _attention(*operands, *blocks, **flatten_args(args, *operands[:2]))
    return out, lse if want_lse else None, ()


def define_attention_op(
    name: str,
    selector_schema: str,
    run: Callable[[Flat], Any],
    same_blocks: SameBlocks,
    fake_chosen: Callable[[Flat], Sequence[Tensor]] = lambda flat: (),
    chosen: int = 0,
) -> Any:
    """An op that returns the output, the LSE, and `chosen` tensors from its selector."""

    def fake(flat: Flat) -> tuple[Tensor, ...]:
        q = flat["q"]
        lse = q.new_empty(to_bhsd(q.shape, flat["layout"])[:3], dtype=torch.float32)
        dtype = getattr(torch, flat["out_dtype"] or output_dtype(dtype_name(q.dtype)))
        return q.new_empty((*q.shape[:3], flat["v"].shape[3]), dtype=dtype), lse, *fake_chosen(flat)

    schema = f"Tensor q, Tensor k, Tensor v, {selector_schema}, {ARGS_SCHEMA}"
    op = define_op(name, schema, 2 + chosen, run, fake)
    register_backward(op, name, schema, same_blocks)
    return op


def _given_map(flat: Flat) -> GivenMap:
    return GivenMap(flat["lut"], flat["counts"], flat["blkq"], flat["blkk"])


def _run(flat: Flat) -> tuple[Tensor, Tensor | None]:
    operands = flat["q"], flat["k"], flat["v"]
    return forward.attention(operands, _given_map(flat), read_args(flat), True, False)[:2]


_MAP = "Tensor? lut, Tensor? counts, int blkq, int blkk"
_SAME_MAP = SameBlocks(_MAP, lambda flat, _: [flat[x] for x in names_in(_MAP)], _given_map)
_attention = define_attention_op("attention", _MAP, _run, _SAME_MAP)
