"""`--input` reads the files that people make, and ignores nothing in them without a word."""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import sparge
from sparge._core.arrays import to_numpy
from sparge.bench.inputs import load
from tests.inputs import BACKEND, make_qkv, sized
from tests.sparge.bench.test_cli import bench, figures
from tests.truth import relative_l1

TOKENS = 200
QKV = dict(zip("qkv", make_qkv("cpu", TOKENS, dim=16, dtype=torch.float16), strict=True))
BSHD = {name: x.transpose(1, 2) for name, x in QKV.items()}
EARLIER = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
FORMATS = pytest.mark.parametrize("suffix", ["safetensors", "npz", "pt"])
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.fixture
def save(tmp_path):
    def save(entries, suffix="pt"):
        path = tmp_path / f"layer.{suffix}"
        if suffix == "pt":
            torch.save(entries, path)
        elif suffix == "npz":
            arrays = {name: to_numpy(x) for name, x in entries.items()}
            np.savez(path, **arrays)
        else:
            tensors = {n: x.contiguous().clone() for n, x in entries.items() if torch.is_tensor(x)}
            save_file(tensors, path, {n: str(x) for n, x in entries.items() if n not in tensors})
        return path

    return save


def assert_is_qkv(found, layout="BHSD"):
    assert found.layout == layout
    for ours, x in zip(found.arrays, (QKV if layout == "BHSD" else BSHD).values(), strict=True):
        np.testing.assert_array_equal(ours, x.numpy(), strict=True)


def refusal(*args):
    result = bench("--input", *args)
    assert result.exit_code == 1, result.stdout
    return result.stderr


@FORMATS
def test_a_causal_bshd_file_with_other_names_gives_the_figures_of_the_api(save, suffix):
    qkv = make_qkv("cpu", 600, dtype=torch.float16)
    entries = {n: x.transpose(1, 2) for n, x in zip(("query", "key", "value"), qkv, strict=True)}
    path = save(entries | {"is_causal": True, "sm_scale": 0.05}, suffix)
    got = figures("--input", path, "--topk", 0.25, "--backend", "host", "--check")
    shown = [got[x] for x in ("layout", "heads", "seqlen", "causal", "scale")]
    assert shown == ["BSHD", 2, 600, True, 0.05]
    out, exact = (
        sparge.attention(*qkv, x, is_causal=True, scale=0.05)
        for x in (sparge.MeanSim(topk=0.25), None)
    )
    assert got["rel_l1"] == pytest.approx(relative_l1(out, exact))
    assert "read as BSHD" in got["notes"][0]


@FORMATS
@pytest.mark.parametrize(
    "names", ["Q K V", "Query Key Value", "query_states key_states value_states"]
)
def test_other_names_of_the_arrays(save, suffix, names):
    found = load(save(dict(zip(names.split(), QKV.values(), strict=True)), suffix))
    assert_is_qkv(found)
    assert found.notes == ()


def test_other_ways_to_use_torch_save(save, tmp_path):
    assert_is_qkv(load(save([torch.nn.Parameter(x) for x in QKV.values()])))
    torch.save(QKV, tmp_path / "old", _use_new_zipfile_serialization=False)
    assert_is_qkv(load(tmp_path / "old"))


def test_a_pt_file_may_hold_no_objects_and_needs_torch(save, monkeypatch):
    assert "only tensors and plain values" in refusal(save(QKV | {"args": Namespace()}))
    assert "a dict, or the three" in refusal(save(QKV["q"]))
    path = save(QKV)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"sparge\[torch\]"):
        load(path)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("entries", "flag", "layout", "note"),
    [
        (QKV, None, "BHSD", ""),
        (BSHD, None, "BSHD", "read as BSHD"),
        (BSHD, "BSHD", "BSHD", ""),
        (BSHD | {"layout": "bshd"}, None, "BSHD", ""),
        (BSHD | {"tensor_layout": "NHD"}, "BSHD", "BSHD", ""),
        (QKV | {"tensor_layout": "HND"}, None, "BHSD", ""),
        ({name: x[0] for name, x in QKV.items()}, None, "BHSD", "batch of 1"),
        ({name: x[0] for name, x in BSHD.items()}, None, "BSHD", "read as BSHD"),
        ({name: x[0] for name, x in BSHD.items()} | {"num_heads": 2}, "BSHD", "BSHD", "batch of 1"),
    ],
)
def test_layouts(save, entries, flag, layout, note):
    found = load(save(entries), flag)
    assert_is_qkv(found, layout)
    assert (note in " ".join(found.notes)) if note else not found.notes


def test_decoding_has_more_heads_than_queries(save):
    assert load(save(QKV | {"q": QKV["q"][:, :, :1]})).notes == ()
    assert load(save(BSHD | {"q": BSHD["q"][:, :1]})).layout == "BSHD"


@pytest.mark.parametrize(("tokens", "flag"), [(40, None), (TOKENS, "BHSD")])
def test_more_heads_than_tokens_are_pointed_out(save, tokens, flag):
    found = load(save({name: x[:, :tokens] for name, x in BSHD.items()}), flag)
    assert (found.layout, "pass --layout BSHD" in found.notes[0]) == ("BHSD", True)


def test_a_capture_is_bhsd_whatever_its_shape(tmp_path):
    sparge.save_capture(path := tmp_path / "x", *BSHD.values())
    assert (load(path).layout, load(path).notes) == ("BHSD", ())
    assert "is in BHSD" in refusal(path, "--layout", "BSHD")


def test_a_capture_of_version_1():
    found = load(Path(__file__).parents[2] / "data/text_layer18_start.safetensors")
    assert (found.layout, found.is_causal, found.scale) == ("BHSD", True, 0.125)
    assert [x.shape for x in found.arrays] == [(1, 2, 650, 64), *[(1, 1, 650, 64)] * 2]


@pytest.mark.every_case
@FORMATS
@pytest.mark.parametrize(
    ("entries", "is_causal", "scale"),
    [
        ({"is_causal": torch.tensor(True), "softmax_scale": torch.tensor([0.5])}, True, 0.5),
        ({"causal": 1, "is_causal": True, "scale": 2, "scaling": 2.0}, True, 2),
        ({"attn_mask": EARLIER, "is_causal": False}, True, None),
        ({"attention_mask": torch.where(EARLIER, 0, -1e4)[None, None]}, True, None),
        ({"attn_bias": torch.where(EARLIER, 0, -torch.inf)}, True, None),
        ({"mask": "causal", "window_size": "(None, None)"}, True, None),
        ({"mask": torch.ones(1, TOKENS, dtype=torch.int64)}, False, None),
        ({"attn_mask": torch.zeros(TOKENS, TOKENS), "causal": True}, True, None),
        ({"dropout_p": 0.0, "softcap": 0, "window_size": (-1, -1), "k_scale": 1.0}, False, None),
        ({"cu_seqlens_q": torch.tensor([0, TOKENS]), "kv_lens": [TOKENS]}, False, None),
    ],
)
def test_entries_that_are_honoured(save, suffix, entries, is_causal, scale):
    found = load(save(QKV | entries, suffix))
    assert (found.is_causal, found.scale, found.notes) == (is_causal, scale, ())


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_none_is_no_value(save, suffix):
    entries = dict.fromkeys(["attn_mask", "scale", "is_causal", "alibi_slopes", "layout"])
    found = load(save(QKV | entries, suffix))
    assert (found.is_causal, found.scale, found.notes) == (False, None, ())


@pytest.mark.every_case
@FORMATS
@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"attn_mask": EARLIER.T}, "attn_mask is a mask or bias other than the causal one"),
        ({"attn_mask": torch.where(EARLIER, 0, -1.0)}, "attn_mask is a mask or bias"),
        ({"mask": EARLIER[:9, :9]}, "mask is a mask or bias"),
        ({"key_padding_mask": EARLIER[9:10]}, "key_padding_mask is a mask or bias"),
        ({"mask": "sliding"}, "mask is a mask or bias"),
        ({"softcap": 30.0}, "softcap changes the result"),
        ({"dropout_p": 0.1}, "dropout_p changes the result"),
        ({"window_size": (64, 0)}, "window_size changes the result"),
        ({"alibi_slopes": torch.ones(2)}, "alibi_slopes changes the result"),
        ({"cu_seqlens_k": torch.tensor([0, 9, TOKENS])}, "cu_seqlens_k changes the result"),
        ({"q_offset": 5}, "q_offset changes the result"),
        ({"q_scale": 0.5}, "q_scale is for FP8"),
        ({"causal": False, "is_causal": True}, "causal and is_causal differ"),
        ({"query": 2 * QKV["q"]}, "q and query differ"),
        ({"sm_scale": "auto"}, "sm_scale is 'auto', but must be a number"),
        ({"layout": "SBHD"}, "layout is 'sbhd', but must be BHSD or BSHD"),
        ({"q": QKV["q"].to(torch.int8)}, "q is int8"),
        ({"v": QKV["v"][0]}, "four axes, or all three"),
        (dict.fromkeys("qkv", torch.ones(1, 9, 512)), "Split the last axis"),
        (dict.fromkeys("qkv", torch.ones(1, 9, 64)) | {"heads": 2}, "Split the last axis"),
    ],
)
def test_entries_that_are_refused(save, suffix, entries, message):
    assert message in refusal(save(QKV | entries, suffix))


def test_options_that_cannot_be_read(save, tmp_path):
    assert "kwargs holds is_causal" in refusal(save(QKV | {"kwargs": {"is_causal": True}}))
    np.savez(tmp_path / "x.npz", **{name: x.numpy() for name, x in QKV.items()}, attn_mask=None)
    assert "attn_mask is pickled" in refusal(tmp_path / "x.npz")


@FORMATS
def test_other_entries_are_named(save, suffix):
    path = save(QKV | {"out": QKV["q"], "my_window": 5}, suffix)
    assert "note           These entries were not used: my_window, out." in (
        bench("--input", path).stdout
    )


def test_the_corner_of_a_causal_mask_is_named_where_libraries_differ(save):
    (note,) = load(save(QKV | {"q": QKV["q"][:, :, :9], "causal": True})).notes
    assert "first query sees only the first key" in note


def fp8_file(save, dtype, tokens, suffix="pt"):
    """With one scale for q, one for each head of k, and none for v."""
    q, k, v = make_qkv("cpu", tokens, heads=4, kv_heads=2)
    scales = {"scale_q": 0.25, "scale_k": [0.5, 2.0]}
    by_head = torch.tensor(scales["scale_k"])[:, None, None]
    stored = [x.to(dtype) for x in (4 * q, k / by_head, v)]
    real = [(x.float() * y).bfloat16() for x, y in zip(stored, (0.25, by_head, 1), strict=True)]
    entries = {name: x.transpose(1, 2) for name, x in zip("qkv", stored, strict=True)}
    entries |= {"scale_q": 0.25, "k_descale": by_head.view(1, 2), "layout": "BSHD"}
    return save(entries, suffix), stored, scales, real


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_fp8_is_measured_against_its_real_values(save, suffix, dtype):
    path, stored, scales, real = fp8_file(save, dtype, 400, suffix)
    blocks, exact = sparge.MeanSim(topk=0.5), sparge.attention(*real)
    args = "--input", path, "--topk", 0.5, "--backend", "host", "--check"
    got = figures(*args)
    assert f"torch.{got['dtype']}" == str(dtype)
    out = sparge.attention(*stored, blocks, **scales)
    assert got["rel_l1"] == pytest.approx(relative_l1(out, exact))
    error = relative_l1(sparge.attention(*real, blocks), exact)
    assert figures(*args, "--dtype", "bf16")["rel_l1"] == pytest.approx(error)


@pytest.mark.one_case
@pytest.mark.slow
@pytest.mark.parametrize("selector", ["--topk 0.5", "--density 0.5"])
def test_fp8_passes_the_check(device, save, selector):
    path = fp8_file(save, torch.float8_e4m3fn, sized(device, 600, 130))[0]
    got = figures("--input", path, *selector.split(), "--check", "--backend", BACKEND[device])
    assert (got["dtype"], got["check"]["passed"]) == ("float8_e4m3fn", True)


def test_the_check_of_fp8_can_fail(save, monkeypatch):
    monkeypatch.setattr("sparge.bench.measure.to_numpy", lambda x: to_numpy(x * 1.1))
    path = fp8_file(save, torch.float8_e4m3fn, 200)[0]
    assert "The check failed" in refusal(path, "--backend", "host", "--check")


def test_a_frontier_of_fp8(save, tmp_path):
    path = fp8_file(save, torch.float8_e4m3fn, 600)[0]
    points = figures("--input", path, "--backend", "host", "--frontier", tmp_path / "x.png")
    assert max(x["rel_l1"] for x in points["frontier"] if x["method"] == "Within") < 0.15


@pytest.mark.slow
def test_a_gpu_names_the_dtype_option(any_gpu, save):
    path, backend = save({name: x.float() for name, x in QKV.items()}), BACKEND[any_gpu]
    assert "Pass --dtype" in refusal(path, "--backend", backend)
    assert figures("--input", path, "--backend", backend, "--dtype", "fp16")["dtype"] == "float16"
    assert "Pass --dtype" in bench("--dtype", "fp32", "--backend", backend).stderr
    path = fp8_file(save, torch.float8_e4m3fn, 9)[0]
    assert "pass --dtype bf16" in refusal(path, "--backend", "triton")


@pytest.mark.parametrize(
    ("changes", "args", "message"),
    [
        ({name: x.double() for name, x in QKV.items()}, [], "float64, but the host"),
        ({"q": QKV["q"].float()}, [], "Pass --dtype"),
        ({"v": QKV["v"].bfloat16() * 1e9}, ["--dtype", "fp16"], "too large for float16"),
        (
            {"q": QKV["q"].to(FP8[0]), "q_scale": torch.ones(2, 7)},
            [],
            "one for each of q's 2 heads",
        ),
    ],
)
def test_dtypes_that_cannot_be_measured(save, changes, args, message):
    assert message in refusal(save(QKV | changes), "--backend", "host", *args)
