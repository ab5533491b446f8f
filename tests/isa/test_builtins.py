"""Instructions that Triton does not reach, as clang chooses them for plain C++."""

import struct

import numpy as np
import pytest

from sparge._runtime.jit.source import Program
from tests.compilers import clang
from tests.isa.code_object import read_kernels
from tests.isa.faults import find
from tests.isa.interpreter import launch
from tests.isa.memory import Memory

SPECIAL = [0, 1, 2**31, 2**31 + 1, 2**32 - 1, 0x7F800000, 0xFF800000, 0x7FC00000, 0x7F800001]
X = np.random.default_rng(0).integers(0, 2**32, 64, np.uint32) << np.arange(64, dtype="u4") % 29
X[: len(SPECIAL)] = SPECIAL
SIGNED, LANE = X.view(np.int32), np.arange(64)
ONE, IS_SIGNALLING = int(X[20]), np.isnan(X.view(np.float32)) & (X & 1 << 22 == 0)


def lowest_bit(x):
    return bin(x)[::-1].find("1")


def atomically(name, kind):
    update = f"__atomic_fetch_{name}(({kind}*)words + i % 4, x, __ATOMIC_RELAXED)"
    return f"({{ words[i] = x; group_barrier(); {update}; group_barrier(); words[i % 4]; }})"


def by_fours(function, x):
    return np.tile(function.reduce(x.reshape(16, 4)), 16)


# An instruction, an expression in a lane's `x` or in the wave's `one`, and its value.
CASES = [
    ("v_ffbl", "__builtin_ffs(x) - 1", [lowest_bit(int(x)) for x in X]),
    ("s_ff1_i32_b64", "__builtin_ctzll(u64(one) << in[1])", lowest_bit(ONE) + 1),
    ("s_flbit", "__builtin_clz(one >> 3)", 35 - ONE.bit_length()),
    ("s_bfe_i32", "int(one << 3) >> 25", np.int32(SIGNED[20] << 3) >> 25),
    ("v_mbcnt_hi", "__builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0))", LANE),
    (
        "v_cmp_class",
        "__builtin_isfpclass(bits_to_float(x), 0x001 | 0x004 | 0x020 | 0x080 | 0x100)",
        np.isin(X, [0xFF800000, 2**31]) | (SIGNED > 0) & (SIGNED < 0x7F800000) | IS_SIGNALLING,
    ),
    ("v_fract", "8 * __builtin_amdgcn_fractf((i - 30) / 8.f)", (LANE - 30) % 8),
    ("global_load_sbyte", "((const signed char*)in)[i + 100]", X.view(np.int8)[100:164]),
    ("global_load_sshort", "((const short*)in)[i]", X.view(np.int16)[:64]),
    (
        "ds_read_i8",
        "({ words[i] = x; group_barrier(); ((signed char*)words)[4 * (i ^ 1) + 3]; })",
        SIGNED[LANE ^ 1] >> 24,
    ),
    (r"v_\w+_sdwa.*sext", "(int(x) >> 24) * short(x)", (SIGNED >> 24) * X.astype(np.int16)),
    ("v_sub.*clamp", "__builtin_elementwise_sub_sat(x, one)", np.maximum(X, ONE) - ONE),
    (
        "v_perm",
        "__builtin_amdgcn_perm(0, x, 0x0d0c0903)",
        0xFF << 24 | (X >> 31) * 0xFF00 | X >> 24,
    ),
    ("ds_max_u32", atomically("max", "u32"), by_fours(np.maximum, X)),
    ("ds_min_i32", atomically("min", "int"), by_fours(np.minimum, SIGNED)),
    ("ds_or_b32", atomically("or", "u32"), by_fours(np.bitwise_or, X)),
    (
        "global_atomic_add.*sc0",
        "atomic_add((int*)out + 64 + i % 4, i)",
        LANE // 4 * (2 * (LANE // 4 - 1) + LANE % 4),
    ),
]
SOURCE = "using namespace sparge;\n" + "".join(
    f"""ENTRY(64) case{index}(const u32* __restrict__ in, u32* __restrict__ out) {{
  [[maybe_unused]] SHARED u32 words[64];
  const int i = thread_index();
  [[maybe_unused]] const u32 x = in[i], one = in[20];
  out[i] = {expression};
}}
"""
    for index, (_, expression, _) in enumerate(CASES)
)


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case[0] for case in CASES])
def test_instruction(amd_tools, index):
    pattern, _, expected = CASES[index]
    image = clang(Program("arch/platform.h", preamble=SOURCE), "gfx942")
    kernel, out, memory = read_kernels(image)[f"case{index}"], np.zeros(68, np.uint32), Memory()
    assert find(kernel, pattern)
    memory.add_array(X)
    memory.add_array(out)
    launch(kernel, memory, struct.pack("2Q", X.ctypes.data, out.ctypes.data), 1, 64)
    np.testing.assert_array_equal(out[:64], np.asarray(expected).astype(np.uint32))
