"""`sparge-bench mla`, `sparge-bench indexer` and `sparge-bench segment-gemm`."""

import json
import sys
from types import SimpleNamespace

import pytest

import sparge
from tests.inputs import BACKEND, INTERPRETED
from tests.sparge.bench.test_cli import bench

SMALL_MLA = "mla", "--seqlen", 100, "--heads", 16, "--batch", 1, "--queries", 2
SMALL_GEMM = "segment-gemm", "--rows", 90, "--d-in", 32, "--d-out", 48, "--segments", 3


@pytest.mark.parametrize(
    ("arguments", "peers"),
    [
        ((*SMALL_MLA, "--topk", 40), 1),
        ((*SMALL_MLA, "--topk", 0, "--cache", "fp16"), 1),
        ((*SMALL_MLA, "--topk", 40, "--prefill"), 1),
        ((*SMALL_MLA, "--topk", 40, "--dim", 512), 1),
        (SMALL_GEMM, 2),
        ((*SMALL_GEMM, "--dtype", "e4m3", "--block-scales"), 2),
        ((*SMALL_GEMM, "--dtype", "e4m3"), 2),
    ],
)
def test_the_report(device, arguments, peers):
    result = bench(*arguments, "--backend", BACKEND[device])
    assert result.exit_code == 0, result.stderr
    lines = [(line[:15].strip(), line[15:]) for line in result.stdout.splitlines()]
    assert [name for name, _ in lines].count("peer") == peers
    assert 0 < float(dict(lines)["error"].split()[0]) < 0.005
    assert ("matmul" in dict(lines)) == (device == "cuda")
    assert dict(lines)["sparge"].endswith("[meaningless]") == (device == INTERPRETED)


@pytest.mark.parametrize("options", [(), ("--batch", 2, "--topk", 9)], ids=["prefill", "decoding"])
def test_the_indexers_report(device, options):
    small = "--seqlen", 100, "--heads", 16, "--queries", 2, "--backend", BACKEND[device]
    result = bench("indexer", *small, *options)
    assert result.exit_code == 0, result.stderr
    lines = {line[:15].strip(): line[15:] for line in result.stdout.splitlines()}
    assert "peer" in lines and float(lines["error"].split()[0]) < 0.005


def test_flash_mla_is_timed_where_it_is_installed_and_accepts_the_call(monkeypatch):
    def refuse(*args, **options):
        raise AssertionError("is_fp8_kvcache must be True\nand more")

    def run(module):
        monkeypatch.setitem(sys.modules, "flash_mla", module)
        options = "--topk", 40, "--seqlen", 64, "--backend", "host", "--json"
        first, second = json.loads(bench(*SMALL_MLA, *options).stdout)
        assert (first["shape"]["seqlen"], second["shape"]["seqlen"]) == (100, 64)
        assert first["tflops"] * first["ms"] * 1e9 == pytest.approx(2 * 2 * 16 * 40 * 1088)
        return first

    peer = SimpleNamespace(**vars(sparge.mla))
    assert run(peer)["peers_ms"]["FlashMLA"] > 0
    peer.flash_mla_with_kvcache = refuse
    assert run(peer)["notes"] == ["FlashMLA was left out: is_fp8_kvcache must be True"]
    assert "FlashMLA was left out" in run(None)["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--json", "mla"), "--json stands before mla"),
        (("mla", "--seqlen", 100), "only 100 tokens"),
        (("segment-gemm", "--block-scales"), "needs FP8"),
        (("mla", "--prefill", "--batch", 2), "one sequence"),
        (("mla", "--batch", 2**20, "--seqlen", "1024k", "--backend", "host"), "GiB"),
        (("segment-gemm", "--rows", 2**29, "--d-in", 2**20, "--backend", "host"), "GiB"),
    ],
)
def test_bad_options(arguments, words):
    result = bench(*arguments)
    assert result.exit_code and words in result.stderr
