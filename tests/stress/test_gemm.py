"""Random calls of `segment_gemm`, against float64."""

from itertools import accumulate, product

import pytest

import sparge
from tests.inputs import sized
from tests.sparge.gemm.cases import PAIRS, assert_product, inside_nan, operands
from tests.stress.seeds import assert_cases, over_seeds
from tests.stress.strides import list_or_tensor

pytestmark = pytest.mark.filterwarnings("ignore::sparge.SlowPathWarning")
# The dtypes, whether the weights are column-major, and what is accessed one element at a time
VARIANTS = [
    *product(PAIRS, (False, True), [()]),
    *zip(PAIRS, (False, True, True, False), [("x", "weights", "out")] * 4, strict=True),
    *zip(PAIRS, (True, False, True), [("x",), ("weights",), ("out",)], strict=False),
]


def check_gemm(case):
    rng, device = case.rng, case.device
    (dtype, out_dtype), column_major, unaligned = VARIANTS[case.seed % len(VARIANTS)]
    segments = rng.choice(sized(device, [1, 2, 3, 9, 9, 70], [1, 2, 3]))
    most, widest = sized(device, (min(6000 // segments, 1500), 800), (140, 160))
    lengths = [rng.choice([0, 1, 64, 128, *rng.sample(range(1, most), 3)]) for _ in range(segments)]
    unit = 1 if len(unaligned) == 3 else 16
    d_in, d_out = (unit * rng.randint(1, rng.choice([64, widest, widest]) // unit) for _ in "io")
    count = rng.choice([None, 1, 3]) if segments < 9 else 3
    shape = {"count": count, "column_major": column_major, "seed": case.data_seed}
    x, weights = operands(device, lengths, d_in, d_out, dtype, **shape)

    def lay_out(name, array):
        if name in unaligned:
            return inside_nan(array, 1, rng.randrange(3), rng.choice([1, 2]))
        return inside_nan(array, rng.choice([0, 16]), rng.choice([0, 32]))

    arrays = {"x": x, "weights": weights, "out": x.new_zeros(len(x), d_out, dtype=out_dtype)}
    for name, array in arrays.items():
        if name in unaligned or rng.random() < 0.5:
            arrays[name] = lay_out(name, array)
        elif name == "out":
            arrays[name] = None
    if rng.random() < 0.1:
        weights = weights[:1].expand_as(weights)
        arrays["weights"] = arrays["weights"][:1].expand_as(weights)
    indices = [rng.randrange(count) for _ in lengths] if count else None
    lists = rng.choice([{"seg_lens": lengths}, {"seg_indptr": [0, *accumulate(lengths)]}])
    lists |= {"weight_indices": indices} if count else {}
    case.note(**arrays, **lists, column_major=column_major)
    lists = {name: list_or_tensor(rng, device, values) for name, values in lists.items()}
    out = sparge.segment_gemm(
        **arrays, **lists, weight_column_major=column_major, out_dtype=out_dtype
    )
    assert out.dtype == out_dtype
    assert_product(out, x, weights, lengths, indices, column_major)
    if arrays["out"] is not None:
        assert out is arrays["out"]
        assert int((~out._base.isnan()).sum()) == out.numel(), "It wrote outside `out`."


@over_seeds(0.1, len(VARIANTS))
def test_segment_gemm(device, seeds):
    assert_cases(check_gemm, device, seeds)
