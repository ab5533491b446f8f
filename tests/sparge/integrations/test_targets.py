"""The groups of `benchmarks.targets` for models and for reuse, on the CPU at tiny sizes."""

import pytest
import torch
from click.testing import CliRunner

import sparge
from benchmarks.targets import models, reuse
from benchmarks.targets.__main__ import main
from sparge.bench.machine import find_machine
from tests.inputs import make_qkv

pytestmark = pytest.mark.full("they rehearse benchmarks")
WAN = {"num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 32, "text_dim": 16}


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(models, "WAN_1_3B", WAN | {"num_layers": 2})
    monkeypatch.setattr(models, "WAN_14B_BLOCK", WAN | {"num_layers": 1})
    for name in ("LATENTS_480P", "LATENTS_720P"):
        monkeypatch.setattr(models, name, (1, 16, 3, 32, 32))
    monkeypatch.setattr(models, "MIN_TOKENS", 768)
    return find_machine("host")


def test_wan_times_each_density_and_refuses_a_dense_pass(machine, monkeypatch, sparse_calls):
    assert [x.target for x in models.wan(machine)] == [1.6, 1.85]
    assert {x.blocks.density for x in sparse_calls} == {0.25, 1 / 16}
    monkeypatch.setattr(models, "MIN_TOKENS", 8192)
    with pytest.raises(RuntimeError, match="Not every layer was sparse"):
        next(models.wan(machine))


def test_wan_memory_measures_one_compiled_call_of_each_kind(machine, monkeypatch, sparse_calls):
    def count_calls(call):
        sparse_calls.clear()
        with torch.compiler.set_stance("fail_on_recompile"):
            call()
        return 1000 + len(sparse_calls)

    monkeypatch.setattr(models, "peak_mib", count_calls)
    assert [(x.value, x.target) for x in models.wan_memory(machine)] == [(1, 600)] * 2


def test_reuse_runs_on_the_host(machine, monkeypatch, tmp_path):
    sparge.save_capture(tmp_path / "video.safetensors", *make_qkv("cpu", 640, heads=1))
    monkeypatch.setenv("SPARGE_CAPTURES", str(tmp_path))
    monkeypatch.setattr("benchmarks.targets.captures.HEADS", 1)
    monkeypatch.setattr("benchmarks.targets.__main__.find_machine", lambda _: machine)
    result = CliRunner().invoke(main, ["reuse"])
    assert (result.exit_code, result.output.count(" met ")) == (0, len(reuse.CHANGES))
    assert "run here" in CliRunner().invoke(main, ["reuse", "reuse_speed"]).output
    assert len(list(reuse.reuse_speed(machine))) == len(reuse.NEAR)
