"""Bad input gets a clear error."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import sparge
from tests.inputs import BACKEND, make_qkv, random_map

GOOD = (2, 4, 100, 64)


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("q", "k", "v", "message"),
    [
        ((4, 100, 64), GOOD, GOOD, "q has shape .* four axes"),
        (GOOD, (2, 4, 0, 64), (2, 4, 0, 64), "none empty"),
        (GOOD, (1, 4, 100, 64), (1, 4, 100, 64), "batch of 2 and k of 1"),
        (GOOD, (2, 3, 100, 64), (2, 3, 100, 64), '4 heads and k has 3.*layout="BSHD"'),
        (GOOD, (2, 4, 100, 32), GOOD, "head size of 64 and k of 32"),
        (GOOD, GOOD, (2, 4, 99, 64), "differ only in the head size"),
        (GOOD, GOOD, (2, 4, 100, 20), "v has a head size of 20.*multiple of 8"),
        ((2, 4, 100, 264), (2, 4, 100, 264), GOOD, "up to 256"),
        ((2, 4, 2**30, 64), GOOD, GOOD, "too large"),
    ],
)
def test_shapes(device, q, k, v, message):
    one = torch.ones((), dtype=torch.float16, device=device)
    with pytest.raises(ValueError, match=message):
        sparge.attention(one.expand(q), one.expand(k), one.expand(v))


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"topk": 0}, ValueError, "topk is 0"),
        ({"topk": 1.5}, ValueError, "topk is 1.5"),
        ({"topk": [0.5, 0]}, ValueError, "topk is 0"),
        ({"topk": True}, TypeError, "topk must be a number"),
        ({"topk": "0.5"}, TypeError, "topk must be a number"),
        ({"topk": [0.5] * 3}, ValueError, "3 values.*2 query heads"),
        ({"topk": []}, ValueError, "0 values"),
        ({"topk": np.ones((2, 2))}, TypeError, "topk must be a number"),
        ({"cdfthreshd": 98}, ValueError, "from 0 to 1"),
        ({"cdfthreshd": -0.1}, ValueError, "from 0 to 1"),
        ({"cdfthreshd": None}, TypeError, "cdfthreshd must be a number"),
        ({"simthreshd1": math.nan}, ValueError, "simthreshd1 is NaN"),
        ({"blkq": 32}, ValueError, "64 or 128"),
        ({"blkk": 64.0}, ValueError, "64 or 128"),
        ({"layout": "HND"}, ValueError, "'BHSD', 'BSHD'"),
        ({"backend": "tpu"}, ValueError, "'auto', 'host'"),
        ({"scale": math.inf}, ValueError, "finite"),
        ({"scale": math.nan}, ValueError, "scale is NaN"),
        ({"is_causal": "false"}, TypeError, "True or False"),
        ({"q_offset": 3}, ValueError, "needs is_causal=True"),
        ({"q_offset": 1.5, "is_causal": True}, TypeError, "integer"),
        ({"q_offset": [1, 2], "is_causal": True}, ValueError, "2 values.*1 sequences"),
    ],
)
def test_options(device, options, error, message):
    with pytest.raises(error, match=message):
        sparge.blockmap(*make_qkv(device, 100)[:2], **options)


def test_kinds_and_dtypes(device):
    q, k, v = make_qkv(device, 100, dtype=torch.float16)
    for qkv, message in [
        ((q.tolist(), k, v), "q must be a torch tensor or a NumPy array"),
        ((q, k.cpu().numpy(), v), "k is a NumPy array"),
        ((q, k, v.bfloat16()), "q is float16 and v is bfloat16"),
        ((q.double(), k.double(), v.double()), "q is float64.*Cast"),
        ((q, k.to_sparse(), v), "not sparse"),
    ]:
        with pytest.raises(TypeError, match=message):
            sparge.attention(*qkv)


def test_float32_is_refused_for_a_gpu():
    with pytest.raises(TypeError, match="takes float16 or bfloat16"):
        sparge.attention(*make_qkv("cpu", 100, dtype=torch.float32), backend="cuda")


def test_an_unknown_device():
    with pytest.raises(ValueError, match="cannot compute on meta"):
        sparge.attention(*make_qkv("meta", 100))


def test_mixed_devices(gpu):
    q, k, v = make_qkv(gpu, 100)
    with pytest.raises(ValueError, match="k is a tensor on cpu"):
        sparge.attention(q, k.cpu(), v)
    with pytest.raises(ValueError, match=r"blocks\.to\(device\)"):
        sparge.attention(q, k, v, random_map(q.cpu(), k))
    with pytest.raises(ValueError, match="q_offset is a tensor on cuda"):
        sparge.blockmap(q.cpu(), k.cpu(), is_causal=True, q_offset=torch.tensor(1, device=gpu))
    with pytest.raises(ValueError, match=f"on a {BACKEND[gpu]} GPU"):
        sparge.attention(q, k, v, backend="cuda" if torch.version.hip else "hip")


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (np.zeros((2, 2), np.float32), TypeError, "additive mask"),
        (np.ones(4, bool), ValueError, r"\[nq, nk\]"),
        (np.ones((0, 4), bool), ValueError, "no empty axis"),
        ([[1]], TypeError, "torch tensor or a NumPy array"),
    ],
)
def test_masks(mask, error, message):
    with pytest.raises(error, match=message):
        sparge.BlockMap.from_mask(mask, blkq=64, blkk=64)


def test_a_map_with_altered_arrays(device):
    q, k, v = make_qkv(device, 300)
    blocks = random_map(q, k)
    with pytest.raises(TypeError, match="must be int32"):
        sparge.attention(q, k, v, dataclasses.replace(blocks, lut=blocks.lut.long()))
    with pytest.raises(ValueError, match="64 or 128"):
        sparge.attention(q, k, v, dataclasses.replace(blocks, blkq=100))
    short = dataclasses.replace(blocks, valid_block_num=blocks.valid_block_num[:, :1])
    with pytest.raises(ValueError, match="valid_block_num has shape"):
        sparge.attention(q, k, v, short)


def test_a_size_that_cannot_fit_is_refused(device):
    x = torch.ones(256, dtype=torch.float16, device=device).expand(1, 60, 2**29, 256)
    reason = "threads at most" if BACKEND[device] == "hip" else "memory"
    with pytest.raises(RuntimeError, match=reason):
        sparge.blockmap(x, x)
    with pytest.raises(RuntimeError, match=reason):
        sparge.attention(x, x, x)


def test_a_missing_cuda_names_the_cure():
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    with pytest.raises(RuntimeError, match='backend="host"'):
        sparge.attention(*make_qkv("cpu", 100), backend="cuda")


def test_a_selector_is_a_frozen_value():
    assert {sparge.MeanSim(topk=np.array([0.5, 1]))} == {sparge.MeanSim(topk=[0.5, 1.0])}
    with pytest.raises(dataclasses.FrozenInstanceError):
        sparge.MeanSim().topk = 0.5


@pytest.mark.parametrize("selector", [sparge.Budget, sparge.Within])
@pytest.mark.parametrize(
    ("goal", "error", "message"),
    [
        (0, ValueError, "is 0.0, but must be .* above 0 and up to 1"),
        (25, ValueError, "is 25.0"),
        (math.nan, ValueError, "is NaN"),
        ("0.25", TypeError, "must be a number"),
        ([0.25, 0.5], TypeError, "must be a number"),
    ],
)
def test_goals(selector, goal, error, message):
    with pytest.raises(error, match=message):
        selector(goal)


def test_an_order_or_a_selection_that_does_not_fit(device):
    q, k, v = make_qkv(device, 200)
    _, stats = sparge.attention(q, k, v, sparge.Budget(), return_stats=True, backend="host")
    for blocks in (stats.blocks, sparge.Budget(order=stats.order)):
        with pytest.raises(ValueError, match=r"order of q has shape \[1, 2, 200\].*\[1, 2, 199\]"):
            sparge.attention(q[:, :, 1:], k, v, blocks)
        with pytest.raises(ValueError, match="causal mask tokens keep their order"):
            sparge.attention(q, k, v, blocks, is_causal=True)
    with pytest.raises(ValueError, match=r"selection has shape \[1, 2, 2, 4\]"):
        sparge.attention(q, k[:, :, :64], v[:, :, :64], sparge.Selection(stats.blocks.block_map))
    with pytest.raises(TypeError, match=r"TokenOrder or None.*stats\.order"):
        sparge.Within(order=stats)
    with pytest.raises(TypeError, match="int64, but must be int32"):
        sparge.TokenOrder(stats.order.q.long(), stats.order.k)
    with pytest.raises(TypeError, match="bool, but must be uint8"):
        sparge.Selection(stats.blocks.block_map.bool())
    if device == "cpu":
        twice = sparge.TokenOrder(stats.order.q, stats.order.k.clamp(min=1))
        with pytest.raises(ValueError, match="order of k must list each token"):
            sparge.attention(q, k, v, sparge.Budget(order=twice))
    else:
        with pytest.raises(ValueError, match=r"order of q is a NumPy array.*\.to\(device\)"):
            sparge.attention(q, k, v, stats.blocks.to(None))
