"""Which keys a query sees. Tensors are BHSD."""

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
    visible = any_in_blocks(reach & kept[:, :, None], blkk, 3)
    return visible.repeat_interleave(q.shape[1] // k.shape[1], 1)
