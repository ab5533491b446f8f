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
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
EXAMPLES = {
    name: code
    for name, text in PAGES.items()
    if (code := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}
BENCH_COMMAND = re.compile(r"(?m)^(?:sparge-bench|scripts/bench) (.*?)(?: +#.*)?$")
BENCH_ARGUMENTS = sorted({x for text in PAGES.values() for x in BENCH_COMMAND.findall(text)})
SMALL_SIZES = {"--seqlen": "2k", "--batch": "2", "--d-in": "64", "--d-out": "48"}
FOLDERS = ".ci|.github|benchmarks|docs|examples|hip_kernels|host_ref|scripts|sparge|tests"
REPOSITORY_PATH = re.compile(rf"({FOLDERS})/[\w./*-]*|\w[\w./*-]*(/|\.(py|h|hip|sh|md|toml))")
NODE = "sparge/integrations/_comfyui_node"


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(text):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(text))
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


@pytest.mark.slow
def test_the_wheel_holds_the_kernels_and_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"hip_kernels/{name}" for name in kernel_files()} <= set(wheel.namelist())
        node = (x for x in (source / NODE).rglob("*") if x.is_file() and x.suffix != ".pyc")
        assert {x.relative_to(source).as_posix() for x in node} <= set(wheel.namelist())
        packages = {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name}
        assert packages == {"hip_kernels", "host_ref", "sparge"}  # Not benchmarks or tests
        wheel.extractall(tmp_path / "site")
    code = f"""
import hip_kernels, host_ref, sparge
assert all(x.__file__.startswith({str(tmp_path)!r}) for x in (hip_kernels, host_ref, sparge))
import sparge.bench.__main__
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-c", code, "--seqlen", "256", "--check"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_and_anchors_exist(page):
    def exists(link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target.read_text()))

    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(PAGES[page]))
    assert [link for link in links if not exists(link)] == []


def test_backticked_paths_exist():
    """A page may give only the end of a path, such as `attention/lut.h`."""
    nested = [path for folder in FOLDERS.split("|") for path in (ROOT / folder).rglob("*")]
    paths = [path.relative_to(ROOT) for path in (*ROOT.iterdir(), *nested)]
    missing = [
        (page, word)
        for page, text in PAGES.items()
        for word in " ".join(re.findall(r"`([^`]+)`", prose(text))).split()
        if REPOSITORY_PATH.fullmatch(word)
        if not any(path.match(word) for path in paths)
    ]
    assert missing == []


@pytest.mark.parametrize("page", EXAMPLES)
@pytest.mark.slow
def test_the_examples_run(page, tmp_path):
    """Each page has a process of its own, since some examples register or install names."""
    strict = "import sparge, warnings; warnings.simplefilter('error', sparge.SlowPathWarning)"
    code = "\n".join([strict, *EXAMPLES[page]])
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("arguments", BENCH_ARGUMENTS)
def test_the_benchmark_commands_run_at_small_sizes(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sparge.save_capture("layer.safetensors", *make_qkv("cpu", 512, heads=1))
    words = shlex.split(arguments)
    words[1:] = [SMALL_SIZES.get(option, value) for option, value in pairwise(words)]
    result = bench(*words)
    assert (result.exit_code, "error" in result.stdout) == (0, True), result.output
