"""Attention on a paged cache: each sequence is computed as if its keys were contiguous."""

import pytest
import torch

import sparge
from tests.inputs import make_qkv, random_map, sized
from tests.paged import POOLS, as_pages, checked_paged, mixed_batch
from tests.tiers import full
from tests.truth import assert_attention, assert_result
from tests.variant_inputs import alibi, make_blocks


def position(name, offsets):
    causal = {"is_causal": True, "q_offset": offsets}
    return {"all": {}, "causal": causal, "window": causal | {"window_size": (100, 0)}}[name]


@pytest.mark.every_entry
@pytest.mark.parametrize("name", ["causal", "all", "window"])
@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("page_size", [16, 1, 100])
def test_a_mixed_batch(device, page_size, kind, name):
    qkv, lengths, offsets = mixed_batch(device)
    checked_paged(qkv, None, lengths, page_size, kind, **position(name, offsets))


@pytest.mark.one_case
@pytest.mark.parametrize(
    ("dim", "v_dim", "dtype"),
    [
        (128, 128, torch.bfloat16),
        (72, 40, torch.float16),
        (192, 128, torch.bfloat16),
        (256, 256, torch.float16),
    ],
)
def test_head_sizes(device, dim, v_dim, dtype):
    qkv, lengths, offsets = mixed_batch(device, dim=dim, v_dim=v_dim, dtype=dtype)
    checked_paged(qkv, None, lengths, 3, "apart", **position("causal", offsets))


@pytest.mark.every_entry
@pytest.mark.parametrize("name", ["causal", *full(["all"])])
@pytest.mark.parametrize("kind", ["keys", "MeanSim", "Budget"])
def test_each_selector(device, kind, name):
    qkv, lengths, offsets = mixed_batch(device)
    checked_paged(qkv, make_blocks(kind, *qkv[:2]), lengths, 5, **position(name, offsets))


@pytest.mark.full("is slow")
@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("granularity", ["key", "block"])
def test_within_chooses_as_on_contiguous_keys(device, granularity, is_causal):
    sq, sk = sized(device, (700, 1500), (513, 530))
    q, k, v = make_qkv(device, sq, sk, heads=sized(device, 2, 1), kv_heads=1)
    options = {"kv_lens": sk - 9, "return_stats": True, "is_causal": is_causal}
    options["q_offset"] = (sk - 9 - sq) * is_causal
    within = sparge.Within(0.1, granularity=granularity, dense_last_queries=0)
    *pools, table = as_pages(k, v, [sk - 9], 7, "apart")
    out, stats = sparge.attention(q, *pools, within, block_table=table, max_seqlen_k=sk, **options)
    expected = sparge.attention(q, k, v, within, **options)[1]
    assert torch.equal(stats.blocks.block_map, expected.blocks.block_map)
    assert stats.density == expected.density < 1
    del options["return_stats"]
    assert_result(out, q, k, v, stats.blocks, **options)


@pytest.mark.one_case
@pytest.mark.parametrize(
    "name", ["128x64", "64x128", "softcap", "score_mod", "mask_mod", "int8", "pvthreshd"]
)
def test_options_on_a_padded_batch(device, name):
    q, k, v = make_qkv(device, 130, 320, batch=2, kv_heads=1)
    options = {
        "softcap": {"softcap": 3.0},
        "score_mod": {"score_mod": alibi(q)},
        "mask_mod": {"mask_mod": lambda b, h, i, j: (i + j) % 200 < 120},
        "int8": {"precision": "int8"},
        "pvthreshd": {"pvthreshd": 1000},
    }.get(name, {}) | {"kv_lens": [320, 133]}
    blocks = random_map(q, k, *map(int, name.split("x"))) if name[0].isdigit() else None
    *pools, table = as_pages(k, v, options["kv_lens"], 32)
    out, lse = sparge.attention(q, *pools, blocks, block_table=table, return_lse=True, **options)
    assert_attention(out, q, k, v, blocks, lse=lse, **options)


@pytest.mark.one_case
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (1, 1), (71, 1)])
@pytest.mark.parametrize("name", ["all", "window"])
def test_decoding_with_split_keys(device, name, heads, kv_heads):
    lengths = sized(device, [9000, 5, 2500], [2100])
    q, k, v = make_qkv(device, 1, lengths[0], batch=len(lengths), heads=heads, kv_heads=kv_heads)
    options = {"kv_lens": lengths, **position(name, [x - 1 for x in lengths])}
    *pools, table = as_pages(k, v, lengths, 16)
    out, lse = sparge.attention(q, *pools, block_table=table, return_lse=True, **options)
    assert_attention(out, q, k, v, lse=lse, **options)


def test_many_sequences_of_every_length(gpu):
    random = torch.Generator().manual_seed(0)
    q_lens = [700, *torch.randint(0, 3, (600,), generator=random).tolist(), 200]
    k_lens = [x + int(torch.randint(0, 300, (), generator=random)) for x in q_lens]
    qkv, lengths, offsets = mixed_batch(gpu, q_lens, k_lens)
    checked_paged(qkv, None, lengths, **position("causal", offsets))


@pytest.mark.parametrize("form", ["vLLM", "FlashAttention", "SGLang"])
def test_the_shapes_that_servers_pass(device, form):
    (q, k, v), lengths, offsets = mixed_batch(device)
    options = {"is_causal": True, "return_lse": True}
    *pools, table = as_pages(k, v, lengths["kv_lens"], 1 if form == "SGLang" else 16)
    expected = sparge.attention(
        q, *pools, block_table=table, q_offset=offsets, **lengths, **options
    )
    if form == "FlashAttention":
        pools, options["layout"] = [x.transpose(1, 2).contiguous() for x in pools], "BSHD"
    if form == "SGLang":
        pools, table = [x[:, :, 0].contiguous() for x in pools], table.long()
    given = {
        name: torch.tensor(x, device=device)
        for name, x in (lengths | {"q_offset": offsets}).items()
    }
    flat = q[0].transpose(0, 1)
    out, lse = sparge.attention(
        flat, *pools, block_table=table, max_seqlen_q=300, **given, **options
    )
    assert torch.equal(out.transpose(0, 1), expected[0][0])
    assert torch.equal(lse, expected[1][0])


def test_numpy_arrays(hip_runtime):
    (q, k, v), lengths, _ = mixed_batch("cpu", [9, 1], [70, 30], dtype=torch.float16)
    *pools, table = (x.numpy() for x in as_pages(k, v, lengths["kv_lens"], 4))
    on_host, staged = (
        sparge.attention(q.numpy(), *pools, block_table=table, backend=x, **lengths)
        for x in ("host", "hip")
    )
    assert abs(staged - on_host).max() < 0.01 * abs(on_host).max()
