"""`sparge-doctor --report`."""

import re
import shlex
import sys

import psutil
import pytest
from click.testing import CliRunner

from sparge import _doctor as doctor
from sparge.bench import checkup, cli
from sparge.bench.checkup import as_markdown, gpu_steps
from sparge.bench.machine import Machine
from sparge.bench.step import Step, run


def python(code):
    return Step("Python", f"timeit -n1 -r1 {shlex.quote(code)}")


def report(*args):
    return CliRunner().invoke(doctor.main, args, catch_exceptions=False)


def test_a_step_that_hangs_is_ended_with_its_children():
    hang = python("import subprocess as s; p = s.Popen(['sleep', '300']); print(p.pid); p.wait()")
    passed, output = run(hang, seconds=3)
    assert (passed, "Ended after 3 s" in output) == (False, True)
    with pytest.raises(psutil.NoSuchProcess):
        if psutil.Process(pid := int(output.split()[0])).status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(pid)


def test_each_verdict():
    crash, fine = python("import os; os._exit(134)"), python("print('5 \N{MICRO SIGN}s')")
    planned = [crash, fine._replace(title="Fine"), Step("No", "", "", "why"), Step("Later", "")]
    text = as_markdown("", planned, {step: run(step) for step in planned[:2]})
    rows = "Python | FAILED", "Fine | passed", "No | skipped: why", "Later | not run"
    assert "".join(f"| {row} |\n" for row in rows) in text
    assert "    Exit status 134\n" in text and "    5 \N{MICRO SIGN}s\n" in text


@pytest.mark.slow
def test_without_a_gpu_the_report_has_the_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert report("--backend", "host", "--report").exit_code == 0
    text = (tmp_path / "sparge-report.md").read_text()
    assert text.startswith("# sparge on no usable GPU")
    assert "| Machine | passed |\n\n" in text and "passed on the host back end" in text


def test_a_folder_that_does_not_exist(tmp_path):
    result = report("--report", str(tmp_path / "no/report.md"))
    assert (result.exit_code, "does not exist" in result.output) == (1, True)


def test_the_file_is_up_to_date_at_each_step(hip_runtime, monkeypatch, tmp_path):
    path, seen = tmp_path / "report.md", []

    def fail_the_third(step, *_, **variables):
        seen.append((path.read_text().count("\n## "), variables))
        return len(seen) != 3, ""

    monkeypatch.setattr(checkup, "run", fail_the_third)
    result = report("--report", str(path))
    assert [count for count, _ in seen] == [*range(len(seen))]
    assert [x for _, x in seen[:2]] == [{}, {"SPARGE_FIRST_USE_CHECK": "0"}]
    assert (result.exit_code, "Failed: Causal, against the host." in result.output) == (1, True)


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("target", "backend", "missing", "skipped"),
    [
        ("gfx942", "hip", "", "^$"),
        ("gfx942", "hip", "triton", "^Triton$"),
        ("gfx942", "hip", "torch", "backward|MLA|Indexer|GEMM"),
        ("gfx90a", "hip", "", "int8_fp8|Indexer"),
        ("gfx1100", "triton", "", "int8|backward|MLA|Indexer|GEMM"),
    ],
)
def test_what_cannot_run_is_skipped(hip_runtime, monkeypatch, target, backend, missing, skipped):
    hip_runtime.target = target
    monkeypatch.setitem(sys.modules, missing, None)
    steps = gpu_steps(Machine(backend, "A GPU", None), "hip")
    assert [x for x in steps if x.obstacle] == [x for x in steps if re.search(skipped, x.title)]
    for step in steps:
        module, *words = shlex.split(step.command)
        command = cli.main.commands.get(words[0], cli.main)
        command.make_context(module, words[command is not cli.main :])  # Raises on a bad option.


@pytest.mark.full("takes minutes")
@pytest.mark.long
def test_the_whole_report_on_a_gpu(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = report("--report")
    assert result.exit_code == 0, result.output
    assert "| Budget, timed | passed |" in (tmp_path / "sparge-report.md").read_text()
