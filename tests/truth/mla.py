"""MLA from its formula, one query at a time."""

import math

import torch

from tests.truth.errors import judge


def real_tokens(tokens):
    """`[..., 656]` bytes, or `[..., 576]` floats, in float64."""
    if tokens.shape[-1] == 576:
        return tokens.double()
    raw = tokens.view(torch.uint8)
    values, scales, rope = (
        field.contiguous().view(dtype).double()
        for field, dtype in zip(
            raw.split([512, 16, 128], -1),
            (torch.float8_e4m3fn, torch.float32, torch.bfloat16),
            strict=True,
        )
    )
    return torch.cat([values * scales.repeat_interleave(128, -1), rope], -1)


def assert_mla(out, lse, q, cache, slots, scale, sinks=None, max_logits=None, errors=None):
    """`slots[b][i]` lists what query i of sequence b sees. The LSE is `[batch, heads, sq]`.

    `out` is at most twice as far from float64 as plain attention in q's dtype.
    """
    batch, sq, heads, _ = q.shape
    assert (out.shape, out.dtype, out.device) == ((batch, sq, heads, 512), q.dtype, q.device)
    assert (lse.shape, lse.dtype) == ((batch, heads, sq), torch.float32)
    sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks
    exact, plain = torch.zeros(2, *out.shape, dtype=torch.float64, device=q.device)
    exact_lse, row_max = (torch.full_like(lse, x).double() for x in (math.inf, -math.inf))
    for b in range(batch):
        for i in (i for i in range(sq) if len(slots[b][i])):
            seen = torch.as_tensor(slots[b][i], device=q.device)
            pages = cache.view(torch.uint8) if cache.element_size() == 1 else cache
            keys = real_tokens(pages[seen // cache.shape[1], seen % cache.shape[1], 0])
            for result, dtype in ((exact, torch.float64), (plain, q.dtype)):
                rounded = keys.to(dtype).double()
                logits = (q[b, i].double() @ rounded.T * scale).to(dtype).double()
                share = torch.sigmoid(logits.logsumexp(1) - sinks.double())[:, None]
                p = (logits.softmax(1) * share).to(dtype).double()
                result[b, i] = (p @ rounded[:, :512]).to(dtype)
            logits = q[b, i].double() @ keys.to(q.dtype).double().T * scale
            exact_lse[b, :, i], row_max[b, :, i] = logits.logsumexp(1), logits.amax(1)

    judge(out, [plain], exact, errors)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-4)
    if max_logits is not None:
        torch.testing.assert_close(max_logits.double(), row_max, rtol=1e-5, atol=1e-4)
