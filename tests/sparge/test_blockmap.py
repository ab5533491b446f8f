"""The block map on every back end: equal to the host's bit for bit, and true to the rule."""

import random

import numpy as np
import pytest
import torch

import sparge
from host_ref.pooling import pool
from sparge._select.meansim import plan as plans
from tests.inputs import BLOCK_SIZES, as_bshd, make_qkv, random_case, sized
from tests.stress.spy import gpu_of, watching
from tests.truth import assert_follows_rule, assert_same_map, checked_blockmap


def with_scores(device, scores, queries=1, dtype=torch.float16):
    """q and k whose K blocks have these scores at scale 1. Every block is self-similar."""
    q = torch.zeros(1, 1, queries, 8, dtype=dtype)
    k = torch.zeros(1, 1, 64 * len(scores), 8, dtype=dtype)
    q[..., 0], k[..., 0], k[..., 1] = 1, torch.as_tensor(scores).repeat_interleave(64), 1
    return q.to(device), k.to(device)


def kept(device, scores, **options):
    queries = 128 if options.get("as_spargeattn") else 1  # There a short Q block keeps all.
    blocks = checked_blockmap(*with_scores(device, scores, queries), scale=1, **options)
    return blocks.block_map.flatten().nonzero().flatten().tolist()


@pytest.mark.parametrize("seed", range(80))
def test_random_shapes_and_options(device, seed):
    rng = random.Random(seed)
    (q, k, _), options = random_case(rng, device)
    options["blkq"], options["blkk"] = rng.choice(BLOCK_SIZES)
    options |= {
        "simthreshd1": rng.choice([None, -1, 0.3]),
        "cdfthreshd": rng.choice([0, 0.5, 0.9, 0.98, 1]),
        "topk": rng.choice([None, None, None, 0.1, 0.5, 1]),
        "attention_sink": rng.random() < 0.3,
        "smooth_k": rng.random() < 0.3,
        "as_spargeattn": rng.random() < 0.4,
    }
    blocks = checked_blockmap(q, k, **options)
    assert_follows_rule(blocks, q, k, **options)
    assert_same_map(sparge.blockmap(*as_bshd((q, k)), layout="BSHD", **options), blocks)


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("kernel", "few_products", "compute_units"),
    [("score_and_select", 2**30, 1), ("score_few_blocks", 0, 1000), ("score_blocks", 0, 1)],
)
def test_each_way_to_score(any_gpu, monkeypatch, kernel, few_products, compute_units):
    q, k, _ = make_qkv(any_gpu, *sized(any_gpu, (4500, 9000), (1100, 4200)), kv_heads=1, dim=72)
    monkeypatch.setattr(plans, "FEW_PRODUCTS", few_products)
    monkeypatch.setattr(plans, "SHORT_ROW", 256)
    monkeypatch.setattr(gpu_of(any_gpu), "compute_units", compute_units)
    plans.plan_blockmap.cache_clear()
    with watching(any_gpu) as seen:
        checked_blockmap(q, k, simthreshd1=-1, cdfthreshd=0.5, blkq=64, softcap=0.02)
    assert kernel in seen.kernels


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ([0, 5, 1, 4], {"topk": 0.5}, [1, 3]),
        ([0, 5, 1, 4], {"topk": 0.01}, [1]),
        ([0, 5, 1, 4], {"topk": 0.25, "attention_sink": True}, [0, 1]),
        ([0, 5, 1, 4], {"topk": -1, "cdfthreshd": 0}, [1]),
        ([0, 5, 1, 4], {"cdfthreshd": 0.8}, [1, 3]),  # The block that crosses is kept.
        ([0, 5, 1, 4], {"topk": 0.25, "simthreshd1": 1}, [0, 1, 2, 3]),
        ([0, -900, -800, -700], {"topk": 0.75}, [0, 2, 3]),  # p underflows.
        ([0, -900, -800, -700], {"cdfthreshd": 1}, [0, 1, 2, 3]),
        ([0, -900, -800, -700], {"cdfthreshd": 0.9999999}, [0]),
        ([1, 2, 2, 2, 3], {"topk": 0.6}, [1, 2, 4]),  # Ties go to the lower index.
        ([-0.0, 0.0, -0.0, 0.0], {"topk": 0.5}, [0, 1]),
        ([3] * 10, {"cdfthreshd": 0.6}, [*range(6)]),
        ([3] * 200, {"cdfthreshd": 0.501}, [*range(101)]),
        ([3] * 100, {"topk": 0.57}, [*range(57)]),  # 56.99... in float64
        ([0, 5, 1, 4], {"cdfthreshd": 0.8, "as_spargeattn": True}, [1]),
        ([0, 5, 1, 4], {"cdfthreshd": 0.985, "as_spargeattn": True}, [1, 3]),
        ([0, 5, 1, 4], {"cdfthreshd": 0, "as_spargeattn": True}, [1]),
        ([0, 5, 1, 4], {"cdfthreshd": 1, "as_spargeattn": True}, [0, 1, 2, 3]),
        ([0, 5, 1, 4], {"topk": 0.5, "as_spargeattn": True}, [1, 3]),
        ([3] * 8, {"cdfthreshd": 0.5, "as_spargeattn": True}, [*range(4)]),  # Reached, not passed
        ([3] * 200, {"cdfthreshd": 0.501, "as_spargeattn": True}, [*range(100)]),
    ],
)
def test_the_choice_for_one_q_block(device, scores, options, expected):
    assert kept(device, scores, **options) == expected


@pytest.mark.quick
def test_causal_topk_counts_visible_blocks_and_keeps_the_diagonal(device):
    q, k = with_scores(device, [4, 3, 2, 1, 0, 9], queries=256)
    blocks = checked_blockmap(q, k, topk=0.5, blkq=64, is_causal=True, q_offset=32)
    assert blocks.block_map[0, 0].tolist() == [
        [1, 1, 0, 0, 0, 0],
        [1, 1, 1, 0, 0, 0],
        [1, 1, 1, 1, 0, 0],
        [1, 1, 0, 1, 1, 0],
    ]
    assert blocks.density == 13 / 14


def test_the_lut_holds_differences(device):
    mask = torch.zeros(2, 100, dtype=torch.int8, device=device)
    mask[0, [2, 3, 7, 99]] = -3
    blocks = sparge.BlockMap.from_mask(mask, blkq=64, blkk=64)
    assert blocks.lut.tolist() == [[[[2, 1, 4, 92] + [0] * 96, [0] * 100]]]
    assert blocks.valid_block_num.tolist() == [[[4, 0]]]
    assert (blocks.block_map.dtype, blocks.lut.dtype) == (torch.uint8, torch.int32)
    assert (blocks.block_map.sum(), blocks.density) == (4, 0.02)


@pytest.mark.one_case
@pytest.mark.parametrize("options", [{"topk": 0.3}, {"cdfthreshd": 0.7}])
def test_more_k_blocks_than_shared_memory_holds(device, options, monkeypatch):
    room, blocks = sized(device, (plans.MAX_CACHED_BLOCKS, 9000), (256, 330))
    monkeypatch.setattr(plans, "MAX_CACHED_BLOCKS", room)
    q, k, _ = make_qkv(device, 200, 64 * (blocks + 1) + 5, heads=1, dim=8)
    options = options | {"simthreshd1": 0.1, "smooth_k": True}
    assert 0.01 < checked_blockmap(q, k, **options).density < 0.9
    ties = torch.arange(blocks) % 3
    assert kept(device, ties, topk=0.5) == [
        j for j in range(blocks) if j % 3 == 2 or (j % 3 == 1 and j < blocks // 2)
    ]


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("powers", "options"),
    [
        ((-120, 120), {"topk": 0.45}),
        ((-20, 4), {"cdfthreshd": 0.9, "scale": 0.2}),
        ((-20, 0), {"topk": 0.55, "scale": 2.0**-125}),  # Denormal scores
        ((-20, 4), {"topk": 0.55, "scale": 2.0**126}),  # Their range overflows.
    ],
)
def test_scores_that_crowd_around_the_cutoff(any_gpu, powers, options):
    """Most share a bin of the first histogram."""
    rng = np.random.default_rng(0)
    scores = rng.choice([-1, 1], 140) * 2.0 ** rng.uniform(*powers, 140)
    q, k = with_scores(any_gpu, scores, dtype=torch.bfloat16)
    assert 0.3 < checked_blockmap(q, k, **{"scale": 1} | options).density < 0.9


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_weights_that_overflow_one_histogram(device):
    q, k = with_scores(device, [1.0] * 140_000)
    assert sparge.blockmap(q, k, cdfthreshd=0.25).valid_block_num.item() == 35_000


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_nan_similarity_fails_even_a_negative_threshold(device, bad):
    q, k = with_scores(device, [0, 5, 1, 4, 2])
    k[..., 2 * 64 + 7, 2] = bad
    blocks = checked_blockmap(q, k, topk=0.2, scale=1)
    assert blocks.block_map.flatten().tolist() == [0, 1, 1, 0, 0]


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_thresholds_for_each_head(device, kind):
    q, k, _ = make_qkv(device, 700, heads=4, kv_heads=2)
    each = {
        "simthreshd1": [0.125, 0.5, 0.25, 0.75],
        "cdfthreshd": [0.5, 0.75, 1, 0.25],
        "topk": [-1, -1, 0.25, 0.5],
    }
    given = {name: kind(x) if kind is list else kind(x, device=device) for name, x in each.items()}
    blocks = checked_blockmap(q, k, **given)
    for h in range(4):
        alone = sparge.blockmap(q, k, **{name: x[h] for name, x in each.items()})
        assert torch.equal(blocks.block_map[:, h], alone.block_map[:, h])


@pytest.mark.parametrize(
    "device",
    ["cpu", "gpu", pytest.param("gfx942", marks=pytest.mark.full("takes 20 seconds"))],
    indirect=True,
)
def test_hundreds_of_heads_each_with_its_own_default(device):
    q, k, _ = make_qkv(device, 64, 256, heads=300, dim=8)
    mixed = checked_blockmap(q, k, topk=[0.25, None, -1] * 100).block_map
    assert (mixed[:, ::3].sum(-1) == 1).all()
    assert torch.equal(mixed[:, 1::3], sparge.blockmap(q, k, backend="host").block_map[:, 1::3])


@pytest.mark.parametrize("power", [-100, -70, -30, 60, 100])
def test_similarity_does_not_depend_on_magnitude(device, power):
    q, k, _ = make_qkv(device, 600)
    scaled = checked_blockmap(q * 2.0**power, k * 2.0**-power, cdfthreshd=0.7)
    assert_same_map(scaled, sparge.blockmap(q, k, cdfthreshd=0.7))
    assert scaled.density < 1


@pytest.mark.parametrize("seed", range(24))
def test_ties_overflow_and_underflow_match_the_host(any_gpu, seed):
    rng = random.Random(seed)
    dtype, powers = rng.choice([(torch.float16, (-22, 12)), (torch.bfloat16, (-132, -66, 63, 124))])
    sq, sk = sized(any_gpu, (900, 5000), (200, 700))
    q, k, _ = make_qkv(any_gpu, sq, sk, dim=rng.choice([24, 128]), dtype=torch.float64, seed=seed)
    if seed % 2:  # Nearly equal blocks, so that the last bit of a score decides.
        k = k[:, :, :64].repeat(1, 1, 79, 1)[:, :, :sk] + 1e-4 * k
    q, k = ((x * 2.0 ** rng.choice([0, *powers])).to(dtype) for x in (q, k))
    for options in ({"topk": 0.4}, {"cdfthreshd": 0.6, "simthreshd1": 0.05, "smooth_k": seed < 9}):
        assert checked_blockmap(q, k, **options).valid_block_num.min() >= 1


@pytest.mark.parametrize("dim", [40, 128, 256])
def test_similarity_matches_the_host_to_the_last_bit(device, dim):
    """Each head's threshold sits exactly on, or one step below, the similarity of its Q block."""
    q, k, _ = make_qkv(device, 101, 256, heads=sized(device, 64, 8), dim=dim)
    k[:] = k[:, :, :1]
    on = np.array([pool(x.float().cpu().numpy(), 128).similarity[0] for x in q[0]])
    for threshold, count in ((on, 4), (np.nextafter(on, np.float32(-1)), 1)):
        blocks = sparge.blockmap(q, k, topk=0.25, simthreshd1=threshold)
        assert (blocks.valid_block_num == count).all()


@pytest.mark.parametrize("options", [{"topk": 0.25}, {"simthreshd1": 0.1, "cdfthreshd": 0.9}])
@pytest.mark.parametrize("smooth_k", [False, True])
def test_captures(device, capture, options, smooth_k):
    (q, k, _), used = capture
    q, k = (x[:, :, : sized(device, None, 2500)] for x in (q, k))
    options = options | used | {"smooth_k": smooth_k}
    assert_follows_rule(checked_blockmap(q.to(device), k.to(device), **options), q, k, **options)
