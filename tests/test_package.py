"""What users install and read."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise
from pathlib import Path

import pytest

import sparge
from sparge._runtime.jit.source import kernel_files
from tests.inputs import make_qkv
from tests.sparge.bench.test_cli import bench

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
EXAMPLES = {
    name: code
    for name, text in PAGES.items()
    if (code := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}
BENCH_COMMAND = re.compile(r"(?m)^(?:sparge-bench|scripts/bench) (.*?)(?: +#.*)?$")
BENCH_ARGUMENTS = sorted({x for text in PAGES.values() for x in BENCH_COMMAND.findall(text)})
SMALL_SIZES = {"--seqlen": "2k", "--batch": "2", "--d-in": "64", "--d-out": "48"}


def test_the_wheel_holds_the_kernels_and_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"hip_kernels/{name}" for name in kernel_files()} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    code = f"""
import hip_kernels, host_ref, sparge
assert all(x.__file__.startswith({str(tmp_path)!r}) for x in (hip_kernels, host_ref, sparge))
import sparge.bench.__main__
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-c", code, "--seqlen", "256", "--check"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page):
    """Each page has a process of its own, since some examples register or install names."""
    strict = "import sparge, warnings; warnings.simplefilter('error', sparge.SlowPathWarning)"
    code = "\n".join([strict, *EXAMPLES[page]])
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("arguments", BENCH_ARGUMENTS)
def test_the_benchmark_commands_run_at_small_sizes(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sparge.save_capture("layer.safetensors", *make_qkv("cpu", 512, heads=1))
    words = shlex.split(arguments)
    words[1:] = [SMALL_SIZES.get(option, value) for option, value in pairwise(words)]
    result = bench(*words)
    assert (result.exit_code, "error" in result.stdout) == (0, True), result.output
