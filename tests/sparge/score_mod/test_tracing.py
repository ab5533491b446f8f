"""A traced score_mod computes what its function does on tensors."""

import inspect
import pickle
import subprocess
import sys
import weakref
from functools import partial

import numpy as np
import pytest
import torch

from sparge._score_mod import ScoreMod, ScoreModProgram, rebuild
from tests.sparge.score_mod import examples
from tests.sparge.score_mod.examples import evaluate

ARGUMENTS = examples.arguments()
GLOBAL_SLOPES = np.linspace(1, 2, 8)


@pytest.mark.parametrize("name", examples.REALISTIC)
def test_realistic_score_mods(name):
    function = examples.REALISTIC[name]
    columns = map(torch.from_numpy, ARGUMENTS[: len(inspect.signature(function).parameters)])
    with torch.no_grad():
        expected = [float(function(*row)) for row in zip(*columns, strict=True)]
    result = evaluate(ScoreMod(function), *ARGUMENTS)
    assert result.dtype == np.float32 and result.shape == (len(expected),)
    np.testing.assert_allclose(result, expected, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("functions", "values"),
    [
        (examples.EXACT | examples.APPROXIMATE, examples.PLAIN_FLOATS),
        (examples.EXACT | examples.APPROXIMATE | examples.ON_INTEGERS, examples.PLAIN_INTEGERS),
    ],
    ids=["floats", "integers"],
)
def test_operations(functions, values):
    x, y = examples.pairs(values)
    for name, function in functions.items():
        mod, arguments = examples.of_a_pair(function, x, y)
        expected = function(torch.from_numpy(x), torch.from_numpy(y)).float()
        np.testing.assert_allclose(evaluate(mod, *arguments), expected, 2e-6, err_msg=name)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: np.where(np.greater(x, y), np.exp(x), np.float32(2) * np.abs(y)),
        lambda x, y: np.clip(x, -1, None) + np.clip(y, a_min=0, a_max=2) + x.clip(max=1),
        lambda x, y: np.maximum(np.round(x), np.sign(y)) + np.power(np.square(x), 0.3),
        lambda x, y: np.logical_or(np.int32(1) < x, np.logical_not(y > 0)) + np.full_like(x, 3),
        lambda x, y: x.astype(np.int32) % 3 + np.floor_divide(y, 2).astype(int) + np.zeros_like(y),
    ],
)
def test_numpy_functions(function):
    x, y = examples.pairs(examples.PLAIN_FLOATS)
    mod, arguments = examples.of_a_pair(function, x, y)
    np.testing.assert_allclose(evaluate(mod, *arguments), function(x, y), 2e-6)


def test_operands_broadcast():
    score, q, k = np.ones((1, 1), np.float32), np.arange(3)[:, None], np.arange(4)
    result = evaluate(ScoreMod(lambda s, b, h, q, k: q * 10 + h), score, 0, 2, q, k, 0)
    assert result.tolist() == [[2] * 4, [12] * 4, [22] * 4]


def test_indices_wrap_and_clamp():
    table = torch.tensor([10.0, 20, 30])
    mod, q = ScoreMod(lambda s, b, h, q, k: table[q]), [-(2**31), -4, -3, -1, 0, 2, 3, 2**31 - 1]
    assert evaluate(mod, 0, 0, 0, q, 0, 0).tolist() == [10, 10, 10, 30, 10, 30, 30, 30]


@pytest.mark.parametrize("dtype", examples.TABLES)
def test_dtypes_of_tables(dtype):
    table = examples.TABLES[dtype]
    mod = ScoreMod(lambda s, b, h, q, k: s + table[q, k])
    result = evaluate(mod, 0, 0, 0, [[0], [1]], [0, 1, 2], 0)
    np.testing.assert_array_equal(result, table.float())


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_tables_are_not_copied(make):
    slopes, shift = make([1.0, 2.0]), make(5.0)
    mod = ScoreMod(lambda s, b, h, q, k: slopes[h] + shift * slopes[b])
    assert [id(x) for x in mod._tables] == [id(slopes), id(shift)]
    slopes += 1
    shift *= 2
    assert evaluate(mod, 0, 0, 1, 0, 0, 0) == 3 + 10 * 2


def test_a_trace_does_not_keep_its_tables():
    table = torch.ones(3)
    reference = weakref.ref(table)
    ScoreMod(lambda s, b, h, q, k, table=table: table[h])
    del table
    assert reference() is None


def test_a_temporary_scalar_becomes_a_constant():
    def score_mod(s, b, h, q, k):
        return torch.where(q >= k, s, torch.tensor(-2.5, dtype=s.dtype, device=s.device))

    mod = ScoreMod(score_mod)
    assert not mod._tables
    assert evaluate(mod, 1, 0, 0, 0, [0, 1], 0).tolist() == [1, -2.5]


def numpy_examples():
    slopes = GLOBAL_SLOPES

    def helper(h, depth=2):
        return helper(h, depth - 1) if depth else slopes[h]

    class Model:
        def score_mod(self, s, b, h, q, k):
            return GLOBAL_SLOPES[h]

    return {
        "closure": lambda s, b, h, q, k: slopes[h % len(slopes)] * slopes[0],
        "global": lambda s, b, h, q, k: sum(GLOBAL_SLOPES[x] for x in [h]),
        "default": lambda s, b, h, q, k, table=slopes: table[h],
        "keyword": lambda s, b, h, q, k, *, table=slopes: table[h],
        "partial": partial(lambda table, s, b, h, q, k: table[h], slopes),
        "partial_keyword": partial(lambda s, b, h, q, k, table: table[h], table=slopes),
        "helper": lambda s, b, h, q, k: helper(h),
        "method": Model().score_mod,
        "derived": lambda s, b, h, q, k: -(-slopes).reshape(2, 4)[h // 4][h % 4],
    }


@pytest.mark.parametrize("name", numpy_examples())
def test_numpy_arrays_are_reached(name):
    mod = ScoreMod(numpy_examples()[name])
    assert [type(x) for x in mod._tables] == [np.ndarray]
    assert (mod._tables[0] is GLOBAL_SLOPES) == (name != "derived")
    np.testing.assert_allclose(evaluate(mod, 0, 0, np.arange(8), 0, 0, 0), GLOBAL_SLOPES, 1e-7)


def test_a_sixth_required_parameter_gets_the_kv_head():
    class Bias(torch.nn.Module):
        def forward(self, s, b, h, q, k, kv_head):
            return kv_head

    functions = [
        (lambda s, b, h, q, k, kv_head: kv_head, 5),
        (Bias(), 5),
        (partial(lambda x, s, b, h, q, k, kv_head: kv_head + x, 1), 6),
        (lambda s, b, h, q, k, bound=9: bound, 9),
        (lambda *all: all[-1], 4),
    ]
    for function, expected in functions:
        assert evaluate(ScoreMod(function), *range(6)) == expected


def test_what_makes_programs_equal():
    def score_mod(table, factor=2):
        return ScoreMod(lambda s, b, h, q, k: s * factor + table[h])._program

    assert (
        len(
            {score_mod(torch.ones(3)), score_mod(torch.zeros(9)), score_mod(np.ones(2, np.float32))}
        )
        == 1
    )
    assert (
        len(
            {score_mod(torch.ones(3)), score_mod(torch.ones(3).half()), score_mod(torch.ones(3), 3)}
        )
        == 3
    )


def test_rebuilding():
    mod = ScoreMod(examples.bucketed_bias)
    for copy in rebuild(mod._program.text, list(mod._tables)), pickle.loads(pickle.dumps(mod)):
        assert copy._program == mod._program
        np.testing.assert_array_equal(evaluate(copy, *ARGUMENTS), evaluate(mod, *ARGUMENTS))
    with pytest.raises(ValueError, match="Make a new ScoreMod"):
        rebuild(mod._program.text, [mod._tables[0].double()])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "add v0 score",
        "add v0 v1",
        "add v0 v6",
        "add v0",
        "add v1 v2",
        "erf v0",
        "load 0 char",
        "load 1 float32",
        "load 0 float32 v0",
        "load 0 float32;load 0 float32 v1",
    ],
)
def test_malformed_text_is_refused(text):
    with pytest.raises(ValueError, match="not the text of a ScoreMod"):
        ScoreModProgram(text)


def test_without_torch():
    code = """
import sys, numpy as np
from sparge._score_mod import ScoreMod
slopes = np.ones(3)
mod = ScoreMod(lambda s, b, h, q, k: np.where(q < k, np.finfo(s.dtype).min, slopes[h]))
assert mod._tables[0] is slopes and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
