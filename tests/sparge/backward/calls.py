"""A forward and a backward pass in one call."""

import torch

from tests.truth.gradients import noise_like


def gradients_of(attend, qkv, d_out=None, **options):
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = attend(*leaves, **options)
    return torch.autograd.grad(out, leaves, noise_like(out) if d_out is None else d_out.to(out))
