"""FP8 inputs on every back end."""

import ml_dtypes
import numpy as np
import pytest
import torch

import sparge
from sparge._runtime.device import open_device
from tests.inputs import BACKEND, make_qkv, sized
from tests.truth import assert_follows_rule, checked_attention, checked_blockmap, real_values
from tests.variant_inputs import (
    HEAD_SIZES,
    KINDS,
    alibi,
    as_fp8,
    make_blocks,
    masked_qkv,
    small_qkv,
)

FORMATS = "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_blocks(device, kind):
    (q, k, v), scales = as_fp8(small_qkv(device, batch=1))
    layout = ["BHSD", "BSHD"][KINDS.index(kind) % 2]
    checked_attention(q, k, v, make_blocks(kind, q, k, 1), layout=layout, **scales)


@pytest.mark.parametrize(("dim", "v_dim"), HEAD_SIZES)
def test_head_sizes_in_e5m2_with_a_float16_output(device, dim, v_dim):
    qkv = make_qkv(device, 70, 200, kv_heads=1, dim=dim, v_dim=v_dim)
    qkv, scales = as_fp8(qkv, torch.float8_e5m2)
    checked_attention(*qkv, out_dtype=torch.float16, is_causal=True, q_offset=100, **scales)


@pytest.mark.every_entry
@pytest.mark.parametrize("name", FORMATS)
def test_every_finite_value_is_read_exactly_or_its_format_is_refused(device, name):
    """The same bits mean twice as much in OCP as in FNUZ, and their NaNs differ."""
    dtype = getattr(torch, name)
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0, 0)
    values = values.reshape(1, 4, 1, 64).to(device)
    eye, zeros = torch.eye(64, device=device).expand(1, 4, -1, -1), torch.zeros_like(values)

    def attend(*qkv):
        return sparge.attention(*(x.to(dtype) for x in qkv), scale=1.0, return_lse=True)

    if "fnuz" in name and device != "cpu" and open_device(BACKEND[device], 0).target != "gfx942":
        with pytest.raises(TypeError, match=name):
            attend(zeros, zeros, values)
        return
    assert torch.equal(attend(zeros, zeros, values)[0].float(), values)
    for q, k in ((eye, values), (eye * values, zeros + 1)):
        lse = attend(q, k, zeros)[1]
        torch.testing.assert_close(lse, values[:, :, 0], rtol=1e-5, atol=1e-5)


def test_scales_in_each_form(device):
    qkv, scales = as_fp8(make_qkv(device, 9, 100, heads=4, kv_heads=2))
    expected, _ = checked_attention(*qkv, **scales)
    tensors = {name: torch.tensor(x, device=device) for name, x in scales.items()}
    assert torch.equal(sparge.attention(*qkv, **tensors, out_dtype="bfloat16"), expected)
    checked_attention(*qkv, scale_q=1e-4, scale_v=tensors["scale_v"][1], scale=-0.1)


def test_numpy_arrays(device):
    qkv, scales = as_fp8(make_qkv(device, 9, 100))
    arrays = [x.view(torch.uint8).cpu().numpy().view(ml_dtypes.float8_e4m3fn) for x in qkv]
    out = sparge.attention(*arrays, backend=BACKEND[device], **scales)
    assert out.dtype == ml_dtypes.bfloat16
    expected = sparge.attention(*qkv, backend=BACKEND[device], **scales).float().cpu().numpy()
    np.testing.assert_array_equal(out.astype(np.float32), expected)


def test_slices_of_a_fused_projection_are_read_in_place(device):
    """Tokens lie a multiple of 8 bytes apart, but not of 16, with NaN between them."""
    qkv, scales = as_fp8(make_qkv(device, 70, dim=40))
    fused = torch.full((1, 71, 3 * 96 + 8), torch.nan, device=device).to(qkv[0].dtype)
    views = [fused[:, :70, i : i + 80].unflatten(2, (2, 40)).transpose(1, 2) for i in (0, 96, 192)]
    for view, x in zip(views, qkv, strict=True):
        view.copy_(x)
    checked_attention(*views, **scales)


@pytest.mark.parametrize(
    ("mask", "kind"), [("a static cache", "dense"), ("all at once", "MeanSim"), ("holes", "Budget")]
)
def test_masks(device, mask, kind):
    qkv, masks = masked_qkv(device, mask)
    (q, k, v), scales = as_fp8(qkv)
    checked_attention(q, k, v, make_blocks(kind, q, k), **masks, **scales)


def test_softcap_and_score_mod_see_real_logits(device):
    qkv, scales = as_fp8(make_qkv(device, 70, 200, kv_heads=1))
    checked_attention(*qkv, softcap=3.0, score_mod=alibi(qkv[0]), **scales)


@pytest.mark.parametrize("name", FORMATS[:2])
def test_the_rule_sees_real_scores(device, name):
    qkv = make_qkv(device, *sized(device, (1500, 1500), (130, 400)), heads=4, kv_heads=2)
    (q, k, _), scales = as_fp8(qkv, getattr(torch, name))
    rule = {"cdfthreshd": 0.8, "simthreshd1": 0.2, "smooth_k": True}
    rule |= {
        "scale_q": scales["scale_q"],
        "scale_k": torch.tensor(scales["scale_k"], device=device),
    }
    assert_follows_rule(checked_blockmap(q, k, **rule), q, k, **rule)


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("blocks", [sparge.Budget(), sparge.Within()], ids=["Budget", "Within"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_budget_and_within_widen_first(device, blocks, dtype):
    qkv, scales = as_fp8(make_qkv(device, 1000, heads=4, kv_heads=2))
    expected = sparge.attention(*(x.to(dtype) for x in real_values(*qkv, **scales)), blocks)
    assert torch.equal(sparge.attention(*qkv, blocks, out_dtype=dtype, **scales), expected)


def test_a_graph_replays_with_new_scales(gpu):
    qkv, scales = as_fp8(make_qkv(gpu, 300))
    scales = {name: torch.tensor(x, device=gpu) for name, x in scales.items()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparge.attention(*qkv, **scales)
    for x in scales.values():
        x *= 0.7
    graph.replay()
    assert torch.equal(out, checked_attention(*qkv, **scales)[0])
