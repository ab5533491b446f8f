"""vLLM's plugin: its settings, and vLLM's own classes in an environment of their own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import sparge
from sparge.integrations import vllm
from sparge.integrations._vllm_settings import Settings

ROOT = Path(__file__).parents[2]
VLLM = "vllm==0.36.0"  # Its own requirements would bring a CUDA build of torch.
IMPORTED = """aiohttp blake3 cachetools cbor2 cloudpickle einops fastapi ijson jsonschema llguidance
meteorjson msgspec openai oss-harmony partial-json-parser prometheus_client protobuf py-cpuinfo
pybase64 pydantic python-json-logger pyzmq sentencepiece setproctitle tiktoken uvloop xgrammar"""


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("Budget(0.125)", sparge.Budget(0.125)),
        (" Within(rel_l1=.05, granularity='block')\r\n", sparge.Within(0.05, granularity="block")),
        ("MeanSim(topk=0.25)", sparge.MeanSim(topk=0.25)),
        ("None", None),
    ],
)
def test_one_variable_names_the_selector(monkeypatch, text, blocks):
    monkeypatch.setenv("SPARGE_VLLM", text)
    settings = Settings.read()
    assert repr(settings.blocks) == repr(blocks)
    assert settings.is_long(1024, 8192) == (blocks is not None)
    assert not settings.is_long(1023, 10**6)
    assert not settings.is_long(8191, 8191)


@pytest.mark.every_case
@pytest.mark.parametrize(
    "text",
    ["1", "Budget", "Budget(2)", "Budget(0.1", "Budget(size=1)", "exit(1)", "Budget(exit(1))"],
)
def test_a_bad_selector_stops_vllm_at_its_start(monkeypatch, text):
    monkeypatch.setenv("SPARGE_VLLM", text)
    with pytest.raises(ValueError, match=r"SPARGE_VLLM is .* It must be like Budget\(0.125\)"):
        vllm.register()


def test_a_bad_length(monkeypatch):
    monkeypatch.setenv("SPARGE_VLLM", "None")
    monkeypatch.setenv("SPARGE_VLLM_MIN_TOKENS", "8k")
    with pytest.raises(ValueError, match="SPARGE_VLLM_MIN_TOKENS is '8k'"):
        vllm.register()


def test_without_the_variable_it_does_nothing(monkeypatch):
    monkeypatch.delenv("SPARGE_VLLM", raising=False)
    vllm.register()
    assert "sparge.integrations._vllm_backend" not in sys.modules


@pytest.fixture
def python(tmp_path):
    """One that has our packages, vLLM, and an installed sparge with its entry point."""
    venv.create(home := tmp_path / "venv")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(x for x in sys.path if "-packages" in x))
    pip = [python := home / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    for requirements in (["--no-deps", VLLM], IMPORTED.split()):
        if (
            result := subprocess.run([*pip, *requirements], capture_output=True, text=True)
        ).returncode:
            pytest.skip(f"cannot install vLLM: {result.stderr[-300:]}")
    shutil.copytree(
        ROOT,
        clone := tmp_path / "clone",
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"),
    )
    subprocess.run([*pip, "--no-deps", "--no-build-isolation", clone], check=True)
    yield python
    shutil.rmtree(home)


@pytest.mark.full("installs vLLM")
@pytest.mark.long
def test_vllms_layer_and_metadata_builder(python, tmp_path):
    """In the copy, since older metadata in the clone would hide the entry point."""
    settings = {"SPARGE_VLLM": "Budget(0.5)", "SPARGE_VLLM_MIN_TOKENS": "1024"}
    variables = os.environ | settings | {"VLLM_TARGET_DEVICE": "cpu"}
    command = [python, "-m", "pytest", "--noconftest", "-q", "tests/vllm_plugin/layers.py"]
    result = subprocess.run(
        command, env=variables, cwd=tmp_path / "clone", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
