"""dQ, dK and dV on every back end, for each kind of blocks, mask and option."""

import random
from itertools import pairwise

import pytest
import torch

import sparge
from tests.inputs import BLOCK_SIZES, make_qkv, random_case, random_map, sized
from tests.token_masks import KINDS as TOKEN_MASKS
from tests.token_masks import random_token_mask
from tests.truth import assert_gradients, checked_gradients
from tests.truth.errors import Errors
from tests.truth.gradients import noise_like
from tests.variant_inputs import (
    HEAD_SIZES,
    KINDS,
    MASKS,
    alibi,
    make_blocks,
    masked_qkv,
    random_masks,
    small_qkv,
    with_nan,
)
from tests.varlen import blocks_of, options_of, sequences, varlen_qkv


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", [*KINDS, "Within"])
def test_each_kind_of_blocks(device, kind, is_causal):
    sq = 520 if kind == "Within" else sized(device, 400, 135)
    q, k, v = make_qkv(device, sq, sized(device, 900, 200), heads=2, kv_heads=1)
    blocks = (
        sparge.Within(0.3, granularity="block") if kind == "Within" else make_blocks(kind, q, k)
    )
    checked_gradients(q, k, v, blocks, is_causal=is_causal, q_offset=60 * is_causal)


@pytest.mark.parametrize("kind", ["dense", "64x128", "Budget"])
@pytest.mark.parametrize("name", MASKS)
def test_masks_that_hide_nan(device, name, kind):
    qkv, masks = masked_qkv(device, name)
    checked_gradients(*qkv, make_blocks(kind, *qkv[:2]), **masks)


@pytest.mark.parametrize("kind", ["dense", "128x128", "Budget"])
@pytest.mark.parametrize("name", TOKEN_MASKS)
def test_token_masks(device, name, kind):
    q, k, v = small_qkv(device, batch=sized(device, 2, 1))
    masks = random_token_mask(name, random.Random(1), device, *q.shape[:3], k.shape[2])
    checked_gradients(q, k, v, make_blocks(kind, q, k), **masks)


@pytest.mark.one_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("blkq", [64, 128])
@pytest.mark.parametrize(("dim", "v_dim"), [*HEAD_SIZES, (128, 128), (64, 136)])
def test_head_sizes(device, dim, v_dim, blkq, dtype):
    q, k, v = small_qkv(device, batch=1, dim=dim, v_dim=v_dim, dtype=dtype)
    checked_gradients(q, k, v, random_map(q, k, blkq, blkq, seed=3), layout="BSHD")


OPTIONS = {
    "softcap": lambda q: {"softcap": 3.0},
    "alibi": lambda q: {"score_mod": alibi(q), "is_causal": True},
    "a curve after the cap": lambda q: {
        "softcap": 9.0,
        "score_mod": lambda s, b, h, i, j, kv: (
            s * (1 + h + kv) / 2 + torch.sin(s + b + (i - j) / 9)
        ),
    },
    "a negative scale": lambda q: {"scale": -0.1, "is_causal": True},
    "int8": lambda q: {"precision": "int8"},
    "int8_fp8": lambda q: {"precision": "int8_fp8", "is_causal": True},
}


@pytest.mark.parametrize("kind", ["dense", "128x64"])
@pytest.mark.parametrize("name", OPTIONS)
def test_options_of_the_logits(device, name, kind):
    """With `precision` too, the gradients are as close to the truth as those in 16 bits."""
    q, k, v = small_qkv(device, batch=sized(device, 2, 1))
    checked_gradients(q, k, v, make_blocks(kind, q, k), **OPTIONS[name](q))


def test_the_soft_cap_on_block_means(device):
    checked_gradients(*small_qkv(device, batch=1), sparge.Budget(0.4), softcap=3.0)


@pytest.mark.one_case
def test_a_score_mod_may_be_nan_where_it_is_masked(device):
    def gradients(distance):
        qkv = [x.requires_grad_() for x in make_qkv(device, 100, heads=1)]

        def score_mod(score, b, h, i, j):
            return score * torch.sqrt(distance(i - j) / 64)

        out = sparge.attention(*qkv, is_causal=True, score_mod=score_mod)
        return torch.autograd.grad(out, qkv, noise_like(out))

    assert all(map(torch.equal, gradients(lambda x: x), gradients(abs)))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", ["dense", "MeanSim", "Budget"])
def test_varlen(device, kind, is_causal):
    """Tokens of no sequence hold NaN, in dO too, and get a gradient of zero."""
    qkv, varlen = varlen_qkv(device)
    qkv, options = [x.requires_grad_() for x in qkv], {"is_causal": is_causal}
    blocks = make_blocks(kind, *qkv[:2])
    out, stats = sparge.attention(*qkv, blocks, return_stats=True, **varlen, **options)
    d_out = noise_like(out).masked_fill(qkv[0][..., :1].isnan(), torch.nan)
    gradients = torch.autograd.grad(out, qkv, d_out)
    errors, key_bounds = [Errors() for _ in qkv], [*pairwise(varlen["cu_seqlens_k"])]
    for b, queries, alone in sequences(qkv, varlen):
        spans = queries, *[slice(*key_bounds[b])] * 2
        own = [x[:, :, span] for x, span in zip(gradients, spans, strict=True)]
        used, more = blocks_of(stats.blocks, b, *alone[:2]), options_of(b, options)
        assert_gradients(own, alone, used, d_out[:, :, queries], errors=errors, **more)
        for x in own:
            x.zero_()
    assert all(x.are_small for x in errors), [*map(str, errors)]
    assert not any(x.any() for x in gradients)


@pytest.mark.parametrize("axes", [(), (0,), (1,)])
def test_a_map_that_broadcasts(device, axes):
    q, k, v = make_qkv(device, 130, 130, batch=2, heads=2, kv_heads=1)
    shape = [n if i in axes else 1 for i, n in enumerate((2, 2))]
    mask = torch.rand(*shape, 3, 3, generator=torch.Generator().manual_seed(0)) < 0.5
    checked_gradients(q, k, v, sparge.BlockMap.from_mask(mask.to(device), blkq=64, blkk=64))


def test_one_query_for_each_of_grouped_heads(device):
    checked_gradients(*make_qkv(device, 1, 150, heads=4, kv_heads=2))


@pytest.mark.every_entry
@pytest.mark.parametrize("long", ["queries", "keys"])
def test_long_blocks_are_split(device, long):
    """A K block that all Q blocks of a group keep, or a Q block that keeps all K blocks."""
    sq, sk, heads = (600, 40, 2) if long == "queries" else (40, 1100, 1)
    times = sized(device, 9, 1)
    q, k, v = make_qkv(device, sq * times, sk * times, heads=heads, kv_heads=1)
    mask = torch.ones(-(-q.shape[2] // 64), -(-k.shape[2] // 64), dtype=torch.bool, device=device)
    checked_gradients(q, k, v, sparge.BlockMap.from_mask(mask, blkq=64, blkk=64))


def test_long_columns_of_block_means_are_split(gpu):
    qkv = make_qkv(gpu, 4500, 4700, heads=2, kv_heads=1)
    checked_gradients(*qkv, sparge.Budget(0.2, granularity="block"), kv_lens=4650)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(("blkq", "blkk"), BLOCK_SIZES)
def test_more_blocks_than_workers_and_the_same_bits_on_every_run(gpu, blkq, blkk, dim):
    q, k, v = make_qkv(gpu, 2200, batch=2, heads=16, kv_heads=8, dim=dim)
    blocks = random_map(q, k, blkq, blkk)
    first = checked_gradients(q, k, v, blocks)
    assert all(map(torch.equal, first, checked_gradients(q, k, v, blocks)))


@pytest.mark.one_case
@pytest.mark.parametrize("seed", range(96))
def test_random_shapes_masks_and_blocks(device, seed):
    rng = random.Random(seed)
    (q, k, v), options = random_case(rng, device)
    if rng.random() < 0.5:
        options = random_masks(rng, device, len(q), q.shape[2], k.shape[2])
    if rng.random() < 0.3:
        kind = rng.choice([*TOKEN_MASKS])
        options |= random_token_mask(kind, rng, device, *q.shape[:3], k.shape[2])
    blocks, layout = make_blocks(rng.choice(KINDS), q, k, seed), rng.choice(["BHSD", "BSHD"])
    checked_gradients(*with_nan((q, k, v), options), blocks, layout=layout, **options)


def test_a_selection_with_no_order(device):
    """Its queries are copied all the same, and so is dO."""
    q, k, v = make_qkv(device, 70, 130, heads=1)
    checked_gradients(q, k, v, make_blocks("Selection", q, k))
