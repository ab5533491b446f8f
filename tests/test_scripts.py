"""The scripts for AMD, run as a user runs them."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from sparge._attention.args import PRECISIONS
from sparge.bench.machine import Machine
from sparge.bench.step import run
from tests.compilers import require
from tests.isa import mock

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def script(amd_tools, tmp_path):
    require(not mock.obstacle(), mock.obstacle())
    require((Path(sys.prefix) / "test.installed").exists(), "needs the environment of scripts/test")

    def run(name, *args):
        environment = os.environ | {"SPARGE_VENV": sys.prefix}
        command = [SCRIPTS / name, *args]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def test_emulate_passes_on_the_arguments_and_the_status(script):
    result = script("emulate", "sh", "-c", 'echo "$1"; exit 3', "-", "two $words")
    assert (result.returncode, result.stdout) == (3, "two $words\n")
    assert "meaningless" in result.stderr
    assert script("emulate").returncode == 2


def test_emulate_poses_as_the_target_that_is_asked_for(script):
    code = "from sparge._runtime.device import open_device; print(open_device('hip', 0).name)"
    result = script("emulate", "--arch", "gfx1201", "python", "-c", code)
    assert result.stdout == "gfx1201 interpreter\n", result.stderr
    refused = script("emulate", "--arch=gfx1030", "true")
    assert (refused.returncode, "gfx942, gfx950, gfx90a" in refused.stderr) == (1, True)


def test_the_benchmark_checks_itself_as_gfx950(script):
    sizes = "--seqlen", "256", "--head-dim", "64"
    command = "sparge-bench", "--backend", "hip", "--check", "--json", *sizes
    result = script("emulate", "--arch", "gfx950", *command)
    assert result.returncode == 0, result.stderr
    assert '"gfx950 interpreter"' in result.stdout


def test_the_loop_report(script):
    result = script("loop-report")
    assert (result.returncode, result.stdout.count("\nmet ")) == (0, 10), result.stderr


@pytest.mark.full("takes minutes; other tests run the commands of its steps")
@pytest.mark.long
def test_the_whole_mi300_check_in_the_interpreter(script, tmp_path):
    result = script("emulate", SCRIPTS / "check-mi300", "--report", "my report.md")
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "my report.md").read_text()
    assert report.startswith("# sparge on gfx942 interpreter")
    assert report.count("| passed |") == report.count("\n## ") == 17 + 2 * len(PRECISIONS)
    assert "meaningless" in report.splitlines()[2]


def test_the_mi300_check_asks_for_torchs_rocm_build(script):
    result = script("check-mi300")
    assert (result.returncode, "ROCm build" in result.stderr) == (1, True)


def test_an_environment_is_refused_for_another_torch(tmp_path):
    """One that was made before ROCm's torch came would hide it behind a torch of its own."""

    def match(base):
        command = ["bash", "-c", 'source "$0"; match_base "$1"', SCRIPTS / "environment.sh", base]
        environment = os.environ | {"SPARGE_VENV": str(tmp_path)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert match("cpython-311 ").returncode == match("cpython-311 ").returncode == 0
    refused = match("cpython-311 /rocm")
    assert (refused.returncode, "Delete it" in refused.stderr) == (1, True)


def test_tests_that_all_skip_fail_their_step():
    extend = runpy.run_path(str(SCRIPTS / "check_mi300.py"))["with_tests_and_tiles"]
    tests = extend([], Machine("hip", "MI300X", None))[0]
    for summary, passed in ("9 skipped", False), ("9 passed", True):
        step = tests._replace(command=f"timeit -n1 -r1 'print(\"{summary}\")'")
        assert run(step)[0] == passed
