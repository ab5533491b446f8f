"""Attention, and how near to it a result must be. Tensors are BHSD; options are the product's."""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from tests.truth.errors import judge
from tests.truth.masks import (
    any_in_blocks,
    has_token_mask,
    in_map,
    in_reach,
    kept_keys,
    token_bias,
    token_classes,
)
from tests.truth.rounding import (
    TILES,
    int8_scores,
    is_fp8,
    p_by_integer_exp,
    p_to_fp8,
    real_values,
    to_fp8,
)

HOPPER_TANH = 2.0**-11  # Its relative error
HOPPER_FP8_SUM = 2.0**-9  # Its fp8 products are cut to about 13 bits before they are added.
# Its largest change of log(P): half a step of its bits, and its error at the powers of two.
INTEGER_EXP = math.log(2 ** (1 / 16) * 1.75 / 2**0.75)


def _capped(logits, softcap):
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def _softmax(logits, sinks=None):
    """P and the LSE."""
    whole = logits
    if sinks is not None:
        column = torch.as_tensor(sinks).to(logits).view(-1, 1, 1).expand(*logits.shape[:3], 1)
        whole = torch.cat([logits, column], 3)
    p = whole.softmax(-1)[..., : logits.shape[3]].masked_fill(logits.isneginf(), 0)
    return p, whole.logsumexp(-1)


@dataclass
class _Queries:
    """Some queries against all keys. Any past the first `sk` are block means."""

    queries: torch.Tensor
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    kept: torch.Tensor
    allowed: torch.Tensor
    sk: int
    options: dict
    bias: torch.Tensor | int = 0
    keys_with_one_scale: int = 8

    def __post_init__(self):
        self.group = self.q.shape[1] // self.k.shape[1]
        each = (x.repeat_interleave(self.group, 1) for x in (self.k, self.v, self.kept))
        self.k, self.v, self.kept = each
        self.scale = _scale(self.q, self.options)
        if has_token_mask(self.options):
            keys = self.k[:, :, : self.sk]
            bias = token_bias(self.queries, self.q.shape[1], keys, **self.options)
            bias = pad(bias, (0, self.k.shape[2] - self.sk))
            self.allowed, self.bias = self.allowed & (bias != -math.inf), self.bias + bias

    def logits(self, scores, dtype=torch.float64):
        logits = scores * self.scale
        if softcap := self.options.get("softcap"):
            logits = _capped(logits.to(dtype).to(scores.dtype), softcap)
        if function := self.options.get("score_mod"):
            b, h, _, j = (torch.arange(n, device=scores.device) for n in scores.shape)
            b, h, i = b[:, None, None, None], h[:, None, None], self.queries[:, None]
            indices = (b, h, i, j, h // self.group)[: function.__code__.co_argcount - 1]
            logits = function(logits, *indices).expand_as(scores)
        return (logits + self.bias).to(dtype).to(scores.dtype).masked_fill(~self.allowed, -math.inf)

    def plain(self, dtype, rounds_out=True):
        """The output, with each step's result rounded to `dtype`, and the LSE."""
        work = torch.promote_types(dtype, torch.float32)
        logits = self.logits(self.q.to(work) @ self.k.to(work).mT, dtype)
        p, lse = _softmax(logits, self.options.get("sinks"))
        out = p.to(dtype).to(work) @ self.v.to(work)
        return out.to(dtype if rounds_out else work).double(), lse

    def eight_bit(self, dtype):
        """The output for each kind of tile, and how far a logit may have moved."""
        scores = exact = self.q.double() @ self.k.double().mT
        if is_int8 := self.options.get("precision"):
            scores = int8_scores(
                self.q, self.k, self.kept, self.sk, self.group, self.keys_with_one_scale
            )
            moved = 2 * (scores - exact).abs().masked_fill(~self.kept[:, :, None], 0).max()
        else:
            moved = HOPPER_FP8_SUM * exact.abs().max() * exact.is_cuda
        p, v, outs = (
            _softmax(self.logits(scores), self.options.get("sinks"))[0],
            self.v.double(),
            [],
        )
        if is_int8 == "int8":
            outs = [(p.to(dtype).double() @ v).to(dtype).double(), self.plain(dtype)[0]]
        for tile, fp8 in () if outs else TILES:
            values = to_fp8(v, v[:, :, : self.sk].abs().amax(2, True), fp8) if is_int8 else v
            weights = p_to_fp8(p, tile, fp8)
            if self.has_integer_exp:
                weights = p_by_integer_exp(p, tile, fp8)
                weights = weights / (1 + (weights - p).sum(3, True))
            out = (weights @ values).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
            outs.append(out.to(dtype).double())
        return outs, float(moved) * abs(self.scale) + INTEGER_EXP * self.has_integer_exp

    @property
    def has_integer_exp(self):
        mask = self.options.get("attn_mask")
        has_bias = torch.is_tensor(mask) and mask.is_floating_point()
        only_scales = not (has_bias or self.options.get("softcap") or self.options.get("score_mod"))
        return self.options.get("precision") == "int8_fp8" and self.scale > 0 and only_scales

    def assert_near(self, out, lse, atol, is_8_bit, errors):
        exact, exact_lse = self.plain(torch.float64)
        others, moved = self.eight_bit(out.dtype) if is_8_bit else (self.plain(out.dtype)[:1], 0)
        judge(out[:, :, self.queries], others, exact, errors, factor=3 if is_8_bit else 2)
        if lse is not None:
            assert (lse.shape, lse.dtype) == (out.shape[:3], torch.float32)
            atol += moved + HOPPER_TANH * (self.options.get("softcap") or 0) * out.is_cuda
            lse = lse[:, :, self.queries].double()
            torch.testing.assert_close(lse, exact_lse, rtol=1e-5, atol=atol)


def _scale(q, options):
    return q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]


def _prepare(out, q, k, v, queries, options):
    """The queries to check, the real q, k and v with zeros for hidden keys, and the kept keys."""
    dtype = options.get("out_dtype") or (torch.bfloat16 if is_fp8(q) else q.dtype)
    assert (out.shape, out.dtype, out.device) == ((*q.shape[:3], v.shape[3]), dtype, q.device)
    queries = torch.as_tensor(range(q.shape[2]) if queries is None else queries, device=q.device)
    q, k, v = real_values(q, k, v, **options)
    kept = kept_keys(k, **options)
    return queries, q, *(x.masked_fill(~kept[..., None], 0) for x in (k, v)), kept


def over_blocks(queries, q, k, v, kept, blocks, options):
    allowed = in_reach(queries, k.shape[2], **options) & kept[:, :1, None]
    if blocks is not None:
        allowed = allowed & in_map(blocks, queries, k.shape[2])
    return _Queries(queries, q[:, :, queries], k, v, kept, allowed, k.shape[2], options)


def assert_attention(out, q, k, v, blocks=None, *, lse=None, queries=None, errors=None, **options):
    """`out` is at most twice as far from float64 as plain attention with the same rounding."""
    truth = over_blocks(*_prepare(out, q, k, v, queries, options), blocks, options)
    truth.assert_near(out, lse, 1e-4, is_fp8(q) or options.get("precision"), errors)


def in_order(x, order):
    assert (order.sort().values == torch.arange(x.shape[2], device=x.device)).all()
    return x.take_along_dim(order.long().reshape(order.shape + (1,) * (x.ndim - 3)), 2)


def _means(x, size, kept, dtype):
    """Rounded to `dtype`, which a gradient ignores."""
    blocks = zip(x.split(size, 2), kept.split(size, 2), strict=True)
    means = [block.double().sum(2) / flags.sum(2, True).clamp(min=1) for block, flags in blocks]
    means = torch.stack(means, 2)
    return (means + (means.to(dtype) - means).detach()).to(x.dtype)


def _log_weights(q, k, kept, options):
    """The bias of each mean key's logit for each Q block: the log of the keys that it counts as."""
    k, kept = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, kept))
    pooled = _means(q, 128, torch.ones_like(q[..., 0], dtype=torch.bool), q.dtype)
    logits, softcap = pooled.double() @ k.double().mT * _scale(q, options), options.get("softcap")
    log_weights = []
    for block, flags in zip(logits.split(64, 3), kept[:, :, None].split(64, 3), strict=True):
        size = flags.sum(3).clamp(min=1).double()
        log_sum = _capped(block, softcap).masked_fill(~flags, -math.inf).logsumexp(3)
        shortfall = log_sum - _capped(block.sum(3) / size, softcap) - size.log()
        bonus = (0.75 * shortfall).clamp(0, math.log(256))
        log_weights.append(size.log() + bonus * (not options.get("is_causal")))
    return torch.stack(log_weights, 3)


def over_block_means(queries, q, k, v, kept, selection, options, dtype):
    """Each skipped block is replaced by its block means. `queries` are positions in the order."""
    sk = k.shape[2]
    if order := selection.order:
        assert not options.get("is_causal")
        q, k, v, kept = in_order(q, order.q), *(in_order(x, order.k) for x in (k, v, kept))
    flags = kept.repeat_interleave(q.shape[1] // k.shape[1], 1)[:, :, None]
    reach, chosen = in_reach(queries, sk, **options), in_map(selection, queries, sk)
    as_mean = any_in_blocks(reach & flags & ~chosen, 64, 3)
    log_weights = _log_weights(q.detach().to(dtype), k.detach(), kept, options)[
        :, :, queries // 128
    ]
    if has_token_mask(options):
        is_seen, is_cut = (x[:, :, queries // 128] for x in token_classes(q, k, **options))
        as_mean = as_mean & is_seen
        assert not (as_mean & is_cut).any()
        of_keys = token_bias(queries, q.shape[1], k, **options)[..., ::64]
        log_weights = log_weights + of_keys.masked_fill(~as_mean, 0)
    assert not (as_mean & any_in_blocks(flags & ~reach, 64, 3)).any()

    bias = pad(log_weights, (sk, 0))
    k, v = (torch.cat([x, _means(x, 64, kept, dtype)], 2) for x in (k, v))
    kept = torch.cat([kept, any_in_blocks(kept, 64, 2)], 2)
    allowed = torch.cat([reach & flags & chosen, as_mean], 3)
    return _Queries(queries, q[:, :, queries], k, v, kept, allowed, sk, options, bias)


def assert_block_means(out, q, k, v, selection, *, lse=None, queries=None, errors=None, **options):
    """As `assert_attention`, where each skipped block is replaced by its block means."""
    queries, *qkv, kept = _prepare(out, q, k, v, queries, options)
    q, k, v = (x.to(out.dtype) for x in qkv)
    truth = over_block_means(queries, q, k, v, kept, selection, options, out.dtype)
    if order := selection.order:
        out, lse = (x if x is None else in_order(x, order.q) for x in (out, lse))
    # A mean may round the other way, and a GPU holds log-weights in float16.
    truth.assert_near(out, lse, 1e-2, options.get("precision"), errors)


def relative_l1(out, exact):
    return float((out.double() - exact.double()).abs().sum() / exact.double().abs().sum())
