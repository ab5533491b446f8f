"""Paged caches, and a check of a call on one against each of its sequences alone."""

from itertools import accumulate

import torch

import sparge
from tests.inputs import make_qkv, sized
from tests.truth import assert_result
from tests.varlen import blocks_of

POOLS = "vLLM", "FlashAttention", "apart"


def as_pages(k, v, lengths, page_size, kind="vLLM", seed=0):
    """The pools of a padded BHSD batch, in BHSD, and the block table.

    The pages are shuffled. All else in the pools is NaN, and all else in the table is out of range.
    """
    (batch, heads, sk, dim), v_dim = k.shape, v.shape[3]
    entries = -(-sk // page_size)
    pages = batch * entries + 2
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(seed))
    table = order[:-2].view(batch, entries)

    def nans(*shape):
        return torch.full(shape, torch.nan, device=k.device).to(k.dtype)

    if kind == "vLLM":
        pools = nans(pages, heads, page_size, dim + v_dim).split([dim, v_dim], 3)
    elif kind == "FlashAttention":
        pools = [nans(pages, page_size, heads, width).transpose(1, 2) for width in (dim, v_dim)]
    else:
        k_pool = nans(heads, pages, page_size + 1, dim + 16)[:, :, 1:, 16:].transpose(0, 1)
        pools = k_pool, nans(page_size, pages, heads, v_dim).permute(1, 2, 0, 3)
    sequence, key = (torch.arange(sk) < torch.tensor(lengths)[:, None]).nonzero().T
    for pool, x in zip(pools, (k, v), strict=True):
        rows = x.view(torch.uint8)[sequence, :, key]  # torch cannot index FP8 everywhere.
        pool.view(torch.uint8)[table[sequence, key // page_size], :, key % page_size] = rows
    is_used = torch.arange(entries) * page_size < torch.tensor(lengths)[:, None]
    unused = torch.tensor([-1, pages]).repeat(entries)[:entries]
    return *pools, table.where(is_used, unused).to(k.device, torch.int32)


def mixed_batch(device, q_lens=None, k_lens=None, **shape):
    """A prefill, a chunk and decoding rows. q is varlen in BHSD, and k and v are a padded batch."""
    q_lens = q_lens or sized(device, [300, 1, 0, 140, 1, 1], [130, 1, 0, 9, 1])
    k_lens = k_lens or sized(device, [300, 1500, 9, 900, 1, 0], [130, 270, 9, 200, 0])
    starts = [*accumulate(q_lens, initial=3)]
    shape = dict(zip(("heads", "kv_heads"), sized(device, (6, 2), (2, 1)), strict=True)) | shape
    q = make_qkv(device, starts[-1] + 5, 1, **shape)[0]
    q[:, :, :3] = q[:, :, -5:] = torch.nan
    _, k, v = make_qkv(device, 1, max(k_lens), batch=len(k_lens), seed=1, **shape)
    offsets = [keys - queries for queries, keys in zip(q_lens, k_lens, strict=True)]
    return (q, k, v), {"cu_seqlens_q": starts, "kv_lens": k_lens}, offsets


def checked_paged(qkv, blocks, lengths, page_size=16, kind="vLLM", **options):
    """The output and the stats of a `mixed_batch`."""
    q, k, v = qkv
    *pools, table = as_pages(k, v, lengths["kv_lens"], page_size, kind)
    more = {"block_table": table, "return_lse": True, "return_stats": True}
    out, lse, stats = sparge.attention(q, *pools, blocks, **more, **lengths, **options)
    has_no_keys = torch.ones(out.shape[2], dtype=torch.bool, device=out.device)
    for b, length in enumerate(lengths["kv_lens"]):
        queries = slice(*lengths["cu_seqlens_q"][b : b + 2])
        if length and queries.start < queries.stop:
            alone = q[:, :, queries], k[b : b + 1, :, :length], v[b : b + 1, :, :length]
            used = blocks_of(stats.blocks, b, *alone[:2], not isinstance(blocks, sparge.BlockMap))
            own = options | {x: options[x][b] for x in options if x == "q_offset"}
            assert_result(out[:, :, queries], *alone, used, lse=lse[:, :, queries], **own)
            has_no_keys[queries] = False
    assert not out[:, :, has_no_keys].any()
    assert "sinks" in options or lse[:, :, has_no_keys].isneginf().all()
    return out, stats


def as_fp8_cache(qkv, dtype=torch.float8_e4m3fn):
    """q as it is, k and v in FP8, and their scales, which are powers of two."""
    q, k, v = qkv
    scales = torch.exp2(-3.0 - torch.arange(k.shape[1], device=k.device))
    scales = {"scale_k": scales, "scale_v": 2 * scales.flip(0)}
    stored = [
        (x / y[:, None, None]).to(dtype) for x, y in zip((k, v), scales.values(), strict=True)
    ]
    return (q, *stored), {name: x.tolist() for name, x in scales.items()}
