"""The interpreter gives the known answers on machine code that is not ours."""

import os
import struct
import subprocess
import sys
from functools import cache, partial
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.compilers import require
from tests.isa.code_object import Fault, read_kernels
from tests.isa.faults import find, without
from tests.isa.interpreter import launch
from tests.isa.memory import Memory
from tests.isa.targets import CDNA, RDNA, TARGETS

TRITON = Path(sys.prefix) / "triton"  # Where scripts/amd-tools.sh puts it
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
OCP = {"fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
FNUZ = {"fp8e4b8": ml_dtypes.float8_e4m3fnuz, "fp8e5b16": ml_dtypes.float8_e5m2fnuz}
FLOAT8 = {"gfx942": FNUZ, "gfx950": OCP, "gfx1201": OCP}
# Each target, with the suffix of the kernels for each size of its matrix instructions
SHAPES = [*product(CDNA, ("", "-16")), *((target, "") for target in RDNA)]
pytestmark = pytest.mark.every_case  # Each takes a fraction of a second.
each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture(scope="module")
def compiled(amd_tools, tmp_path_factory):
    """Gives the folder of a target's kernels."""
    require(TRITON.is_dir(), "needs its own Triton")

    @cache
    def build(target):
        folder = tmp_path_factory.mktemp("triton")
        environment = os.environ | {"PYTHONPATH": str(TRITON), "TRITON_HOME": str(folder)}
        script = Path(__file__).with_name("triton_kernels.py")
        subprocess.run([sys.executable, script, folder, target], env=environment, check=True)
        return folder

    return build


@pytest.fixture
def run(compiled, target):
    return partial(run_kernel, compiled(target))


def run_kernel(folder, name, groups, arrays, *integers, change=lambda kernel: kernel):
    (kernel,) = read_kernels((folder / f"{name}.hsaco").read_bytes()).values()
    memory = Memory()
    for array in arrays:
        memory.add_array(array)
    addresses = [array.ctypes.data for array in arrays]
    arguments = struct.pack(f"{len(arrays)}Q{len(integers)}i", *addresses, *integers)
    arguments = arguments.ljust(kernel.descriptor["kernarg_size"], b"\0")  # Unused pointers
    shared = int((folder / f"{name}.shared").read_text())
    launch(change(kernel), memory, arguments, groups, 4 * kernel.target.wave, shared)


def matmul_operands(element):
    """Small integers, so that the product is exact in any order."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 10, (128, n)).astype(DTYPES[element]) for n in (128, 64))
    return a, b, np.full((128, 64), np.nan, np.float32)


@pytest.mark.parametrize(("target", "side"), SHAPES)
@pytest.mark.parametrize("element", DTYPES)
def test_matmul(run, element, side):
    a, b, out = matmul_operands(element)
    run(f"matmul-{element}{side}", 2, (a, b, out), change=having("v_(mfma|wmma)_f32"))
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(
    ("target", "side", "pair"),
    [
        pytest.param(target, side, pair, id=f"{target}{side}-{'+'.join(pair)}")
        for target, side in SHAPES
        for pair in [("i8", "i8"), *product(FLOAT8.get(target, ()), repeat=2)]
    ],
)
def test_matmul_of_bytes(run, target, side, pair):
    rng, is_integer = np.random.default_rng(0), pair[0] == "i8"
    a, b = (
        rng.integers(-128, 128, (128, n)).astype(np.int8 if is_integer else FLOAT8[target][element])
        for n, element in zip((128, 64), pair, strict=True)
    )
    out = np.zeros((128, 64), np.int32 if is_integer else np.float32)
    first, second = ("fp8" if "e4" in x else "bf8" for x in pair)  # Triton may swap them.
    kinds = "iu?8" if is_integer else f"{first}_{second}|{second}_{first}|f8f6f4"
    opcode = rf"v_(mfma|wmma)_\w+({kinds})"
    run(f"matmul_bytes-{'+'.join(pair)}{side}", 2, (a, b, out), change=having(opcode))
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))


def having(pattern):
    def check(kernel):
        assert find(kernel, pattern)
        return kernel

    return check


@pytest.mark.parametrize("target", ["gfx942"])  # For RDNA 4, Triton converts in software.
@pytest.mark.parametrize("element", FLOAT8["gfx942"])
def test_conversions_of_float8(run, element):
    """Every value, and then what lies just below, at and just above each tie."""
    codes, wide = np.arange(1024).astype(np.uint8), np.zeros(1024, np.float32)
    run(f"convert-{element}+fp32", 1, (codes, wide), change=having("v_cvt_(pk_)?f32_[fb][pf]8"))
    np.testing.assert_array_equal(wide, codes.view(FLOAT8["gfx942"][element]).astype(np.float32))

    ties, lower = (wide[:127] + wide[1:128]) / 2, codes[:127]
    x = np.concatenate([wide[:128], np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    expected = np.concatenate([codes[:128], lower, lower + lower % 2, lower + 1])
    x = np.resize(np.concatenate([x, -x]), 1024)
    expected = np.resize(np.concatenate([expected, np.where(expected, expected | 128, 0)]), 1024)
    out = np.zeros(1024, np.uint8)
    run(f"convert-fp32+{element}", 1, (x, out), change=having("v_cvt_pk_[fb][pf]8_f32.*op_sel"))
    np.testing.assert_array_equal(out, expected)

    # Triton asks for saturation. The MI300's manual, section 7.2, has what happens without it.
    x[:] = np.resize([1e6, -1e6], 1024)
    run(f"convert-fp32+{element}", 1, (x, out))
    assert set(out) == {0x7F, 0xFF}
    run(f"convert-fp32+{element}", 1, (x, out), change=lambda x: without(x, "s_setreg"))
    assert set(out) == {0x80}


@pytest.mark.parametrize("target", ["gfx950"])
def test_conversions_of_ocp_float8(run):
    codes = np.arange(1024).astype(np.uint8)
    values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    for result, dtype in ("fp32", np.float32), ("fp16", np.float16):
        wide = np.zeros(1024, dtype)
        run(f"convert-fp8e4nv+{result}", 1, (codes, wide), change=having("v_cvt_scalef32.*op_sel"))
        np.testing.assert_array_equal(wide, values)
    x, out = np.nan_to_num(values) * np.float32(0.93), np.zeros(1024, ml_dtypes.float8_e4m3fn)
    run("convert-fp32+fp8e4nv", 1, (x, out), change=having("v_cvt_scalef32_pk_fp8_f32.*op_sel"))
    np.testing.assert_array_equal(out.view(np.uint8), x.astype(out.dtype).view(np.uint8))


@pytest.mark.parametrize("target", ["gfx950"])
@pytest.mark.parametrize(
    ("name", "opcode"),
    [
        ("attention-bf16", "buffer_load_dwordx4 .* lds"),
        ("attention-bf16", "ds_read_b64_tr_b16"),
        ("attention-bf16", "v_permlane32_swap_b32"),
        ("attention-bf16", "v_bitop3_b32"),
        ("attention-bf16", "v_cvt_pk_bf16_f32"),
        ("attention-bf16", "v_mfma_f32_32x32x16_bf16"),
        ("attention-fp16", "v_cvt_pk_f16_f32"),
        ("matmul_bytes-i8+i8", "v_mfma_i32_32x32x32_i8"),
        ("matmul_bytes-i8+i8", "ds_read_b64_tr_b8"),
        ("matmul_bytes-fp8e4nv+fp8e5", "v_mfma_f32_32x32x64_f8f6f4 .*(cbsz|blgp):1"),
    ],
)
def test_these_kernels_have_gfx950s_own_opcodes(compiled, target, name, opcode):
    (kernel,) = read_kernels((compiled(target) / f"{name}.hsaco").read_bytes()).values()
    assert find(kernel, opcode)


@each_target
@pytest.mark.parametrize("bits", [8, 16])
def test_narrow_arithmetic(run, bits):
    dtype = np.dtype(f"int{bits}")
    x, y = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (2, 1024), dtype)
    out = np.zeros((6, 1024), dtype)
    run(f"narrow_arithmetic-i{bits}", 1, (x, y, out))
    expected = [
        x * y + x,
        np.maximum(x, y) - np.minimum(x, y),
        (x >> (y & 7)) ^ (x << 3),
        np.where(x < y, x, -y),
        (x.astype(np.int32) * y >> 7).astype(dtype),
        (x * 0.375).astype(dtype),
    ]
    np.testing.assert_array_equal(out, expected)


@each_target
@pytest.mark.parametrize("element", DTYPES)
def test_attention_with_a_tail_tile(run, element):
    rng, dtype = np.random.default_rng(0), DTYPES[element]
    q, k, v, out = (rng.standard_normal((n, 64)).astype(dtype) for n in (256, 171, 171, 256))
    run(f"attention-{element}", 2, (q, k, v, out), 171)
    p = np.exp(q.astype(float) @ k.astype(float).T / 8)
    exact = p @ v.astype(float) / p.sum(1, keepdims=True)
    np.testing.assert_allclose(out.astype(float), exact, atol=float(ml_dtypes.finfo(dtype).eps) / 2)


@each_target
def test_arithmetic(run):
    rng = np.random.default_rng(0)
    x, y = rng.integers(-(2**31), 2**31, (2, 256), np.int32) >> rng.integers(
        0, 31, (2, 256), np.int32
    )
    y[y == 0] = 3
    out = np.zeros((8, 256), np.int32)
    run("arithmetic-i32", 1, (x, y, out))
    wide = x.astype(np.int64) * y
    expected = [
        (x - np.fmod(x, y)) // y,
        np.fmod(x, y),
        (x >> (y & 31)) ^ (x << 7) | (y >> 9 & 0x3FF),
        np.minimum(np.maximum(x, y), x + y),
        (wide + x >> 19).astype(np.int32),
        np.floor(x.astype(np.float32) * np.float32(0.375)),
        np.ceil(x * 0.3),
        np.where(wide < 0, x & 0xFFFF, abs(y)),
    ]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("target", "dropped", "message"),
    [
        *((target, "s_barrier", "missing barrier") for target in TARGETS),
        *((x, "ds_(write|store)|buffer.* lds", "LDS that nothing wrote") for x in TARGETS),
        ("gfx950", "s_waitcnt vmcnt", "missing wait: a load into this LDS"),
        ("gfx90a", "s_waitcnt vmcnt", "missing wait"),
        ("gfx942", "s_waitcnt vmcnt", "missing wait"),
        ("gfx942", r"s_waitcnt lgkmcnt\([1-9]", "missing wait"),
        ("gfx1100", "s_waitcnt vmcnt", "missing wait"),
        ("gfx1100", r"s_waitcnt lgkmcnt\([1-9]", "missing wait"),
        ("gfx1201", "s_barrier_signal", "missing barrier"),
        ("gfx1201", "s_barrier_wait", "missing barrier"),
        ("gfx1201", "s_wait_loadcnt", "missing wait"),
        ("gfx1201", "s_wait_dscnt 0x[1-9]", "missing wait"),
        ("gfx1201", "s_wait_dscnt 0x0", "missing wait"),
        ("gfx1201", "s_wait_kmcnt", "missing wait"),
    ],
)
def test_seeded_faults(run, dropped, message):
    with pytest.raises(Fault, match=message):
        run("matmul-fp16", 2, matmul_operands("fp16"), change=lambda x: without(x, dropped))


@each_target
@pytest.mark.parametrize("short", range(3))
def test_an_array_that_is_one_element_short(run, short):
    arrays = list(matmul_operands("fp16"))
    arrays[short] = arrays[short].ravel()[:-1]
    with pytest.raises(Fault, match="out of bounds"):
        run("matmul-fp16", 2, arrays)
