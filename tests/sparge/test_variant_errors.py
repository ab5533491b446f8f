"""A bad mask or variant gets a clear error, whether the call runs at once or as a torch op."""

import math

import numpy as np
import pytest
import torch

import sparge
from sparge._attention import checks
from tests.inputs import make_qkv

E4M3 = torch.float8_e4m3fn


def varlen(bounds=(0, 40, 100), **changes):
    return {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds} | changes


def by_distance(score, batch, head, q_idx, kv_idx):
    return score + 0.01 * (kv_idx - q_idx)


@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kv_lens": 101}, ValueError, "holds 101, but k has 100 tokens"),
        ({"kv_lens": [-1]}, ValueError, "holds -1"),
        ({"kv_lens": [5, 6]}, ValueError, "kv_lens has 2 values.*1 sequences"),
        ({"kv_lens": []}, ValueError, "kv_lens has 0 values"),
        ({"kv_lens": np.array([5.0])}, TypeError, "kv_lens must be an integer"),
        ({"key_padding_mask": torch.zeros(1, 100)}, TypeError, "float32.*mask == 0"),
        ({"key_padding_mask": [[True] * 100]}, TypeError, "torch tensor or a NumPy array"),
        ({"key_padding_mask": np.ones((1, 1, 1, 100), bool)}, ValueError, r"\[batch, keys\]"),
        ({"key_padding_mask": np.ones((1, 99), bool)}, ValueError, r"\[1, 99\].*\[1, 100\]"),
        ({"key_padding_mask": np.ones((2, 100), bool)}, ValueError, r"\[2, 100\].*\[1, 100\]"),
        ({"window_size": 64}, TypeError, r"pair \(left, right\).*\(n - 1, 0\)"),
        ({"window_size": (1, 2, 3)}, TypeError, "must be a pair"),
        ({"window_size": (-2, 0)}, ValueError, "holds -2.*q_offset"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size must be an integer"),
        ({"window_size": (-1, None), "q_offset": 3}, ValueError, "is_causal=True or a window_size"),
        ({"cu_seqlens_q": [0, 100]}, ValueError, "without cu_seqlens_k"),
        ({"cu_seqlens_k": [0, 100]}, ValueError, "without cu_seqlens_q"),
        ({"max_seqlen_k": 100}, ValueError, "needs cu_seqlens_k"),
        (varlen(kv_lens=5), ValueError, "kv_lens is given with cu_seqlens"),
        (varlen(key_padding_mask=np.ones((1, 100), bool)), ValueError, "mask is given with cu_"),
        (varlen([100]), ValueError, "has 1 values.*end of the last"),
        (varlen([60, 40]), ValueError, "falls from 60 to 40.*running sums"),
        (varlen([-1, 40]), ValueError, "falls from 0 to -1"),
        (varlen(cu_seqlens_k=[0, 40, 101]), ValueError, "ends at 101, but k has only 100"),
        (varlen(cu_seqlens_k=[0, 100]), ValueError, "has 3 values and cu_seqlens_k has 2"),
        (varlen(max_seqlen_q=59), ValueError, "is 59, but cu_seqlens_q has a sequence of 60"),
        (varlen(max_seqlen_q=-1), ValueError, "max_seqlen_q is -1"),
        (varlen(max_seqlen_k=60.0), TypeError, "max_seqlen_k must be an integer"),
        (varlen(max_seqlen_k=2**30), ValueError, "max_seqlen_k is .* too large"),
        (varlen(is_causal=True, q_offset=[1, 2, 3]), ValueError, "3 values.*2 sequences"),
        (varlen(blocks=sparge.Budget(dense_ranges=[(-9, None)])), ValueError, "negative bound"),
        (varlen(blocks=sparge.MeanSim(dense_ranges=[(0, -9)])), ValueError, "negative bound"),
        (varlen(blocks=sparge.MeanSim(as_spargeattn=True)), ValueError, "no rule for varlen"),
        ({"softcap": -1}, ValueError, "softcap is -1.0, but must be positive"),
        ({"softcap": math.inf}, ValueError, "finite.*None"),
        ({"softcap": "50"}, TypeError, "softcap must be a number"),
        ({"score_mod": 3}, TypeError, "must be a function"),
        ({"precision": "int4"}, ValueError, "one of 'int8', 'int8_fp8'"),
        ({"pvthreshd": 0}, ValueError, "pvthreshd is 0.0, but must be positive"),
        ({"pvthreshd": [9, math.nan]}, ValueError, "pvthreshd is NaN"),
        ({"pvthreshd": [9] * 3}, ValueError, "3 values.*2 query heads"),
        ({"scale_v": 2.0}, TypeError, "scale_v is for fp8 inputs, but v is bfloat16"),
        ({"out_dtype": torch.float16}, TypeError, "float16, but q is bfloat16"),
        ({"out_dtype": "half"}, TypeError, "'half', but must be float16 or bfloat16"),
        ({"blocks": sparge.Within(), "pvthreshd": 9}, ValueError, "Within .* use Budget"),
        ({"blocks": sparge.Within(0.05), "precision": "int8_fp8"}, ValueError, "at least 0.06"),
    ],
)
def test_options(options, error, message, needs_grad):
    q, k, v = make_qkv("cpu", 100)
    with pytest.raises(error, match=message):
        sparge.attention(q.requires_grad_(needs_grad), k, v, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale_q": 0}, ValueError, "scale_q holds 0.0, but must be positive"),
        ({"scale_k": [1, math.inf]}, ValueError, "scale_k holds inf"),
        ({"scale_q": [1, 1]}, ValueError, "2 values.*4 query heads"),
        ({"scale_v": [1] * 4}, ValueError, "4 values.*2 KV heads"),
        ({"out_dtype": np.float32}, TypeError, "fp8 inputs give float16 or bfloat16"),
        ({"precision": "int8_fp8"}, TypeError, "float8_e4m3fn already"),
    ],
)
def test_options_of_fp8_inputs(options, error, message):
    with pytest.raises(error, match=message):
        sparge.attention(*make_qkv("cpu", 100, heads=4, kv_heads=2, dtype=E4M3), **options)


def test_a_capture_refuses_fp8(tmp_path):
    with pytest.raises(TypeError, match="holds no scales"):
        sparge.save_capture(tmp_path / "x", *make_qkv("cpu", 100, dtype=E4M3))


def test_the_shapes_of_varlen_sequences():
    q, k, v = make_qkv("cpu", 100, batch=2)
    with pytest.raises(ValueError, match=r"batch of 2.*pass kv_lens"):
        sparge.attention(q, k, v, **varlen())
    with pytest.raises(ValueError, match="all have three axes, or all four"):
        sparge.attention(q[0], k[:1], v[0], **varlen())
    with pytest.raises(ValueError, match="Three serve only with cu_seqlens"):
        sparge.attention(q[0], k[0], v[0], kv_lens=5)
    with pytest.raises(ValueError, match="lengths are max_seqlen_q and max_seqlen_k"):
        sparge.attention(q[:1], k[:1], v[:1], sparge.blockmap(q, k), **varlen())


@pytest.mark.parametrize(
    "selector",
    [
        sparge.MeanSim(),
        sparge.Budget(),
        sparge.Within(),
        sparge.Selection(np.ones((1, 2, 1, 2), np.uint8)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_selectors_refuse_a_score_mod(selector):
    with pytest.raises(ValueError, match=rf"{type(selector).__name__}, .*=sparge\.blockmap"):
        sparge.attention(*make_qkv("cpu", 100), selector, score_mod=by_distance)


def test_an_order_that_the_masks_rule_out():
    qkv = make_qkv("cpu", 100)
    order = sparge.attention(*qkv, sparge.Budget(), return_stats=True)[1].order
    with pytest.raises(ValueError, match="Under a window tokens keep their order"):
        sparge.attention(*qkv, sparge.Budget(order=order), window_size=(9, 9))
    backwards = sparge.Budget(order=sparge.TokenOrder(order.q.flip(2), order.k))
    with pytest.raises(ValueError, match="each token from 0 to 59 once"):
        sparge.attention(*qkv, backwards, **varlen([0, 60], max_seqlen_q=100, max_seqlen_k=100))


def test_arrays_that_are_not_on_the_gpu(any_gpu):
    qkv, table = make_qkv(any_gpu, 100), np.zeros(100, np.float32)
    with pytest.raises(ValueError, match=r"mask is a NumPy array.*mask\.to\(device\)"):
        sparge.attention(*qkv, key_padding_mask=np.ones((1, 100), bool))
    with pytest.raises(ValueError, match="score_mod looks up a NumPy array"):
        sparge.attention(*qkv, score_mod=lambda score, b, h, i, j: score + table[j])


@pytest.mark.parametrize(
    ("limit", "blocks", "missing"),
    [
        ("MAX_PADDED_Q_BLOCKS", None, "max_seqlen_q"),
        ("MAX_PADDED_ENTRIES", sparge.MeanSim(), "max_seqlen_k"),
    ],
)
def test_a_costly_default_for_max_seqlen_warns(any_gpu, monkeypatch, limit, blocks, missing):
    monkeypatch.setattr(checks, limit, 3)
    qkv, bounds = make_qkv(any_gpu, 100), torch.tensor([0, 40, 100], device=any_gpu)
    options = varlen(bounds, max_seqlen_q=60, max_seqlen_k=60, backend="host")
    sparge.attention(*qkv, blocks, **options)
    with pytest.warns(sparge.SlowPathWarning, match=missing):
        sparge.attention(*qkv, blocks, **options | {missing: None})
