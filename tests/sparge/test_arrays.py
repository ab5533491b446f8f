"""Results come back as the kind of array that went in, whichever back end computed them."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import sparge
from tests.inputs import BACKEND, INTERPRETED, make_qkv
from tests.truth import assert_attention, assert_same_map


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ">f2"])
def test_numpy_arrays_with_any_strides(device, dtype):
    tensors = make_qkv(device, 300, dtype=getattr(torch, np.dtype(dtype).name))
    flipped = (x.flip(2).float().cpu().numpy().astype(dtype) for x in tensors)
    q, k, v = (x[:, :, ::-1] for x in flipped)
    options = {"is_causal": True, "q_offset": np.array([7]), "backend": BACKEND[device]}
    blocks = sparge.blockmap(q, k, topk=np.array([0.3, 0.6]), **options)
    assert isinstance(blocks.lut, np.ndarray)
    assert_same_map(blocks, sparge.blockmap(*tensors[:2], topk=[0.3, 0.6], **options))
    out, lse = sparge.attention(q, k, v, blocks, return_lse=True, **options)
    assert (type(out), out.dtype.name, lse.dtype) == (np.ndarray, q.dtype.name, np.float32)
    out = torch.from_numpy(out.astype(np.float32)).to(tensors[0])
    assert_attention(out, *tensors, blocks, is_causal=True, q_offset=7)


@pytest.mark.parametrize(("place", "backend"), [("cpu", BACKEND["cuda"]), ("cuda", "host")])
def test_tensors_travel_to_another_back_end_and_return(gpu, place, backend):
    q, k, v = make_qkv(place, 300)
    blocks = sparge.blockmap(q, k, topk=0.5, backend=backend)
    assert blocks.lut.device == q.device
    out = sparge.attention(q, k, v, sparge.MeanSim(topk=0.5), backend=backend)
    assert_attention(out, q, k, v, blocks)


def test_inputs_are_left_unchanged(device):
    qkv = make_qkv(device, 300, dtype=torch.float32 if device == "cpu" else torch.float16)
    copies = [x.clone() for x in qkv]
    sparge.attention(*qkv, sparge.MeanSim(smooth_k=True), is_causal=True)
    assert all(map(torch.equal, qkv, copies))


def test_numpy_alone_is_enough(device):
    code = f"""
import sys
{"import tests.isa.narrow  # The interpreter needs ml_dtypes." * (device == INTERPRETED)}
sys.modules.update(dict.fromkeys(["torch", "ml_dtypes", "click", "safetensors", "tqdm", "PIL"]))
import numpy as np, sparge
x = np.full((1, 1, 200, 64), 3, np.float16)
assert (sparge.attention(x, x, x, sparge.MeanSim(), backend={BACKEND[device]!r}) == 3).all()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
