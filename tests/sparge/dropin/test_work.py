"""`min_tokens` and the report's overall density, which both go by a call's work."""

import random

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sparge
from sparge._dropin.call import SdpaCall
from sparge._dropin.router import DENSE_BY_SCHEDULE, FEW_QUERIES, TOO_SHORT
from sparge._dropin.work import work_of
from sparge._masks.dense import ParsedMask
from tests.inputs import make_qkv

SELECTOR = sparge.MeanSim(topk=0.25)
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)


def test_the_work_is_the_number_of_visible_pairs():
    rng = random.Random(0)
    for _ in range(300):
        sq, sk, offset = rng.randint(1, 30), rng.randint(1, 30), rng.randint(-35, 35)
        left, right = (rng.choice([None, rng.randint(0, 20)]) for _ in range(2))
        distance = torch.arange(sk) - torch.arange(sq)[:, None] - offset
        is_visible = (distance >= (-99 if left is None else -left)) & (
            distance <= (0 if (is_causal := rng.random() < 0.5) else 99 if right is None else right)
        )
        mask = {"is_causal": is_causal, "q_offset": offset, "window_size": (left, right)}
        call = SdpaCall(*(torch.empty(2, 3, n, 8) for n in (sq, sk, sk)))
        assert work_of(call, ParsedMask(mask)) == 6 * is_visible.sum()


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("sq", "sk", "mask", "is_sparse"),
    [
        pytest.param(1024, 1024, {"is_causal": True}, True, id="square"),
        pytest.param(128, 1152, {"attn_mask": causal_lower_right(128, 1152)}, True, id="chunk"),
        pytest.param(64, 4096, {}, True, id="small chunk, long cache"),
        pytest.param(64, 1024, {}, False, id="small chunk, short cache"),
        pytest.param(256, 4096, {"is_causal": True}, False, id="start of a static cache"),
        pytest.param(1, 2**17, {}, False, id="decoding"),
        pytest.param(20, 2**13, {}, False, id="speculative decoding"),
        pytest.param(2**13, 512, {}, False, id="cross-attention"),
    ],
)
def test_which_calls_reach_min_tokens(sq, sk, mask, is_sparse):
    qkv = make_qkv("cpu", sq, sk, heads=1, dim=8)
    with sparge.patch(SELECTOR, min_tokens=1024) as router:
        sdpa(*qkv, **mask)
        sdpa(*make_qkv("cpu", 1024, heads=1, dim=8))
    assert router.report().passed_on == ({} if is_sparse else {TOO_SHORT: 1})
    assert router.report().sparse == 1 + is_sparse


@on_host_and_gpu
def test_a_call_that_only_its_window_makes_short_is_computed_exactly(device):
    qkv, tokens = make_qkv(device, 512), torch.arange(512, device=device)
    with sparge.patch(SELECTOR, min_tokens=512) as router:
        out = sdpa(*qkv, (tokens[:, None] - tokens).abs() <= 9)
        sdpa(*qkv)
    assert torch.equal(out, sparge.attention(*qkv, window_size=(9, 9)))
    assert (router.report().dense, router.report().passed_on) == ({TOO_SHORT: 1}, {})


@on_host_and_gpu
def test_the_overall_density_counts_dense_calls_by_their_work(device):
    rules = [None, SELECTOR, sparge.MeanSim(topk=0.5), SELECTOR]
    with sparge.patch(lambda layer, _: rules[layer], min_tokens=256) as router:
        for tokens in (128, 256, 256, 512):
            sdpa(*make_qkv(device, tokens))
        with pytest.warns(sparge.SlowPathWarning, match="dropout"):
            sdpa(*make_qkv(device, 256), dropout_p=0.1)
    report = router.report()
    assert (report.density, report.dense) == (0.375, {DENSE_BY_SCHEDULE: 1})
    assert report.overall_density == pytest.approx((1 + 4 + 4 * 0.25 + 16 * 0.5 + 4) / 29)
    assert str(report).endswith("overall density is 0.621.")


@on_host_and_gpu
def test_a_chunk_that_within_computes_exactly_counts_as_dense(device):
    with (
        pytest.warns(sparge.SlowPathWarning, match=FEW_QUERIES),
        sparge.patch(sparge.Within(), min_tokens=1024) as router,
    ):
        sdpa(*make_qkv(device, 512, 1024))
    assert router.report() == sparge.Report(0, None, {FEW_QUERIES: 1}, {})
    assert router.report().overall_density == 1


def test_a_whole_sequence_that_within_computes_exactly_has_a_density_of_1():
    with sparge.patch(sparge.Within(), min_tokens=256) as router:
        sdpa(*make_qkv("cpu", 512))
    assert router.report() == sparge.Report(1, 1.0, {}, {})
