"""MLA from its formula, one query at a time."""

import math

import torch

from tests.truth.errors import judge


def _as(dtype, raw):
    return raw.contiguous().view(dtype).double()


def real_tokens(tokens):
    """Floats, or bytes in any format, in float64. Those of 584 bytes must be whole pages."""
    if tokens.element_size() > 1:
        return tokens.double()
    raw = tokens.view(torch.uint8)
    if raw.shape[-1] == 576:
        return _as(torch.float8_e4m3fn, raw)
    if raw.shape[-1] == 656:
        values, scales, rope = raw.split([512, 16, 128], -1)
        scales = _as(torch.float32, scales).repeat_interleave(128, -1)
    else:
        pages, size = raw.shape[:2]
        rows, exponents = raw.reshape(pages, size * 584).split([size * 576, size * 8], 1)
        values, rope = rows.reshape(pages, size, 1, 576).split([448, 128], -1)
        exponents = exponents.reshape(pages, size, 1, 8)[..., :7].double()
        scales = torch.where(exponents == 255, math.nan, torch.exp2(exponents - 127))
        scales = scales.repeat_interleave(64, -1)
    return torch.cat([_as(torch.float8_e4m3fn, values) * scales, _as(torch.bfloat16, rope)], -1)


def in_slots(cache, slots):
    slots = torch.as_tensor(slots, dtype=torch.long, device=cache.device)
    page, index = slots // cache.shape[1], slots % cache.shape[1]
    pages = cache.view(torch.uint8) if cache.element_size() == 1 else cache
    if cache.shape[-1] != 584:
        return real_tokens(pages[page, index, 0])
    used, page = page.unique(return_inverse=True)
    return real_tokens(pages[used])[page, index, 0]


def assert_mla(
    out, lse, q, cache, slots, scale, sinks=None, max_logits=None, errors=None, extra=None
):
    """`slots[b][i]` lists what query i of sequence b sees. The LSE is `[batch, heads, sq]`.

    `extra` is another such cache and its slots. `out` is at most twice as far from float64 as plain
    attention in q's dtype.
    """
    batch, sq, heads, _ = q.shape
    assert (out.shape, out.dtype, out.device) == ((batch, sq, heads, 512), q.dtype, q.device)
    assert (lse.shape, lse.dtype) == ((batch, heads, sq), torch.float32)
    sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks
    exact, plain = torch.zeros(2, *out.shape, dtype=torch.float64, device=q.device)
    exact_lse, row_max = (torch.full_like(lse, x).double() for x in (math.inf, -math.inf))
    for b in range(batch):
        for i in range(sq):
            caches = [(cache, slots), *[extra] * bool(extra)]
            keys = torch.cat([in_slots(x, seen[b][i]) for x, seen in caches])
            if not len(keys):
                continue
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
