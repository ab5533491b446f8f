"""The formats of 656 and of 584 bytes."""

import math

import pytest
import torch

from sparge._core.arrays import to_numpy
from sparge.mla import pack_fp8_cache
from tests.truth.mla import real_tokens

DEVICES = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)


def tokens(dtype):
    """Of every size, with largest values on both sides of where a scale doubles."""
    generator = torch.Generator().manual_seed(0)
    reach = 12 if dtype == torch.float16 else 120
    x = torch.randn(3, 40, 1, 576, generator=generator)
    x *= torch.exp2(torch.randint(-reach, reach, (3, 40, 1, 1), generator=generator))
    x[0, :4] = 0
    x[0, 1:4, 0, 0] = torch.tensor([446, 448, 450])
    return x.to(dtype)


@DEVICES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_value_is_the_nearest_at_the_least_scale(device, dtype):
    x = tokens(dtype).to(device)
    packed = pack_fp8_cache(x)
    assert (packed.shape, packed.dtype, packed.device) == ((3, 40, 1, 656), torch.uint8, x.device)
    assert (to_numpy(packed) == pack_fp8_cache(to_numpy(x))).all()

    scales = packed[..., 512:528].view(torch.float32).double()
    assert (torch.frexp(scales).mantissa == 0.5).all()
    assert scales[0, 1:4, 0, 0].tolist() == [1, 1, 2]
    largest = x[..., :512].double().abs().unflatten(-1, (4, 128)).amax(-1) / scales
    assert ((largest <= 448) & ((largest > 224) | (scales == 2.0**-100))).all()
    real, exact = real_tokens(packed), x.double()
    step = torch.maximum(exact[..., :512].abs() / 8, scales.repeat_interleave(128, -1) / 512)
    assert ((real - exact)[..., :512].abs() <= step / 2).all()
    assert torch.equal(real[..., 512:], x[..., 512:].bfloat16().double())


@DEVICES
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_spoils_its_own_run_alone(device, bad):
    x = torch.ones(576, device=device)
    x[130] = bad
    for packed in (pack_fp8_cache(x), torch.from_numpy(pack_fp8_cache(to_numpy(x)))):
        assert real_tokens(packed).isnan().tolist() == [128 <= i < 256 for i in range(576)]


@DEVICES
@pytest.mark.parametrize("page_size", [40, 5])
def test_deepseek_v4s_pages(device, page_size):
    x = tokens(torch.bfloat16)[:, :page_size, :, :512].to(device)
    x[2, 1, 0, 70] = math.inf
    packed = pack_fp8_cache(x)
    assert packed.shape == (3, page_size, 1, 584) and packed.stride(0) % 16 == 0
    real = real_tokens(packed)
    on_host = real_tokens(torch.from_numpy(pack_fp8_cache(to_numpy(x))))
    torch.testing.assert_close(real.cpu(), on_host, rtol=0, atol=0, equal_nan=True)
    assert real.isnan().sum() == 64 and real[2, 1, 0, 64:128].isnan().all()
    assert torch.equal(real[..., 448:], x[..., 448:].double())
    largest = x[:2].double().abs().unflatten(-1, (8, 64)).amax(-1).repeat_interleave(64, -1)
    step = torch.maximum(x[:2].abs() / 8, (largest / 224).clamp(min=2.0**-100) / 512)
    assert ((real - x)[:2].abs() <= step / 2).all()


def test_views_and_no_tokens():
    x = tokens(torch.bfloat16)
    view = x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    assert torch.equal(pack_fp8_cache(view), pack_fp8_cache(x))
    assert pack_fp8_cache(x[:0]).shape == pack_fp8_cache(to_numpy(x[:0])).shape == (0, 40, 1, 656)


def test_bad_tokens():
    with pytest.raises(ValueError, match=r"\[4, 512\], but its last axis must have 576"):
        pack_fp8_cache(torch.ones(4, 512))
    with pytest.raises(TypeError, match="tokens is uint8"):
        pack_fp8_cache(torch.ones(576, dtype=torch.uint8))
    with pytest.raises(TypeError, match="not list"):
        pack_fp8_cache([1.0] * 576)
