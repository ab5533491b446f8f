"""What the indexer refuses."""

import pytest
import torch

import sparge
from sparge import mla
from tests.sparge.indexer.cases import E4M3, Indexing

CASE = Indexing("cpu", [[(0, 9), (0, 9)]], 9, heads=4, dim=32)
NAMES = "q", "kv", "weights", "cu_seq_len_k_start", "cu_seq_len_k_end"
FLAT = dict(zip(NAMES, CASE.flat(), strict=True))
PAGED_NAMES = "q", "kv_cache", "weights", "context_lens", "block_table"
PAGED = dict(zip(PAGED_NAMES, CASE.paged(), strict=True))
KEYS, SCALES = FLAT["kv"]


def fp8(*shape):
    return torch.zeros((), dtype=E4M3).expand(shape)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": FLAT["q"].bfloat16()}, TypeError, "q is bfloat16.*multiply its weight"),
        ({"q": fp8(2, 32)}, ValueError, r"needs \[sq, heads, dim\]"),
        ({"q": fp8(2, 65, 32)}, ValueError, "1 to 64 heads"),
        ({"q": fp8(2, 4, 24), "kv": (fp8(9, 24), SCALES)}, ValueError, "multiple of 16"),
        ({"q": fp8(2, 4, 256), "kv": (fp8(9, 256), SCALES)}, ValueError, "up to 128"),
        ({"kv": KEYS}, TypeError, "must be a pair"),
        ({"kv": (KEYS, None)}, TypeError, r"kv\[1\] must be a torch tensor"),
        ({"kv": (KEYS.float(), SCALES)}, TypeError, r"kv\[0\] is float32"),
        ({"kv": (fp8(9, 16), SCALES)}, ValueError, r"needs \[sk, 32\]"),
        ({"kv": (KEYS, SCALES[:5])}, ValueError, r"needs \[9\]"),
        ({"weights": FLAT["weights"].half()}, TypeError, "must be float32"),
        ({"weights": FLAT["weights"].T}, ValueError, r"needs \[2, 4\]"),
        ({"cu_seq_len_k_start": None}, TypeError, "cu_seq_len_k_start must be a torch tensor"),
        ({"cu_seq_len_k_end": [9, 9]}, TypeError, "cu_seq_len_k_end must be a torch tensor"),
        ({"max_seqlen_k": -1}, ValueError, "at least 0"),
        ({"max_seqlen_k": 2**30}, ValueError, "too large"),
        ({"backend": "triton"}, sparge.UnsupportedError, "does not take the indexer"),
    ],
)
def test_bad_prefill(changes, error, words):
    with pytest.raises(error, match=words):
        mla.fp8_mqa_logits(**FLAT | changes)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": FLAT["q"]}, ValueError, r"needs \[batch, next_n, heads, dim\]"),
        ({"kv_cache": PAGED["kv_cache"][..., :32]}, ValueError, "page_size, 1, 36"),
        ({"kv_cache": PAGED["kv_cache"][:0]}, ValueError, "at least one key"),
        ({"context_lens": torch.zeros(2).int()}, ValueError, r"needs \[1\]"),
        ({"block_table": None}, TypeError, "block_table must be a torch tensor"),
        ({"topk": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_decoding(changes, error, words):
    with pytest.raises(error, match=words):
        mla.fp8_paged_mqa_topk(**PAGED | {"topk": 4} | changes)


def test_the_mi200_has_no_fp8(gfx90a):
    with pytest.raises(sparge.UnsupportedError, match="needs FP8"):
        mla.fp8_mqa_logits(**FLAT)


def test_a_backward_pass_raises():
    logits = mla.fp8_mqa_logits(**FLAT | {"weights": FLAT["weights"].clone().requires_grad_()})
    with pytest.raises(RuntimeError, match="indexer has no backward"):
        logits.sum().backward()
