"""`segment_gemm` under torch.compile, autograd and graphs."""

import pytest
import torch

import sparge
from tests.sparge.gemm.cases import FP8, assert_product, operands


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_without_a_graph_break(device, dynamic):
    torch.compiler.reset()
    wrapper = sparge.SegmentGEMMWrapper(None)

    def experts(x, weights, lengths):
        wide = x.new_zeros(len(x), 64)
        wrapper.run(x, weights, 2, True, wide[:, 16:32], seg_lens=lengths)
        narrow = x.to(FP8[0]), weights.to(FP8[0])
        options = {"weight_column_major": True, "out_dtype": torch.float16}
        return (
            wide,
            sparge.segment_gemm(x, weights.mT, seg_lens=lengths, weight_indices=[1, 1]),
            sparge.segment_gemm(*narrow, seg_indptr=[0, 3, len(x)], **options),
        )

    compiled = torch.compile(experts, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for lengths in ([5, 20], [40, 0]):
        x, weights = operands(device, lengths, 32, 16, column_major=True)
        given = x, weights, torch.tensor(lengths, device=device)
        torch.testing.assert_close(compiled(*given), experts(*given), rtol=0, atol=0)


def test_a_gradient_is_refused_and_never_lost():
    x, weights = operands("cpu", [5], 16, 16)
    weights, out = torch.nn.Parameter(weights), torch.empty_like(x)
    with pytest.raises(RuntimeError, match="segment_gemm has no backward"):
        sparge.segment_gemm(x, weights, seg_lens=[5]).sum().backward()
    with pytest.raises(RuntimeError, match=r"torch\.no_grad"):
        sparge.segment_gemm(x, weights, seg_lens=[5], out=out)
    with torch.no_grad():
        assert_product(sparge.segment_gemm(x, weights, seg_lens=[5], out=out), x, weights, [5])


def test_an_out_from_inference_mode(device):
    x, weights = operands(device, [5], 16, 16)
    with torch.inference_mode():
        out = sparge.segment_gemm(x, weights, seg_lens=[5], out=torch.empty_like(x))
    assert_product(out, x, weights, [5])


def test_a_graph_replays_with_new_data_and_segments(gpu):
    x, weights = operands(gpu, [100, 200, 300], 136, 520)
    lengths, graph = torch.tensor([100, 200, 300], device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # With no call before it, so even planning is captured.
        out = sparge.segment_gemm(x, weights, seg_lens=lengths, weight_indices=[2, 0, 1])
    for seed, new in enumerate([[0, 599, 1], [257, 0, 343]], 1):
        x.copy_(operands(gpu, new, 136, 520, seed=seed)[0])
        lengths.copy_(torch.tensor(new))
        graph.replay()
        assert_product(out, x, weights, new, [2, 0, 1])
