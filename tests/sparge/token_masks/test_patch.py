"""A `TokenMask` as the blocks of `patch` and of `scaled_dot_product_attention`."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sparge
from tests.inputs import make_qkv
from tests.truth import assert_attention


def same_third(b, h, q, k):
    return q % 3 == k % 3


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


def thirds(device):
    order = (torch.arange(384) % 3).argsort(stable=True)
    return sparge.token_mask((384, 384), mask_mod=same_third, order=order, device=device)


def test_it_joins_a_calls_padding_and_the_report_has_its_density(device):
    qkv, keys = make_qkv(device, 384), torch.arange(384, device=device)[None] < 300
    with sparge.patch(thirds(device), min_tokens=0) as router:
        out = sdpa(*qkv, attn_mask=keys[:, None, None])
    assert_attention(out, *qkv, mask_mod=same_third, key_padding_mask=keys)
    assert (router.report().sparse, router.report().density) == (1, pytest.approx(1 / 3))
    direct = sparge.scaled_dot_product_attention(*qkv, keys[:, None, None], blocks=thirds(device))
    assert torch.equal(direct, out)


@pytest.mark.parametrize(
    ("tokens", "options", "reason"),
    [
        (380, {}, "for other lengths"),
        (384, {"is_causal": True}, "cannot be joined"),
        (384, {"attn_mask": torch.arange(384 * 384).view(384, 384) % 5 > 0}, "cannot be joined"),
    ],
)
def test_a_call_that_it_does_not_fit_falls_back(tokens, options, reason):
    qkv = make_qkv("cpu", tokens)
    with (
        pytest.warns(sparge.SlowPathWarning, match=reason),
        sparge.patch(thirds("cpu"), min_tokens=0),
    ):
        out = sdpa(*qkv, **options)
    assert torch.equal(out, sdpa(*qkv, **options))
