"""`softcap` on every back end."""

import pytest
import torch

import sparge
from tests.inputs import make_qkv, sized
from tests.supports import granularity_on
from tests.truth import assert_follows_rule, checked_attention, checked_blockmap, relative_l1
from tests.variant_inputs import HEAD_SIZES, KINDS, make_blocks, masked_qkv, small_qkv


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_blocks(device, kind):
    q, k, v = small_qkv(device, batch=1)
    layout = ["BHSD", "BSHD"][KINDS.index(kind) % 2]
    checked_attention(q, k, v, make_blocks(kind, q, k, 1), layout=layout, softcap=3.0)


@pytest.mark.one_case
@pytest.mark.parametrize(("dim", "v_dim"), HEAD_SIZES[1::2])
def test_head_sizes(device, dim, v_dim):
    qkv = make_qkv(device, 70, 200, kv_heads=1, dim=dim, v_dim=v_dim, dtype=torch.float16)
    checked_attention(*qkv, softcap=2.0, is_causal=True, q_offset=100)


@pytest.mark.parametrize(
    ("mask", "kind"), [("left padding", "dense"), ("all at once", "MeanSim"), ("holes", "Budget")]
)
def test_masks_apply_after_the_cap(device, mask, kind):
    """A hidden key whose logit was capped would count with P = exp(-cap)."""
    (q, k, v), masks = masked_qkv(device, mask)
    checked_attention(q, k, v, make_blocks(kind, q, k), softcap=1.5, **masks)


@pytest.mark.parametrize(
    ("softcap", "scale"), [(1e-3, None), (30, 0), (5, -0.2), (50, 1e-20), (50, 1), (1e4, None)]
)
def test_any_cap_and_scale(device, softcap, scale):
    checked_attention(*make_qkv(device, 70, 200, heads=1), softcap=softcap, scale=scale)


def test_huge_logits_saturate(device):
    q, k, v = make_qkv(device, 70, 200, heads=1)
    checked_attention(q * 2.0**40, k * 2.0**40, v, softcap=20.0)


def test_a_cap_of_zero_is_off(device):
    qkv = make_qkv(device, 70, 200, heads=1)
    assert torch.equal(sparge.attention(*qkv, softcap=0), sparge.attention(*qkv))


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_rule_sees_capped_scores(device, is_causal):
    q, k, _ = make_qkv(device, sized(device, 2000, 600), kv_heads=1)
    rule = {"cdfthreshd": 0.8, "simthreshd1": -1, "blkq": 64, "is_causal": is_causal}
    blocks = checked_blockmap(q, k, softcap=2.0, **rule)
    assert_follows_rule(blocks, q, k, softcap=2.0, **rule)
    assert blocks.density > sparge.blockmap(q, k, backend="host", **rule).density


def test_the_map_equals_the_hosts_where_scores_saturate_or_are_nan(any_gpu):
    q, k, _ = make_qkv(any_gpu, 200, 700, heads=1)
    k[:, :, 70], k[:, :, 200] = torch.nan, torch.inf
    assert checked_blockmap(q, k, topk=0.4, softcap=0.2).density < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("is_causal", [False, True])
def test_within_measures_the_capped_attention(device, is_causal):
    qkv = make_qkv(device, 2500, kv_heads=1)
    options = {"is_causal": is_causal, "softcap": 4.0}
    out, stats = checked_attention(*qkv, sparge.Within(0.05), **options)
    assert 0.02 < relative_l1(out, sparge.attention(*qkv, **options)) <= 0.06
    assert stats.density < 0.9


def test_a_gpu_ranks_capped_blocks_as_the_host_does(any_gpu):
    qkv = make_qkv(any_gpu, *sized(any_gpu, (4000, 4000), (260, 1500)), heads=1)
    options = {"softcap": 1.0, "is_causal": True, "q_offset": 1240, "return_stats": True}
    budget = sparge.Budget(0.4, granularity=granularity_on(any_gpu))
    ours, hosts = (
        sparge.attention(*qkv, budget, backend=x, **options)[1].blocks.block_map
        for x in ("auto", "host")
    )
    assert (ours == hosts).float().mean() > 0.96
