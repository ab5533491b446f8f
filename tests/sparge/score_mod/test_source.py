"""The C++ of a score_mod compiles everywhere, and gives the evaluator's values."""

import re
import struct

import numpy as np
import pytest

from sparge._core.arrays import to_numpy
from sparge._runtime.jit.source import Program
from sparge._score_mod import ScoreMod
from sparge._score_mod.operations import OPERATIONS
from tests.isa.code_object import read_kernels
from tests.isa.interpreter import launch
from tests.isa.memory import Memory
from tests.sparge.score_mod import examples

KERNEL_SOURCE = """
namespace sparge {
struct Params@ { Table tables[8]; const int* arguments; float* out; };
ENTRY(64) score_mod@(Params@ p) {
  const int i = group_index() * 64 + thread_index();
  const int* x = p.arguments + 6 * i;
  p.out[i] = ScoreMod@::apply(p.tables, bits_to_float(x[0]), x[1], x[2], x[3], x[4], x[5]);
}
}
"""
# As in a main loop: one head and one query against consecutive keys.
RUN_SOURCE = """
using namespace sparge;
struct Params { Table tables[8]; float* scores; int head, query; };
ENTRY(64) run(Params p) {
  float* x = p.scores + thread_index();
  UNROLL_FOR (int i = 0; i < 32; ++i)
    x[64 * i] = ScoreMod::apply(p.tables, x[64 * i], 0, p.head, p.query, thread_index() + i, 0);
}
"""


def cases():
    """For each name: a ScoreMod, its arguments, and the error that is allowed."""
    floats, integers = examples.pairs(examples.EDGE_FLOATS), examples.pairs(examples.EDGE_INTEGERS)
    score, b, h, q, k, kv_head = examples.arguments()
    out_of_range = score, b - 1, 2 * h - 4, 5 * q - 700, np.resize(integers[0], len(k)), kv_head
    both = [np.concatenate(x) for x in zip(examples.arguments(), out_of_range, strict=True)]
    found = {
        name: (ScoreMod(function), both, 1e-5) for name, function in examples.REALISTIC.items()
    }
    for name, table in examples.TABLES.items():
        mod = ScoreMod(lambda s, b, h, q, k, table=table: table[b, h - 4] * 1)
        found[f"table of {name}"] = mod, both, 0
    for kind, functions, operands, error in [
        ("floats", examples.EXACT, floats, 0),
        ("floats, roughly", examples.APPROXIMATE, floats, 1e-5),
        ("integers", examples.EXACT | examples.ON_INTEGERS, integers, 0),
    ]:
        for name, function in functions.items():
            found[f"{name} of {kind}"] = *examples.of_a_pair(function, *operands), error
    huge = examples.pairs([3e9, -3e9, 2.0**31, -(2.0**31), 1e30])
    found["huge casts"] = *examples.of_a_pair(lambda x, y: x.int(), *huge), 0
    return found


CASES = cases()
PROGRAM = Program(
    "attention/score_mod.h",
    preamble="".join(
        (
            mod._program.source().replace("struct ScoreMod", "struct ScoreMod@") + KERNEL_SOURCE
        ).replace("@", str(i))
        for i, (mod, *_) in enumerate(CASES.values())
    ),
)


def run(kernel, mod, arguments):
    count, tables = len(arguments[0]), [to_numpy(x) for x in mod._tables]
    rows = np.stack([x.view(np.int32) for x in arguments], 1)
    rows = np.pad(rows, ((0, -count % 64), (0, 0)))
    out, memory = np.zeros(len(rows), np.float32), Memory()
    for array in (*tables, rows, out):
        memory.add_array(array)
    fields = [struct.pack("Q4i", x.ctypes.data, *(*x.shape, 0, 0, 0, 0)[:4]) for x in tables]
    packed = b"".join(fields).ljust(8 * 24) + struct.pack("2Q", rows.ctypes.data, out.ctypes.data)
    launch(kernel, memory, packed, len(rows) // 64, 64)
    return out[:count]


def test_the_cases_use_every_operation():
    used = {
        instruction.overload
        for mod, *_ in CASES.values()
        for instruction in mod._program.instructions
    }
    unused = {(name, kind) for name, x in OPERATIONS.items() for kind in x if x[kind] not in used}
    assert unused <= {("bool", "bool"), ("int", "int")}  # Only for scalars that become constants


def test_values(compiler):
    kernels, wrong = read_kernels(compiler(PROGRAM, "gfx942")), {}
    for i, (name, (mod, arguments, error)) in enumerate(CASES.items()):
        result, expected = (
            run(kernels[f"score_mod{i}"], mod, arguments),
            examples.evaluate(mod, *arguments),
        )
        differs = ~np.isclose(result, expected, error, error / 10, equal_nan=True)
        if differs.any():
            wrong[name] = result[differs][:4], expected[differs][:4], np.flatnonzero(differs)[:4]
    assert not wrong


def test_nvrtc():
    nvrtc = pytest.importorskip("sparge._runtime.jit.nvrtc")
    _, report = nvrtc.build(PROGRAM, "sm_90a")
    assert report.count("Compiling entry function") == len(CASES)
    assert "warning" not in report


@pytest.mark.parametrize("name", ["alibi", "alibi_table"])
def test_alibi_takes_three_instructions_a_score(compiler, name):
    source = ScoreMod(examples.REALISTIC[name])._program.source() + RUN_SOURCE
    kernel = read_kernels(compiler(Program("attention/score_mod.h", preamble=source), "gfx942"))[
        "run"
    ]
    assert sum(bool(re.match("v_", x.name)) for x in kernel.instructions) < 3 * 32 + 32
