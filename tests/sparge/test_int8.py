"""`precision` on every back end."""

import pytest
import torch

import sparge
from tests.inputs import make_qkv, sized
from tests.truth import assert_attention, checked_attention, relative_l1
from tests.variant_inputs import HEAD_SIZES, KINDS, alibi, make_blocks, masked_qkv, small_qkv


@pytest.fixture(params=["int8", "int8_fp8"])
def int8(request):
    return {"precision": request.param}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_blocks(device, kind, int8):
    q, k, v = small_qkv(device, batch=sized(device, 2, 1))
    layout = ["BHSD", "BSHD"][KINDS.index(kind) % 2]
    checked_attention(q, k, v, make_blocks(kind, q, k, 1), layout=layout, **int8)


@pytest.mark.parametrize(("dim", "v_dim"), HEAD_SIZES)
def test_head_sizes(device, dim, v_dim, int8):
    qkv = make_qkv(device, 70, 200, kv_heads=1, dim=dim, v_dim=v_dim, dtype=torch.float16)
    checked_attention(*qkv, is_causal=True, q_offset=100, **int8)


@pytest.mark.one_case
@pytest.mark.parametrize(("dim", "v_dim"), [(128, 128), *HEAD_SIZES])
@pytest.mark.parametrize("mask", ["lengths", "left padding", "holes", "all at once"])
def test_single_keys(device, dim, v_dim, mask):
    (q, k, v), masks = masked_qkv(device, mask, dim=dim, v_dim=v_dim)
    k[..., 0] += 60
    _, stats = checked_attention(q, k, v, make_blocks("keys", q, k), precision="int8", **masks)
    assert isinstance(stats.blocks, sparge.KeySelection)


def test_each_single_key_has_its_own_scale(device):
    """Every eighth key shares a block's scale with key 33, which no query attends to."""
    q, k, v = make_qkv(device, 300, 700, kv_heads=1)
    q[..., 0], k[:, :, 33::64, 0], k[:, :, 34::64, 0] = 0, 3000, -3000
    checked_attention(q, k, v, make_blocks("keys", q, k), precision="int8")


@pytest.mark.parametrize(("sq", "sk"), [(1, 1), (9, 33), (129, 7)])
def test_few_tokens(device, sq, sk, int8):
    checked_attention(*make_qkv(device, sq, sk), **int8)


@pytest.mark.quick
def test_it_does_round(device, int8):
    qkv = make_qkv(device, 70, 200, heads=1)
    least, most = {"int8": (0.002, 0.015), "int8_fp8": (0.005, 0.05)}[int8["precision"]]
    assert least < relative_l1(sparge.attention(*qkv, **int8), sparge.attention(*qkv)) < most


def test_float32_on_the_host(int8):
    checked_attention(*make_qkv("cpu", 300, dtype=torch.float32), **int8)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_any_scale(device, scale, int8):
    checked_attention(*make_qkv(device, 70, 200, heads=1), scale=scale, **int8)


@pytest.mark.parametrize("changed", [False, True], ids=["plain", "softcap and score_mod"])
def test_an_offset_in_the_keys_costs_nothing_and_stays_in_the_logits(device, changed, int8):
    q, k, v = make_qkv(device, 70, 200, kv_heads=1)
    k[..., :4] += torch.tensor([90, -60, 40, 70], device=device)
    options = {"softcap": 20.0, "score_mod": alibi(q)} if changed else {}
    checked_attention(q, k, v, **options, **int8)


def test_scales_are_fine_grained(device, int8):
    """A large query, key or column of V must not cost the others their bits."""
    q, k, v = make_qkv(device, 70, 256, heads=1)
    q[..., 0], q[:, :, 5] = 0, 200 * q[:, :, 5]
    q[:, :, 5, 0], k[:, :, 33, 0], k[:, :, 130, 0] = 0, 300, -300
    gains = torch.exp2(torch.arange(-32.0, 32, device=device)).to(v.dtype)
    out = sparge.attention(q, k, v * gains, **int8)
    assert_attention(out / gains, q, k, v, queries=[*range(5), *range(6, 70)], **int8)


@pytest.mark.parametrize("zeros", range(3), ids=[*"qkv"])
def test_zeros_do_not_become_nan(device, zeros, int8):
    qkv = make_qkv(device, 40, 100)
    qkv[zeros][:, 0] = 0
    qkv[zeros][:, 1, 32:, :9] = 0
    checked_attention(*qkv, **int8)


@pytest.mark.parametrize(("dtype", "top"), [(torch.float16, 6e4), (torch.bfloat16, 1e30)])
def test_values_near_the_top_of_the_range(device, dtype, top, int8):
    q, k, v = make_qkv(device, 70, 200, heads=1, dtype=dtype)
    checked_attention(q, k, top * v.clamp(-1, 1), **int8)


@pytest.mark.parametrize("gain", [30, 3e4, 1e12])
def test_huge_logits_pick_out_single_values(device, gain, int8):
    q, k, v = make_qkv(device, 70, 400, heads=1)
    out = sparge.attention(gain * q, 3e3 * k, v, **int8)
    nearest = torch.cdist(out.float(), v.float(), p=1).amin(3)
    assert (nearest < 0.05 * v.float().abs().sum(3).max()).all()


@pytest.mark.parametrize("target", range(3), ids=[*"qkv"])
def test_nan_stays_in_its_head(device, target, int8):
    qkv = make_qkv(device, 40, 100)
    clean = sparge.attention(*qkv, **int8)
    qkv[target][:, 0, ::7, 3] = torch.nan
    assert torch.equal(sparge.attention(*qkv, **int8)[:, 1], clean[:, 1])


@pytest.mark.parametrize(
    ("mask", "kind"),
    [
        ("an empty sequence", "dense"),
        ("left padding", "128x64"),
        ("all at once", "MeanSim"),
        ("holes", "Budget"),
    ],
)
def test_hidden_keys_set_no_mean_key_and_no_scale(device, mask, kind, int8):
    (q, k, v), masks = masked_qkv(device, mask)
    k[..., 0] += 60
    poisoned = [x.nan_to_num(1e30) if kind == "128x64" else x for x in (k, v)]
    checked_attention(q, *poisoned, make_blocks(kind, q, k), **masks, **int8)


@pytest.mark.one_case
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_within_keeps_a_bound_that_leaves_room_for_the_rounding(device, int8):
    qkv = make_qkv(device, 2500, kv_heads=1)
    least = {"int8": 0.04, "int8_fp8": 0.06}[int8["precision"]]
    for rel_l1 in (least, 0.1):
        out, stats = checked_attention(*qkv, sparge.Within(rel_l1), **int8)
        assert relative_l1(out, sparge.attention(*qkv)) <= 1.1 * rel_l1
        assert stats.density < 0.9
    with pytest.raises(ValueError, match=f"at least {least}"):
        sparge.attention(*qkv, sparge.Within(least - 0.01), **int8)


def test_captures(device, capture, int8):
    qkv, options = capture
    qkv = [x[:, : sized(device, None, 1), : sized(device, None, 650)].to(device) for x in qkv]
    exact = sparge.attention(*qkv, backend=sized(device, "auto", "host"), **options)
    error = relative_l1(sparge.attention(*qkv, **options, **int8), exact)
    on_text, on_images = {"int8": (0.03, 0.008), "int8_fp8": (0.04, 0.016)}[int8["precision"]]
    assert error <= (on_text if options["is_causal"] else on_images)


@pytest.mark.parametrize("factor", [32, 1 / 32])
def test_a_column_that_is_large_in_k_and_small_in_q_costs_nothing(device, capture, factor, int8):
    qkv, options = capture
    q, k, v = (x[:, : sized(device, None, 1), : sized(device, None, 330)].clone() for x in qkv)
    q[..., 3] /= factor
    k[..., 3] *= factor
    qkv = [x.to(device) for x in (q, k, v)]
    exact = sparge.attention(*qkv, backend=sized(device, "auto", "host"), **options)
    assert relative_l1(sparge.attention(*qkv, **options, **int8), exact) <= 0.04


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 1e30, 1e4])
def test_one_query_does_not_spoil_the_balance_of_the_others(device, garbage):
    q, k, v = make_qkv(device, 70, 200, heads=1)
    q[..., 3], k[..., 3] = q[..., 3] / 32, k[..., 3] * 32
    exact = sparge.attention(q, k, v)[:, :, 1:]
    clean = relative_l1(sparge.attention(q, k, v, precision="int8")[:, :, 1:], exact)
    q[:, :, 0, :9] = garbage
    assert relative_l1(sparge.attention(q, k, v, precision="int8")[:, :, 1:], exact) < 1.2 * clean


def test_the_lse_has_no_bias(device):
    qkv = make_qkv(device, 70, 400, heads=1)
    exact, lse = (
        sparge.attention(*qkv, return_lse=True, precision=x)[1] for x in (None, "int8_fp8")
    )
    assert abs((lse - exact).mean()) < 0.003


@pytest.mark.parametrize("target", range(3), ids=[*"qkv"])
def test_nan_reaches_the_output(device, target, int8):
    qkv = make_qkv(device, 40, 100, heads=1)
    qkv[target][:, :, 7, 3] = torch.nan
    assert sparge.attention(*qkv, **int8)[:, :, 7, 3].isnan().all()


def test_nan_in_an_additive_mask_reaches_the_output(device):
    qkv, bias = make_qkv(device, 40, 100, heads=1), torch.zeros(40, 100, device=device)
    bias[7, 50] = torch.nan
    out = sparge.attention(*qkv, attn_mask=bias, precision="int8_fp8")
    assert out.isnan().any(3).nonzero().tolist() == [[0, 0, 7]]


def test_many_q_blocks_give_the_same_bits_each_time_and_in_a_graph(gpu, int8):
    qkv, rule = make_qkv(gpu, 4109, heads=16, kv_heads=4, dim=128), sparge.MeanSim(topk=0.25)
    expected, stats = sparge.attention(*qkv, rule, return_stats=True, **int8)
    assert_attention(expected, *qkv, stats.blocks, queries=range(0, 4109, 13), **int8)
    assert all(torch.equal(sparge.attention(*qkv, rule, **int8), expected) for _ in range(20))
    late, graph = [torch.zeros_like(x) for x in qkv], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparge.attention(*late, rule, **int8)
    for to, x in zip(late, qkv, strict=True):
        to.copy_(x)
    graph.replay()
    assert torch.equal(out, expected)
