"""Paged caches at their edges, what they cost in memory, and what they refuse."""

import pytest
import torch

import sparge
from tests.inputs import make_qkv
from tests.paged import as_pages, checked_paged, mixed_batch
from tests.truth import assert_attention, assert_result
from tests.variant_inputs import make_blocks


def test_nan_in_the_rest_of_the_last_page(device):
    qkv, lengths, _ = mixed_batch(device, [1, 5], [13, 13])
    checked_paged(qkv, None, lengths, page_size=4)


def test_causal_with_more_queries_than_keys(device):
    qkv, lengths, offsets = mixed_batch(device, [9, 1], [4, 0])
    out, _ = checked_paged(qkv, None, lengths, is_causal=True, q_offset=offsets)
    assert not out[:, :, :8].any()
    assert out[:, :, 8:12].all()


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("kind", "sq"), [("dense", 130), ("dense", 1), ("keys", 130), ("Budget", 130)]
)
def test_entries_outside_the_pool_are_masked(device, kind, sq):
    q, k, v = make_qkv(device, sq, 320, batch=2, kv_heads=1)
    *pools, table = as_pages(k, v, [320, 320], 16)
    table = table.long()
    table[0, 0], table[0, 7], table[0, 9] = -1, len(pools[0]), 2**32 + 1
    kept = ((table >= 0) & (table < len(pools[0]))).repeat_interleave(16, 1)
    options = {"is_causal": True, "q_offset": 320 - sq}
    blocks = make_blocks(kind, q, k)
    out, stats = sparge.attention(
        q, *pools, blocks, block_table=table, return_stats=True, **options
    )
    assert_result(out, q, k, v, stats.blocks, key_padding_mask=kept, **options)


def test_a_length_beyond_the_table_is_cut_on_a_gpu(any_gpu):
    q, k, v = make_qkv(any_gpu, 3, 64, batch=2)
    *pools, table = as_pages(k, v, [64, 64], 16)
    lengths = torch.tensor([2**31 - 1, -5], device=any_gpu)
    out = sparge.attention(q, *pools, block_table=table, kv_lens=lengths)
    assert_attention(out, q, k, v, kv_lens=[64, 0])


def test_sequences_share_their_first_pages(device):
    q, k, v = make_qkv(device, 5, 96, batch=2)
    *pools, table = as_pages(k, v, [96, 96], 16)
    table[1, :3], k[1, :, :48], v[1, :, :48] = table[0, :3], k[0, :, :48], v[0, :, :48]
    assert_attention(sparge.attention(q, *pools, block_table=table), q, k, v)


@pytest.mark.parametrize("kind", ["dense", "keys", "Budget", "MeanSim"])
def test_a_pool_past_32_bits(gpu, kind):
    q, k, v = make_qkv(gpu, 300, 640, dim=128, kv_heads=1)
    pool = torch.empty(2**32 // 4096 + 40, 1, 16, 256, dtype=q.dtype, device=gpu)
    table = torch.arange(40, device=gpu).view(1, 40)
    table[:, 1::2] += len(pool) - 40
    pool[table[0], 0] = torch.cat([k, v], 3).view(40, 16, 256)
    options = {"is_causal": True, "q_offset": 340}
    out, stats = sparge.attention(
        q,
        *pool.split(128, 3),
        make_blocks(kind, q, k),
        block_table=table,
        return_stats=True,
        **options,
    )
    assert_result(out, q, k, v, stats.blocks, **options)


@pytest.mark.parametrize("kind", ["dense", "keys", "Budget", "MeanSim", "FP8", "FP8 decoding"])
def test_a_causal_call_does_not_copy_the_cache(gpu, kind):
    sq, pages = 1 if "decoding" in kind else 256, 2**14
    q = make_qkv(gpu, sq, heads=8, dim=128)[0]
    pool = torch.randn(pages, 8, 16, 256, dtype=q.dtype, device=gpu)
    if "FP8" in kind:
        pool, kind = pool.to(torch.float8_e4m3fn), "dense"
    options = {"block_table": torch.randperm(pages, device=gpu)[None], "q_offset": 16 * pages - sq}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sparge.attention(q, *pool.split(128, 3), make_blocks(kind, q, q), is_causal=True, **options)
    assert torch.cuda.max_memory_allocated() - before < pool.nbytes / 4  # Half of K


def test_a_graph_serves_new_lengths_and_pages(gpu):
    def batch(q_lens, k_lens):
        (q, k, v), lengths, offsets = mixed_batch(gpu, q_lens, k_lens)
        *pools, table = as_pages(k, v, k_lens, 16, seed=k_lens[0])
        given = {
            x: torch.tensor(y, device=gpu) for x, y in (lengths | {"q_offset": offsets}).items()
        }
        return dict(zip("qkv", (q, *pools), strict=True)) | given | {"block_table": table}

    first, second = batch([1, 200, 1], [50, 400, 7]), batch([100, 1, 101], [400, 90, 101])
    expected = sparge.attention(**second, is_causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sparge.attention(**first, is_causal=True)
    for name, x in first.items():
        x.copy_(second[name])
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.slow
@pytest.mark.one_case
@pytest.mark.parametrize("kind", ["dense", "keys", "MeanSim"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_with_no_graph_break(device, dynamic, kind):
    (q, k, v), lengths, offsets = mixed_batch(device, [70, 1], [130, 20])
    *pools, table = as_pages(k, v, lengths["kv_lens"], 16)
    given = [torch.tensor(x, device=device) for x in (*lengths.values(), offsets)]
    blocks = make_blocks(kind, q, k)

    def attend(q, k, v, table, starts, kv_lens, q_offset):
        return sparge.attention(
            q, k, v, blocks, block_table=table, cu_seqlens_q=starts, kv_lens=kv_lens,
            max_seqlen_q=70, is_causal=True, q_offset=q_offset,
        )  # fmt: skip

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    inputs = q[0].transpose(0, 1), *pools, table, *given
    assert torch.equal(compiled(*inputs), attend(*inputs))


def test_a_map_of_a_paged_call_is_stored_with_its_density(tmp_path):
    qkv, lengths, offsets = mixed_batch("cpu")
    options = {"is_causal": True, "q_offset": offsets}
    _, stats = checked_paged(qkv, sparge.MeanSim(topk=0.3), lengths, **options)
    torch.save(stats.blocks, tmp_path / "map")
    assert 0.3 < torch.load(tmp_path / "map", weights_only=False).density == stats.density < 1


TABLE = torch.zeros(2, 3, dtype=torch.int32)
REFUSED = {
    "block_table is float32": {"block_table": TABLE.float()},
    r"block_table has shape \[3\]": {"block_table": TABLE[0]},
    r"block_table has shape \[2, 0\]": {"block_table": TABLE[:, :0]},
    "block_table has 1 rows, but needs one for each of 2": {"block_table": TABLE[:1]},
    "kv_lens holds 49, but block_table and max_seqlen_k allow 48": {"kv_lens": [1, 49]},
    "kv_lens holds 9, but block_table and max_seqlen_k allow 8": {"kv_lens": 9, "max_seqlen_k": 8},
    "max_seqlen_k is -1": {"max_seqlen_k": -1},
    "Pass their lengths as kv_lens": {"cu_seqlens_q": [0, 1], "cu_seqlens_k": [0, 1]},
    "max_seqlen_q describes varlen": {"max_seqlen_q": 5},
}


@pytest.mark.every_case
@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments(message):
    q, pool = torch.zeros(2, 1, 5, 16), torch.zeros(4, 1, 16, 16)
    with pytest.raises((ValueError, TypeError), match=message):
        sparge.attention(q, pool, pool, **{"block_table": TABLE} | REFUSED[message])


def test_fp8_queries_and_a_gradient_are_refused():
    q, pool = torch.zeros(2, 1, 5, 16), torch.zeros(4, 1, 16, 16)
    with pytest.raises(TypeError, match="takes 16-bit queries"):
        sparge.attention(*(x.to(torch.float8_e5m2) for x in (q, pool, pool)), block_table=TABLE)
    out = sparge.attention(q.requires_grad_(), pool, pool, block_table=TABLE)
    with pytest.raises(RuntimeError, match="no backward pass for a paged cache"):
        out.sum().backward()


@pytest.mark.parametrize("precision", [None, "int8"])
def test_triton_refuses_pages(any_gpu, precision):
    q, k, v = make_qkv(any_gpu, 5, 32)
    *pools, table = as_pages(k, v, [32], 16)
    with pytest.raises(sparge.UnsupportedError, match="Triton back end does not take"):
        sparge.attention(q, *pools, block_table=table, backend="triton", precision=precision)
