"""Instructions that Triton does not reach, as clang chooses them for plain C++."""

import re
import struct

import ml_dtypes
import numpy as np
import pytest

from sparge._runtime.jit.source import Program
from tests.compilers.clang_22 import clang
from tests.isa.code_object import Fault, read_kernels
from tests.isa.faults import find
from tests.isa.interpreter import launch
from tests.isa.memory import Memory
from tests.isa.targets import RDNA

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


def items(dtype, words=X):
    """As [lane, item]."""
    with np.errstate(invalid="ignore"):
        return words.view(dtype).reshape(64, -1).astype(float)


def bits(x, dtype):
    """The words in which each lane's items lie."""
    with np.errstate(over="ignore"):
        narrow = np.ascontiguousarray(np.reshape(x, (64, -1)).astype(dtype))
    return narrow.view(f"u{narrow[0].nbytes}")[:, 0]


def dpp(control, reads_zeros=False, rows=15, banks=15):
    return f"__builtin_amdgcn_update_dpp(7, x, {control}, {rows}, {banks}, {int(reads_zeros)})"


def in_even_lanes(expression):
    """The odd lanes keep their x, so it stays in its register."""
    return f"({{ u32 y = 0; if (i % 2 == 0) y = {expression} ^ x; y ^ x; }})"


def permlane(name, fetches_inactive=False, reads_zeros=False):
    """Lane i of a row selects lane 3 i + 1."""
    flags = f"{int(fetches_inactive)}, {int(reads_zeros)}"
    return f"__builtin_amdgcn_{name}(7, x, 0x630da741, 0xeb852fc9, {flags})"


def buffer_load(records, flags, scalar_offset=0):
    descriptor = f"__builtin_amdgcn_make_buffer_rsrc((void*)in, 0, {records}, {flags})"
    return f"__builtin_amdgcn_raw_buffer_load_b32({descriptor}, 4 * i, {scalar_offset}, 0)"


def in_scratch(index):
    """The array is too long for registers."""
    fill = "UNROLL_1_FOR (int n = 0; n < 300; ++n) own[n] = x + n"
    return f"({{ u32 own[300]; {fill}; own[{index}]; }})"


def dot2(name, item, element):
    pair = f"__builtin_bit_cast(Registers<{item}, 2>, pack<Element::{element}>({{}}))"
    sources = f"{pair.format('i, 3')}, {pair.format('2, i - 9')}"
    return f"int(__builtin_amdgcn_{name}({sources}, float(in[1]), false))"


# An instruction, an expression in a lane's `x` or in the wave's `one`, and its value.
CDNA_CASES = [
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


def renamed(old, new):
    """A case of gfx942, with RDNA's name for the instruction."""
    return next((new, *case[1:]) for case in CDNA_CASES if case[0] == old)


SELECTED, IS_EVEN = LANE // 16 * 16 + (3 * LANE + 1) % 16, LANE % 2 == 0
RDNA_CASES = [
    renamed("v_ffbl", "v_ctz_i32"),
    renamed("s_flbit", "s_clz_i32"),
    ("v_mbcnt_lo", "__builtin_amdgcn_mbcnt_lo(0x55555555, 0)", (LANE % 32 + 1) // 2),
    renamed("global_load_sbyte", "global_load_i8"),
    renamed("ds_read_i8", "ds_load_i8"),
    renamed("v_sub.*clamp", "v_sub_nc.*clamp"),
    renamed("ds_max_u32", "ds_max_u32"),
    renamed("global_atomic_add.*sc0", "global_atomic_add_u32.*(glc|RETURN)"),
    ("ds_bpermute", "shuffle(x, i + 37)", X[LANE // 32 * 32 + (LANE + 5) % 32]),
    (".*row_xmask:5", dpp(0x165), X[LANE ^ 5]),
    (".*row_share:3", dpp(0x153), X[LANE // 16 * 16 + 3]),
    (".*row_mirror", dpp(0x140), X[LANE // 16 * 16 + 15 - LANE % 16]),
    (".*row_half_mirror", dpp(0x141), X[LANE // 8 * 8 + 7 - LANE % 8]),
    (".*row_shr:2", dpp(0x112), np.where(LANE % 16 < 2, 7, X[LANE - 2])),
    (".*row_shr:3.*bound", dpp(0x113, True), np.where(LANE % 16 < 3, 0, X[LANE - 3])),
    (".*row_mask:0x2", dpp(0x161, rows=2, banks=3), np.where(LANE % 32 // 8 == 2, X[LANE ^ 1], 7)),
    (".*dpp8", "__builtin_amdgcn_mov_dpp8(x, 007654321)", X[LANE // 8 * 8 + (LANE + 1) % 8]),
    ("v_permlane16", permlane("permlane16"), X[SELECTED]),
    ("v_permlanex16", permlane("permlanex16"), X[SELECTED ^ 16]),
    # Each even lane selects an odd one, which is off.
    ("v_permlanex16", in_even_lanes(permlane("permlanex16")), np.where(IS_EVEN, 7, X)),
    (
        r"v_permlanex16.*op_sel:\[0,1",
        in_even_lanes(permlane("permlanex16", reads_zeros=True)),
        np.where(IS_EVEN, 0, X),
    ),
    (
        r"v_permlanex16.*op_sel:\[1,0",
        in_even_lanes(permlane("permlanex16", fetches_inactive=True)),
        np.where(IS_EVEN, X[SELECTED ^ 16], X),
    ),
    ("buffer_load_b32", buffer_load(100, 0x31004000), X * (LANE < 25)),
    (
        r"buffer_load_b32.*, s\d+ offen",
        buffer_load(100, 0x31004000, "8 * in[1]"),
        np.roll(X, -2) * (LANE < 23),
    ),
    ("buffer_load_b32", buffer_load(4, 0x21004000), X),  # OOB_SELECT 2 checks only for no records.
    ("buffer_load_b32", buffer_load(0, 0x21004000), 0),
    (
        "v_dot4_i32_iu8",
        "__builtin_amdgcn_sudot4(true, x, false, ~x, i, false)",
        ((items(np.int8) * items(np.uint8, ~X)).sum(1) + LANE).astype(int),
    ),
    ("v_dot2(acc)?_f32_f16", dot2("fdot2", "_Float16", "F16"), 5 * LANE - 26),
    ("v_dot2_f32_bf16", dot2("fdot2_f32_bf16", "short", "BF16"), 5 * LANE - 26),
    (
        "v_cvt_pk_rtz_f16_f32",
        "__builtin_bit_cast(u32, __builtin_amdgcn_cvt_pkrtz(4096 + i, -8192.f * i - 1))",
        bits(np.c_[4096 + LANE // 4 * 4, (-8192 * LANE).clip(-65504, -1)], np.float16),
    ),
    (
        "v_cvt_pk_i16_i32",
        "__builtin_bit_cast(u32, __builtin_amdgcn_cvt_pk_i16(x, i - 9))",
        bits(np.c_[SIGNED.clip(-(2**15), 2**15 - 1), LANE - 9], np.int16),
    ),
    (
        "v_max3_i32",
        "max(max(int(x), opaque(1000 * i)), opaque(one >> 9))",
        np.maximum(np.maximum(SIGNED, 1000 * LANE), ONE >> 9),
    ),
    (
        "v_minmax_i32",
        "max(min(int(x), int(one)), i)",
        np.maximum(SIGNED.clip(max=SIGNED[20]), LANE),
    ),
    ("scratch_load", in_scratch("3 * i"), X + 3 * LANE),
]
FLOATS = (LANE - 32.0) ** 3 / 32  # Past the largest fp8 at both ends
FLOAT = "(i - 32) * (i - 32) * (i - 32) / 32.f"
RDNA4_CASES = [
    ("s_mul_f32", "int(float(one >> 12) * 0.375f)", int((ONE >> 12) * 0.375)),
    ("s_fm", "int(fma(float(one >> 12), float(in[1] + 2), -5))", 3 * (ONE >> 12) - 5),
    ("s_cmp_(gt|nle|lt|nge)_f32", "float(one) > 2.5f * in[1] ? one : 3", ONE),
    ("v_s_exp_f32", "int(fast_exp2(in[1] + 4))", 32),
    (
        "s_mul_u64",
        "((const u64*)in)[10] * 0x300000005 >> 32",
        int(X.view("u8")[10]) * 0x300000005 % 2**64 >> 32,
    ),
    ("s_load_i8", "((const signed char*)in)[83]", X.view(np.int8)[83]),
    (
        "v_permlanex16_var",
        "__builtin_amdgcn_permlanex16_var(7, x, 3 * i + 1, false, false)",
        X[SELECTED ^ 16],
    ),
]
for name, dtype in (("fp8", ml_dtypes.float8_e4m3fn), ("bf8", ml_dtypes.float8_e5m2)):
    pair, whole = bits(np.c_[FLOATS, LANE], dtype).astype(np.uint32), np.nan_to_num(items(dtype))
    narrow = f"__builtin_amdgcn_cvt_pk_{name}_f32({FLOAT}, i, x, {{}})"
    RDNA4_CASES += [
        (f"v_cvt_pk_{name}_f32", narrow.format("false"), X & 0xFFFF0000 | pair),
        (f"v_cvt_pk_{name}_f32", narrow.format("true"), X & 0xFFFF | pair << 16),
        (
            f"v_cvt_f32_{name}.*byte_sel:2",
            f"int(512 * __builtin_amdgcn_cvt_f32_{name}(x, 2))",
            (512 * whole[:, 2].clip(-1e9, 1e9)).clip(-(2**31), 2**31 - 1).astype(int),
        ),
        (
            f"v_cvt_pk_f32_{name}",
            f"int(512 * __builtin_amdgcn_cvt_pk_f32_{name}(x, true)[1])",
            (512 * whole[:, 3].clip(-1e9, 1e9)).clip(-(2**31), 2**31 - 1).astype(int),
        ),
    ]
SWAP = "__builtin_amdgcn_permlane{}_swap(x, ~x, false, false)[{}]"
CDNA4_CASES = [case for case in RDNA4_CASES if re.fullmatch("v_cvt_pk_..8_f32", case[0])]
for n in (16, 32):
    CDNA4_CASES += [
        (f"v_permlane{n}_swap", SWAP.format(n, 0), np.where(LANE & n, ~X[LANE ^ n], X)),
        (f"v_permlane{n}_swap", SWAP.format(n, 1), np.where(LANE & n, ~X, X[LANE ^ n])),
    ]
CASES = {"gfx942": CDNA_CASES, "gfx950": CDNA4_CASES}
CASES |= {"gfx1100": RDNA_CASES, "gfx1201": RDNA_CASES + RDNA4_CASES}


def source(cases):
    return "using namespace sparge;\n" + "".join(
        f"""ENTRY(64) case{index}(const u32* __restrict__ in, u32* __restrict__ out) {{
  [[maybe_unused]] SHARED u32 words[64];
  const int i = thread_index();
  [[maybe_unused]] const u32 x = in[i], one = in[20];
  out[i] = {expression};
}}
"""
        for index, (_, expression, _) in enumerate(cases)
    )


def kernel_of(target, cases, index):
    image = clang(Program("arch/platform.h", preamble=source(cases)), target)
    return read_kernels(image)[f"case{index}"]


def run(kernel):
    out, memory = np.zeros(68, np.uint32), Memory()
    memory.add_array(X)
    memory.add_array(out)
    launch(kernel, memory, struct.pack("2Q", X.ctypes.data, out.ctypes.data), 1, 64)
    return out[:64]


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("target", "index"),
    [
        pytest.param(target, index, id=f"{target}-{case[0]}")
        for target in CASES
        for index, case in enumerate(CASES[target])
    ],
)
def test_instruction(amd_tools, target, index):
    pattern, _, expected = CASES[target][index]
    kernel = kernel_of(target, CASES[target], index)
    assert find(kernel, pattern)
    np.testing.assert_array_equal(run(kernel), np.asarray(expected).astype(np.uint32))


MISUSES = [
    ("OOB_SELECT", buffer_load(100, 0x20000), None),  # The descriptor for gfx942
    ("needs a format", buffer_load(100, 0x31000000), None),
    ("across the end", buffer_load(102, 0x31004000), None),
    ("out of bounds: no allocation", buffer_load(4, 0x21004000, 4), None),
    ("bytes of scratch memory", in_scratch("9 * i"), None),
]


@pytest.mark.every_case
@pytest.mark.parametrize("index", range(len(MISUSES)), ids=[case[0] for case in MISUSES])
@pytest.mark.parametrize("target", RDNA)
def test_a_wrong_access_is_a_fault(amd_tools, target, index):
    with pytest.raises(Fault, match=MISUSES[index][0]):
        run(kernel_of(target, MISUSES, index))
