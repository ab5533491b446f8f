"""What FP8 inputs and `precision="int8_fp8"` share: P and V are multiplied in 8 bits."""

import math

import pytest
import torch

import sparge
from sparge._attention import plan as plans
from tests.inputs import make_qkv
from tests.truth import real_values, relative_l1

pytestmark = pytest.mark.parametrize("mode", ["fp8", "int8"])


def in_mode(mode, qkv):
    if mode == "int8":
        return qkv, {"precision": "int8_fp8"}
    return [x.to(torch.float8_e4m3fn) for x in qkv], {}


@pytest.mark.parametrize(("octaves", "keys"), [(12, 32), (24, 2048)])
def test_small_weights_survive_beside_a_sink(device, mode, octaves, keys):
    """In its tile by the factor before the rounding, and in the others by their own maximum."""
    q, k, v = (torch.zeros_like(x) for x in make_qkv(device, 1, keys, heads=1))
    q[..., 0], k[:, :, 0, 0], v[:, :, 1:] = 1, octaves, 1
    qkv, options = in_mode(mode, (q, k, v))
    out = sparge.attention(*qkv, scale=math.log(2), **options)
    expected = torch.full_like(out, (keys - 1) * 2.0**-octaves)
    torch.testing.assert_close(out, expected, rtol=0.1, atol=0)


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("fewest_keys", [2**10, 2**20], ids=["split", "whole"])
def test_a_long_sum_of_one_sign_stays_accurate(device, mode, fewest_keys, monkeypatch, request):
    """Rounding errors cancel over so many keys. What a short accumulator loses does not."""
    monkeypatch.setattr(plans, "MIN_KEYS_IN_SPLIT", fewest_keys)
    plans.plan_attention.cache_clear()
    request.addfinalizer(plans.plan_attention.cache_clear)
    q, k, v = make_qkv(device, 8, 2**17, heads=1)
    qkv, options = in_mode(mode, (q / 8, k, 1 + v.abs()))
    q, k, v = (x.double() for x in real_values(*qkv))
    exact = (q @ k.mT / 8).softmax(3) @ v
    assert relative_l1(sparge.attention(*qkv, **options), exact) < 2**-8


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_the_largest_float16_values_stay_finite(device, mode, softcap):
    q, k, v = make_qkv(device, 70, 200, heads=1, dtype=torch.float16)
    v[:], options = v[:, :, :1].sign() * 65504, {"softcap": softcap}
    if mode == "fp8":
        v, options = v.sign() * 448, options | {"scale_v": 65504 / 448, "out_dtype": v.dtype}
    qkv, more = in_mode(mode, (q, k, v))
    out = sparge.attention(*qkv, **options, **more)
    assert ((out.abs() > 0.9 * 65504) & out.isfinite()).all()


def test_gfx90a_says_that_it_has_no_fp8(gfx90a, mode):
    qkv, options = in_mode(mode, make_qkv(gfx90a, 9))
    with pytest.raises(RuntimeError, match="gfx90a"):
        sparge.attention(*qkv, **options)
