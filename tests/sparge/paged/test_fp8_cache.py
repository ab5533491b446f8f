"""16-bit queries on an FP8 cache."""

import pytest
import torch

import sparge
from sparge._attention import first_use
from sparge._attention.decoding import DecodingPlan
from sparge._attention.problem import describe
from tests.inputs import BACKEND, make_qkv, random_map, sized
from tests.paged import as_fp8_cache, as_pages, checked_paged, mixed_batch
from tests.stress.spy import gpu_of, record_launches
from tests.truth import assert_attention, checked_blockmap, real_values
from tests.variant_inputs import make_blocks
from tests.varlen import sequences, varlen_qkv

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8_DTYPES = [E4M3, torch.float8_e4m3fnuz, E5M2, torch.float8_e5m2fnuz]


@pytest.mark.one_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dim", "v_dim"), [(128, 128), (48, 80), (256, 192)])
def test_a_mixed_batch(device, dim, v_dim, dtype):
    qkv, lengths, offsets = mixed_batch(
        device, dim=dim, v_dim=v_dim, dtype=dtype, heads=4, kv_heads=2
    )
    qkv, scales = as_fp8_cache(qkv)
    checked_paged(qkv, None, lengths, 16, "apart", is_causal=True, q_offset=offsets, **scales)


@pytest.mark.every_entry
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fp8", FP8_DTYPES)
@pytest.mark.parametrize("queries", [1, 2])
def test_every_value_is_widened_exactly(device, queries, fp8, dtype):
    v = torch.arange(256, dtype=torch.uint8, device=device).view(fp8).view(4, 1, 1, 64)
    q = torch.zeros(4, 1, queries, 64, dtype=dtype, device=device)
    out = sparge.attention(q, q[:, :, :1].to(fp8), v)
    torch.testing.assert_close(out, v.to(dtype).expand_as(q), rtol=0, atol=0, equal_nan=True)


# The heads for each KV head, the shape, the cache and the options
DECODING = {
    "plain": (4, {"dim": 128}, (E4M3, 16, "vLLM"), {}),
    "sinks": (8, {"dim": 64}, (E5M2, 1, "FlashAttention"), {"sinks": [*range(-8, 8)]}),
    "window": (16, {"dim": 144, "v_dim": 48}, (E4M3, 100, "apart"), {"window_size": (700, 0)}),
    "softcap": (1, {"dim": 256, "dtype": torch.float16}, (E4M3, 7, "vLLM"), {"softcap": 3.0}),
    "many heads": (17, {"dim": 128}, (E4M3, 16, "vLLM"), {}),
}


@pytest.mark.parametrize("case", DECODING)
def test_decoding(gpu, case, monkeypatch):
    """On NVIDIA, up to 16 heads on a KV head take a workgroup of one warp."""
    group, shape, (fp8, *pools), options = DECODING[case]
    k_lens = [5000, 1, 0, 31, 33, 1025]
    qkv, lengths, offsets = mixed_batch(gpu, [1] * 6, k_lens, heads=2 * group, kv_heads=2, **shape)
    qkv, scales = as_fp8_cache(qkv, fp8)
    plans = record_launches(monkeypatch)
    checked_paged(qkv, None, lengths, *pools, is_causal=True, q_offset=offsets, **scales, **options)
    (plan,) = plans
    assert plan.splits > 1
    assert (plan.main_loop.params.geometry.blkq <= 16) == (BACKEND[gpu] == "cuda" and group <= 16)


def test_decoding_passes_the_first_use_check(gpu, monkeypatch):
    monkeypatch.setenv(first_use.SWITCH, "1")
    (q, k, v), _ = as_fp8_cache(make_qkv(gpu, 1, 100))
    device, problem = gpu_of(gpu), describe((q, k, v), "BHSD", False, None, "auto")
    first_use.check_first_use(device, DecodingPlan(device, problem).layout)


@pytest.mark.parametrize("name", ["decoding", "a map", "softcap"])
def test_without_a_table(device, name):
    sq, sk = (1, sized(device, 30000, 2100)) if name == "decoding" else (130, 330)
    qkv, scales = as_fp8_cache(
        make_qkv(device, sq, sk, batch=sized(device, 3, 1), heads=4, kv_heads=2)
    )
    options = {name: [1.1 * x for x in values] for name, values in scales.items()}
    options["softcap"] = 3.0 * (name == "softcap")
    blocks = random_map(*qkv[:2]) if name == "a map" else None
    out, lse = sparge.attention(*qkv, blocks, return_lse=True, **options)
    # The host rounds the real keys to 16 bits.
    assert_attention(out, *qkv, blocks, lse=None if device == "cpu" else lse, **options)


def test_varlen(device):
    qkv, varlen = varlen_qkv(device)
    qkv, scales = as_fp8_cache(qkv)
    out = sparge.attention(*qkv, **varlen, **scales)
    for _, queries, alone in sequences(qkv, varlen):
        assert_attention(out[:, :, queries], *alone, **scales)


@pytest.mark.parametrize("kind", ["keys", "MeanSim", "Budget", "int8"])
def test_selectors_and_8_bits_work_on_the_real_values(device, kind):
    qkv, scales = as_fp8_cache(make_qkv(device, 130, 320, kv_heads=1))
    options = {"precision": kind} if kind == "int8" else {"blocks": make_blocks(kind, *qkv[:2])}
    options |= {"kv_lens": 300, "is_causal": True, "q_offset": 170}
    real = [x.bfloat16() for x in real_values(*qkv, **scales)]
    *pools, table = as_pages(*qkv[1:], [300], 16)
    out = sparge.attention(qkv[0], *pools, block_table=table, **options, **scales)
    assert torch.equal(out, sparge.attention(*real, **options))


def test_blockmap(device):
    (q, k, _), scales = as_fp8_cache(make_qkv(device, 130, 320))
    blocks = sparge.blockmap(q, k, topk=0.5, scale_k=scales["scale_k"])
    expected = checked_blockmap(q, real_values(q, k, **scales)[1].bfloat16(), topk=0.5)
    assert torch.equal(blocks.block_map, expected.block_map)


def test_what_it_refuses(any_gpu):
    q, k, v = make_qkv(any_gpu, 5, 5, dim=32)
    with pytest.raises(TypeError, match="k is float8_e4m3fn and v is bfloat16"):
        sparge.attention(q, k.to(E4M3), v)
    with pytest.raises(TypeError, match="scale_q is for fp8 inputs"):
        sparge.attention(q, k.to(E4M3), v.to(E4M3), scale_q=2)
    with pytest.raises(ValueError, match="multiples of 16"):
        sparge.attention(q, k.to(E4M3), v[..., :24].to(E4M3))
    with pytest.raises(RuntimeError, match="no backward pass for FP8"):
        sparge.attention(q.requires_grad_(), k.to(E4M3), v.to(E4M3)).sum().backward()
