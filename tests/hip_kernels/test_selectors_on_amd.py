"""The selectors' kernels on the AMD targets beside gfx942, in the interpreter.

SPARGE_EMULATE_ARCH runs the tests of every back end there, which takes far longer.
"""

from functools import partial

import pytest
import torch

import sparge
from sparge._select.meansim import plan as plans
from tests.inputs import make_qkv
from tests.isa.targets import RDNA
from tests.stress.spy import gpu_of, watching
from tests.tiers import full
from tests.truth import assert_block_means, checked_attention, checked_blockmap

on_each_target = pytest.mark.parametrize(
    "device", ["gfx950", *full(["gfx90a"]), *RDNA], indirect=True
)


def whole_numbers(device, sq, sk):
    """Their logits are exact, so the orders must equal the host's."""
    return [(2 * x).round() for x in make_qkv(device, sq, sk, heads=1, dtype=torch.float16)]


def on_both(qkv, blocks, **options):
    """The GPU's stats and the host's, after a check of the GPU's output."""
    options |= {"scale": 0.02}
    out, lse, ours = sparge.attention(*qkv, blocks, return_lse=True, return_stats=True, **options)
    assert_block_means(out, *qkv, ours.blocks, lse=lse, **options)
    return ours, sparge.attention(*qkv, blocks, return_stats=True, backend="host", **options)[1]


@on_each_target
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("kernel", "few_products", "compute_units", "options"),
    [
        ("score_and_select", 2**30, 1, {"topk": 0.3, "is_causal": True, "q_offset": 2000}),
        ("score_few_blocks", 0, 1000, {"cdfthreshd": 0.8, "as_spargeattn": True}),
        ("score_blocks", 0, 1, {"cdfthreshd": 0.5, "smooth_k": True}),
    ],
    ids=["fused", "few blocks", "many blocks"],
)
def test_the_block_map_is_the_hosts(
    device, monkeypatch, kernel, few_products, compute_units, options
):
    """A row has more blocks than a wave has lanes."""
    q, k, _ = make_qkv(device, 300, 2300, heads=2, kv_heads=1, dtype=torch.float16)
    monkeypatch.setattr(plans, "FEW_PRODUCTS", few_products)
    monkeypatch.setattr(gpu_of(device), "compute_units", compute_units)
    plans.plan_blockmap.cache_clear()
    with watching(device) as seen:
        blocks = checked_blockmap(q, k, simthreshd1=-1, **options)
    assert kernel in seen.kernels
    assert 0 < blocks.density < 0.9


@pytest.mark.one_case
@pytest.mark.parametrize(
    "device", ["gfx950", "gfx1100", *full(["gfx90a", "gfx1201"])], indirect=True
)
def test_budget_chooses_as_the_host_does(device):
    ours, hosts = on_both(whole_numbers(device, 130, 520), sparge.Budget(0.4, granularity="block"))
    assert torch.equal(ours.order.q, hosts.order.q)
    assert torch.equal(ours.order.k, hosts.order.k)
    assert torch.equal(ours.blocks.block_map, hosts.blocks.block_map)


@on_each_target
@pytest.mark.full("its sample takes 20 seconds")
def test_within_finds_the_density_that_the_host_does(device):
    ours, hosts = on_both(whole_numbers(device, 513, 520), sparge.Within(0.1, granularity="block"))
    assert hosts.density < 0.9
    assert ours.density == pytest.approx(hosts.density, rel=0.01)


@on_each_target
@pytest.mark.full("takes a minute")
@pytest.mark.parametrize("kind", [sparge.Budget, sparge.Within])
def test_single_keys_are_drawn_as_on_the_host(device, kind):
    qkv = make_qkv(device, 520, 700, heads=1, dim=128)
    amount = {sparge.Budget: 0.4, sparge.Within: 0.05}[kind]
    selector = partial(kind, amount, granularity="key")
    hosts = sparge.attention(*qkv, selector(), return_stats=True, backend="host")[1]
    ours = checked_attention(*qkv, selector(order=hosts.order))[1]
    assert hosts.density < 0.9
    assert ours.density == pytest.approx(hosts.density, rel=0.02)
