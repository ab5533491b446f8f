"""score_mods that together use every operation, and the operands to test them on."""

import math
from functools import partial

import numpy as np
import torch

from sparge._core.arrays import to_numpy
from sparge._score_mod import ScoreMod
from sparge._score_mod.operations import TABLE_TYPES

INF = float("inf")
_random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
SLOPES, BIAS, GRID = _random(8), _random(8, 599), _random(3, 8, 5, 7)
EMBEDDING = torch.nn.Embedding.from_pretrained(_random(32, 8), freeze=False)
DOCUMENTS, STARTS = torch.arange(300) // 70, torch.arange(5) * 70
TEMPERATURE = torch.nn.Parameter(torch.tensor(0.7))


def bucketed_bias(score, b, h, q, k):
    """Distances have buckets of their own up to 8, and then of growing width up to 128."""
    distance = (k - q).abs()
    far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).to(torch.long)
    far = torch.min(far, torch.full_like(far, 15))
    bucket = (k > q).long() * 16 + torch.where(distance < 8, distance, far)
    return score + EMBEDDING(bucket)[h]


def causal_in_documents(score, b, h, q, k):
    keep = b.new_ones((), dtype=torch.bool) & (DOCUMENTS[q] == DOCUMENTS[k])
    keep &= q - STARTS[DOCUMENTS[q]] >= k - STARTS[DOCUMENTS[k]]
    return torch.where(keep, score, -INF)


def neighbours(score, b, h, q, k):
    near = ((q // 17).clamp(2, 14) - k // 17).abs() <= 4
    near = near & ((q % 17).clamp(min=3, max=13) - k % 17).abs().le(5)
    return score.masked_fill(~near, torch.finfo(score.dtype).min)


# Each also runs on 0-d torch tensors, which gives the expected result for operands in range.
REALISTIC = {
    "alibi": lambda s, b, h, q, k: s + (k - q) * torch.exp2(-((h + 1) * 8.0 / 8)),
    "alibi_table": lambda s, b, h, q, k: s + SLOPES[h] * (k - q),
    "soft_cap": lambda s, b, h, q, k: 20 * torch.tanh(s / 20),
    "relative": lambda s, b, h, q, k: s + BIAS[h, q - k] - BIAS[h][k] + BIAS[3, -q],
    "bucketed": bucketed_bias,
    "documents": causal_in_documents,
    "neighbours": neighbours,
    "four_axes": lambda s, b, h, q, k: GRID[b, h][q % 5, k % 7] + GRID[1][h, -2][k % 7],
    "scalars": lambda s, b, h, q, k: (TEMPERATURE - s) / TEMPERATURE + TEMPERATURE**h,
    "kv_head": lambda s, b, h, q, k, kv_head: s * SLOPES[kv_head] + h,
    "unchanged": lambda s, b, h, q, k: s,
    "earlier_value": lambda s, b, h, q, k: [s + 1, s + 2][0],
    "constant": lambda s, b, h, q, k: 3,
}

# Functions of two floats, and of two integers. Those of EXACT have no approximate instructions.
EXACT = {
    "arithmetic": lambda x, y: -(x - y) + (2 - x) * 4,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "rdiv": lambda x, y: 4 / x,
    "floordiv": lambda x, y: x // y,
    "mod": lambda x, y: x % y,
    "by_constants": lambda x, y: x // 7 + y % -4 + x // -8 + 100 % y,
    "square": lambda x, y: x**2,
    "abs": lambda x, y: abs(x),
    "sign": lambda x, y: x.sign(),
    "minimum": lambda x, y: torch.minimum(x, y),
    "maximum": lambda x, y: x.maximum(y),
    "clamp": lambda x, y: torch.clamp(x, -2, 3) + y.clamp_min(0.5) + torch.nn.functional.relu(y),
    "order": lambda x, y: (x < y) + 2 * (x <= y) + 4 * (x > y) + 8 * (x >= y),
    "equal": lambda x, y: (x == y) + 2 * (x != y) + 4 * (x == x) + 8 * (y < 1.5),
    "logic": lambda x, y: torch.logical_xor(x, y) + 2 * x.logical_and(y > 1) + 4 * ~x.bool(),
    "bools": lambda x, y: ((x > 0) + (y > 0)) * (x < 3) ^ ((x > y) | (y == 1)).bool(),
    "bool_choice": lambda x, y: torch.where(x > y, (x > 0).minimum(y > 0), (x > 2).maximum(y < 0)),
    "where": lambda x, y: x.where(x < y, y) + torch.where(y > 0, 1, torch.ones_like(x) * 2),
    "floor": lambda x, y: x.floor(),
    "ceil": lambda x, y: torch.ceil(x),
    "round": lambda x, y: x.round(),
    "trunc": lambda x, y: x.trunc(),
    "casts": lambda x, y: x.int() + y.to(x.dtype).float().type_as(x.long()),
    "sqrt": lambda x, y: x.sqrt(),
}
ON_INTEGERS = {
    "bits": lambda x, y: (x & y) - (x | 5) + (3 ^ ~y),
    "lshift": lambda x, y: x << y,
    "rshift": lambda x, y: (x >> y) + (1 << (y & 7)),
    "pow": lambda x, y: x**y,
}
APPROXIMATE = {
    name: lambda x, y, name=name: getattr(torch, name)(x)
    for name in ("exp", "exp2", "log", "log2", "log1p", "rsqrt", "tanh", "sigmoid", "sin", "cos")
} | {
    "pow": lambda x, y: x.float() ** y,
    "powers": lambda x, y: 2.0**x + 0.5**x + x**0.5 + x**3,
    "fmod": lambda x, y: torch.fmod(x, y),
    "div_trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
}

PLAIN_FLOATS = [-7.0, -2.5, -1.0, -0.3, -1e-3, 0.03, 0.1, 0.5, 1.0, 1.5, 2.0, 3.0, 20.25]
PLAIN_INTEGERS = [-9, -8, -3, -2, -1, 1, 2, 3, 5, 7, 8]
EDGE_FLOATS = [*PLAIN_FLOATS, 0.0, -0.0, 1000.0, INF, -INF, math.nan]
EDGE_INTEGERS = [*PLAIN_INTEGERS, 0, 31, 32, 33, 77777, 2**31 - 1, -(2**31), 1 - 2**31]


def pairs(values):
    dtype = np.float32 if isinstance(values[0], float) else np.int32
    return [x.ravel() for x in np.meshgrid(*[np.array(values, dtype)] * 2)]


def of_a_pair(function, x, y):
    """A ScoreMod that computes `function(x, y)`, and its arguments."""
    zeros = np.zeros(len(x), np.int32)
    if x.dtype == np.int32:
        mod = ScoreMod(lambda s, b, h, q, k: function(q, k).float())
        return mod, (zeros.astype(np.float32), zeros, zeros, x, y, zeros)
    table = torch.from_numpy(y)
    mod = ScoreMod(lambda s, b, h, q, k: function(s, table[k]).float())
    return mod, (x, zeros, zeros, zeros, np.arange(len(y), dtype=np.int32), zeros)


def arguments(count=384):
    """In range for the functions of REALISTIC. The first distances are the edges of buckets."""
    rng = np.random.default_rng(0)
    b, h, q, k = (rng.integers(0, n, count, np.int32) for n in (3, 8, 300, 300))
    k[:6], q[:6] = 0, (7, 8, 16, 32, 64, 128)
    return 5 * rng.standard_normal(count, np.float32), b, h, q, k, h // 4


def table_of(dtype):
    values = torch.tensor([[-100.25, 0, 3.5], [1, -1, 120]])
    return (values.abs() * 2 if dtype[0] == "u" else values).to(getattr(torch, dtype))


TABLES = {dtype: table_of(dtype) for dtype in TABLE_TYPES}


def evaluate(mod, *arguments):
    return mod._program.evaluator([to_numpy(x) for x in mod._tables])(*arguments)
