"""A differentiable all-to-all between two axes of a tensor, with shards of any sizes."""

import math
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(
    x: Tensor, scatter: int, out_sizes: list[int], gather: int, in_sizes: list[int], group: Any
) -> Tensor:
    """Scatters one axis by `out_sizes`, and gathers another, whose shards have `in_sizes`."""
    if len(out_sizes) == 1:
        return x
    is_trained = x.requires_grad and torch.is_grad_enabled()
    exchange = _AllToAll.apply if is_trained else _exchange
    return exchange(x, scatter, out_sizes, gather, in_sizes, group)


class _AllToAll(torch.autograd.Function):
    """The gradient goes back the same way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *route: Any) -> Tensor:
        ctx.route = route
        return _exchange(x, *route)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scatter, out_sizes, gather, in_sizes, group = ctx.route
        return all_to_all(gradient, gather, in_sizes, scatter, out_sizes, group), *[None] * 5


def _exchange(
    x: Tensor, scatter: int, out_sizes: list[int], gather: int, in_sizes: list[int], group: Any
) -> Tensor:
    own = list(x.shape)
    own[scatter] = out_sizes[dist.get_rank(group)]
    shapes = [[*own[:gather], size, *own[gather + 1 :]] for size in in_sizes]
    shards = x.split(out_sizes, scatter)
    sent, received = [shard.numel() for shard in shards], [math.prod(shape) for shape in shapes]
    source, target = x.new_empty(sum(sent)), x.new_empty(sum(received))
    for shard, (start, stop) in zip(shards, pairwise([0, *accumulate(sent)]), strict=True):
        source[start:stop].view(shard.shape).copy_(shard)
    dist.all_to_all_single(target, source, received, sent, group)
    return torch.cat([*map(Tensor.view, target.split(received), shapes)], gather)
