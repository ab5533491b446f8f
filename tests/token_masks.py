"""Seeded token masks of every kind, as options of `attention`."""

import math

import torch


def block_causal(frame):
    return lambda b, h, q, k: k // frame <= q // frame


def documents(rng, device, batch, tokens, most=4):
    """`[batch, tokens]`: the document of each token."""
    starts = torch.zeros(batch, tokens, dtype=torch.int64)
    for row in starts:
        row[[rng.randrange(tokens) for _ in range(rng.randint(1, most - 1))]] = 1
    return starts.cumsum(1).to(device)


def patchwork(rng, shape):
    """bool. Of its squares of 128 tokens, some are hidden, some visible and some noise."""
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    squares = *shape[:2], *(-(-n // 128) for n in shape[2:])
    shares = torch.tensor([0, 0.5, 1, 1, 1])[torch.randint(5, squares, generator=generator)]
    shares = shares.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., : shape[2], : shape[3]]
    return torch.rand(shape, generator=generator) < shares


def _function(rng, device, batch, heads, sq, sk):
    width = torch.tensor([rng.randint(sk // 3, sk) for _ in range(heads)], device=device)
    first = torch.tensor([rng.randint(-sq, sk // 3) for _ in range(batch)], device=device)
    return {"mask_mod": lambda b, h, q, k: (k >= q + first[b]) & (k < q + width[h]) | (k < 3)}


def _ranges(rng, device, batch, heads, sq, sk):
    """Some are empty, and some reach beyond the keys."""
    of_query = documents(rng, "cpu", rng.choice([1, batch]), sq)
    bounds = [(rng.randint(-9, sk // 2), rng.randint(sk // 3, sk + 99)) for _ in range(5)]
    ranges = torch.tensor(bounds)[of_query].to(device)
    return {"key_ranges": ranges[0] if len(ranges) == 1 else ranges}


def _shape(rng, batch, heads, sq, sk):
    return rng.choice([1, batch]), rng.choice([1, heads]), sq, sk


def _boolean(rng, device, *sizes):
    return {"attn_mask": patchwork(rng, _shape(rng, *sizes)).to(device)}


def _additive(rng, device, *sizes):
    """Hidden keys, a bias on some of the others, and an offset for each query."""
    batch, heads, sq, sk = _shape(rng, *sizes)
    shape = batch, heads, rng.choice([1, sq, sq]), sk
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    offsets = torch.randint(-2, 3, (*shape[:3], 1), generator=generator)
    mask = offsets - 2 * torch.rand(shape, generator=generator) * ~patchwork(rng, shape)
    hidden = rng.choice([-math.inf, torch.finfo(torch.bfloat16).min, -10000])
    return {
        "attn_mask": mask.masked_fill(~patchwork(rng, shape), hidden).to(device, torch.bfloat16)
    }


KINDS = {
    "function": _function,
    "ranges": _ranges,
    "boolean": _boolean,
    "additive": _additive,
    "all": lambda *x: _function(*x) | _ranges(*x) | _boolean(*x),
}


def random_token_mask(kind, rng, device, batch, heads, sq, sk):
    return KINDS[kind](rng, device, batch, heads, sq, sk)
