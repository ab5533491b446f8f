"""`segment_gemm` against float64."""

import math
import random
from itertools import accumulate

import numpy as np
import pytest
import torch

import sparge
from sparge._core.arrays import from_numpy, to_numpy
from tests.inputs import BACKEND, sized
from tests.sparge.gemm.cases import FP8, PAIRS, assert_product, inside_nan, operands
from tests.stress.spy import gpu_of

SLOW = pytest.mark.filterwarnings("ignore::sparge.SlowPathWarning")


def on(device, values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=device)


@pytest.mark.every_entry
@pytest.mark.filterwarnings("ignore:FP8 weights with d_out contiguous")
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize(("dtype", "out_dtype"), PAIRS, ids=str)
def test_each_dtype_and_layout(device, dtype, out_dtype, column_major):
    lengths, sizes = sized(
        device, ([0, 257, 1, 0, 64, 1000, 0], (1168, 976)), ([0, 129, 1], (144, 144))
    )
    x, weights = operands(device, lengths, *sizes, dtype, column_major=column_major)
    out = sparge.segment_gemm(
        x,
        weights,
        seg_lens=on(device, lengths),
        weight_column_major=column_major,
        out_dtype=out_dtype,
    )
    assert out.dtype == out_dtype
    assert_product(out, x, weights, lengths, column_major=column_major)


@pytest.mark.every_entry
@SLOW
@pytest.mark.parametrize("seed", range(48))
def test_random_products(device, seed):
    rng = random.Random(seed)
    (dtype, out_dtype), column_major = rng.choice(PAIRS), rng.random() < 0.5
    most, counts = sized(device, (700, [1, 3, 9, 70]), (140, [1, 2, 3]))
    lengths = [rng.choice([0, 1, 64, 128, rng.randint(1, most)]) for _ in range(rng.choice(counts))]
    is_odd = seed % 3 == 0  # All operands at once, so that few programs are compiled
    sizes = [rng.randint(1, most) | 1 if is_odd else 16 * rng.randint(1, most // 12) for _ in "io"]
    count = rng.choice([None, 2])
    x, weights = operands(
        device, lengths, *sizes, dtype, count=count, column_major=column_major, seed=seed
    )
    if rng.random() < 0.6:
        margins = (1, 0, rng.choice([1, 2])) if is_odd else (16, 32)
        x, weights = inside_nan(x, *margins), inside_nan(weights, *margins)
    indices = [rng.randrange(count) for _ in lengths] if count else None
    lists = rng.choice([{"seg_lens": lengths}, {"seg_indptr": [0, *accumulate(lengths)]}])
    lists |= {"weight_indices": indices} if count else {}
    for name, values in lists.items():
        kind = rng.choice([None, torch.int32, torch.int64])
        lists[name] = on(device, values, kind) if kind else values
    out = sparge.segment_gemm(
        x, weights, **lists, weight_column_major=column_major, out_dtype=out_dtype
    )
    assert_product(out, x, weights, lengths, indices, column_major)


@pytest.mark.parametrize("margins", [(8, 8), pytest.param((1, 0, 2), marks=SLOW)])
def test_a_strided_out_is_written_in_place_and_nothing_around_it(device, margins):
    x, weights = operands(device, [70, 3], 64, 40)
    out = inside_nan(x.new_zeros(73, 40), *margins)
    version = out._version
    assert sparge.segment_gemm(x, weights, seg_lens=[70, 3], out=out) is out
    assert_product(out, x, weights, [70, 3])
    assert int((~out._base.isnan()).sum()) == out.numel()
    assert out._version > version


@SLOW
def test_transposed_and_expanded_views(device):
    x, weights = operands(device, [33, 40], 48, 32, count=1)
    shared = weights.expand(2, -1, -1)
    out = sparge.segment_gemm(
        x.T.contiguous().T, shared, seg_lens=[33, 40], out=x.new_empty(32, 73).T
    )
    assert_product(out, x, shared, [33, 40])


def test_the_strides_and_not_the_flag_decide_how_weights_are_read(device):
    """So this view is no slow path."""
    x, weights = operands(device, [20], 32, 48, FP8[0], column_major=True)
    assert_product(sparge.segment_gemm(x, weights.mT, seg_lens=[20]), x, weights.mT, [20])


@pytest.mark.parametrize("name", ["x", "weights", "out"])
def test_an_unaligned_array_is_reported(any_gpu, name):
    x, weights = operands(any_gpu, [5], 16, 16)
    arrays = {"x": x, "weights": weights, "out": torch.empty_like(x)}
    arrays[name] = inside_nan(arrays[name], 1, 7)
    with pytest.warns(sparge.SlowPathWarning, match=f"^{name} is accessed one element") as caught:
        assert_product(sparge.segment_gemm(**arrays, seg_lens=[5]), x, weights, [5])
    assert len(caught) == 1


def test_row_major_fp8_is_reported_on_hopper(gpu):
    if BACKEND[gpu] == "hip":
        pytest.skip("CDNA transposes all row-major weights alike")
    with pytest.warns(sparge.SlowPathWarning, match="weight_column_major=True"):
        sparge.segment_gemm(*operands(gpu, [5], 16, 16, FP8[0]), seg_lens=[5])


@pytest.mark.quick
def test_more_segments_than_a_wave_reads_at_once(device):
    lengths = [(i % 64 in (0, 62, 63)) * (1 + i % 5) for i in range(300)]
    indices = [i % 3 for i in range(300)]
    x, weights = operands(device, lengths, 16, 16, count=3)
    for bounds in ({"seg_lens": lengths}, {"seg_indptr": [0, *accumulate(lengths)]}):
        out = sparge.segment_gemm(x, weights, **bounds, weight_indices=indices)
        assert_product(out, x, weights, lengths, indices)


def test_a_segment_taller_than_a_band_of_tiles(device):
    lengths, d_out = sized(device, ([4500, 2200], 1500 // 8 * 8), ([1100], 136))
    x, weights = operands(device, lengths, 8, d_out)
    assert_product(sparge.segment_gemm(x, weights, seg_lens=lengths), x, weights, lengths)


@pytest.mark.every_entry
@pytest.mark.parametrize("backend", ["auto", "host"])
@pytest.mark.parametrize(
    ("name", "bounds", "indptr"),
    [
        ("seg_lens", [10, -5, 7], [0, 10, 10, 17]),
        ("seg_lens", [10, 2**62, 2**62], [0, 10, 30, 30]),
        ("seg_indptr", [4, 12, 8, 25], [4, 12, 12, 25]),
        ("seg_indptr", [-(2**40), 12, 2**32 + 1, 3], [0, 12, 30, 30]),
    ],
)
def test_bounds_on_the_device_are_clamped(any_gpu, backend, name, bounds, indptr):
    """Rows outside all segments are zeros in a new result, and left alone in a given one."""
    x, weights = operands(any_gpu, [30], 16, 512, count=3)
    covered, lengths = slice(indptr[0], indptr[-1]), np.diff(indptr).tolist()
    for out, filler in ((None, 0), (x.new_full((30, 512), 7), 7)):
        out = sparge.segment_gemm(
            x, weights, **{name: on(any_gpu, bounds)}, out=out, backend=backend
        )
        assert_product(out[covered], x[covered], weights, lengths)
        assert (out[: indptr[0]] == filler).all() and (out[indptr[-1] :] == filler).all()


@pytest.mark.parametrize("backend", ["auto", "host"])
def test_a_weight_index_out_of_range_on_the_device_gives_zeros(any_gpu, backend):
    x, weights = operands(any_gpu, [5] * 4, 16, 16, count=2)
    out, indices = torch.full_like(x, math.nan), on(any_gpu, [-1, 2, 2**32, 1])
    sparge.segment_gemm(
        x, weights, seg_lens=[5] * 4, weight_indices=indices, out=out, backend=backend
    )
    assert not out[:15].any()
    assert_product(out[15:], x[15:], weights, [5], [1])


@pytest.mark.every_entry
@pytest.mark.parametrize("dtype", [*FP8, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz], ids=str)
def test_every_fp8_value(device, dtype):
    """Times the identity, in x and in the weights. What is not finite must not become so."""
    if "fnuz" in str(dtype) and device != "cpu" and gpu_of(device).arch.fp8 != "fnuz":
        pytest.skip("only gfx942 has FNUZ")
    values = torch.zeros(256, 16, dtype=torch.uint8)
    values[range(256), [i % 16 for i in range(256)]] = torch.arange(256, dtype=torch.uint8)
    values, identity = values.view(dtype).to(device), torch.eye(16).to(dtype).to(device)
    is_finite = values.float().isfinite().all(1)
    for x, weight in ((values, identity), (identity, values)):
        out = sparge.segment_gemm(x, weight[None], seg_lens=[len(x)], weight_column_major=True)
        out = out if x is values else out.T
        assert torch.equal(out[is_finite].float(), values.float()[is_finite])
        assert not out[~is_finite].isfinite().any()


def test_a_long_fp8_sum_keeps_its_small_terms(device):
    """Hopper's own accumulator would stop growing."""
    x, weights = operands(device, [2], 4096, 16, FP8[0], column_major=True)
    x, weights = (a.float().abs().to(FP8[0]) for a in (x, weights))
    out = sparge.segment_gemm(
        x, weights, seg_lens=[2], weight_column_major=True, out_dtype=torch.float16
    )
    torch.testing.assert_close(out.double(), x.double() @ weights[0].double().T, rtol=2**-9, atol=0)


def test_rows_and_weights_more_than_32_bits_apart(device):
    x, weights = operands(device, [1, 2], 16, 16)
    expected = sparge.segment_gemm(x, weights, seg_lens=[1, 2])

    def spread(array, *strides):
        return torch.empty_strided(array.shape, strides, dtype=x.dtype, device=device).copy_(array)

    far = 2**30 + 2**20
    out = spread(torch.zeros_like(expected), far, 1)
    sparge.segment_gemm(
        spread(x, far, 1), spread(weights, 2 * far, 16, 1), seg_lens=[1, 2], out=out
    )
    assert torch.equal(out, expected)


def test_no_rows_columns_or_segments(device):
    x, weights = operands(device, [3], 16, 16)
    assert sparge.segment_gemm(x[:0], weights, seg_lens=[0]).shape == (0, 16)
    assert sparge.segment_gemm(x[:0], weights[:0], seg_lens=[]).shape == (0, 16)
    assert sparge.segment_gemm(x, weights[..., :0], seg_lens=[3]).shape == (3, 0)
    if device != "cpu":
        assert not sparge.segment_gemm(x, weights, seg_lens=on(device, [])).any()


def test_numpy_arrays_on_the_host_and_staged_in_one_launch(hip_runtime):
    x, weights = operands("cpu", [9, 30], 24, 16)
    for backend in ("host", "hip"):
        given = np.zeros((39, 32), to_numpy(x).dtype)[:, ::2]
        for out in (None, given):
            result = sparge.segment_gemm(
                to_numpy(x), to_numpy(weights), seg_lens=np.array([9, 30]), out=out, backend=backend
            )
            assert out is None or result is out
            assert_product(from_numpy(result.copy(), x.device), x, weights, [9, 30])
    assert [x.kernel for x in hip_runtime.launches] == ["store_values", "segment_gemm"] * 2


def test_the_wrapper_takes_flashinfers_arguments(device):
    x, weights = operands(device, [1, 2, 3, 4], 32, 16, torch.float16, count=2, column_major=True)
    wrapper = sparge.SegmentGEMMWrapper(torch.empty(16, dtype=torch.int8, device=device), "sm90")
    wrapper.reset_workspace_buffer(torch.empty(1), torch.empty(1))
    lengths, indices = on(device, [1, 2, 3, 4]), on(device, [0, 1, 1, 0])
    out = wrapper.run(x, weights, 4, True, seg_lens=lengths, weight_indices=indices)
    assert_product(out, x, weights, [1, 2, 3, 4], [0, 1, 1, 0], column_major=True)
    again = torch.empty_like(out)
    wrapper.forward(
        x, weights, 4, True, again, lengths.flip(0), on(device, [0, 1, 3, 6, 10]), indices
    )
    assert torch.equal(again, out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8[0]], ids=str)
def test_many_tiles_for_each_worker(gpu, dtype):
    lengths = [random.Random(i).randint(0, 900) for i in range(40)]
    x, weights = operands(gpu, lengths, 1024, 1536, dtype, count=3, column_major=True)
    indices = [i % 3 for i in range(40)]
    options = {"seg_lens": on(gpu, lengths), "weight_indices": indices, "weight_column_major": True}
    first = sparge.segment_gemm(x, weights, **options)
    assert_product(first, x, weights, lengths, indices, column_major=True)
    for _ in range(30):
        assert torch.equal(sparge.segment_gemm(x, weights, **options), first)
