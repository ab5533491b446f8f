"""`Budget` by blocks, and reuse, on every back end."""

import math
import random
from functools import partial

import pytest
import torch

import sparge
from tests.inputs import INTERPRETED, as_bshd, clustered_qkv, make_qkv, random_case, sized
from tests.truth import assert_attention, assert_block_means, relative_l1

Budget = partial(sparge.Budget, granularity="block")


def run(qkv, blocks, **options):
    return sparge.attention(*qkv, blocks, return_stats=True, **options)


@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_and_options(device, seed):
    rng = random.Random(seed)
    qkv, options = random_case(rng, device)
    if device == INTERPRETED and seed >= 3:  # To save time
        qkv = [x[:1, :1] for x in qkv]
        options |= {"q_offset": rng.randint(-99, 300)} if "q_offset" in options else {}
    options["scale"] = rng.choice([None, None, 0.03, -0.1, 0])
    budget = Budget(
        rng.choice([0.01, 0.3, 0.6]),
        dense_ranges=[(-9, None)] * (seed % 3 == 0),
        dense_last_queries=(0, 64)[seed % 4 == 3],
    )
    if rng.random() < 0.5:
        out, lse, stats = run(qkv, budget, return_lse=True, **options)
    else:
        out, lse, stats = run(as_bshd(qkv), budget, return_lse=True, layout="BSHD", **options)
        out = out.transpose(1, 2)
    assert_block_means(out, *qkv, stats.blocks, lse=lse, **options)


@pytest.mark.one_case
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_gpu_chooses_as_the_host_does(any_gpu, is_causal):
    """Small whole numbers make the logits exact, so the orders must be equal."""
    sq, sk = sized(any_gpu, (5000, 9001), (400, 2200))
    qkv = [(2 * x).round() for x in make_qkv(any_gpu, sq, sk, heads=2, kv_heads=1)]
    budget = Budget(0.4, dense_ranges=[(3, 20), (-70, -2)])
    options = {"scale": 0.02, "is_causal": is_causal, "q_offset": (sk - sq) * is_causal}
    ours, hosts = (run(qkv, budget, backend=x, **options)[1] for x in ("auto", "host"))
    if not is_causal:
        assert torch.equal(ours.order.q, hosts.order.q)
        assert torch.equal(ours.order.k, hosts.order.k)
    assert ours.density == hosts.density
    assert (ours.blocks.block_map == hosts.blocks.block_map).float().mean() > 0.99


@pytest.mark.one_case
@pytest.mark.parametrize("tokens", ["themes", "all equal", "zeros"])
def test_each_head_spends_exactly_its_budget(device, tokens):
    qkv = make_qkv(device, 260, 900)
    if tokens != "themes":
        qkv = [x[:, :, :1].expand_as(x) * (tokens != "zeros") for x in qkv]
    out, stats = run(qkv, Budget(0.3))
    assert stats.blocks.block_map.sum((2, 3)).tolist() == [[int(0.3 * 3 * 15)] * 2]
    assert stats.blocks.block_map.any(3).all()
    assert out.isfinite().all()


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("density", "last", "dense_from", "kept"),
    [
        (0.7, 64, 5, int(0.7 * 162)),
        (0.3, 64, 5, int(0.3 * 130) + 32),  # 32 blocks are more than half of the budget.
        (0.7, 129, 4, int(0.7 * 100) + 62),
        (0.1, 2**40, 0, 162),
    ],
)
def test_the_blocks_of_the_last_queries_in_the_budget(device, density, last, dense_from, kept):
    """The six Q blocks see 22, 24, ... 32 K blocks."""
    qkv, budget = make_qkv(device, 768, 2048, heads=1), Budget(density, dense_last_queries=last)
    _, stats = run(qkv, budget, is_causal=True, q_offset=1280)
    counts = stats.blocks.block_map[0, 0].sum(1).tolist()
    assert counts[dense_from:] == [22, 24, 26, 28, 30, 32][dense_from:]
    assert sum(counts) == kept


@pytest.mark.quick
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_full_budget_is_exact(device, is_causal):
    qkv = make_qkv(device, 300, 333, heads=1)
    out, stats = run(qkv, Budget(1), is_causal=is_causal)
    assert stats.density == 1
    assert_attention(out, *qkv, is_causal=is_causal)


def test_similar_tokens_are_found_wherever_they_lie(device):
    qkv = clustered_qkv(device, sized(device, 4096, 1024), heads=1)
    exact = sparge.attention(*qkv, backend="host")
    error = relative_l1(sparge.attention(*qkv, Budget(0.25)), exact)
    top_k = sparge.attention(*qkv, sparge.MeanSim(topk=0.5), backend="host")
    assert error < min(0.1, relative_l1(top_k, exact) / 3)


@pytest.mark.slow
def test_q_blocks_with_many_tiles_of_block_means(device):
    qkv = make_qkv(device, sized(device, 700, 9), sized(device, 33000, 8300), heads=1)
    options = {"is_causal": True, "q_offset": qkv[1].shape[2] - qkv[0].shape[2]}
    out, lse, stats = run(qkv, Budget(0.05, dense_last_queries=0), return_lse=True, **options)
    assert_block_means(out, *qkv, stats.blocks, lse=lse, **options)


@pytest.mark.parametrize("later", [1e4, math.nan, math.inf])
def test_no_output_draws_on_a_later_value(device, later):
    q, k, v = make_qkv(device, 768, heads=1)
    budget = Budget(0.6, dense_last_queries=0)
    before = sparge.attention(q, k, v, budget, is_causal=True)
    # A P of 0 cannot hide a NaN within a block that is computed.
    first = 600 if later == 1e4 else 640
    v[:, :, first:] = later
    after = sparge.attention(q, k, v, budget, is_causal=True)
    assert torch.equal(after[:, :, :first], before[:, :, :first])


def test_later_tokens_reach_an_output_only_through_the_choice(device):
    qkv = make_qkv(device, 768, heads=1)
    before, stats = run(qkv, Budget(0.6, dense_last_queries=0), is_causal=True)
    for x in qkv:
        x[:, :, 700:] *= -3
    after = sparge.attention(*qkv, stats.blocks, is_causal=True)
    assert torch.equal(after[:, :, :700], before[:, :, :700])


def test_nan_stays_within_its_head(device):
    qkv = make_qkv(device, 300)
    clean = sparge.attention(*qkv, Budget(0.5))
    for x in qkv:
        x[:, 0, 0::7] = math.nan
    assert torch.equal(sparge.attention(*qkv, Budget(0.5))[:, 1], clean[:, 1])


def test_values_near_the_top_of_the_range(device):
    q, k, v = make_qkv(device, 130, 400, heads=1, dtype=torch.float16)
    qkv = 30 * q, 30 * k, 6e4 * v.sign()
    out, stats = run(qkv, Budget(0.4))
    assert_block_means(out, *qkv, stats.blocks)


def test_an_order_and_a_selection_are_used_again(device):
    qkv, next_step = (make_qkv(device, 300, 500, kv_heads=1, seed=seed) for seed in (0, 1))
    out, stats = run(qkv, Budget(0.4))
    assert torch.equal(sparge.attention(*qkv, Budget(0.4, order=stats.order)), out)
    assert torch.equal(sparge.attention(*qkv, stats.blocks.to(None).to(device)), out)

    for blocks in (stats.blocks, Budget(0.4, order=stats.order)):
        out, again = run(next_step, blocks)
        assert torch.equal(again.order.k, stats.order.k)
        assert torch.equal(again.blocks.block_map, stats.blocks.block_map) == (
            blocks is stats.blocks
        )
        assert_block_means(out, *next_step, again.blocks)


def test_a_selection_follows_a_causal_mask_that_has_moved(device):
    qkv = make_qkv(device, 300, 900, heads=1)
    _, stats = run(qkv, Budget(0.3, dense_last_queries=0), is_causal=True, q_offset=600)
    out, again = run(qkv, stats.blocks, is_causal=True, q_offset=333)
    assert again.blocks.block_map[0, 0, 0, 5:].tolist() == [1, 1, 1] + [0] * 7
    assert_block_means(out, *qkv, again.blocks, is_causal=True, q_offset=333)


def test_a_selection_may_keep_nothing(device):
    qkv = make_qkv(device, 130, 200, heads=1)
    nothing = sparge.Selection(torch.zeros(1, 1, 2, 4, dtype=torch.uint8, device=device))
    assert_block_means(sparge.attention(*qkv, nothing), *qkv, nothing)


def test_the_stats_of_other_blocks_can_be_used_again_too(device):
    qkv = make_qkv(device, 300, heads=1)
    for blocks in (None, sparge.MeanSim(topk=0.4)):
        out, stats = run(qkv, blocks)
        assert stats.order is None
        assert torch.equal(sparge.attention(*qkv, stats.blocks), out)


def test_a_damaged_order_stays_within_the_tensors(any_gpu):
    qkv = make_qkv(any_gpu, 200, heads=1)
    wild = torch.arange(200, dtype=torch.int32, device=any_gpu).expand(1, 1, -1).clone()
    wild[..., -1] = -(2**31)  # Counts as the last token
    out = sparge.attention(*qkv, Budget(1, order=sparge.TokenOrder(wild, wild)))
    assert_attention(out, *qkv)


def test_many_q_blocks_and_long_runs(gpu):
    qkv = clustered_qkv(gpu, 70001, heads=3, dim=128)
    out, stats = run(qkv, Budget(0.25))
    assert 0.2499 < stats.density <= 0.25
    assert_block_means(out, *qkv, stats.blocks, queries=range(0, 70001, 701))
    assert relative_l1(out, sparge.attention(*qkv)) < 0.05
    assert all(torch.equal(sparge.attention(*qkv, Budget(0.25)), out) for _ in range(20))


TARGETS = {
    "image_layer01": 0.042,
    "image_layer10": 0.035,
    "text_layer02": 0.013,
    "text_layer18": 0.013,
}


def test_real_inputs(device, capture, request):
    qkv, options = capture
    qkv = [x[:, :, : sized(device, None, 650)].to(device) for x in qkv]
    exact = sparge.attention(*qkv, backend=sized(device, "auto", "host"), **options)
    whole = qkv[0].shape[2] > 4096
    density = 0.25 if whole else 0.6  # In a short sequence, the forced blocks take much.
    out, stats = run(qkv, Budget(density, dense_last_queries=64 * whole), **options)
    top_k = sparge.attention(*qkv, sparge.MeanSim(topk=density), backend="host", **options)
    assert stats.density <= density
    assert relative_l1(out, exact) <= 0.7 * relative_l1(top_k, exact)
    if whole:
        name = request.node.callspec.params["capture"].stem
        assert relative_l1(out, exact) <= TARGETS.get(name, math.inf)
