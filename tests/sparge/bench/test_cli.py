import json
import re
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file

import sparge
from sparge.bench import measure, plots, progress
from sparge.bench.cli import main
from sparge.bench.inputs import synthetic
from sparge.bench.machine import Machine
from sparge.bench.timing import time_interleaved
from tests.inputs import BACKEND, INTERPRETED, make_qkv, sized
from tests.isa.targets import RDNA
from tests.truth import assert_attention, relative_l1


def bench(*args):
    return CliRunner().invoke(main, [str(x) for x in args], catch_exceptions=False)


def figures(*args):
    result = bench("--json", *args)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_the_report(device):
    heads = sized(device, [], ["--heads", 1, "--head-dim", 64])
    result = bench("--seqlen", "1k", *heads, "--backend", BACKEND[device], "--check")
    assert result.exit_code == 0
    lines = {line[:15].strip(): line[15:] for line in result.stdout.splitlines()}
    assert lines["back end"] == BACKEND[device]
    assert lines["input"] == "synthetic, bfloat16, BHSD"
    assert 0.2 < float(lines["density"].split()[0]) < 0.9
    assert 0 < float(lines["error"].split()[0]) < 0.1
    assert lines["check"].startswith("passed")
    assert {"device", "block map", "attention", "speed-up"} < set(lines)
    timed = [name for name, text in lines.items() if re.search(r"\d( ms|x)", text)]
    marked = [name for name, text in lines.items() if text.endswith("[meaningless]")]
    assert (len(timed), marked) == (5, timed if device == INTERPRETED else [])


@pytest.mark.parametrize(
    "device",
    [pytest.param(x, marks=pytest.mark.full("compiles another main loop")) for x in RDNA],
    indirect=True,
)
def test_the_defaults_are_small_in_the_interpreter(device, hip_runtime):
    found = figures("--backend", "hip", "--check")
    assert found["device"] == f"{hip_runtime.arch} interpreter"
    assert (found["seqlen"], found["heads"]) == (512, 1)
    assert found["check"]["passed"] and found["check"]["map_equals_host"]


def test_a_sweep_with_options(device):
    options = "--heads 4 --kv-heads 2 --batch 2 --head-dim 40 --dtype fp16 --layout BSHD --causal"
    options += " --topk 0.5 --blkq 64 --blkk 128 --smooth-k --attention-sink --check"
    options += " --as-spargeattn"
    short, long = sized(device, (200, 300), (30, 140))
    lengths = "--seqlen", f"{short},{long}", "--seqlen", 1
    sweep = figures(*lengths, "--backend", BACKEND[device], *options.split())
    assert [x["seqlen"] for x in sweep] == [short, long, 1]
    expected = {"heads": 4, "kv_heads": 2, "head_dim": 40, "causal": True, "blkq": 64}
    assert expected.items() <= sweep[1].items()
    assert sweep[1]["speedup"] == sweep[1]["dense_ms"] / sweep[1]["total_ms"]


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_a_file_gives_the_figures_of_the_api(tmp_path, suffix):
    q, k, v = make_qkv("cpu", 600, dtype=torch.float16 if suffix == "npz" else torch.bfloat16)
    path = tmp_path / f"layer one.{suffix}"
    if suffix == "npz":
        np.savez(path, q=q.numpy(), k=k.numpy(), v=v.numpy(), causal=True, scale=0.05)
    else:
        save_file({"q": q, "k": k, "v": v}, path, {"causal": "true", "scale": "0.05"})
    got = figures("--input", path, "--topk", 0.25, "--backend", "host", "--peers")

    options = {"is_causal": True, "scale": 0.05}
    out, stats = sparge.attention(q, k, v, sparge.MeanSim(topk=0.25), return_stats=True, **options)
    exact = sparge.attention(q, k, v, **options).double()
    assert got["density"] == stats.density
    assert got["rel_l1"] == pytest.approx(float((out - exact).abs().sum() / exact.abs().sum()))
    assert got["dense_ms"] == min(got["peers_ms"].values())
    assert not figures("--input", path, "--no-causal", "--dtype", "fp16")["causal"]


def test_the_density_option(device, tmp_path):
    args = "--seqlen", sized(device, 1024, 256), "--heads", 1, "--backend", BACKEND[device]
    more = "--dense-range", "-9:", "--check", "--plot", tmp_path / "map.png"
    result = bench(*args, "--density", 0.75, *more)
    assert result.exit_code == 0
    assert "0.750 (Budget 0.75, blocks of 128 x 64)" in result.stdout
    assert "passed: the host's own choice" in result.stdout
    assert Image.open(tmp_path / "map.png").format == "PNG"


def test_the_rel_l1_option():
    got = figures("--seqlen", 2048, "--heads", 2, "--rel-l1", 0.05, "--check", "--causal")
    assert (got["selector"], got["goal"], got["check"]["passed"]) == ("Within", 0.05, True)
    assert 0.03 < got["rel_l1"] < 0.06
    assert got["density"] < 0.8


@pytest.mark.parametrize(
    ("args", "picture"),
    [("", "frontier.png"), ("a.jpg --causal", "a.jpg"), ("--plot b.png", "b.png")],
)
def test_the_frontier(tmp_path, monkeypatch, args, picture):
    monkeypatch.chdir(tmp_path)
    qkv, name = make_qkv("cpu", 900, heads=1), r"$\odd{$.safetensors"
    sparge.save_capture(name, *qkv)
    points = figures("--input", name, "--frontier", *args.split())["frontier"]
    methods = {"MeanSim, top-k", "MeanSim, CDF", "Budget", "Budget, order reused", "Within"}
    is_causal = "--causal" in args
    assert methods - {x["method"] for x in points} == {"Budget, order reused"} & (
        methods if is_causal else set()
    )
    (half,) = (x for x in points if (x["method"], x["setting"]) == ("Budget", 0.5))
    out, exact = (
        sparge.attention(*qkv, x, is_causal=is_causal) for x in (sparge.Budget(0.5), None)
    )
    assert half["rel_l1"] == pytest.approx(relative_l1(out, exact), rel=0.05)
    assert len(Image.open(picture).getcolors(2**24)) > 100


@pytest.mark.one_case
@pytest.mark.parametrize("selector", ["--topk 0.5", "--density 0.5"])
def test_8_bits_pass_the_check(device, selector):
    args = "--seqlen", sized(device, 1024, 200), "--heads", 1, "--head-dim", 64, *selector.split()
    result = bench(*args, "--precision", "int8_fp8", "--check", "--backend", BACKEND[device])
    assert result.exit_code == 0
    assert "precision      int8_fp8" in result.stdout


@pytest.mark.parametrize(("name", "value"), [("precision", "int8_fp8"), ("pvthreshd", 1.5)])
def test_the_error_of_a_variant_is_against_exact_attention(tmp_path, name, value):
    qkv = make_qkv("cpu", 600)
    sparge.save_capture(path := tmp_path / "x.safetensors", *qkv)
    got = figures("--input", path, "--topk", 1, "--backend", "host", f"--{name}", value)
    error = relative_l1(sparge.attention(*qkv, **{name: value}), sparge.attention(*qkv))
    assert (got[name], got["rel_l1"]) == (value, pytest.approx(error))
    assert error > 0.005


@pytest.mark.parametrize(
    ("args", "within"), [("--precision int8_fp8", [0.1]), ("--pvthreshd 1", [])]
)
def test_a_frontier_leaves_out_the_settings_that_refuse_a_variant(tmp_path, args, within):
    common = "--seqlen", 600, "--heads", 1, "--backend", "host", "--frontier", tmp_path / "x.png"
    plain, points = (figures(*common, *more)["frontier"] for more in ([], args.split()))
    assert [x["setting"] for x in points if x["method"] == "Within"] == within
    assert len(points) == len(plain) - 3 + len(within)
    assert [x["rel_l1"] for x in points[:7]] != [x["rel_l1"] for x in plain[:7]]


def test_a_frontier_on_which_everything_is_exact(tmp_path):
    result = bench("--seqlen", 1, "--frontier", tmp_path / "x.png")
    assert result.stdout.count("error 0.0000") == 18
    assert (tmp_path / "x.png").exists()


def test_the_picture_shows_the_map(tmp_path):
    blocks = sparge.BlockMap.from_mask(np.array([[1, 1], [0, 1]]), blkq=64, blkk=64)
    plots.plot_map(blocks, tmp_path / "map.png")
    picture = Image.open(tmp_path / "map.png")
    assert [picture.getpixel(at) for at in ((400, 100), (100, 400))] == [
        plots.KEPT,
        plots.SKIPPED,
    ]
    assert bench("--seqlen", 100, "--plot", tmp_path / "map.jpg").exit_code == 0
    assert Image.open(tmp_path / "map.jpg").format == "JPEG"


@pytest.mark.parametrize("selector", ["", "--density 0.5", "--rel-l1 0.05"])
def test_a_wrong_result_fails_the_check(monkeypatch, selector):
    monkeypatch.setattr(measure, "to_numpy", lambda x: sparge._core.arrays.to_numpy(x * 1.02))
    result = bench("--seqlen", 200, "--check", *selector.split())
    assert (result.exit_code, "FAILED" in result.stdout) == (1, True)


def test_a_wrong_result_fails_the_check_in_8_bits_too(monkeypatch):
    monkeypatch.setattr(measure, "to_numpy", lambda x: sparge._core.arrays.to_numpy(x * 1.1))
    result = bench("--seqlen", 200, "--check", "--precision", "int8_fp8")
    assert (result.exit_code, "FAILED" in result.stdout) == (1, True)


def test_nan_in_the_input_still_gives_json(tmp_path):
    x = np.full((1, 1, 9, 8), np.nan, np.float16)
    np.savez(tmp_path / "x.npz", q=x, k=x, v=x)
    assert figures("--input", tmp_path / "x.npz")["rel_l1"] is None


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--seqlen 0", "not a length"),
        ("--seqlen 8,192x", "not a length"),
        ("--seqlen 500000000", "GiB of host memory"),
        ("--seqlen 99999999999999999999", "too large"),
        ("--topk 2", "topk is 2"),
        ("--cdfthreshd nan", "is NaN"),
        ("--density 0", "density is 0"),
        ("--rel-l1 5", "rel_l1 is 5"),
        ("--density 0.5 --topk 0.5", "--topk is for another selector"),
        ("--density 0.5 --rel-l1 0.1", "--rel-l1 is for another selector"),
        ("--rel-l1 0.1 --blkq 64", "--blkq is for another selector"),
        ("--frontier --density 0.5", "--density does not go with --frontier"),
        ("--frontier a.png --plot b.png", "--plot does not go with --frontier"),
        ("--frontier a.txt", "picture format"),
        ("--dense-range 77", "not a range"),
        ("--dense-range 9:3", "empty"),
        ("--input newer.npz", "capture of version '2'"),
        ("--precision int4", "int8_fp8"),
        ("--precision int8_fp8 --rel-l1 0.02 --seqlen 600", "0.06"),
        ("--pvthreshd 0 --seqlen 9", "pvthreshd is 0"),
        ("--pvthreshd 9 --rel-l1 0.1 --seqlen 600", "pvthreshd"),
        ("--pvthreshd 9 --check", "--pvthreshd does not go with --check"),
        ("--blkq 32", "64 or 128"),
        ("--head-dim 100", "multiple of 8"),
        ("--heads 3 --kv-heads 2", "multiple of k's"),
        ("--plot map.txt", "picture format"),
        ("--plot nowhere/map.png", "does not exist"),
        ("--input missing", "No such file"),
        ("--input .", "Is a directory"),
        ("--input empty", "as a safetensors, npz or torch.save"),
        ("--input cut.npz", "as a safetensors, npz or torch.save"),
        ("--input cut.safetensors", "as a safetensors, npz or torch.save"),
        ("--input cut.pt", "as a safetensors, npz or torch.save"),
        ("--input pickled.npz", "q is pickled"),
        ("--input no_v.npz", "lacks v"),
        ("--input flat.npz", "four axes"),
        ("--input maybe.npz", "true or false"),
        ("--input good.npz --heads 2", "--heads is for synthetic input"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    x = np.ones((1, 1, 64, 8), np.float16)
    np.savez("good", q=x, k=x, v=x)
    np.savez("maybe", q=x, k=x, v=x, causal="maybe")
    np.savez("pickled", q=np.array([{}]), k=x, v=x)
    np.savez("newer", q=x, k=x, v=x, sparge_capture=2)
    np.savez("no_v", q=x, k=x)
    np.savez("flat", q=x[0], k=x, v=x)
    save_file({"q": torch.ones(99)}, "good.safetensors")
    torch.save({"q": torch.ones(99)}, "good.pt")
    for suffix in ("npz", "safetensors", "pt"):
        (tmp_path / f"cut.{suffix}").write_bytes((tmp_path / f"good.{suffix}").read_bytes()[:300])
    (tmp_path / "empty").touch()
    result = bench(*args.split())
    assert result.exit_code in (1, 2)
    assert message in result.stderr


def test_it_runs_without_torch(device):
    code = "import sys; sys.modules['torch'] = None; import sparge.bench.__main__"
    args = ["--seqlen", "300", "--heads", "1", "--json", "--check", "--backend", BACKEND[device]]
    result = subprocess.run([sys.executable, "-c", code, *args], check=True, capture_output=True)
    assert json.loads(result.stdout)["dense"] == measure.OWN_DENSE


@pytest.mark.parametrize(("blkk", "is_causal"), [(64, True), (128, False)])
def test_flex_attention_computes_the_same_blocks(gpu, blkk, is_causal):
    from sparge.bench.peers import flex_attention

    q, k, v = make_qkv(gpu, 1000, kv_heads=1)
    blocks = sparge.blockmap(q, k, topk=0.3, blkk=blkk, is_causal=is_causal)
    out = flex_attention((q, k, v), blocks, is_causal)()
    assert_attention(out, q, k, v, blocks, is_causal=is_causal)


def vsa_sparse_attention(q, k, v, block_lut, block_counts):
    """The contract of AITER's: contiguous BHSD, and a delta-encoded LUT of 128 x 128 blocks."""
    nq, nk = (-(-x.shape[2] // 128) for x in (q, k))
    assert all(x.is_contiguous() for x in (q, k, v, block_lut, block_counts))
    assert (block_lut.shape, block_counts.shape) == ((*q.shape[:2], nq, nk), (*q.shape[:2], nq))
    assert block_lut.dtype == block_counts.dtype == torch.int32
    assert 0 < block_counts.min() <= block_counts.max() < nk
    kept = torch.zeros_like(block_lut).scatter_add_(
        3, block_lut.cumsum(3), (torch.arange(nk) < block_counts[..., None]).int()
    )
    return sparge.attention(q, k, v, sparge.BlockMap.from_mask(kept > 0, blkq=128, blkk=128))


@pytest.mark.parametrize("blkk", [64, 128])
def test_aiters_sparse_kernel_gets_our_map_or_one_as_dense(monkeypatch, blkk):
    from sparge.bench.peers import aiter_vsa

    monkeypatch.setitem(
        sys.modules, "aiter", SimpleNamespace(vsa_sparse_attention=vsa_sparse_attention)
    )
    q, k, v = (
        x.transpose(1, 2).contiguous().transpose(1, 2) for x in make_qkv("cpu", 1000, dim=64)
    )
    ours, theirs = (sparge.blockmap(q, k, topk=0.25, blkk=x, scale=0.25) for x in (blkk, 128))
    out = aiter_vsa((q, k, v), ours, 0.25, False, 0.25)()
    assert_attention(out, q, k, v, theirs, scale=0.25)
    with pytest.raises(ValueError, match="no causal mask"):
        aiter_vsa((q, k, v), ours, 0.25, True, None)


def test_both_of_aiters_kernels_are_timed_on_amd(gfx942, monkeypatch):
    from sparge.bench import peers

    aiter = SimpleNamespace(
        flash_attn_func=lambda q, *_, **__: q, vsa_sparse_attention=vsa_sparse_attention
    )
    monkeypatch.setitem(sys.modules, "aiter", aiter)
    monkeypatch.setattr(measure, "is_gpu", lambda place: True)
    monkeypatch.setattr(peers, "flex_attention", lambda *_: int)
    machine = Machine("hip", "gfx942 interpreter", torch.device("cpu"))
    workload = measure.Workload(
        machine, synthetic(1, 1, 1, 256, 64, "float16", "BHSD", 0), None, None
    )
    dense, sparse, notes = workload.peers(workload.blockmap(topk=0.5), 0.5)
    assert ("AITER" in dense, "AITER VSA" in sparse, notes) == (True, True, [])


@pytest.mark.parametrize("is_causal", [False, True])
def test_aiter_gets_bshd_and_no_causal_call_with_unequal_lengths(monkeypatch, is_causal):
    from sparge.bench.peers import aiter_attention

    def flash_attn_func(q, k, v, softmax_scale, causal):
        return sparge.attention(q, k, v, scale=softmax_scale, is_causal=causal, layout="BSHD")

    calls, notes = {}, []
    q, k, v = make_qkv("cpu", 90, heads=4, kv_heads=2)
    for module, queries in (
        (None, q),
        (SimpleNamespace(flash_attn_func=flash_attn_func), q[:, :, :9]),
    ):
        monkeypatch.setitem(sys.modules, "aiter", module)
        measure.try_peer(
            "AITER", partial(aiter_attention, (queries, k, v), is_causal, 1), calls, notes
        )
    assert (len(notes), len(calls)) == ((2, 0) if is_causal else (1, 1))
    expected = sparge.attention(q, k, v, scale=0.3, is_causal=is_causal)
    assert torch.equal(aiter_attention((q, k, v), is_causal, 0.3)(), expected)


def test_calls_are_interleaved_and_get_their_medians():
    order, times = [], iter([50, 50, 1, 10, 90, 9, 2, 20])

    def timer(call, repeats):
        order.append(call())
        return next(times)

    assert time_interleaved({"a": lambda: "a", "b": lambda: "b"}, timer, 3) == {"a": 2, "b": 20}
    assert "".join(order) == "ababbaab"


@pytest.fixture
def quick_progress(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress, "TICK_SECONDS", 0.01)


def test_progress_stays_out_of_a_log(quick_progress, capsys):
    with progress.progress(3, "working"):
        time.sleep(0.5)
    assert capsys.readouterr().err == ""


def test_progress_shows_within_a_long_step(quick_progress, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    shown, deadline = "", time.monotonic() + 20
    with progress.progress(3, "working") as step:
        step()
        while shown.count("1/3") < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
            shown += capsys.readouterr().err
    assert shown.count("1/3") >= 2
