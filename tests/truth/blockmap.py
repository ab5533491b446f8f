"""The block-map rule. Tensors are BHSD."""

import numpy as np
import torch

import sparge
from tests.truth.masks import has_token_mask, kept_keys, token_classes, visible_blocks
from tests.truth.rounding import real_values


def assert_same_map(ours, theirs):
    for name in ("block_map", "lut", "valid_block_num"):
        a, b = (torch.as_tensor(getattr(m, name)).cpu() for m in (ours, theirs))
        assert a.dtype == b.dtype
        assert torch.equal(a, b), name


def checked_blockmap(q, k, **options):
    """The map from where the data lives, seen to equal the host's."""
    ours = sparge.blockmap(q, k, **options)
    if sparge._runtime.operands.is_gpu(q.device):
        assert_same_map(ours, sparge.blockmap(q, k, backend="host", **options))
    return ours


def _pool(x, size, kept):
    means, similarity = [], []
    for block in (x[i : i + size][kept[i : i + size]] for i in range(0, len(x), size)):
        norms, count = np.linalg.norm(block, axis=1, keepdims=True), max(len(block), 1)
        unit = block / np.where(norms == 0, 1, norms)
        means.append(block.sum(0) / count)
        similarity.append((unit @ unit.T).sum() / count**2)
    return np.array(means), np.array(similarity)


def rule(q, k, *, simthreshd1=None, cdfthreshd=0.98, topk=None, blkq=128, blkk=64,
         attention_sink=False, smooth_k=False, as_spargeattn=False, scale=None, softcap=None,
         **options):  # fmt: skip
    """The block map, and for each Q block how near it came to a tie."""
    q, k = real_values(q, k, **options)
    seen, kept_tokens = visible_blocks(q, k, blkq, blkk, **options), kept_keys(k, **options)
    is_cut = np.zeros(seen.shape, bool)
    if has_token_mask(options):
        is_cut = token_classes(q, k, blkq, blkk, **options)[1].cpu().numpy()
    q, k, seen, kept_tokens = (x.cpu().numpy() for x in (q.double(), k.double(), seen, kept_tokens))
    batch, heads, sq, dim = q.shape
    offsets = np.broadcast_to(torch.as_tensor(options.get("q_offset", 0)).tolist(), batch)
    if simthreshd1 is None:
        simthreshd1 = -1 if topk else 0.6
    kept, margin = seen.astype(np.uint8), np.full(seen.shape[:3], np.inf)
    for b, h in np.ndindex(batch, heads):
        keys, flags = k[b, h // (heads // k.shape[1])], kept_tokens[b, 0]
        if not flags.any():
            continue
        first_key, last_key = np.flatnonzero(flags)[[0, -1]]
        pooled_q, q_similarity = _pool(q[b, h], blkq, np.ones(sq, bool))
        pooled_k, k_similarity = _pool(keys - smooth_k * keys[flags].mean(0), blkk, flags)
        if as_spargeattn:
            q_similarity[sq // blkq :] = k_similarity[len(keys) // blkk :] = -2
        for i, row in enumerate(kept[b, h]):
            visible = np.flatnonzero(seen[b, h, i])
            score = pooled_k @ pooled_q[i] * (dim**-0.5 if scale is None else scale)
            if softcap:
                score = softcap * np.tanh(np.clip(score / softcap, -4.9, 4.9))
            similar = [j for j in visible if min(k_similarity[j], q_similarity[i]) > simthreshd1]
            similar = [j for j in similar if not is_cut[b, h, i, j]]
            ranked = sorted(similar, key=lambda j: -score[j])
            near = [*abs(k_similarity - simthreshd1), abs(q_similarity[i] - simthreshd1)]
            count = len(ranked)
            if topk:
                of = len(row if as_spargeattn else visible)
                count = max(1, int(np.float32(topk) * np.float32(of)))
            elif ranked and cdfthreshd < 1:
                p = np.exp(score[ranked] - score[ranked[0]])
                cdf = np.cumsum(p / p.sum())
                count = 1 + int((cdf < cdfthreshd).sum())
                count = max(count - as_spargeattn, 1)
                near += list(abs(cdf - cdfthreshd))
            if count < len(ranked):
                near.append(score[ranked[count - 1]] - score[ranked[count]])
            row[ranked[count:]] = 0
            if options.get("is_causal"):
                row[np.clip(i * blkq + offsets[b], 0, last_key) // blkk :] = 1
            row[first_key // blkk] |= attention_sink
            row &= seen[b, h, i]
            margin[b, h, i] = min(near)
    return kept, margin


def assert_follows_rule(blocks, q, k, least_clear=0.8, **options):
    kept, margin = rule(q, k, **options)
    clear = margin > 1e-5 + 1e-4 * (options.get("softcap") or 0)  # The rule's tanh is a fraction.
    assert clear.mean() > least_clear
    np.testing.assert_array_equal(blocks.block_map.cpu().numpy()[clear], kept[clear])
