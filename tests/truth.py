"""The right answers in float64, written from the formulas and sharing no code with the product."""

import math

import numpy as np
import torch

import sparge


def _allowed(q, k, blocks, is_causal, q_offset, queries):
    keys = torch.arange(k.shape[2], device=q.device)
    allowed = torch.ones(1, 1, len(queries), len(keys), dtype=torch.bool, device=q.device)
    if is_causal:
        offset = torch.as_tensor(q_offset, device=q.device).reshape(-1, 1, 1, 1)
        allowed = keys <= queries[:, None] + offset
    if blocks is not None:
        kept = torch.as_tensor(blocks.block_map, device=q.device).bool()
        allowed = allowed & kept[:, :, queries // blocks.blkq][..., keys // blocks.blkk]
    return allowed


def _attend(q, k, v, allowed, scale, dtype, bias=0):
    """Plain attention, with each step's result rounded to `dtype`."""
    work = torch.promote_types(dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1).to(work) for x in (k, v))
    logits = (q.to(work) @ k.mT * scale + bias).to(dtype).to(work).masked_fill(~allowed, -math.inf)
    weights = logits.softmax(-1).masked_fill(~allowed, 0).to(dtype).to(work)
    return (weights @ v).to(dtype).double(), logits.logsumexp(-1)


def assert_attention(out, q, k, v, blocks=None, *, lse=None, is_causal=False, q_offset=0,
                     scale=None, queries=None):  # fmt: skip
    """`out` is at most twice as far from float64 as plain attention in the same dtype. BHSD."""
    assert (out.shape, out.dtype, out.device) == ((*q.shape[:3], v.shape[3]), q.dtype, q.device)
    queries = torch.as_tensor(range(q.shape[2]) if queries is None else queries, device=q.device)
    allowed = _allowed(q, k, blocks, is_causal, q_offset, queries)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    exact_lse = _assert_near(out[:, :, queries], q[:, :, queries], k, v, allowed, scale)
    if lse is not None:
        assert (lse.shape, lse.dtype) == (q.shape[:3], torch.float32)
        torch.testing.assert_close(lse[:, :, queries].double(), exact_lse, rtol=1e-5, atol=1e-4)


def _assert_near(out, q, k, v, allowed, scale, bias=0):
    exact, exact_lse = _attend(q, k, v, allowed, scale, torch.float64, bias)
    plain, _ = _attend(q, k, v, allowed, scale, q.dtype, bias)
    ours, theirs = (out.double() - exact).abs(), (plain - exact).abs()
    assert ours.max() <= 2 * theirs.max()
    assert ours.mean() <= 2 * theirs.mean()
    return exact_lse


def _in_order(x, order):
    assert (order.sort().values == torch.arange(x.shape[2], device=x.device)).all()
    return x.take_along_dim(order.long().reshape(order.shape + (1,) * (x.ndim - 3)), 2)


def _means(x, size):
    return torch.stack([part.double().mean(2) for part in x.split(size, 2)], 2).to(x.dtype)


def _log_weights(q, k, scale, is_causal):
    """For how many keys each stand-in counts, for each Q block."""
    logits = _means(q, 128).double() @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).double().mT
    weights = []
    for block in (logits * scale).split(64, 3):
        plain = math.log(block.shape[3])
        shortfall = block.logsumexp(3) - block.mean(3) - plain
        weights.append(plain + (0.75 * shortfall).clamp(0, math.log(256)) * (not is_causal))
    return torch.stack(weights, 3)


def assert_stand_ins(out, q, k, v, selection, *, lse=None, is_causal=False, q_offset=0, scale=None,
                     queries=None):  # fmt: skip
    """As `assert_attention`, where the means of each skipped block stand in for it."""
    assert (out.shape, out.dtype, out.device) == ((*q.shape[:3], v.shape[3]), q.dtype, q.device)
    assert (selection.order is None) or not is_causal
    if order := selection.order:
        out, q, lse = (x if x is None else _in_order(x, order.q) for x in (out, q, lse))
        k, v = _in_order(k, order.k), _in_order(v, order.k)
    queries = torch.as_tensor(range(q.shape[2]) if queries is None else queries, device=q.device)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    kept = _allowed(q, k, selection, is_causal, q_offset, queries)
    skipped = _allowed(q, k, None, is_causal, q_offset, queries) & ~kept
    stands_in = torch.stack([part.any(3) for part in skipped.split(64, 3)], 3)
    assert torch.equal(stands_in, torch.stack([part.all(3) for part in skipped.split(64, 3)], 3))

    bias = _log_weights(q, k, scale, is_causal)[:, :, queries // 128]
    bias = torch.nn.functional.pad(bias, (k.shape[2], 0))
    k, v = (torch.cat([x, _means(x, 64)], 2) for x in (k, v))
    allowed = torch.cat([kept, stands_in], 3)
    exact_lse = _assert_near(out[:, :, queries], q[:, :, queries], k, v, allowed, scale, bias)
    if lse is not None:  # A mean may round the other way, and a GPU holds weights in float16.
        torch.testing.assert_close(lse[:, :, queries].double(), exact_lse, rtol=1e-5, atol=1e-2)


def relative_l1(out, exact):
    return float((out.double() - exact.double()).abs().sum() / exact.double().abs().sum())


def assert_same_map(ours, theirs):
    for name in ("block_map", "lut", "valid_block_num"):
        a, b = (torch.as_tensor(getattr(m, name)).cpu() for m in (ours, theirs))
        assert a.dtype == b.dtype
        assert torch.equal(a, b), name


def checked_blockmap(q, k, **options):
    """The map from where the data lives, seen to equal the host's."""
    ours = sparge.blockmap(q, k, **options)
    if sparge.problem.is_gpu(q.device):
        assert_same_map(ours, sparge.blockmap(q, k, backend="host", **options))
    return ours


def _pool(x, size):
    blocks = [x[i : i + size] for i in range(0, len(x), size)]
    similarity = []
    for block in blocks:
        norms = np.linalg.norm(block, axis=1, keepdims=True)
        unit = block / np.where(norms == 0, 1, norms)
        similarity.append((unit @ unit.T).mean())
    return np.array([block.mean(0) for block in blocks]), np.array(similarity)


def rule(q, k, *, simthreshd1=None, cdfthreshd=0.98, topk=None, blkq=128, blkk=64, is_causal=False,
         q_offset=0, attention_sink=False, smooth_k=False, scale=None):  # fmt: skip
    """The block map, and for each row how near it came to a tie."""
    q, k = q.double().cpu().numpy(), k.double().cpu().numpy()
    (batch, heads, sq, dim), sk = q.shape, k.shape[2]
    if simthreshd1 is None:
        simthreshd1 = -1 if topk else 0.6
    kept = np.zeros((batch, heads, -(-sq // blkq), -(-sk // blkk)), np.uint8)
    margin = np.full(kept.shape[:3], np.inf)
    for b, h in np.ndindex(batch, heads):
        keys = k[b, h // (heads // k.shape[1])]
        pooled_q, q_similarity = _pool(q[b, h], blkq)
        pooled_k, k_similarity = _pool(keys - smooth_k * keys.mean(0), blkk)
        offset = np.broadcast_to(q_offset, batch)[b] if is_causal else sk
        for i, row in enumerate(kept[b, h]):
            queries = range(i * blkq, min((i + 1) * blkq, sq))
            ends = {min(x + offset, sk - 1) // blkk for x in queries if x + offset >= 0}
            visible = range(max(ends, default=-1) + 1)
            score = pooled_k @ pooled_q[i] * (dim**-0.5 if scale is None else scale)
            similar = [j for j in visible if min(k_similarity[j], q_similarity[i]) > simthreshd1]
            ranked = sorted(similar, key=lambda j: -score[j])
            near = [*abs(k_similarity - simthreshd1), abs(q_similarity[i] - simthreshd1)]
            count = len(ranked)
            if topk:
                count = max(1, int(np.float32(topk) * np.float32(len(visible))))
            elif ranked and cdfthreshd < 1:
                p = np.exp(score[ranked] - score[ranked[0]])
                cdf = np.cumsum(p / p.sum())
                count = 1 + int((cdf < cdfthreshd).sum())
                near += list(abs(cdf - cdfthreshd))
            if count < len(ranked):
                near.append(score[ranked[count - 1]] - score[ranked[count]])
            row[list(visible)] = 1
            row[ranked[count:]] = 0
            row[list(ends)] |= is_causal
            row[0] |= attention_sink and len(visible) > 0
            margin[b, h, i] = min(near)
    return kept, margin


def assert_follows_rule(blocks, q, k, **options):
    kept, margin = rule(q, k, **options)
    clear = margin > 1e-5
    assert clear.mean() > 0.8
    np.testing.assert_array_equal(blocks.block_map.cpu().numpy()[clear], kept[clear])
