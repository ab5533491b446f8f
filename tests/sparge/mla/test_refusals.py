"""What MLA refuses, before any launch and with the schedule left empty."""

import numpy as np
import pytest
import torch

from sparge import mla


def floats(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def integers(*shape):
    return floats(*shape, dtype=torch.int32)


BYTES = floats(3, 64, 1, 656, dtype=torch.uint8)
DECODING = {
    "q": floats(2, 1, 16, 576),
    "k_cache": floats(3, 64, 1, 576),
    "block_table": integers(2, 1),
    "cache_seqlens": integers(2),
    "head_dim_v": 512,
    "indices": integers(2, 1, 8),
}
EXTRA = {"extra_k_cache": floats(3, 2, 1, 576), "extra_indices_in_kvcache": integers(2, 1, 4)}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (
            {"q": floats(2, 16, 576)},
            ValueError,
            r"q has shape .* needs \[batch, sq, heads, 576 or 512\]",
        ),
        ({"q": floats(2, 1, 16, 512)}, ValueError, "576"),
        ({"q": None}, TypeError, "q must be a torch tensor"),
        ({"q": np.zeros((2, 1, 16, 576), np.float16)}, TypeError, "of one kind"),
        ({"q": floats(2, 1, 16, 576, dtype=torch.float16)}, TypeError, "must agree. Cast q"),
        ({"q": floats(2, 1, 16, 576, dtype=torch.float64)}, TypeError, "q is float64"),
        ({"q": floats(2, 1, 2**29, 576)}, ValueError, "too large.*Split the call"),
        ({"k_cache": None}, TypeError, "k_cache must be a torch tensor"),
        ({"k_cache": floats(3, 64, 2, 576)}, ValueError, r"\[pages, page_size, 1, 576\]"),
        ({"k_cache": BYTES}, TypeError, "Pass is_fp8_kvcache=True"),
        ({"is_fp8_kvcache": True}, TypeError, "pack_fp8_cache"),
        ({"is_fp8_kvcache": True, "k_cache": BYTES[..., :528]}, ValueError, "656.*to bfloat16"),
        ({"is_fp8_kvcache": True, "k_cache": BYTES.view(torch.float8_e4m3fnuz)}, TypeError, "OCP"),
        (
            {"is_fp8_kvcache": True, "k_cache": BYTES, "q": floats(2, 1, 16, 576).half()},
            TypeError,
            "FP8 cache it must be bfloat16",
        ),
        ({"head_dim_v": 576}, ValueError, "Pass 512"),
        ({"num_splits": integers(3)}, TypeError, "get_mla_metadata"),
        ({"tile_scheduler_metadata": integers(8, 8)}, TypeError, "get_mla_metadata"),
        ({"softmax_scale": -1.0}, ValueError, "positive"),
        ({"softmax_scale": 0}, ValueError, "positive"),
        ({"softmax_scale": float("inf")}, ValueError, "finite"),
        ({"causal": True}, ValueError, "indices_are_positions=True"),
        ({"causal": "yes"}, TypeError, "True or False"),
        ({"indices": integers(2, 8)}, ValueError, r"needs \[2, 1, topk\]"),
        ({"indices": integers(2, 1, 8).short()}, TypeError, "int16, but must be int32"),
        ({"indices": integers(2, 1, 0)}, ValueError, "no columns"),
        ({"indices": [[[0]], [[0]]]}, TypeError, "indices must be a torch tensor"),
        ({"indices": None, "indices_are_positions": True}, ValueError, "Pass the indices"),
        ({"indices": None, "block_table": None}, ValueError, "Without indices, block_table"),
        ({"indices_are_positions": True, "cache_seqlens": None}, ValueError, "Pass both"),
        ({"indices": None, "topk_length": integers(2)}, ValueError, "but indices is None"),
        ({"indices": None, "block_table": integers(3, 1)}, ValueError, r"needs \[2, pages\]"),
        ({"indices": None, "block_table": integers(2, 2**24)}, ValueError, "too large"),
        ({"indices": None, "cache_seqlens": integers(1)}, ValueError, r"needs \[2\]"),
        ({"topk_length": integers(2, 1)}, ValueError, r"needs \[2\]"),
        ({"attn_sink": floats(16)}, TypeError, "must be float32"),
        ({"attn_sink": torch.zeros(8)}, ValueError, r"needs \[16\]"),
        ({"extra_k_cache": floats(3, 64, 1, 576)}, ValueError, "extra_indices_in_kvcache is None"),
        ({"extra_topk_length": integers(2)}, ValueError, "extra_k_cache is None"),
        (EXTRA | {"extra_k_cache": BYTES}, TypeError, "extra_k_cache is uint8"),
        (EXTRA | {"extra_k_cache": floats(3, 2, 1, 512)}, ValueError, "extra_k_cache has shape"),
        (EXTRA | {"indices": None}, ValueError, "extra_k_cache is given, but indices is None"),
        ({"descale_q": torch.ones(2)}, ValueError, r"descale_q has shape \[2\], but needs \[1\]"),
        ({"descale_k": 0.5}, TypeError, "descale_k must be a torch tensor"),
        ({"kv_format": "V41"}, ValueError, "kv_format is 'V41'"),
        ({"kv_format": "V4", "k_cache": BYTES}, ValueError, '"V4" with 584'),
        ({"out": floats(2, 1, 16, 576)}, ValueError, "out has shape"),
        ({"out": floats(2, 1, 16, 512)}, ValueError, "broadcast"),
        ({"out": torch.zeros(2, 1, 16, 512)}, TypeError, "out is float32"),
        ({"backend": "rocm"}, ValueError, "backend is 'rocm'"),
    ],
)
def test_bad_decoding(changes, error, words):
    metadata = mla.get_mla_metadata()[0]
    with pytest.raises(error, match=words):
        mla.flash_mla_with_kvcache(**DECODING | {"tile_scheduler_metadata": metadata} | changes)
    assert not metadata.have_initialized


@pytest.mark.parametrize(
    "changes", [{"q": floats(2, 1, 32, 576)}, {"indices": None}, {"indices": integers(2, 1, 9)}]
)
def test_a_schedule_serves_one_shape(changes):
    given = DECODING | {"tile_scheduler_metadata": mla.get_mla_metadata()[0]}
    mla.flash_mla_with_kvcache(**given)
    with pytest.raises(ValueError, match=r"get_mla_metadata\(\) again"):
        mla.flash_mla_with_kvcache(**given | changes)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": floats(1, 2, 16, 576)}, ValueError, r"needs \[sq, heads, 576 or 512\]"),
        ({"q": floats(2, 16, 512), "kv": BYTES[0, ..., :584]}, ValueError, r"\[pages, page_size"),
        ({"kv": floats(9, 576)}, ValueError, r"kv has shape .* needs \[tokens, 1, 576\]"),
        ({"indices": integers(2, 8)}, ValueError, r"needs \[2, 1, topk\]"),
        ({"indices": None}, TypeError, "indices must be a torch tensor"),
        ({"sm_scale": None}, TypeError, "sm_scale must be a number"),
        ({"d_v": 128}, ValueError, "d_v is 128"),
    ],
)
def test_bad_prefill(changes, error, words):
    given = {"q": floats(2, 16, 576), "kv": floats(9, 1, 576), "indices": integers(2, 1, 8)}
    with pytest.raises(error, match=words):
        mla.flash_mla_sparse_fwd(**given | {"sm_scale": 0.1} | changes)


def test_float32_is_for_the_host_alone(device):
    q = torch.ones(1, 16, 576, device=device)
    given = q, q[0, :, None], integers(1, 1, 4).to(device), 1
    if device == "cpu":
        assert (mla.flash_mla_sparse_fwd(*given)[0] == 1).all()
    else:
        with pytest.raises(TypeError, match="must be float16 or bfloat16"):
            mla.flash_mla_sparse_fwd(*given)
