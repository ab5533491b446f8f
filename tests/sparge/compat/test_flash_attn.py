"""FlashAttention's functions. The truth takes BHSD, and they take BSHD."""

import pytest
import torch

import sparge
from sparge.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tests.inputs import as_bshd, make_qkv
from tests.paged import as_pages, mixed_batch
from tests.truth import assert_attention
from tests.varlen import sequences, varlen_qkv


def bottom_right(q, k):
    return {"is_causal": True, "q_offset": k.shape[2] - q.shape[2]}


@pytest.mark.parametrize(("sq", "sk", "dim"), [(5, 130, 64), (70, 9, 59), (1, 70, 64)])
def test_masks_are_aligned_at_the_bottom_right(device, sq, sk, dim):
    q, k, v = make_qkv(device, sq, sk, dim=dim, kv_heads=1)
    options = {"window_size": (40, 0), "softcap": 4.0}
    out, lse, _ = flash_attn_func(
        *as_bshd((q, k, v)), causal=True, return_attn_probs=True, **options
    )
    assert_attention(out.transpose(1, 2), q, k, v, lse=lse, **bottom_right(q, k), **options)


def test_alibi():
    q, k, v = make_qkv("cpu", 5, 130, batch=2)
    slopes = torch.tensor([[0.1, 0.2], [0.3, 0.05]])
    out = flash_attn_func(*as_bshd((q, k, v)), alibi_slopes=slopes).transpose(1, 2)
    assert_attention(
        out, q, k, v, score_mod=lambda x, b, h, i, j: x - slopes[b, h] * abs(i + 125 - j)
    )


@pytest.mark.parametrize("is_varlen", [False, True])
def test_blocks_and_gradients_are_those_of_attention(is_varlen):
    qkv = [x.requires_grad_() for x in as_bshd(make_qkv("cpu", 200, 600))]
    blocks = sparge.Budget(0.5, dense_last_queries=0)
    expected = sparge.attention(*qkv, blocks, layout="BSHD", is_causal=True, q_offset=400)
    if is_varlen:
        bounds = torch.tensor([0, 200]), torch.tensor([0, 600]), 200, 600
        out = flash_attn_varlen_func(*(x[0] for x in qkv), *bounds, causal=True, blocks=blocks)[
            None
        ]
    else:
        out = flash_attn_func(*qkv, causal=True, blocks=blocks)
    assert torch.equal(out, expected)
    assert not torch.equal(out, flash_attn_func(*qkv, causal=True))
    gradients = (torch.autograd.grad(x.square().sum(), qkv) for x in (out, expected))
    assert all(map(torch.equal, *gradients))


def test_varlen(device):
    qkv, varlen = varlen_qkv(device)
    bounds = [torch.tensor(x, dtype=torch.int32, device=device) for x in varlen.values()]
    out = flash_attn_varlen_func(*(x[0] for x in as_bshd(qkv)), *bounds, 600, 700, causal=True)
    for _, queries, alone in sequences(qkv, varlen):
        assert_attention(out[queries].transpose(0, 1)[None], *alone, **bottom_right(*alone[:2]))


def test_varlen_on_pages(device):
    (q, k, v), lengths, offsets = mixed_batch(device, [9, 1], [70, 30])
    *pools, table = as_pages(k, v, lengths["kv_lens"], 16, "FlashAttention")
    bounds = [torch.tensor(x, device=device) for x in (lengths["cu_seqlens_q"], [0, 70, 100])]
    given = q[0].transpose(0, 1), *(x.transpose(1, 2) for x in pools), *bounds, 9, 70
    out = flash_attn_varlen_func(*given, causal=True, block_table=table)
    expected = sparge.attention(
        q, *pools, block_table=table, is_causal=True, q_offset=offsets, **lengths
    )
    assert torch.equal(out.transpose(0, 1), expected[0])


def rotated(x, positions, angles, interleaved):
    """As complex numbers."""
    pairs = x[..., :32].double().unflatten(3, (16, 2) if interleaved else (2, 16))
    pairs = torch.view_as_complex((pairs if interleaved else pairs.mT).contiguous())
    pairs = torch.view_as_real(pairs * (1j * angles[positions][:, None]).exp())
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(3).to(x), x[..., 32:]], 3)


@pytest.mark.every_case
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", ["padded", "cache_batch_idx", "block_table"])
def test_appending_with_a_rotary_embedding(kind, causal):
    q, k, v = make_qkv("cpu", 3, 48, batch=2, kv_heads=1, dtype=torch.float32)
    before, angles = torch.tensor([30, 7]), torch.rand(48, 16, generator=torch.Generator()).double()
    positions, rows = before[:, None] + torch.arange(3), torch.arange(2)[:, None]
    new = [x[rows, :, positions] for x in (k, v)]
    caches, given = as_bshd(x.clone() for x in (k, v)), {}
    if kind == "cache_batch_idx":
        caches, given[kind] = [x.flip(0) for x in caches], torch.tensor([1, 0])
    if kind == "block_table":
        *pools, given[kind] = as_pages(k, v, [48, 48], 16)
        caches = as_bshd(pools)
    tables = {"rotary_cos": angles.cos().float(), "rotary_sin": angles.sin().float()}
    out = flash_attn_with_kvcache(
        q.transpose(1, 2), *caches, new[0], -new[1], cache_seqlens=before, causal=causal,
        cache_leftpad=torch.tensor([4, 0]), rotary_interleaved=causal, **tables, **given,
    )  # fmt: skip
    k[rows, :, positions] = rotated(new[0].transpose(1, 2), positions, angles, causal).transpose(
        1, 2
    )
    v[rows, :, positions] = -new[1]
    q = rotated(q, positions if causal else positions[:, :1], angles, causal)
    mask = {"is_causal": True, "q_offset": before} if causal else {}
    mask |= {
        "kv_lens": before + 3,
        "key_padding_mask": torch.arange(48) >= torch.tensor([[4], [0]]),
    }
    torch.testing.assert_close(out.transpose(1, 2), sparge.attention(q, k, v, **mask))


def test_decoding_from_a_cache(device):
    q, k, v = make_qkv(device, 1, 96, batch=2, kv_heads=1)
    *pools, table = as_pages(k, v, [96, 96], 32, "FlashAttention")
    caches, new = [x.transpose(1, 2) for x in pools], as_bshd(-x[:, :, 64:65] for x in (k, v))
    out, lse = flash_attn_with_kvcache(
        q.transpose(1, 2), *caches, *new, cache_seqlens=64, block_table=table, causal=True,
        return_softmax_lse=True,
    )  # fmt: skip
    k[:, :, 64] *= -1
    v[:, :, 64] *= -1
    assert_attention(out.transpose(1, 2), q, k, v, lse=lse, kv_lens=65)


def test_what_raises():
    q, k, v = as_bshd(make_qkv("cpu", 1, 8))
    with pytest.raises(sparge.UnsupportedError, match="no dropout"):
        flash_attn_func(q, k, v, 0.1)
    with pytest.raises(TypeError, match="attention_chunk"):
        flash_attn_func(q, k, v, attention_chunk=4)
    with pytest.raises(ValueError, match="all of k, v and cache_seqlens"):
        flash_attn_with_kvcache(q, k, v, q, q)
    with pytest.raises(ValueError, match="all of rotary_cos, rotary_sin, k and v"):
        flash_attn_with_kvcache(q, k, v, rotary_cos=q, rotary_sin=q)
    before = k.clone()
    for place in ({"cache_seqlens": 8}, {"cache_seqlens": 0, "block_table": torch.tensor([[-1]])}):
        with pytest.raises(RuntimeError, match="outside the cache or its block_table"):
            flash_attn_with_kvcache(q, k, v, q, q, **place)
    assert torch.equal(k, before)
