"""The global functions, called through the real TVM-FFI."""

import math
import shutil
import subprocess

import numpy as np
import pytest
import torch
import tvm_ffi
from tvm_ffi import libinfo

import sparge
from tests.compilers import require
from tests.inputs import make_qkv
from tests.truth import assert_attention

on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
# Compiled TVM code passes a bare DLTensor pointer, which owns nothing.
CALLER = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
using namespace tvm::ffi;
Any call(TensorView q, TensorView k, TensorView v) {
  return Function::GetGlobalRequired("sparge.attn_fwd")(q, k, v, 1, 0.25);
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(call, call);
"""


def function(name):
    sparge.integrations.tvm_ffi.register()
    return tvm_ffi.get_global_func(f"sparge.{name}")


def as_torch(results):
    m, out = map(torch.from_dlpack, results)
    return out, m * math.log(2)


@on_host_and_gpu
@pytest.mark.parametrize("wrap", [lambda x: x, tvm_ffi.from_dlpack], ids=["torch", "ffi"])
@pytest.mark.parametrize("causal", [False, True, 1])
def test_attn_fwd_gives_the_lse_in_base_2_and_the_output(device, causal, wrap):
    qkv = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in make_qkv(device, 200, batch=2)]
    out, lse = as_torch(function("attn_fwd")(*map(wrap, qkv), causal, 0.2))
    assert_attention(out, *qkv, lse=lse, is_causal=bool(causal), scale=0.2)


def test_numpy_arrays():
    qkv = make_qkv("cpu", 100, dtype=torch.float16)
    m, out = map(np.from_dlpack, function("attn_fwd")(*(x.numpy() for x in qkv), False, 0.125))
    assert (m.shape, m.dtype) == ((1, 2, 100), np.float32)
    np.testing.assert_array_equal(out, sparge.attention(*qkv))


@on_host_and_gpu
def test_sparse_attn_fwd(device):
    qkv, each = make_qkv(device, 500), torch.tensor([0.25, 0.5], device=device)
    for given, rule in (
        ((0.1, 0.7), {"simthreshd1": 0.1, "cdfthreshd": 0.7}),
        ((None, None, [0.25, 0.5]), {"topk": each}),
        ((-1, 1, each), {"topk": each}),
    ):
        out, lse = as_torch(function("sparse_attn_fwd")(*qkv, True, 0.2, *given))
        blocks = sparge.blockmap(*qkv[:2], is_causal=True, scale=0.2, **rule)
        assert blocks.density < 1
        assert_attention(out, *qkv, blocks, lse=lse, is_causal=True, scale=0.2)


@on_host_and_gpu
def test_a_caller_in_cpp(device, tmp_path):
    require(shutil.which("c++"), "needs a C++ compiler")
    includes = f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *includes, "-o", tmp_path / "caller.so"]
    command += ["-xc++", "-", "-xnone", libinfo.find_libtvm_ffi()]
    subprocess.run(command, input=CALLER.encode(), check=True)
    qkv = [x[:, :, 8:] for x in make_qkv(device, 200)]
    function("attn_fwd")
    out, lse = as_torch(tvm_ffi.load_module(str(tmp_path / "caller.so")).call(*qkv))
    assert_attention(out, *qkv, lse=lse, is_causal=True, scale=0.25)


@pytest.mark.parametrize("set_by", ["torch", "the environment"])
def test_it_runs_on_the_callers_stream(gpu, set_by):
    qkv, attn_fwd, side = make_qkv(gpu, 1000), function("attn_fwd"), torch.cuda.Stream()
    late, expected = [torch.zeros_like(x) for x in qkv], sparge.attention(*qkv)
    wrapped = [tvm_ffi.from_dlpack(x) for x in late]
    with torch.cuda.stream(side):
        attn_fwd(*late, False, 0.125)
        torch.cuda.synchronize()
        torch.cuda._sleep(2**30)
        for to, x in zip(late, qkv, strict=True):
            to.copy_(x)
    if set_by == "torch":
        with torch.cuda.stream(side):
            results = attn_fwd(*late, False, 0.125)
    else:
        with tvm_ffi.use_raw_stream(wrapped[0].device, side.cuda_stream):
            results = attn_fwd(*wrapped, False, 0.125)
    assert not side.query()
    side.synchronize()
    assert torch.equal(torch.from_dlpack(results[1]), expected)


def test_errors_cross_the_boundary():
    q, k, v = make_qkv("cpu", 64)
    with pytest.raises(ValueError, match="head size"):
        function("attn_fwd")(q, k[..., :32], v, False, 1.0)
    with pytest.raises(TypeError, match="k must be a DLPack tensor"):
        function("attn_fwd")(q, 3, v, False, 1.0)
