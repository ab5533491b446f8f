"""What cannot be traced gets an error that names the cause and the fix."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sparge._score_mod import ScoreMod

VECTOR, MATRIX, ARRAY = torch.ones(4), torch.ones(4, 4), np.ones((4, 4))
MODEL = SimpleNamespace(slopes=np.ones(4))
MANY = [torch.ones(2) for _ in range(9)]

REFUSALS = [
    (lambda s, h: s if s > 0 else 0, "`if`.*where"),
    (lambda s, h: (h > 0 and h < 3) * s, "`and`.*&"),
    (lambda s, h: max(s, 0), r"max\(\).*maximum"),
    (lambda s, h: math.exp(s), r"math.exp.*torch.exp"),
    (lambda s, h: s.item(), r"item\(\)"),
    (lambda s, h: [1, 2][h], "a_list.*tensor"),
    (lambda s, h: s * (h in {1, 2}), "a set.*tensor"),
    (lambda s, h: s - s.max(), "reduction.*maximum"),
    (lambda s, h: torch.max(s, 0), "reduction.*clamp"),
    (lambda s, h: np.max(s, axis=0), "reduction"),
    (lambda s, h: MATRIX[h].sum(), "sum.*beforehand"),
    (lambda s, h: np.add.reduce(s), "add.reduce.*beforehand"),
    (lambda s, h: sum(MATRIX[h]), "loops.*beforehand"),
    (lambda s, h: torch.dot(MATRIX[h], MATRIX[h]), "dot.*beforehand"),
    (lambda s, h: VECTOR @ MATRIX[h], "matmul.*beforehand"),
    (lambda s, h: torch.stack([s, s]), "stack.*beforehand"),
    (lambda s, h: MATRIX[:, h], "slice.*each axis"),
    (lambda s, h: ARRAY[h, 1:], "slice.*each axis"),
    (lambda s, h: VECTOR[:h], "slice"),
    (lambda s, h: s[0], "single number"),
    (lambda s, h: MATRIX[h], r"shape \(4,\).*index for each axis"),
    (lambda s, h: VECTOR * s, r"shape \(4,\).*index for each axis"),
    (lambda s, h: ARRAY + s, r"shape \(4, 4\).*index for each axis"),
    (lambda s, h: VECTOR[h, h], "2 indices.*one for each axis"),
    (lambda s, h: VECTOR[h / 2], r"with a float.*\.int\(\)"),
    (lambda s, h: VECTOR[h > 2], "with a bool"),
    (lambda s, h: MODEL.slopes[h], "cannot reach.*default"),
    (lambda s, h: torch.erf(s), "erf.*Build it from"),
    (lambda s, h: s.add_(1), "in place.*result of add"),
    (lambda s, h: torch.add(s, h, alpha=2), "add.*alpha.*just its operands"),
    (lambda s, h: s * (h > 0 & s), "bitwise_and to a float.*brackets"),
    (lambda s, h: s.to(torch.complex64), "casts to complex64"),
    (lambda s, h: s + "1", "with a str"),
    (lambda s, h: h * 2**31, "32 bits.*float"),
    (lambda s, h: None, "returned None"),
    (lambda s, h: h > 0, "returned a bool.*where"),
    (lambda s, h: VECTOR.to(torch.complex64)[h], "complex64.*Convert"),
    (lambda s, h: MATRIX.to_sparse()[h, h], "sparse"),
    (lambda s, h: torch.ones(0)[h], r"shape \(0,\)"),
    (lambda s, h: torch.ones(1).expand(2**31)[h], r"2\*\*31 - 1 elements"),
    (lambda s, h: torch.ones([1] * 5)[h, h, h, h, h], "at most 4 axes"),
    (lambda s, h: sum(x[h] for x in MANY), "9 tensors.*Stack"),
]


@pytest.mark.parametrize(("function", "message"), REFUSALS, ids=[x for _, x in REFUSALS])
def test_refusals(function, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=f"score_mod.*{message}"):
        ScoreMod(lambda s, b, h, q, k: function(s, h))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, h, q, k: q >= k, r"takes \(b, h, q, k\).*mask_mod"),
        (lambda s, b, h, q, k, kv_head, more: s, "others defaults"),
        (lambda s, b, h, q, k, *, more: s, "others defaults"),
        (VECTOR, "must be a function.*not a Tensor"),
    ],
)
def test_wrong_parameters(function, message):
    with pytest.raises(TypeError, match=message):
        ScoreMod(function)


def test_a_value_from_an_earlier_trace():
    kept = {}

    def score_mod(s, b, h, q, k):
        return s + kept.setdefault("slope", h * 0.5)

    ScoreMod(score_mod)
    with pytest.raises(TypeError, match="earlier call"):
        ScoreMod(score_mod)
