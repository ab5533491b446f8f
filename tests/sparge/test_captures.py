import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sparge
from sparge._core.arrays import moved
from sparge.bench.inputs import load
from tests.inputs import as_bshd, make_qkv

EARLIER = torch.ones(50, 50, dtype=torch.bool).tril()


def assert_holds(path, qkv, is_causal, scale):
    found = load(path)
    assert (found.is_causal, found.scale) == (is_causal, scale)
    for saved, x in zip(found.arrays, qkv, strict=True):
        torch.testing.assert_close(moved(saved, x.device), x.detach(), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_a_model_runs_as_before_and_its_calls_are_saved(device, tmp_path):
    qkv = [x.requires_grad_() for x in make_qkv(device, 50, heads=4, kv_heads=2)]

    def model():
        sdpa(qkv[0], qkv[0], qkv[0], torch.rand(50, 50).to(qkv[0]))
        first = sdpa(*qkv, is_causal=True, scale=0.3, enable_gqa=True)
        return first, sdpa(query=first[0], key=first[0], value=first[0])

    with sparge.capture(tmp_path / "new" / "folder", calls=[1, 2]) as saved:
        first, second = model()
    assert torch.equal(second, model()[1])
    assert [path.name for path in saved] == ["call_0001.safetensors", "call_0002.safetensors"]
    assert_holds(saved[0], qkv, True, 0.3)
    assert_holds(saved[1], [first] * 3, False, 0.125)


@pytest.mark.parametrize(
    ("mask", "is_causal"),
    [
        (torch.ones(1, 1, 1, 50, dtype=torch.bool), False),
        (torch.zeros(50, 50), False),
        (EARLIER, True),
        (torch.where(EARLIER, 0, torch.finfo(torch.float32).min), True),
    ],
)
def test_a_mask_that_is_empty_or_causal(tmp_path, mask, is_causal):
    qkv = make_qkv("cpu", 50, dtype=torch.float32)
    with sparge.capture(tmp_path) as saved:
        sdpa(*qkv, mask)
    assert_holds(saved[0], qkv, is_causal, 0.125)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": EARLIER.T}, "call 0. It has a mask"),
        ({"attn_mask": torch.where(EARLIER, 0, -1.0)}, "call 0. It has a mask or bias"),
        ({"dropout_p": 0.1}, r"model\.eval"),
    ],
)
def test_a_call_that_a_capture_cannot_hold(tmp_path, options, message):
    with pytest.raises(ValueError, match=message), sparge.capture(tmp_path):
        sdpa(*make_qkv("cpu", 50, dtype=torch.float32), **options)
    assert not [*tmp_path.iterdir()]


def test_calls_inside_the_attention_module_of_torch(tmp_path):
    layer, x = torch.nn.MultiheadAttention(32, 2, batch_first=True), torch.randn(1, 9, 32)
    with sparge.capture(tmp_path) as saved:
        layer(x, x, x, need_weights=False)
    assert len(saved) == 1


def test_nothing_is_missed_or_replaced_in_silence(tmp_path):
    qkv = make_qkv("cpu", 50)
    with pytest.raises(RuntimeError, match="Nothing was captured"), sparge.capture(tmp_path):
        pass
    with pytest.raises(ValueError, match=r"Calls \[7\]"), sparge.capture(tmp_path, [0, 7]):
        sdpa(*qkv)
    with pytest.raises(FileExistsError, match="another folder"), sparge.capture(tmp_path):
        sdpa(*qkv, scale=2)
    assert_holds(tmp_path / "call_0000.safetensors", qkv, False, 0.125)
    for calls, error in ((3, TypeError), ([0.5], TypeError), ([-1], ValueError), ([], ValueError)):
        with pytest.raises(error, match="calls "), sparge.capture(tmp_path, calls):
            pass


def test_saving_by_hand(tmp_path):
    qkv = make_qkv("cpu", 50, 70, v_dim=32, dtype=torch.float16)
    arrays = [x.numpy() for x in as_bshd(qkv)]
    sparge.save_capture(tmp_path / "x", *arrays, is_causal=True, layout="BSHD")
    assert_holds(tmp_path / "x", qkv, True, 0.125)
