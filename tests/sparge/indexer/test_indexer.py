"""The indexer's logits against float64, and its top-k against a sort."""

import math
import random

import numpy as np
import pytest
import torch

import sparge
from sparge import mla
from sparge._core.arrays import to_numpy
from sparge._indexer import plan
from tests.inputs import sized
from tests.sparge.indexer.cases import Indexing
from tests.sparge.mla.cases import Decoding


def causal(sq, tokens):
    return [(0, tokens - i) for i in reversed(range(sq))]


@pytest.mark.parametrize(("heads", "dim"), [(64, 128), (32, 64), (5, 16), (40, 96)])
def test_prefill(device, heads, dim):
    """Ranges may be empty, reversed or too long."""
    sq, tokens = sized(device, (70, 3000), (2, 600))
    odd = [(70, 200), (9, 9), (200, 100), (-(2**31), 2**31 - 1), (tokens - 1, tokens + 5)]
    Indexing(device, [causal(sq, tokens) + odd], tokens, heads=heads, dim=dim).check_flat(100)


@pytest.mark.parametrize("sq", [1, 2, 3, 5])
@pytest.mark.parametrize(("heads", "page_size"), [(64, 64), (32, 1), (16, 22)])
def test_decoding(device, sq, heads, page_size):
    tokens = sized(device, 3000, 530)
    ranges = [causal(sq, length) for length in (tokens, 1, 65)]
    Indexing(device, ranges, tokens, heads=heads).check_paged(64, page_size)


@pytest.mark.parametrize("seed", range(40))
def test_random_calls(device, seed):
    rng, is_paged = random.Random(seed), seed % 2
    tokens, sq = (rng.randint(1, most) for most in sized(device, (20_000, 20), (400, 5)))
    ranges = [
        [
            (0 if is_paged else rng.randint(-9, tokens // 2), rng.randint(-9, tokens + 9))
            for _ in range(sq)
        ]
        for _ in range(rng.randint(1, 3) if is_paged else 1)
    ]
    shape = {"heads": rng.choice([1, 32, 33, 64]), "dim": rng.choice([32, 48, 128, 128])}
    case, topk = Indexing(device, ranges, tokens, **shape, seed=seed), rng.choice([1, 50, 2048])
    case.check_paged(topk, rng.choice([3, 16, 64, 256])) if is_paged else case.check_flat(topk)


def test_rows_that_start_at_their_first_key(device):
    given = Indexing(device, [[(5, 30), (100, 180), (7, 7)]], 200, heads=4).flat()
    whole, rows = mla.fp8_mqa_logits(*given), mla.fp8_mqa_logits(*given, True, 50)
    assert torch.equal(rows, torch.stack([whole[0, 5:55], whole[1, 100:150], whole[2, :50]]))
    dirty = mla.fp8_mqa_logits(*given, clean_logits=False)
    assert torch.equal(dirty[whole.isfinite()], whole[whole.isfinite()])


def test_one_length_for_a_sequence_and_a_width_that_cuts_it(device):
    case = Indexing(device, [causal(3, 100), causal(3, 1)], 100, heads=4)
    q, cache, weights, lengths, table = case.paged()
    meta = mla.get_paged_mqa_logits_metadata(lengths, 64, 132)
    assert (meta.shape, meta.dtype, meta.device) == ((133, 2), torch.int32, q.device)
    given = q, cache, weights, lengths[:, -1].long(), table, meta
    case.check_logits(logits := mla.fp8_paged_mqa_logits(*given, 100, True))
    torch.testing.assert_close(mla.fp8_paged_mqa_logits(*given, 70, True), logits[:, :70])
    assert (mla.fp8_paged_mqa_logits(*given, 300, True)[:, 100:] == -math.inf).all()


def test_a_page_out_of_range_gives_minus_infinity(device):
    q, cache, weights, lengths, table = Indexing(device, [[(0, 64)]], 64, heads=4).paged(16)
    expected = mla.fp8_paged_mqa_logits(q, cache, weights, lengths, table, None, 64)
    table[0, 1], table[0, 2], expected[0, 16:48] = -1, len(cache), -math.inf
    assert torch.equal(
        mla.fp8_paged_mqa_logits(q, cache, weights, lengths, table, None, 64), expected
    )


def test_ties_zeros_infinities_and_nan(device):
    """With equal keys, the scales alone order the logits. The ties span two steps of the kernel."""
    case = Indexing(device, [[(3, 4500)]], 4500, heads=1, dim=16)
    case.keys[:], case.weights[:] = case.q[0, 0, 0], 1
    values = torch.tensor([0.0, -0.0, 0.0, -1, 1, 1 + 2**-20, math.inf, -math.inf])
    case.scales[:] = values[torch.randint(8, (4500,), generator=case.generator)]
    case.keys.view(torch.uint8)[0, 77, 5] = 0x7F
    logits = mla.fp8_mqa_logits(*case.flat())
    assert logits.isnan().nonzero().tolist() == [[0, 77]]
    for topk in sized(device, (1, 700, 3300, 4400, 4497), (3300,)):
        case.check_topk(mla.fp8_mqa_topk(*case.flat(), topk), logits)


@pytest.mark.parametrize("is_paged", [False, True])
def test_the_top_k_takes_a_slab_of_rows_at_a_time(any_gpu, monkeypatch, is_paged):
    monkeypatch.setattr(plan, "SLAB_BYTES", 4 * 4 * 72)
    monkeypatch.setattr("sparge._indexer.forward.plan_indexer", plan.IndexerPlan)
    case = Indexing(any_gpu, [causal(5, 70)] * (1 + 2 * is_paged), 70, heads=2, dim=16)
    case.check_paged(9, 8) if is_paged else case.check_flat(9)


def test_the_top_k_of_deepseek_needs_little_memory(gpu):
    sq, tokens = 4096, 2**16
    case = Indexing(gpu, [causal(sq, tokens)], tokens)
    torch.cuda.reset_peak_memory_stats()
    before, indices = torch.cuda.memory_allocated(), mla.fp8_mqa_topk(*case.flat(), 2048)
    assert torch.cuda.max_memory_allocated() - before < 300 * 2**20
    logits = mla.fp8_mqa_logits(*case.flat())
    assert (indices.diff() > 0).all()
    assert torch.equal(
        logits.gather(1, indices.long()).sort().values, logits.topk(2048).values.flip(1)
    )


def test_views_are_read_in_place_or_copied_with_a_warning(any_gpu):
    case = Indexing(any_gpu, [causal(2, 40)], 40, heads=3, dim=32)
    q, (keys, scales), weights, *bounds = case.flat()
    wide = [torch.cat([x.view(torch.uint8)] * 2, -1)[..., 32:].view(x.dtype) for x in (q, keys)]
    weights = weights.T.contiguous().T
    case.check_logits(mla.fp8_mqa_logits(wide[0], (wide[1], scales[:, None]), weights, *bounds))
    q, cache, *others = case.paged(5)
    with pytest.warns(sparge.SlowPathWarning, match="kv_cache is copied"):
        case.check_logits(mla.fp8_paged_mqa_logits(q, cache.contiguous(), *others, None, 40, True))


def test_no_queries_or_no_keys(device):
    q, (keys, scales), weights, *bounds = Indexing(device, [[(0, 9)]], 9, heads=1).flat()
    none = q[:0], (keys, scales), weights[:0], *(x[:0] for x in bounds)
    assert mla.fp8_mqa_logits(*none).shape == (0, 9) and mla.fp8_mqa_topk(*none, 3).shape == (0, 3)
    assert mla.fp8_mqa_topk(q, (keys[:0], scales[:0]), weights, *bounds, 2).tolist() == [[-1, -1]]


def test_fnuz_on_the_mi300(gfx942):
    case = Indexing(gfx942, [causal(2, 70)], 70, heads=8, dtype=torch.float8_e4m3fnuz)
    case.check_paged(9)


def test_numpy_arrays_on_the_host_and_staged(hip_runtime):
    case = Indexing("cpu", [causal(2, 70)], 70, heads=8)
    given = [*map(to_numpy, case.paged(7))]
    for backend in ("host", "hip"):
        logits = mla.fp8_paged_mqa_logits(*given, None, 70, True, backend=backend)
        assert isinstance(logits, np.ndarray)
        case.check_logits(torch.from_numpy(logits))


def test_its_positions_are_what_mla_takes(device):
    lengths, attention = [90, 20], Decoding(device, [90, 20], "dense", heads=2)
    case = Indexing(device, [causal(1, x) for x in lengths], 90, heads=2, dim=16)
    indices = mla.fp8_paged_mqa_topk(*case.paged(), 30)
    attention.slots = [
        [[seen[i] for i in chosen if i >= 0]]
        for (seen,), (chosen,) in zip(attention.slots, indices.tolist(), strict=True)
    ]
    attention.check(attention.run(indices=indices, indices_are_positions=True))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_compile_without_a_graph_break(device):
    def layer(flat, paged):
        logits = mla.fp8_mqa_logits(*flat), mla.fp8_paged_mqa_logits(*paged, None, 90, True)
        return *logits, mla.fp8_mqa_topk(*flat, 8), mla.fp8_paged_mqa_topk(*paged, 8)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for sq, tokens in ((3, 70), (5, 90)):
        case = Indexing(device, [causal(sq, tokens)], tokens, heads=4)
        given = case.flat(), case.paged()
        torch.testing.assert_close(compiled(*given), layer(*given), rtol=0, atol=0)


def test_a_graph_replays_with_new_lengths(gpu):
    case, graph = Indexing(gpu, [causal(2, 3000)] * 3, 3000), torch.cuda.CUDAGraph()
    given = case.paged()
    with torch.cuda.graph(graph):
        indices = mla.fp8_paged_mqa_topk(*given, 256)
    for lengths in ([3000, 2, 700], [100, 2999, 257]):
        case.ranges[:] = torch.tensor([causal(2, x) for x in lengths])
        given[3][:] = case.ranges[..., 1]
        graph.replay()
        case.check_topk(indices, mla.fp8_paged_mqa_logits(*given, None, 3000))
