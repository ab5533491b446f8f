"""Attention on every back end, against float64."""

import random

import pytest
import torch

import sparge
from tests.inputs import BLOCK_SIZES, as_bshd, make_qkv, random_case, random_map, sized
from tests.truth import assert_attention, checked_blockmap


@pytest.mark.every_entry
@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_and_options(device, seed):
    rng = random.Random(seed)
    (q, k, v), options = random_case(rng, device)
    blocks = random_map(q, k, *rng.choice(BLOCK_SIZES), seed) if seed % 4 else None
    if rng.random() < 0.5:
        out, lse = sparge.attention(q, k, v, blocks, return_lse=True, **options)
    else:
        qkv = as_bshd((q, k, v))
        out, lse = sparge.attention(*qkv, blocks, return_lse=True, layout="BSHD", **options)
        assert out.is_contiguous()
        out = out.transpose(1, 2)
    assert_attention(out, q, k, v, blocks, lse=lse, **options)


@pytest.mark.every_entry
@pytest.mark.parametrize("blkq", [64, 128])
@pytest.mark.parametrize("v_dim", [64, 128, 192, 256])
@pytest.mark.parametrize("dim", [64, 128, 192, 256])
def test_every_tile_shape_over_many_uneven_q_blocks(device, dim, v_dim, blkq):
    """On a GPU each worker takes several Q blocks, so its pipeline runs across their ends."""
    heads = 160 if device == "cuda" else 2
    q, k, v = make_qkv(
        device,
        *sized(device, (600, 700), (260, 330)),
        heads=heads,
        kv_heads=2,
        dim=dim,
        v_dim=v_dim,
    )
    blocks = random_map(q, k, blkq)
    out, lse = sparge.attention(q, k, v, blocks, return_lse=True)
    assert_attention(out, q, k, v, blocks, lse=lse)


@pytest.mark.parametrize("may_split", [False, True])
@pytest.mark.parametrize(("blkq", "blkk"), BLOCK_SIZES)
def test_q_blocks_that_keep_hundreds_of_k_blocks(device, blkq, blkk, may_split, monkeypatch):
    """A wave reads 64 LUT entries at a time, and only an unsplit Q block here has more."""
    if not may_split:
        monkeypatch.setattr("sparge._attention.plan.MAX_SPLITS", 1)
    q, k, v = make_qkv(device, *sized(device, (300, 20_000), (1, 150 * blkk)))
    blocks = random_map(q, k, blkq, blkk, seed=sized(device, 0, 1))
    assert blocks.valid_block_num.max() > 100
    assert_attention(sparge.attention(q, k, v, blocks), q, k, v, blocks)


@pytest.mark.parametrize("sk", [3000, 110_000])
@pytest.mark.parametrize("rule", ["dense", "top-k", "random"])
def test_each_order_of_the_queue_reaches_every_q_block(gpu, rule, sk):
    """Equal Q blocks go round-robin. Unequal ones are sorted, in windows too if K is large."""
    q, k, v = make_qkv(gpu, 128 * 151, sk, heads=13, kv_heads=1)
    blocks = None
    if rule != "dense":
        blocks = random_map(q, k) if rule == "random" else sparge.blockmap(q, k, topk=0.1)
    out = sparge.attention(q, k, v, sparge.MeanSim(topk=0.1) if rule == "top-k" else blocks)
    assert_attention(out, q, k, v, blocks, queries=range(0, 128 * 151, 128))


@pytest.mark.one_case
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_selector_equals_its_map(device, is_causal):
    q, k, v = make_qkv(device, sized(device, 1000, 500), heads=4, kv_heads=2)
    rule = {"topk": 0.3, "blkq": 64, "attention_sink": True, "smooth_k": True}
    options = {"is_causal": is_causal, "scale": -0.1}
    blocks = sparge.blockmap(q, k, **rule, **options)
    expected = sparge.attention(q, k, v, blocks, **options)
    assert torch.equal(sparge.attention(q, k, v, sparge.MeanSim(**rule), **options), expected)
    out, _, stats = sparge.attention(
        q, k, v, sparge.MeanSim(**rule), return_lse=True, return_stats=True, **options
    )
    assert torch.equal(out, expected)
    assert stats.density == blocks.density < 0.7


@pytest.mark.quick
def test_stats_count_only_visible_blocks(device):
    q, k, v = make_qkv(device, 256, batch=2)
    mask = torch.tensor([[1, 0, 1, 1], [1, 0, 0, 1]], device=device)
    blocks = sparge.BlockMap.from_mask(mask, blkq=128, blkk=64)

    def density(*args, **options):
        return sparge.attention(q, k, v, *args, return_stats=True, **options)[1].density

    assert density(is_causal=True) == 1
    assert density(blocks) == 5 / 8
    assert density(blocks, is_causal=True) == 3 / 6
    assert density(blocks, is_causal=True, q_offset=[0, -128]) == (3 + 1) / (6 + 2)


@pytest.mark.parametrize("leading", [(), (3,), (1, 3), (2, 1), (2, 3)])
def test_a_mask_broadcasts(device, leading):
    q, k, v = make_qkv(device, 300, batch=2, heads=3)
    mask = torch.rand(*leading, 3, 5, generator=torch.Generator().manual_seed(0)) < 0.6
    blocks = sparge.BlockMap.from_mask(mask.to(device), blkq=128, blkk=64)
    assert_attention(sparge.attention(q, k, v, blocks), q, k, v, blocks)


@pytest.mark.quick
def test_a_query_with_no_key_gives_zeros_and_minus_infinity(device):
    q, k, v = make_qkv(device, 384, 128)
    mask = torch.tensor([[1, 1], [0, 0], [1, 0]], device=device)
    blocks = sparge.BlockMap.from_mask(mask, blkq=128, blkk=64)
    out, lse = sparge.attention(q, k, v, blocks, is_causal=True, q_offset=-5, return_lse=True)
    empty = [*range(5), *range(128, 256)]
    assert (out[:, :, empty] == 0).all()
    assert lse[0, 0].isneginf().nonzero().flatten().tolist() == empty


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_offsets_in_a_tensor(device, dtype):
    q, k, v = make_qkv(device, 70, 500, batch=3)
    offsets = torch.tensor([430, 3, 2**31 - 1], dtype=dtype, device=device)
    for offset in (offsets, offsets[1]):
        out = sparge.attention(q, k, v, is_causal=True, q_offset=offset)
        assert_attention(out, q, k, v, is_causal=True, q_offset=offset.long())


@pytest.mark.every_entry
@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-40, 1e-20, 5.0])
def test_any_scale(device, scale):
    q, k, v = make_qkv(device, 300)
    out, lse = sparge.attention(q, k, v, scale=scale, is_causal=True, return_lse=True)
    assert_attention(out, q, k, v, lse=lse, scale=scale, is_causal=True)


@pytest.mark.parametrize("step", [-3.0, 0.02, 0.1, 3.0])
def test_logits_that_rise_or_fall_along_the_keys(device, step):
    q, k, v = make_qkv(device, 130, 2000, dtype=torch.float16)
    q[..., 0], k[..., 0] = 8, step * torch.arange(2000)
    out, lse = sparge.attention(q, k, v, return_lse=True)
    assert_attention(out, q, k, v, lse=lse)


def test_huge_logits_pick_the_best_key(device):
    q, k, v = make_qkv(device, 200, 400, dtype=torch.float16)
    q, k = q * 2048, k * 2048
    best = (q.double() @ k.double().mT).argmax(-1, keepdim=True)
    assert torch.equal(sparge.attention(q, k, v), v.take_along_dim(best, 2))


def test_later_tokens_do_not_change_one_bit_of_earlier_outputs(device):
    q, k, v = make_qkv(device, 500)
    before = sparge.attention(q, k, v, is_causal=True)
    for x in (q, k, v):
        x[:, :, 301:] *= -7
    assert torch.equal(sparge.attention(q, k, v, is_causal=True)[:, :, :301], before[:, :, :301])


def test_skipped_blocks_are_never_used(device):
    q, k, v = make_qkv(device, 128, 320)
    mask = torch.tensor([[1, 0, 1, 0, 1]], device=device)
    blocks = sparge.BlockMap.from_mask(mask, blkq=128, blkk=64)
    expected = sparge.attention(q, k, v, blocks)
    for x in (k, v):
        x[:, :, 64:128] = x[:, :, 192:256] = torch.nan
    assert torch.equal(sparge.attention(q, k, v, blocks), expected)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("target", range(3))
@pytest.mark.parametrize(
    "blocks", [None, sparge.MeanSim(topk=0.5), sparge.MeanSim(simthreshd1=-1, smooth_k=True)]
)
def test_nan_and_infinity_stay_in_their_head(device, poison, target, blocks):
    qkv = make_qkv(device, sized(device, 333, 140), heads=100 if device == "cuda" else 4, dim=40)
    clean = sparge.attention(*qkv, blocks)
    qkv[target][:, 1::2, ::7, 3] = poison
    out = sparge.attention(*qkv, blocks)
    assert torch.equal(out[:, ::2], clean[:, ::2])
    assert not torch.equal(out[:, 1], clean[:, 1])


def test_float32_on_the_host():
    q, k, v = make_qkv("cpu", 300, 400, dtype=torch.float32)
    blocks = random_map(q, k)
    assert_attention(sparge.attention(q, k, v, blocks), q, k, v, blocks)


@pytest.mark.parametrize("rule", [None, {}, {"topk": 0.25, "attention_sink": True}])
def test_captures(device, capture, rule):
    qkv, options = capture
    q, k, v = (x[:, :, : sized(device, None, 1100)].to(device) for x in qkv)
    blocks = None if rule is None else checked_blockmap(q, k, **rule, **options)
    out, lse = sparge.attention(q, k, v, blocks, return_lse=True, **options)
    queries = range(0, q.shape[2], 37 if device == "cpu" else 1)
    assert_attention(out, q, k, v, blocks, lse=lse, queries=queries, **options)
