"""`Within` by blocks, on every back end. The interpreter takes ten seconds for a head's sample."""

import math
from functools import partial

import pytest
import torch

import sparge
from tests.inputs import INTERPRETED, clustered_qkv, is_interpreted, make_qkv, sized
from tests.truth import assert_attention, assert_block_means, relative_l1

Budget = partial(sparge.Budget, granularity="block")
Within = partial(sparge.Within, granularity="block")


def run(qkv, blocks, **options):
    return sparge.attention(*qkv, blocks, return_stats=True, **options)


def assert_within(qkv, rel_l1, exact, **options):
    """The error is kept, and `Budget` would miss it with a density 1.3 times lower."""
    out, stats = run(qkv, Within(rel_l1, dense_last_queries=0), **options)
    assert relative_l1(out, exact) <= 1.2 * rel_l1
    fewer = Budget(stats.density / 1.3, order=stats.order, dense_last_queries=0)
    backend = "host" if is_interpreted(qkv[0]) else "auto"
    out, least = run(qkv, fewer, backend=backend, **options)
    assert relative_l1(out, exact) > rel_l1 or least.density > fewer.density


def test_real_inputs(device, capture):
    qkv, options = capture
    qkv = [x[:, : sized(device, None, 1), : sized(device, None, 650)].to(device) for x in qkv]
    exact = sparge.attention(*qkv, backend=sized(device, "auto", "host"), **options)
    for rel_l1 in sized(device, (0.02, 0.035, 0.05, 0.07, 0.1), (0.02,)):
        assert_within(qkv, rel_l1, exact, **options)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (128, 128), (200, 72), (40, 256)])
def test_other_inputs(device, is_causal, dim, v_dim):
    qkv = make_qkv(device, 3000, 3500, batch=2, heads=2, kv_heads=1, dim=dim, v_dim=v_dim)
    options = {"is_causal": is_causal, "q_offset": [500, -200] if is_causal else 0}
    assert_within(qkv, 0.05, sparge.attention(*qkv, **options), **options)


@pytest.mark.slow
def test_a_head_with_no_structure_runs_dense_beside_one_that_does_not(device):
    qkv = clustered_qkv(device, sized(device, 4096, 640), heads=2)
    for seed, x in enumerate(qkv):
        x[:, 1] = torch.randn(x.shape[2:], generator=torch.Generator().manual_seed(seed + 1))
    out, lse, stats = run(qkv, Within(0.1), return_lse=True)
    assert_block_means(out, *qkv, stats.blocks, lse=lse)
    structured, random = stats.blocks.block_map[0].float().mean((1, 2)).tolist()
    assert (structured < 0.7, random) == (True, 1)
    exact = sparge.attention(*qkv, backend="host")
    assert relative_l1(out, exact) <= 0.12
    assert relative_l1(out[:, 0], exact[:, 0]) <= 0.14


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("sharpness", [0.1, 0.3, 1, 3])
def test_random_inputs_keep_the_bound(device, is_causal, sharpness):
    q, k, v = torch.randn(3, 1, 2, 3000, 64, generator=torch.Generator().manual_seed(0)).half()
    qkv = [x.to(device) for x in (sharpness * q, k, v)]
    exact = sparge.attention(*qkv, is_causal=is_causal)
    for rel_l1 in (0.02, 0.05, 0.1):
        out = sparge.attention(*qkv, Within(rel_l1), is_causal=is_causal)
        assert relative_l1(out, exact) <= 1.2 * rel_l1


@pytest.mark.one_case
@pytest.mark.parametrize(("dim", "is_causal"), [(128, False), (200, True)])
def test_a_gpu_finds_the_density_that_the_host_does(any_gpu, dim, is_causal):
    tokens, heads = sized(any_gpu, (9000, 4), (600, 1))
    qkv = make_qkv(any_gpu, tokens, heads=heads, kv_heads=1, dim=dim, v_dim=72, dtype=torch.float16)
    _, hosts = run(qkv, Within(0.05), is_causal=is_causal, backend="host")
    _, ours = run(qkv, Within(0.05, order=hosts.order), is_causal=is_causal)
    assert hosts.density < 0.9
    assert ours.density == pytest.approx(hosts.density, rel=0.01)


@pytest.mark.parametrize(
    "mask",
    [
        {"kv_lens": 1100},
        pytest.param({"window_size": (900, 200), "softcap": 9}, marks=pytest.mark.full("is slow")),
    ],
)
def test_a_gpu_draws_the_sample_that_the_host_does(any_gpu, mask):
    """The target is low, so that the one block to which a head's count is rounded is below 3%."""
    qkv = make_qkv(any_gpu, 1300, heads=2, kv_heads=1, dtype=torch.float16)
    qkv[2][:, :, [70, 900]] *= 300
    qkv[2][..., 20] *= 30
    _, hosts = run(qkv, Within(0.04), backend="host", **mask)
    _, ours = run(qkv, Within(0.04, order=hosts.order), **mask)
    assert hosts.density < 0.9
    assert ours.density == pytest.approx(hosts.density, rel=0.03)


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_a_head_with_nan_leaves_the_others_their_bound(device):
    qkv = clustered_qkv(device, 2048, heads=2)
    qkv[2][:, 0, 5] = math.nan
    out, stats = run(qkv, Within(0.05))
    assert stats.blocks.block_map[0, 0].all()
    assert not stats.blocks.block_map[0, 1].all()
    assert relative_l1(out[:, 1], sparge.attention(*qkv)[:, 1]) <= 0.06


def test_few_queries_run_dense(device):
    qkv = make_qkv(device, 512 if device != INTERPRETED else 40, 300, heads=1)
    out, stats = run(qkv, Within(0.5))
    assert (stats.density, stats.blocks) == (1, None)
    assert_attention(out, *qkv)
