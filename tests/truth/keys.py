"""Attention over single keys. The draw is repeated in whole numbers, from a selection's scores."""

import math

import torch
from torch.nn.functional import pad

from tests.truth.attention import _prepare, _Queries, in_order
from tests.truth.errors import judge
from tests.truth.masks import any_in_blocks, has_token_mask, in_reach, token_classes

ONE = 2**24  # Chances are multiples of 1 / ONE.


def _power(steps):
    """2 ** (steps / 4), linear between powers of two."""
    powers = [math.ldexp(1 + i % 4 / 4, i // 4) for i in range(-255, 4)]
    return torch.tensor(powers, dtype=torch.float64, device=steps.device)[steps + 255]


def _sampled_keys(reach, kept, first_query, selection, options):
    """`[B, H, Sk]`: those that one Q block, with this `reach`, leaves to chance."""
    sk, is_causal = kept.shape[2], options.get("is_causal")
    keys = torch.arange(sk, device=kept.device)
    first = (~reach[:, :, -1]).cumprod(2).sum(2, True)
    sampled = kept & (keys // 64 * 64 >= first)
    if is_causal or (options.get("window_size") or (-1, -1))[1] not in (None, -1):
        right = 0 if is_causal else options["window_size"][1]
        offsets = torch.as_tensor(options.get("q_offset", 0), device=kept.device).reshape(-1, 1, 1)
        diagonal = first_query + (offsets + right).clamp(max=sk)
        last_kept = (kept * keys).amax(2, True)
        sampled &= keys // 64 < diagonal.minimum(last_kept) // 64
        if is_causal:
            sampled &= (kept.cumsum(2) > 1) & (keys < diagonal - 32)
    for start, stop, *only in selection._dense_ranges:
        sampled[:, :, start:stop] &= only == ["queries"]
    return sampled


def _drawn(chances, m_block):
    runs = pad(chances, (0, -chances.shape[2] % 16), value=ONE).unflatten(2, (-1, 16))
    x = m_block * 0x9E3779B1 + torch.arange(runs.shape[2], device=runs.device) * 0x85EBCA77
    x %= 2**32
    start = ((x ^ x >> 16) * 0x2C1B3C6D % 2**32 >> 9)[:, None] * 2
    after = start + runs.cumsum(3)
    return (after // ONE > (after - runs) // ONE).flatten(2)[..., : chances.shape[2]]


def _q_block(selection, m_block, sq, kept, classes, options):
    """`[B, Hq, Sk]` each: the visible keys, their weights, and their terms of the residual."""
    (_, heads, sk), device = kept.shape, kept.device
    scores, of_values, draws = (selection._chances[x] for x in ("scores", "value_scores", "draws"))
    of_values = of_values[..., :sk].long().repeat_interleave(heads // of_values.shape[1], 1)
    factor, residual_scale = draws[:, :, m_block].double().split(1, 2)
    queries = torch.arange(128 * m_block, min(128 * m_block + 128, sq), device=device)
    reach = in_reach(queries, sk, **options)
    sampled = _sampled_keys(reach, kept, 128 * m_block, selection, options)
    is_seen, is_cut = (x[:, :, m_block].repeat_interleave(64, 2)[..., :sk] for x in classes)
    sampled = sampled & ~is_cut
    priorities = _power((scores[:, :, m_block, :sk].long() + of_values).clamp(max=255) - 252)
    chances = ONE - (ONE * (1 - priorities * factor)).clamp(min=0).round().long()
    chances = chances.masked_fill(~sampled, ONE)
    drawn, chances = _drawn(chances, m_block), chances.double() / ONE
    shrinkage = 0.75 if options.get("is_causal") else 1
    weights = torch.where(drawn, 1 + shrinkage * (1 / chances - 1), 0)
    terms = chances * (1 - weights) * _power(-of_values) * residual_scale
    visible = kept & reach.any(2) & is_seen
    return visible, weights * visible, terms.nan_to_num(0)


def _share_of_keys(lse, sinks):
    """What the sinks leave of each query's softmax."""
    if sinks is None:
        return 1
    return 1 - (torch.as_tensor(sinks).to(lse).view(-1, 1) - lse).exp().nan_to_num(0)[..., None]


def assert_key_lists(out, q, k, v, selection, *, lse=None, queries=None, errors=None, **options):
    """As `assert_attention`. It checks the selection's map too, and its density."""
    checks_all = queries is None
    queries, q, k, v, kept = _prepare(out, q, k, v, queries, options)
    (sq, sk), group = (q.shape[2], k.shape[2]), q.shape[1] // k.shape[1]
    if order := selection.order:
        assert (order.k == torch.arange(sk, device=k.device)).all()
        out, q, lse = (x if x is None else in_order(x, order.q) for x in (out, q, lse))
    blocks, of_query = (queries // 128).unique(return_inverse=True)
    flags = kept.repeat_interleave(group, 1)
    everywhere = torch.ones_like(selection.block_map, dtype=torch.bool)
    classes = (
        token_classes(q, k, **options) if has_token_mask(options) else (everywhere, ~everywhere)
    )
    each = [_q_block(selection, int(i), sq, flags, classes, options) for i in blocks]
    visible, weights, terms = (torch.stack(x, 2) for x in zip(*each, strict=True))
    assert torch.equal(selection.block_map[:, :, blocks] != 0, any_in_blocks(weights > 0, 64, 3))
    if checks_all:
        assert selection.density == int((weights > 0).sum()) / max(int(visible.sum()), 1)

    weights = weights[:, :, of_query]
    allowed = in_reach(queries, sk, **options) & (weights > 0)
    truth = _Queries(queries, q[:, :, queries], k, v, kept, allowed, sk, options, weights.log(), 1)

    def corrected(plain, dtype):
        """A GPU rounds the residual's terms, before they are scaled, as it does P."""
        scale = selection._chances["draws"][:, :, blocks, 1:].double().clamp(min=2.0**-126)
        rounded = (terms / scale).to(dtype).double() * scale
        residual = rounded @ truth.v.double().nan_to_num(0, 0, 0)
        x = plain * (1 - rounded.sum(3, True))[:, :, of_query] + of_keys * residual[:, :, of_query]
        return torch.where(x.to(out.dtype).abs() < math.inf, x.to(dtype), plain)

    (exact, exact_lse), is_8_bit = truth.plain(torch.float64), options.get("precision")
    of_keys = _share_of_keys(exact_lse, options.get("sinks"))
    others, moved = truth.eight_bit(out.dtype) if is_8_bit else (truth.plain(out.dtype)[:1], 0)
    models = [corrected(x, out.dtype) for x in others]
    judge(out[:, :, queries], models, corrected(exact, torch.float64), errors, 3 if is_8_bit else 2)
    if lse is not None:  # A GPU holds log weights in float16.
        lse = lse[:, :, queries].double()
        torch.testing.assert_close(lse, exact_lse, rtol=1e-5, atol=1e-2 + moved)
