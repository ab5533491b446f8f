"""The interpreter gives the known answers on machine code that is not ours."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.compilers import require
from tests.isa.code_object import Fault, read_kernels
from tests.isa.faults import without
from tests.isa.interpreter import launch
from tests.isa.memory import Memory

TRITON = Path(sys.prefix) / "triton"  # Where scripts/amd-tools.sh puts it
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


@pytest.fixture(scope="module")
def run(amd_tools, tmp_path_factory):
    require(TRITON.is_dir(), "needs its own Triton")
    folder = tmp_path_factory.mktemp("triton")
    environment = os.environ | {"PYTHONPATH": str(TRITON), "TRITON_HOME": str(folder)}
    script = Path(__file__).with_name("triton_kernels.py")
    subprocess.run([sys.executable, script, folder], env=environment, check=True)

    def run(name, groups, arrays, *integers, change=lambda kernel: kernel):
        (kernel,) = read_kernels((folder / f"{name}.hsaco").read_bytes()).values()
        memory = Memory()
        for array in arrays:
            memory.add_array(array)
        addresses = [array.ctypes.data for array in arrays]
        arguments = struct.pack(f"{len(arrays)}Q{len(integers)}i", *addresses, *integers)
        arguments = arguments.ljust(kernel.descriptor["kernarg_size"], b"\0")  # Unused pointers
        shared = int((folder / f"{name}.shared").read_text())
        launch(change(kernel), memory, arguments, groups, 256, shared)

    return run


def matmul_operands(element):
    """Small integers, so that the product is exact in any order."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 10, (128, n)).astype(DTYPES[element]) for n in (128, 64))
    return a, b, np.full((128, 64), np.nan, np.float32)


@pytest.mark.parametrize("side", ["", "-16"], ids=["32x32", "16x16"])
@pytest.mark.parametrize("element", DTYPES)
def test_matmul(run, element, side):
    a, b, out = matmul_operands(element)
    run(f"matmul-{element}{side}", 2, (a, b, out))
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("element", DTYPES)
def test_attention_with_a_ragged_tail(run, element):
    rng, dtype = np.random.default_rng(0), DTYPES[element]
    q, k, v, out = (rng.standard_normal((n, 64)).astype(dtype) for n in (256, 171, 171, 256))
    run(f"attention-{element}", 2, (q, k, v, out), 171)
    weights = np.exp(q.astype(float) @ k.astype(float).T / 8)
    exact = weights @ v.astype(float) / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(out.astype(float), exact, atol=float(ml_dtypes.finfo(dtype).eps) / 2)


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
    ("dropped", "message"),
    [
        ("s_barrier", "missing barrier"),
        (r"s_waitcnt vmcnt", "missing wait"),
        (r"s_waitcnt lgkmcnt\([1-9]", "missing wait"),
        ("ds_write", "LDS that nothing wrote"),
    ],
)
def test_seeded_faults(run, dropped, message):
    with pytest.raises(Fault, match=message):
        run("matmul-fp16", 2, matmul_operands("fp16"), change=lambda x: without(x, dropped))


@pytest.mark.parametrize("short", range(3))
def test_an_array_that_is_one_element_short(run, short):
    arrays = list(matmul_operands("fp16"))
    arrays[short] = arrays[short].ravel()[:-1]
    with pytest.raises(Fault, match="out of bounds"):
        run("matmul-fp16", 2, arrays)
