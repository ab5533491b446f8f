"""Which keys a query sees. Tensors are BHSD."""

import math

import torch


def _each_sequence(values, device):
    return torch.as_tensor(values, device=device).long().reshape(-1, 1, 1, 1)


def kept_keys(k, kv_lens=None, key_padding_mask=None, **_):
    """`[B, Hk, Sk]`"""
    kept = torch.ones(k.shape[:3], dtype=torch.bool, device=k.device)
    if kv_lens is not None:
        kept &= torch.arange(k.shape[2], device=k.device) < _each_sequence(kv_lens, k.device)[:, 0]
    if key_padding_mask is not None:
        kept &= key_padding_mask[:, None] != 0
    return kept


def in_reach(queries, sk, is_causal=False, q_offset=0, window_size=None, **_):
    """`[B or 1, 1, queries, Sk]`, by position alone."""
    left, right = (None if x == -1 else x for x in window_size or (None, None))
    keys = torch.arange(sk, device=queries.device)
    own = queries[:, None] + _each_sequence(q_offset, queries.device)
    reach = torch.ones(len(own), 1, len(queries), sk, dtype=torch.bool, device=queries.device)
    if is_causal:
        reach &= keys <= own
    if right is not None:
        reach &= keys <= own + right
    if left is not None:
        reach &= keys >= own - left
    return reach


def token_bias(queries, heads, k, mask_mod=None, attn_mask=None, key_ranges=None, **_):
    """float64 `[B, Hq, queries, Sk]`: what the token masks add to a logit. -inf hides a key."""
    batch, _, sk = k.shape[:3]
    bias = torch.zeros(batch, heads, len(queries), sk, dtype=torch.float64, device=queries.device)
    b, h, _, keys = (torch.arange(n, device=queries.device) for n in bias.shape)
    seen = torch.ones_like(bias, dtype=torch.bool)
    if mask_mod is not None:
        seen &= mask_mod(b[:, None, None, None], h[:, None, None], queries[:, None], keys)
    if key_ranges is not None:
        first, end = key_ranges[..., None, queries, :].split(1, -1)
        seen &= (first <= keys) & (keys < end)
    if attn_mask is not None:
        rows = torch.atleast_2d(attn_mask)
        rows = rows if rows.shape[-2] == 1 else rows[..., queries, :]
        seen &= rows if rows.dtype == torch.bool else ~(rows <= -9984)
        bias += 0 if rows.dtype == torch.bool else rows
    return bias.masked_fill(~seen, -math.inf)


def token_classes(q, k, blkq=128, blkk=64, **masks):
    """`[B, Hq, nq, nk]` twice: the blocks that are not empty, and those that are not full.

    Token masks are classed for 128 queries. In a full block, each query has its highest bias.
    """
    queries = torch.arange(q.shape[2], device=q.device)
    bias = token_bias(queries, q.shape[1], k, **masks)
    highest = token_bias(queries, q.shape[1], k, attn_mask=masks.get("attn_mask")).amax(3, True)

    def in_blocks(flags):
        return any_in_blocks(any_in_blocks(flags, 64, 3), 128, 2)[:, :, queries[::blkq] // 128]

    apart = {"key_ranges": masks.get("key_ranges")}, masks | {"key_ranges": None}
    by_ranges, by_rest = (
        in_blocks(token_bias(queries, q.shape[1], k, **x) != -math.inf) for x in apart
    )
    classes = by_ranges & by_rest, in_blocks((bias != highest) | (bias == -math.inf))
    return [any_in_blocks(x, blkk // 64, 3) for x in classes]


def has_token_mask(options):
    return any(options.get(x) is not None for x in ("mask_mod", "attn_mask", "key_ranges"))


def in_map(blocks, queries, sk):
    """`[B or 1, Hq or 1, queries, Sk]`"""
    kept = torch.as_tensor(blocks.block_map, device=queries.device).bool()
    keys = torch.arange(sk, device=queries.device)
    return kept[:, :, queries // blocks.blkq][..., keys // blocks.blkk]


def any_in_blocks(x, size, axis):
    return torch.stack([block.any(axis) for block in x.split(size, axis)], axis)


def visible_blocks(q, k, blkq=128, blkk=64, order=None, **masks):
    """`[B, Hq, nq, nk]`: where a query of the one block sees a key of the other."""
    kept = kept_keys(k, **masks)
    if order:
        kept = kept.take_along_dim(order.k.long(), 2)
    q_blocks = torch.arange(q.shape[2], device=q.device).split(blkq)
    reach = torch.stack([in_reach(x, k.shape[2], **masks).any(2) for x in q_blocks], 2)
    pairs = (reach & kept[:, :, None]).repeat_interleave(q.shape[1] // k.shape[1], 1)
    if not has_token_mask(masks):
        return any_in_blocks(pairs, blkk, 3)
    is_seen = token_classes(q, k, blkq, **masks)[0]
    in_extent = (is_seen.cumsum(3) > 0) & (is_seen.flip(3).cumsum(3).flip(3) > 0)
    pairs = pairs & in_extent.repeat_interleave(64, 3)[..., : k.shape[2]]
    return any_in_blocks(pairs, blkk, 3) & any_in_blocks(is_seen, blkk // 64, 3)
