"""What users install and read."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from sparge.runtime.source import kernel_files

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    path.name: code
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if (code := re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))
}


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
