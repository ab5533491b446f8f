"""FP8 with a scale for each 1 x 128 of x and each 128 x 128 of the weights, and spare rows."""

import math

import pytest
import torch

import sparge
from tests.inputs import sized
from tests.sparge.gemm.cases import FP8, assert_product, inside_nan, scaled


@pytest.mark.filterwarnings("ignore::sparge.SlowPathWarning")
@pytest.mark.parametrize("dtype", FP8, ids=str)
@pytest.mark.parametrize("column_major", [True, False])
@pytest.mark.parametrize(("d_in", "d_out"), [(384, 512), (128, 128), (272, 272), (129, 7)])
def test_products(device, d_in, d_out, column_major, dtype):
    lengths = sized(device, [700, 0, 1, 129], [70, 0, 1])
    pairs, real = scaled(device, lengths, d_in, d_out, dtype, column_major)
    out = sparge.segment_gemm(*pairs, seg_lens=lengths, weight_column_major=column_major)
    assert_product(out, *real, lengths, column_major=column_major)


def test_scales_are_read_with_any_strides(device):
    """DeepGEMM keeps those of x column-major."""
    ((x, x_scales), (weights, weight_scales)), real = scaled(device, [40, 30], 256, 256)
    pairs = (x, inside_nan(x_scales.T, 1, 2).T), (weights, inside_nan(weight_scales, 1, 1, 3))
    out = sparge.SegmentGEMMWrapper().run(*pairs, 2, True, seg_lens=[40, 30], weight_indices=[1, 0])
    assert_product(out, *real, [40, 30], [1, 0], column_major=True)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_spare_rows_get_zeros_or_stay(device, as_tensor):
    pairs, (x, weights) = scaled(device, [30, 170], 128, 16)
    pairs[0][0].view(torch.uint8)[50:], pairs[0][1][50:] = 0xFF, math.nan
    lengths = torch.tensor([30, 20], device=x.device) if as_tensor else [30, 20]
    options = {"seg_lens": lengths, "weight_column_major": True}
    fresh = sparge.segment_gemm(*pairs, **options)
    assert_product(fresh[:50], x[:50], weights, [30, 20], column_major=True)
    given = sparge.segment_gemm(*pairs, **options, out=torch.full_like(fresh, 7))
    assert torch.equal(given[:50], fresh[:50]) and (given[50:] == 7).all() and not fresh[50:].any()


def test_a_graph_replays_with_fewer_rows(gpu):
    pairs, (x, weights) = scaled(gpu, [500, 500], 512, 512)
    lengths, graph = torch.tensor([500, 500], device=gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparge.segment_gemm(*pairs, seg_lens=lengths, weight_column_major=True)
    lengths[:] = torch.tensor([3, 200])
    graph.replay()
    assert_product(out[:203], x[:203], weights, [3, 200], column_major=True)
    assert not out[203:].any()


@pytest.mark.slow
def test_compile_without_a_graph_break():
    def layer(x, weights):
        return sparge.segment_gemm(x, weights, seg_lens=[3, 4], weight_column_major=True)

    pairs, _ = scaled("cpu", [3, 5], 256, 16)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*pairs), layer(*pairs))


def test_bad_scales():
    (x, weights), _ = scaled("cpu", [3], 256, 16)
    for pairs, error, words in (
        ((x, weights[0]), TypeError, "but weights is not"),
        (((x[0], None), weights), TypeError, r"x\[1\] must be a torch tensor"),
        (((x[0], x[1][:, :1]), weights), ValueError, r"needs \[3, 2\]"),
        ((x, (weights[0], weights[1].mT)), ValueError, r"needs \[1, 1, 2\]"),
        ((x, (weights[0], weights[1].half())), TypeError, "must be float32"),
        ([(y.half(), scales) for y, scales in (x, weights)], TypeError, "are for FP8"),
    ):
        with pytest.raises(error, match=words):
            sparge.segment_gemm(*pairs, seg_lens=[3], weight_column_major=True)
