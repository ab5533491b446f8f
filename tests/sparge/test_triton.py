"""The Triton back end. With SPARGE_BACKEND=triton, all other tests of attention run on it too."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import sparge
from sparge import mla
from sparge._attention.kernels import triton as plan
from sparge._attention.kernels.features import PLAIN
from sparge._attention.kernels.warp import WarpLoop
from sparge._attention.plan import plan_attention
from sparge._runtime import arch
from sparge._support import default_backend, describe_features
from tests.inputs import among_nans, make_qkv, random_map, sized
from tests.stress.spy import record_launches
from tests.truth import assert_attention, assert_same_map, checked_attention
from tests.variant_inputs import alibi, make_blocks, masked_qkv


@pytest.fixture
def launches(monkeypatch):
    """Grows with each launch of the Triton kernel."""
    return record_launches(monkeypatch, lambda x: [x] * isinstance(x.main_loop, plan.TritonLoop))


@pytest.mark.one_case
@pytest.mark.parametrize(
    ("mask", "kind", "shape", "options"),
    [
        ("holes", "128x64", {}, {"layout": "BSHD"}),
        ("causal window", "dense", {}, {}),
        ("all at once", "64x128", {"dim": 72, "v_dim": 40, "dtype": torch.float16}, {"scale": -1}),
        ("left padding", "Budget", {}, {"softcap": 5.0}),
        ("a static cache", "MeanSim", {"dim": 192, "v_dim": 128}, {}),
    ],
)
def test_masks_shapes_and_blocks(any_gpu, launches, mask, kind, shape, options):
    (q, k, v), masks = masked_qkv(any_gpu, mask, **shape)
    checked_attention(q, k, v, make_blocks(kind, q, k), backend="triton", **masks, **options)
    assert launches


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("blocks", [sparge.MeanSim(topk=0.5), sparge.Budget(0.5)], ids=str)
def test_selectors(any_gpu, launches, blocks, is_causal):
    qkv = make_qkv(any_gpu, sized(any_gpu, 1000, 300), kv_heads=1, dim=128)
    checked_attention(*qkv, blocks, is_causal=is_causal, backend="triton")
    assert len(launches) == 1


def test_decoding_with_lengths_and_grouped_heads(any_gpu):
    """The heads become the queries of one row, so there are more of those than the lengths say."""
    qkv = make_qkv(any_gpu, 1, 200, batch=2, heads=4, kv_heads=1)
    checked_attention(*qkv, kv_lens=[200, 70], backend="triton")


@pytest.mark.parametrize("scale", [None, 1000.0])
def test_huge_logits_at_any_scale(any_gpu, scale):
    q, k, v = make_qkv(any_gpu, 70, 200, heads=1, dtype=torch.float16)
    q, k = 4000 * q, 4000 * k
    out = sparge.attention(q, k, v, is_causal=True, q_offset=-1, scale=scale, backend="triton")
    logits = (q.double() @ k.double().mT)[0, 0, 1:]
    best = logits.masked_fill(torch.ones_like(logits).triu(1) > 0, -torch.inf).argmax(1)
    assert torch.equal(out[0, 0, 1:], v[0, 0, best])
    assert not out[0, 0, 0].any()


def test_narrow_values(any_gpu):
    checked_attention(*make_qkv(any_gpu, 130, 300, heads=1, v_dim=24), backend="triton")


def test_a_long_row_is_split_and_its_lut_scanned_in_turns(any_gpu, launches):
    q, k, v = make_qkv(any_gpu, 2, 64 * 400 + 3, heads=1)
    blocks = random_map(q, k, 64, seed=1)
    assert blocks.valid_block_num.min() > 256
    checked_attention(q, k, v, blocks, backend="triton")
    assert launches


def test_an_unsplit_scan_still_finds_the_last_block(gfx942, monkeypatch):
    monkeypatch.setattr("sparge._attention.plan.count_splits", lambda *_: 1)
    q, k, v = map(among_nans, make_qkv(gfx942, 2, 64 * 260 + 3, heads=1))
    blocks = sparge.BlockMap.from_mask(torch.ones(1, 261, dtype=torch.bool), blkq=64, blkk=64)
    checked_attention(q, k, v, blocks, backend="triton")


@pytest.mark.parametrize("entry", [5, -2, 2**31 - 1])
def test_a_damaged_lut_ends_the_row(gfx942, entry):
    q, k, v = map(among_nans, make_qkv(gfx942, 60, 320, heads=1))
    blocks = sparge.BlockMap.from_mask(torch.tensor([[1, 1, 0, 0, 0]]), blkq=64, blkk=64)
    lut = blocks.lut.clone()
    lut[..., 2:] = entry
    damaged = replace(blocks, lut=lut, valid_block_num=blocks.valid_block_num + 2**30)
    assert_attention(sparge.attention(q, k, v, damaged, backend="triton"), q, k, v, blocks)


@pytest.mark.parametrize("token", [-(2**31), 2**31 - 1])
def test_a_damaged_order_names_the_last_token(gfx942, token):
    qkv, wild = make_qkv(gfx942, 70, heads=1), torch.arange(70, dtype=torch.int32)[None, None]
    wild[..., -1] = token
    blocks = sparge.Budget(1, order=sparge.TokenOrder(wild, wild))
    assert_attention(sparge.attention(*qkv, blocks, backend="triton"), *qkv)


@pytest.mark.parametrize("hidden_by", ["key_padding_mask", "window_size"])
def test_hidden_tiles_are_not_multiplied(gfx942, hip_runtime, hidden_by):
    qkv, hip_runtime.tracing = make_qkv(gfx942, 64, 1024, heads=1), True

    def products(**options):
        sparge.attention(*qkv, backend="triton", **options)
        waves = hip_runtime.launches[-1].traces
        return sum("mfma" in x.instruction.name for trace in waves for x in trace)

    options = {
        "key_padding_mask": {"key_padding_mask": (torch.arange(1024) // 64 % 8 == 5)[None]},
        "window_size": {"window_size": (64, 0), "q_offset": 512},
    }
    assert 0 < products(**options[hidden_by]) <= products() * 2 / 16


def test_compiled_and_captured(gpu, launches):
    qkv, graph = make_qkv(gpu, 300), torch.cuda.CUDAGraph()
    options = {"blocks": sparge.Budget(0.5), "backend": "triton"}
    compiled = torch.compile(sparge.attention, fullgraph=True, backend="aot_eager")
    expected = compiled(*qkv, **options)
    with torch.cuda.graph(graph):
        out = sparge.attention(*qkv, **options)
    graph.replay()
    assert torch.equal(out, expected)
    assert len(launches) == 2


def test_auto_picks_it_only_without_a_tuned_loop(gfx942, launches, monkeypatch):
    monkeypatch.delenv("SPARGE_BACKEND", raising=False)
    q, k, v = make_qkv(gfx942, 70, heads=1)
    sparge.attention(q, k, v)
    assert not launches
    monkeypatch.setattr(WarpLoop, "mma", ())
    plan_attention.cache_clear()
    assert_attention(sparge.attention(q, k, v), q, k, v)
    assert launches


def test_the_environment_applies_to_auto_alone(gfx942, launches, monkeypatch):
    monkeypatch.setenv("SPARGE_BACKEND", "triton")
    qkv = make_qkv(gfx942, 70, heads=1)
    sparge.attention(*qkv, backend="hip")
    assert not launches
    sparge.attention(*qkv)
    assert launches
    monkeypatch.setenv("SPARGE_BACKEND", "Triton")
    with pytest.raises(ValueError, match=r"SPARGE_BACKEND.*triton"):
        sparge.attention(*qkv, scale=2)


def test_numpy_arrays_go_to_the_gpu_that_is_present(hip_runtime, launches):
    q, k, v = make_qkv("cpu", 200, heads=1, dtype=torch.float16)
    arrays = [x.numpy() for x in (q, k, v)]
    blocks = sparge.blockmap(*arrays[:2], topk=0.5, backend="triton")
    out = sparge.attention(*arrays, blocks, backend="triton")
    assert_same_map(blocks.to("cpu"), sparge.blockmap(q, k, topk=0.5))
    assert_attention(torch.from_numpy(out), q, k, v, blocks.to("cpu"))
    assert launches


@pytest.mark.parametrize("lack", ["FP8", "precision", "score_mod", "pvthreshd"])
@pytest.mark.parametrize(
    ("is_tuned", "backend", "cure"), [(True, "triton", '"hip", which'), (False, "auto", '"host"')]
)
def test_what_attention_lacks_is_named(
    gfx942, hip_runtime, monkeypatch, lack, is_tuned, backend, cure
):
    monkeypatch.setattr(WarpLoop, "mma", WarpLoop.mma * is_tuned)
    plan_attention.cache_clear()
    qkv = make_qkv(gfx942, 70)
    options = {"precision": "int8_fp8", "score_mod": alibi(qkv[0]), "pvthreshd": 10}
    given = {lack: options[lack]} if lack in options else {}
    qkv = qkv if given else [x.to(torch.float8_e4m3fn) for x in qkv]
    with pytest.raises(ValueError, match=f"Triton back end does not take {lack}.*{cure}"):
        sparge.attention(*qkv, backend=backend, **given)
    assert not hip_runtime.launches


@pytest.mark.parametrize(
    ("backend", "error", "words"),
    [("triton", ValueError, "does not take"), ("auto", RuntimeError, r"no kernel.*gfx1100")],
)
def test_mla_and_the_gemm_are_refused(gfx942, hip_runtime, backend, error, words):
    hip_runtime.target = "gfx1100"
    latents, indices = torch.ones(4, 16, 576).half(), torch.zeros(4, 1, 8).int()
    with pytest.raises(error, match=f'{words}.*backend="host"'):
        mla.flash_mla_sparse_fwd(latents, latents[:, :1], indices, 1.0, backend=backend)
    with pytest.raises(error, match=f'{words}.*backend="host"'):
        sparge.segment_gemm(latents[0], latents.mT, seg_lens=indices[:, 0, 0], backend=backend)


@pytest.mark.parametrize(
    ("module", "words"),
    [("None", '"triton" extra'), ("types.SimpleNamespace(__version__='3.2.0')", "3.3 or later")],
)
def test_a_triton_that_is_missing_or_old(hip_runtime, module, words):
    code = f"import sys, types; sys.modules.update(torch=None, triton={module})\n"
    code += "import numpy, sparge; x = numpy.ones((1, 1, 8, 8), 'float16')\n"
    code += "sparge.attention(x, x, x, backend='hip'); print('tuned')\n"
    code += "sparge.attention(x, x, x, backend='triton')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "tuned\n"
    assert re.match(f"RuntimeError: The Triton .*{words}", result.stderr.splitlines()[-1])


@pytest.mark.parametrize(("error", "cure"), [(OSError, "TRITON_CACHE_DIR"), (Exception, "Upgrade")])
def test_a_failure_to_compile_names_its_cure(amd_tools, monkeypatch, tmp_path, error, cure):
    monkeypatch.setenv("SPARGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("triton.compile", Mock(side_effect=error("no linker")))
    with pytest.raises(RuntimeError, match=rf"for gfx1100 \(no linker\).*{cure}"):
        plan.fitting_kernel.__wrapped__("gfx1100", "float16", 64, 64, 64, 64, PLAIN)


def test_tiles_shrink_until_they_fit(amd_tools, monkeypatch):
    def fit_in(kib):
        monkeypatch.setattr(arch, "ARCHS", [arch.arch_of("gfx942")._replace(shared_kib=kib)])
        return plan.fitting_kernel.__wrapped__("gfx942", "float16", 64, 64, 64, 64, PLAIN)

    roomy = fit_in(64)
    assert fit_in(roomy.shared_bytes / 1024 - 1).shared_bytes < roomy.shared_bytes
    with pytest.raises(RuntimeError, match="no kernel that fits the shared memory of gfx942"):
        fit_in(0)


def test_the_docs_table_is_the_one_in_the_code():
    page = (Path(__file__).parents[2] / "docs/gpus.md").read_text().partition("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| ")]
    listed = [(name, *rest) for name, _, *rest in rows if name.split()[0] not in ("family", "---")]
    assert listed == [
        (x.name, f"`{default_backend(x)}`", describe_features(x), x.state) for x in arch.ARCHS
    ]
