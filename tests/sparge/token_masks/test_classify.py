"""`token_mask` and `TokenMask`, FlexAttention's `BlockMask`, and what they refuse."""

import math
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

import sparge
from sparge._classify import api, forward
from tests.inputs import make_qkv, sized
from tests.token_masks import KINDS, block_causal, documents, random_token_mask
from tests.truth import assert_attention
from tests.truth.masks import token_bias, token_classes


@pytest.mark.parametrize("seed", range(60))
def test_blocks_are_classed_as_the_dense_mask_says(device, seed):
    rng, kind = random.Random(seed), list(KINDS)[seed % 5]
    sq, sk = (rng.choice([rng.randint(1, x), 256]) for x in sized(device, (700, 5000), (260, 400)))
    batch, heads = (rng.randint(1, x) for x in sized(device, (3, 3), (2, 1)))
    sk, shape = max(sk, 3), (batch, heads, sq, max(sk, 3))
    options = random_token_mask(kind, rng, device, *shape)
    mask = sparge.token_mask(shape, device=device, **options)

    q, k = (torch.empty(batch, heads, n, 1, device=device) for n in (sq, sk))
    is_seen, is_cut = token_classes(q, k, **options)
    assert torch.equal(mask.blocks.clamp(max=2).expand_as(is_seen), is_seen * (1 + is_cut).int())
    bias = token_bias(torch.arange(sq, device=device), heads, k, **options)
    assert torch.equal(mask.to_dense().expand(shape), bias != -math.inf)
    hosts = sparge.token_mask(shape, device=device, backend="host", **options)
    stored = int((mask.blocks > 2).sum())
    assert len(mask._tables.bits) == max(stored, 1)
    for x, y in zip(
        *(m._tables._replace(bits=m._tables.bits[:stored]) for m in (mask, hosts)), strict=True
    ):
        assert x is y is None or torch.equal(x, y)


def test_only_the_axes_that_it_depends_on_are_kept():
    shape, ranges = (2, 3, 10, 20), np.zeros((2, 10, 2), int)
    repeated = torch.ones(10, 20, dtype=torch.bool).expand(shape)
    assert sparge.token_mask(shape, mask_mod=block_causal(4)).shape == (1, 1, 10, 20)
    assert sparge.token_mask(shape, mask_mod=lambda b, h, q, k: k > h).shape == (1, 3, 10, 20)
    assert sparge.token_mask(shape, key_ranges=ranges).shape == (2, 1, 10, 20)
    assert sparge.token_mask(shape, attn_mask=repeated).shape == (1, 1, 10, 20)


def test_a_bias_that_is_even_along_a_block_leaves_it_full():
    """Chroma adds 1 between the tokens that are not padding."""
    is_real = (torch.arange(512) // 32 != 3).float()
    mask = sparge.token_mask((512, 512), attn_mask=is_real[:, None] * is_real)
    assert (mask.blocks > 1).tolist() == [[[[False, True, *[False] * 6]] * 4]]


def test_numpy_arrays():
    qkv = [x.float().numpy() for x in make_qkv("cpu", 200, heads=1)]
    ids = np.arange(200) // 70
    dense = ids[:, None] == ids
    masks = [
        {"mask_mod": lambda b, h, q, k: ids[q] == ids[k]},
        {"attn_mask": dense},
        {"attn_mask": np.where(dense, 0, -np.inf)},
        {"key_ranges": np.stack([ids * 70, ids * 70 + 70], 1)},
    ]
    masks += [{"blocks": sparge.token_mask((200, 200), **x)} for x in masks]
    for mask in masks:
        out, lse = map(torch.from_numpy, sparge.attention(*qkv, return_lse=True, **mask))
        assert_attention(out, *map(torch.from_numpy, qkv), lse=lse, attn_mask=torch.tensor(dense))


@pytest.mark.parametrize("block_size", [128, (256, 64), 64, 96])
def test_flexattentions_block_mask(device, block_size):
    qkv, ids = (
        make_qkv(device, 300, 450, batch=2, heads=1),
        documents(random.Random(0), device, 2, 450),
    )
    mask_mod = flex.or_masks(lambda b, h, q, k: ids[b, q] == ids[b, k], lambda b, h, q, k: k < 130)
    mask = flex.create_block_mask(mask_mod, 2, None, 300, 450, device, block_size)
    out = sparge.attention(*qkv, mask)
    assert_attention(out, *qkv, mask_mod=lambda b, h, q, k: (ids[b, q] == ids[b, k]) | (k < 130))
    assert torch.equal(
        sparge.attention(*qkv, sparge.token_mask((2, 1, 300, 450), attn_mask=mask)), out
    )


@pytest.mark.parametrize("size", [128, 32])
def test_a_block_masks_lists_outrank_its_function(device, size):
    """Its first block is full, its second partial, and its third is not listed."""
    one, indices = (
        torch.ones(1, 1, 1).int().to(device),
        torch.arange(3).int().to(device)[None, None, None],
    )
    mask = flex.BlockMask.from_kv_blocks(
        one, indices.roll(-1), one, indices, size, lambda b, h, q, k: k % 2 == 0, (size, 3 * size)
    )
    keys = torch.arange(3 * size, device=device)
    dense = sparge.token_mask((size, 3 * size), attn_mask=mask).to_dense()
    assert (dense == (keys < size) | (keys < 2 * size) & (keys % 2 == 0)).all()


def test_a_function_is_classified_once_unless_it_reads_a_table(monkeypatch):
    calls, classify = [], forward.classify
    monkeypatch.setattr(forward, "classify", lambda *x: calls.append(x) or classify(*x))
    api._classify_pure.cache_clear()
    qkv, frame = make_qkv("cpu", 200, heads=1), torch.tensor([70])
    first = [sparge.attention(*qkv, mask_mod=block_causal(70)) for _ in range(2)]
    assert len(calls) == 1
    mask_mod = lambda b, h, q, k: k // frame[0] <= q // frame[0]  # noqa: E731
    assert torch.equal(sparge.attention(*qkv, mask_mod=mask_mod), first[1])
    frame += 20
    assert_attention(sparge.attention(*qkv, mask_mod=mask_mod), *qkv, mask_mod=block_causal(90))


def test_a_damaged_mask_is_refused_when_it_is_read():
    mask = sparge.token_mask((200, 200), mask_mod=block_causal(70))
    damaged = replace(mask, _tables=mask._tables._replace(extents=mask._tables.extents[:, :, :1]))
    with pytest.raises(ValueError, match="do not fit together"):
        pickle.loads(pickle.dumps(damaged))


def test_damaged_entries_read_nothing_outside_the_tables(any_gpu):
    mask = sparge.token_mask((200, 200), mask_mod=block_causal(70), device=any_gpu)
    mask.blocks.fill_(2**30), mask._tables.extents.mul_(2**20)
    assert sparge.attention(*make_qkv(any_gpu, 200, heads=1), mask).isfinite().all()


CAUSAL = block_causal(1)
BOOLEAN, RANGES = torch.ones(16, 16, dtype=torch.bool), torch.zeros(16, 2, dtype=torch.int32)
MASK = sparge.token_mask((16, 16), mask_mod=CAUSAL)
MOVING = sparge.token_mask((16, 16), mask_mod=CAUSAL, order=np.arange(16)[::-1])
ORDER = sparge.TokenOrder(*[torch.arange(16).int().expand(1, 2, 16)] * 2)
VARLEN = {"cu_seqlens_q": [0, 16], "cu_seqlens_k": [0, 16]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask_mod": BOOLEAN}, TypeError, "must be a function.*as attn_mask"),
        ({"mask_mod": lambda s, b, h, q, k: s}, TypeError, r"must take \(batch, head"),
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "type int, but must return a bool"),
        ({"mask_mod": lambda b, h, q, k: None}, TypeError, "NoneType, but must return a bool"),
        ({"mask_mod": lambda b, h, q, k: q > 0 and k > 0}, TypeError, "^mask_mod needs the truth"),
        ({"attn_mask": BOOLEAN.long()}, TypeError, "int64.*attn_mask != 0"),
        ({"attn_mask": BOOLEAN[:5]}, ValueError, r"must broadcast to \[1, 2, 16, 16\]"),
        ({"attn_mask": BOOLEAN[None, None, None]}, ValueError, "must broadcast"),
        ({"attn_mask": CAUSAL}, TypeError, "attn_mask must be a torch tensor"),
        ({"attn_mask": BOOLEAN.float(), "mask_mod": CAUSAL}, ValueError, "cannot be combined"),
        ({"attn_mask": BOOLEAN.float(), **VARLEN}, ValueError, "does not work with cu_seqlens"),
        ({"key_ranges": RANGES.float()}, TypeError, "must hold integers"),
        ({"key_ranges": RANGES.T}, ValueError, r"needs \[16, 2\] or \[1, 16, 2\]"),
        ({"blocks": MASK, "attn_mask": BOOLEAN}, ValueError, "takes the place of attn_mask"),
        ({"blocks": MASK, "mask_mod": CAUSAL}, ValueError, "Give them all to sparge.token_mask"),
        ({"blocks": sparge.token_mask((16, 9), mask_mod=CAUSAL)}, ValueError, "for these lengths"),
        ({"blocks": MOVING, "is_causal": True}, ValueError, "moves the tokens"),
        ({"blocks": MOVING, "kv_lens": 9}, ValueError, "moves the tokens"),
        ({"blocks": sparge.Budget(order=ORDER), "attn_mask": MASK}, ValueError, "keep their order"),
    ],
)
def test_what_attention_refuses(options, error, message):
    with pytest.raises(error, match=message):
        sparge.attention(*make_qkv("cpu", 16), **options)


def test_a_block_mask_for_other_lengths():
    with pytest.raises(ValueError, match=r"BlockMask has shape \[1, 1, 16, 9\]"):
        sparge.attention(*make_qkv("cpu", 16), flex.create_block_mask(CAUSAL, 1, 1, 16, 9, "cpu"))


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        (16, {"mask_mod": CAUSAL}, TypeError, r"must be \(Sq, Sk\)"),
        ((16, 0), {"mask_mod": CAUSAL}, ValueError, "at least 1"),
        ((16, 16), {}, TypeError, "needs a mask"),
        ((16, 16), {"attn_mask": MASK}, TypeError, "a TokenMask already"),
        ((16, 16), {"mask_mod": lambda b, h, q, k: k > h}, ValueError, r"Pass \(B, Hq, Sq, Sk\)"),
        ((16, 16), {"mask_mod": CAUSAL, "order": np.zeros(16, int)}, ValueError, "each token"),
        ((16, 9), {"mask_mod": CAUSAL, "order": np.arange(16)}, ValueError, "16 and 9"),
        ((16, 16), {"attn_mask": BOOLEAN, "order": np.arange(16)}, ValueError, "needs mask_mod"),
        ((16, 16), {"mask_mod": CAUSAL, "backend": "gpu"}, ValueError, "backend is 'gpu'"),
    ],
)
def test_what_token_mask_refuses(shape, options, error, message):
    with pytest.raises(error, match=message):
        sparge.token_mask(shape, **options)


def test_a_mask_on_another_device(gpu):
    qkv = make_qkv(gpu, 16)
    table = torch.ones(16, dtype=torch.bool)
    for options in {"attn_mask": BOOLEAN}, {"key_ranges": RANGES}, {"blocks": MASK}:
        with pytest.raises(ValueError, match="Move it there"):
            sparge.attention(*qkv, **options)
    with pytest.raises(ValueError, match="A table of mask_mod is a tensor on cpu"):
        sparge.attention(*qkv, mask_mod=lambda b, h, q, k: table[k])
    assert_attention(sparge.attention(*qkv, MOVING.to(gpu)), *qkv, is_causal=True)
