"""MLA under torch.compile, autograd, graphs and streams."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparge import mla
from sparge._mla import torch_ops
from sparge._mla.problem import Inputs, Settings
from tests.inputs import sized
from tests.sparge.mla.cases import Decoding


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_without_a_graph_break(device, dynamic):
    def layers(q, tokens, table, lengths, indices, metadata):
        cache = mla.pack_fp8_cache(tokens.nan_to_num())
        fixed = q, cache, table, lengths, 512
        return (
            *mla.flash_mla_with_kvcache(*fixed, metadata, is_fp8_kvcache=True, indices=indices),
            *mla.flash_mla_with_kvcache(*fixed, metadata, None, 0.1, False, True, indices),
            *mla.flash_mla_with_kvcache(*fixed, *mla.get_mla_metadata(), None, True, True),
            *mla.flash_mla_sparse_fwd(q[:, 0], tokens.flatten(0, 1), indices, 0.1),
            *mla.flash_mla_sparse_fwd(
                q[:, 0, :, :512],
                mla.pack_fp8_cache(tokens[..., :512].nan_to_num()),
                indices.long(),
                0.1,
                out=q.new_empty(len(q), 16, 512),
            ),
        )

    compiled = torch.compile(layers, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for lengths in ([100, 300], [70, 10, 200]):
        case, metadata = Decoding(device, lengths, topk=200), mla.get_mla_metadata()[0]
        given = case.q, case.cache, case.table, case.lengths, case.options["indices"]
        expected = layers(*given, mla.get_mla_metadata()[0])
        for run in (compiled, compiled, layers):
            torch.testing.assert_close(run(*given, metadata), expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_the_ops_results_are_what_they_declare(device):
    case = Decoding(device, [100, 300], sq=2, heads=80)
    decoding = Inputs(case.q, case.cache, case.options["indices"], *[None] * 4)
    prefill = Inputs(case.q[:, 0], case.cache[0].nan_to_num(), decoding.indices[:, :1], *[None] * 4)
    decoding = decoding._replace(k_cache=case.cache.nan_to_num())
    checks = "test_schema", "test_faketensor"
    settings = Settings(0.1, False, False, False, "auto")
    torch.library.opcheck(torch_ops._schedule, (*decoding, *settings), test_utils=checks)
    for flat in ((*decoding, *settings), (*prefill, *settings._replace(is_prefill=True))):
        torch.library.opcheck(torch_ops._attend, (None, *flat), test_utils=checks)


def test_a_backward_pass_raises():
    case = Decoding("cpu", [30])
    expected = case.run()[0]
    case.q.requires_grad_()
    out, _ = case.run()
    assert torch.equal(out, expected)
    with pytest.raises(RuntimeError, match=r"sparge\.mla has no backward"):
        out.sum().backward()


@pytest.mark.parametrize("mode", ["slots", "positions", "dense"])
def test_a_graph_replays_with_new_data_and_lengths(gpu, mode):
    def make(lengths, seed):
        return Decoding(gpu, lengths, mode, "fp8", sq=2, heads=48, topk=500, seed=seed)

    case, graph = make([900, 30, 64], 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # With no call before it, so even planning is captured.
        results = case.run()
    for lengths, seed in (([10, 900, 500], 2), ([0, 1, 899], 4)):
        new = make(lengths, seed)
        for name in ("q", "cache", "table", "lengths"):
            getattr(case, name).copy_(getattr(new, name))
        if mode != "dense":
            case.options["indices"].copy_(new.options["indices"])
        graph.replay()
        new.check(results)


def test_calls_are_ordered_on_a_side_stream_and_do_not_wait(gpu):
    case = Decoding(gpu, [300, 100], topk=300)
    q, side = case.q.clone(), torch.cuda.Stream()
    case.run(), mla.flash_mla_sparse_fwd(*case.prefill_arguments()), mla.pack_fp8_cache(q)
    case.q.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2**30)
        case.q.copy_(q)
        decoded, prefilled = case.run(), mla.flash_mla_sparse_fwd(*case.prefill_arguments())
        mla.pack_fp8_cache(q)
        assert not side.query()
    side.synchronize()
    case.check(decoded)
    case.check_prefill(prefilled)


def test_threads_share_a_plan(any_gpu):
    cases = [Decoding(any_gpu, [100], topk=100, seed=2 * seed) for seed in range(3)]
    expected = [case.run()[0] for case in cases]

    def work(case):
        with torch.cuda.stream(torch.cuda.Stream() if any_gpu == "cuda" else None):
            return [case.run()[0] for _ in range(sized(any_gpu, 200, 2))]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, cases))
    if any_gpu == "cuda":
        torch.cuda.synchronize()
    for outs, right in zip(results, expected, strict=True):
        assert all(torch.equal(out, right) for out in outs)
