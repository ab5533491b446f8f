"""Varlen batches, and each of their sequences alone."""

from dataclasses import replace
from itertools import accumulate, pairwise

import torch

import sparge
from tests.inputs import make_qkv, sized


def varlen_qkv(device, q_lens=None, k_lens=None, **shape):
    """q, k and v in BHSD, with NaN in the tokens of no sequence, and the options for them."""
    q_lens = q_lens or sized(device, [257, 0, 1, 70, 600], [130, 0, 1, 9])
    k_lens = k_lens or sized(device, [700, 9, 300, 0, 257], [257, 9, 140, 0])
    starts = [[*accumulate(lengths, initial=3)] for lengths in (q_lens, k_lens)]
    shape = dict(zip(("heads", "kv_heads"), sized(device, (4, 2), (1, 1)), strict=True)) | shape
    qkv = make_qkv(device, *(x[-1] + 5 for x in starts), **shape)
    for x in qkv:
        x[:, :, :3] = x[:, :, -5:] = torch.nan
    return qkv, dict(zip(("cu_seqlens_q", "cu_seqlens_k"), starts, strict=True))


def sequences(qkv, varlen):
    """The number, the queries and the tensors of each sequence that has queries and keys."""
    bounds = (pairwise(varlen[f"cu_seqlens_{side}"]) for side in "qk")
    for b, (queries, keys) in enumerate(zip(*bounds, strict=True)):
        if queries[0] < queries[1] and keys[0] < keys[1]:
            queries, keys = slice(*queries), slice(*keys)
            yield b, queries, (qkv[0][:, :, queries], qkv[1][:, :, keys], qkv[2][:, :, keys])


def blocks_of(blocks, b, q, k, padded_with_zeros=True):
    """One sequence's slice of a map or a selection in the shape of a padded batch."""

    def order_of(order, x):
        assert (order[b] == torch.arange(order.shape[2], device=x.device))[:, x.shape[2] :].all()
        return order[b : b + 1, :, : x.shape[2]]

    if blocks is None:
        return None
    whole = blocks.block_map[b : b + 1]
    own = whole[:, :, : -(-q.shape[2] // blocks.blkq), : -(-k.shape[2] // blocks.blkk)]
    assert own.sum() == whole.sum() or not padded_with_zeros
    if isinstance(blocks, sparge.BlockMap):
        return sparge.BlockMap.from_mask(own, blkq=blocks.blkq, blkk=blocks.blkk)
    order = blocks.order and sparge.TokenOrder(*map(order_of, vars(blocks.order).values(), (q, k)))
    if not isinstance(blocks, sparge.KeySelection):
        return sparge.Selection(own, order)
    chances = {name: x[b : b + 1] for name, x in blocks._chances.items()}
    counts = blocks._counts[b : b + 1]
    return replace(blocks, block_map=own, order=order, _counts=counts, _chances=chances)


def options_of(b, options):
    return options | {"q_offset": options["q_offset"][b]} if "q_offset" in options else options
