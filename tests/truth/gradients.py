"""The gradients of attention, by autograd on the formulas. Tensors are BHSD."""

import torch

import sparge
from tests.truth.attention import in_order, over_block_means, over_blocks
from tests.truth.errors import Errors, judge
from tests.truth.masks import kept_keys

MOST_DRAWS = 8


def noise_like(x, seed=1):
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).to(x)


def plain_gradients(qkv, used, d_out, d_lse, dtype, options):
    """With each step's result rounded to `dtype`.

    As in torch's fused SDPA, delta = dot(dO, O) comes from the rounded output.
    """
    q, k, v = leaves = [x.detach().to(dtype).requires_grad_() for x in qkv]
    kept, queries = kept_keys(k, **options), torch.arange(q.shape[2], device=q.device)
    given = queries, q, *(x.masked_fill(~kept[..., None], 0) for x in (k, v)), kept, used, options
    is_selection = isinstance(used, sparge.Selection)
    truth = over_block_means(*given, qkv[0].dtype) if is_selection else over_blocks(*given)
    gradients = [d_out.double(), torch.zeros_like(q[..., 0]) if d_lse is None else d_lse]
    if is_selection and used.order:
        gradients = [in_order(x, used.order.q) for x in gradients]
    out, lse = truth.plain(dtype, rounds_out=False)
    rounding = out.to(dtype).double() - out
    gradients[1] = gradients[1] - (gradients[0] * rounding).sum(3).detach()
    gradients[1] = gradients[1].to(lse.dtype).masked_fill(lse.isneginf(), 0)
    return torch.autograd.grad((out, lse), leaves, gradients)


def assert_gradients(gradients, qkv, used, d_out, d_lse=None, *, errors=(None,) * 3, **options):
    """Each is at most twice as far from float64 as that of plain attention in the same dtype."""
    kinds = torch.float64, qkv[0].dtype
    exact, plain = (plain_gradients(qkv, used, d_out, d_lse, x, options) for x in kinds)
    for ours, x, model, truth, gathered in zip(gradients, qkv, plain, exact, errors, strict=True):
        assert (ours.shape, ours.dtype, ours.device) == (x.shape, x.dtype, x.device)
        judge(ours, [model], truth, gathered)


def judged_over_draws(draw):
    """The result of `draw(0, errors)`, which adds to the errors of dQ, dK and dV.

    A few rows' rounding decides the largest error, so chance alone can double it. Then more draws
    of dO follow, and all are judged together.
    """
    errors = [Errors() for _ in "qkv"]
    first = draw(0, errors)
    for seed in range(1, MOST_DRAWS):
        if not all(x.are_small for x in errors):
            draw(seed, errors)
    assert all(x.are_small for x in errors), [*map(str, errors)]
    return first


def checked_gradients(q, k, v, blocks=None, *, layout="BHSD", backend="auto", **options):
    """dQ, dK and dV, for noise in the gradients of the output and the LSE."""
    qkv = [x.detach().requires_grad_() for x in (q, k, v)]
    given = [x if layout == "BHSD" else x.transpose(1, 2).contiguous() for x in qkv]
    more = {"layout": layout, "backend": backend, "return_lse": True, "return_stats": True}
    out, lse, stats = sparge.attention(*given, blocks, **more, **options)
    out = out if layout == "BHSD" else out.transpose(1, 2)

    def draw(seed, errors):
        d_out, d_lse = noise_like(out, 2 * seed + 1), noise_like(lse, 2 * seed + 2)
        found = torch.autograd.grad((out, lse), qkv, (d_out, d_lse), retain_graph=True)
        assert_gradients(found, qkv, stats.blocks, d_out, d_lse, errors=errors, **options)
        return found

    gradients = judged_over_draws(draw)
    return gradients
