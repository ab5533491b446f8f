"""What `segment_gemm` refuses, before anything is written."""

import numpy as np
import pytest
import torch

import sparge

X, WEIGHTS = torch.ones(6, 16, dtype=torch.bfloat16), torch.ones(2, 16, 8, dtype=torch.bfloat16)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (
            {"x": X.float(), "weights": WEIGHTS.float(), "out": None},
            TypeError,
            "float32 from float32",
        ),
        ({"x": X.char(), "weights": WEIGHTS.char()}, TypeError, "bfloat16 from int8"),
        ({"x": X.half(), "weights": WEIGHTS.half()}, TypeError, "bfloat16 from float16"),
        ({"out": None, "out_dtype": torch.float16}, TypeError, "float16 from bfloat16"),
        ({"out": None, "out_dtype": torch.float32}, TypeError, "float32 from bfloat16"),
        ({"out": None, "out_dtype": E4M3}, TypeError, "must be float16 or bfloat16"),
        ({"x": X.to(E4M3), "weights": WEIGHTS.to(E5M2)}, TypeError, "one dtype"),
        (
            {"x": X.to(E4M3), "weights": WEIGHTS.to(E4M3), "out": X[:, :8].to(E4M3)},
            TypeError,
            "cannot make",
        ),
        ({"weights": WEIGHTS.half()}, TypeError, "one dtype"),
        ({"out_dtype": torch.float16}, TypeError, "Leave out_dtype out"),
        ({"x": X[None]}, ValueError, r"\[rows, d_in\]"),
        ({"x": X[:, :0], "weights": WEIGHTS[:, :0]}, ValueError, "at least one column"),
        ({"x": X.tolist()}, TypeError, "x must be a torch tensor"),
        ({"weights": None}, TypeError, "weights must be a torch tensor"),
        ({"weights": np.ones((2, 16, 8), np.float16)}, TypeError, "of one kind"),
        ({"weights": WEIGHTS[0]}, ValueError, r"\[count, d_in, d_out\]"),
        ({"weight_column_major": True}, ValueError, r"\[count, d_out, d_in\]"),
        ({"weight_column_major": "no"}, TypeError, "True or False"),
        ({"out": X[:5, :8].clone()}, ValueError, r"needs \[6, 8\]"),
        ({"out": X[:1, :8].clone().expand(6, 8)}, ValueError, "share memory"),
        ({"out": X.clone().as_strided((6, 8), (4, 1))}, ValueError, "share memory"),
        ({"out": X[:, :8]}, ValueError, "out is x or weights"),
        ({"seg_lens": None}, ValueError, "either seg_lens or seg_indptr"),
        ({"seg_indptr": [0, 2, 6]}, ValueError, "either seg_lens or seg_indptr"),
        ({"seg_lens": 6}, TypeError, "list of integers"),
        ({"seg_lens": [2.0, 4.0]}, TypeError, "integer"),
        ({"seg_lens": [[2, 4]]}, TypeError, "integer"),
        ({"seg_lens": [7, -1]}, ValueError, "negative"),
        ({"seg_lens": [2, 5]}, ValueError, "from 0 to 7, but x has 6"),
        ({"seg_lens": [2, 2**70]}, ValueError, "but x has 6"),
        ({"seg_lens": [2, 2, 2]}, ValueError, "3 segments but 2 weights"),
        ({"seg_lens": None, "seg_indptr": []}, ValueError, "seg_indptr is empty"),
        ({"seg_lens": None, "seg_indptr": [1, 2, 7]}, ValueError, "from 1 to 7"),
        ({"seg_lens": None, "seg_indptr": [0, 7, 6]}, ValueError, "negative"),
        ({"weight_indices": [0]}, ValueError, "1 values, but there are 2 segments"),
        ({"weight_indices": [0, 2]}, ValueError, "holds 2"),
        ({"weight_indices": [-1, 0]}, ValueError, "holds -1"),
        ({"x": X[:1].expand(2**30, 16), "out": None}, ValueError, "too large"),
        ({"backend": "sm90"}, ValueError, "backend is 'sm90'"),
    ],
)
def test_bad_arguments(changes, error, words):
    out = torch.full((6, 8), 7, dtype=torch.bfloat16)
    with pytest.raises(error, match=words):
        sparge.segment_gemm(
            **{"x": X, "weights": WEIGHTS, "seg_lens": [2, 4], "out": out} | changes
        )
    assert (out == 7).all() and (X == 1).all()


def test_a_read_only_out():
    x, out = np.ones((2, 8), np.float16), np.ones((2, 8), np.float16)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        sparge.segment_gemm(x, np.ones((1, 8, 8), np.float16), seg_lens=[2], out=out)


def test_bad_lists_on_the_device(any_gpu):
    x, weights = X.to(any_gpu), WEIGHTS.to(any_gpu)
    for lengths, error, words in (
        (torch.tensor([2, 4], dtype=torch.int16), TypeError, "int32 or int64"),
        (torch.tensor([2.0, 4.0]), TypeError, "must hold integers"),
        (torch.tensor([[2, 4]]), ValueError, "one axis"),
        (torch.tensor(6), TypeError, "one axis"),
    ):
        with pytest.raises(error, match=words):
            sparge.segment_gemm(x, weights, seg_lens=lengths.to(any_gpu))


def test_fp8_formats_that_a_gpu_lacks(gfx942, hip_runtime):
    hip_runtime.target = "gfx90a"
    with pytest.raises(RuntimeError, match=r"no fp8 instructions\. Cast"):
        sparge.segment_gemm(X.to(E4M3), WEIGHTS.to(E4M3), seg_lens=torch.tensor([2, 4]))


def test_the_wrapper_checks_its_batch_size_and_back_end():
    with pytest.raises(ValueError, match="seg_indptr needs 4 values, but it has 3"):
        sparge.SegmentGEMMWrapper(None).run(X, WEIGHTS, 3, False, seg_indptr=[0, 2, 6])
    with pytest.raises(ValueError, match="either seg_lens or seg_indptr"):
        sparge.SegmentGEMMWrapper(None).run(X, WEIGHTS, 2, False)
    with pytest.raises(ValueError, match="backend is 'cutlass'"):
        sparge.SegmentGEMMWrapper(None, "cutlass")
