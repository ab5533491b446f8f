"""The scripts in `examples/`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.full("downloads a model, and trains it for minutes")
@pytest.mark.long
def test_a_lora_brings_a_sparse_model_nearer_to_its_dense_self():
    command = [sys.executable, "-m", "examples.fit_lora"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.findall(r"went from (\S+) to (\S+)\.$", result.stdout)[0])
    assert after < 0.9 * before
