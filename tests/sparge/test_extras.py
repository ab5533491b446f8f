"""A missing optional package names its extra."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = (Path(__file__).parents[2] / "pyproject.toml").read_text()
ORDER = "sparge.TokenOrder(*np.zeros((2, 1, 1, 1), np.int32))"


def last_words(missing, code):
    start = f"import sys; sys.modules[{missing!r}] = None; import sparge, numpy as np"
    run = subprocess.run([sys.executable, "-c", f"{start}\n{code}"], capture_output=True, text=True)
    return run.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "extra", "code"),
    [
        ("torch", "torch", "with sparge.patch(None): pass"),
        ("torch", "torch", "with sparge.capture('unused'): pass"),
        ("torch", "torch", "sparge.BlockMap.from_mask(np.eye(1) > 0, blkq=64, blkk=64).to('cpu')"),
        ("torch", "torch", "sparge.Selection(np.ones((1, 1, 1, 1), np.uint8)).to('cpu')"),
        ("torch", "torch", f"{ORDER}.to('cpu')"),
        ("torch", "torch", "sparge.compat"),
        ("torch", "torch", "import sparge.compat.utils"),
        ("torch", "torch", "sparge.integrations.comfyui"),
        ("torch", "torch", "import sparge.integrations.distributed"),
        ("torch", "diffusers", "sparge.integrations.diffusers"),
        ("torch", "transformers", "sparge.integrations.transformers"),
        ("torch", "tvm-ffi", "sparge.integrations.tvm_ffi"),
        ("torch", "xdit", "sparge.integrations.xdit"),
        ("diffusers", "diffusers", "sparge.integrations.diffusers"),
        ("transformers", "transformers", "from sparge.integrations import transformers"),
        ("tvm_ffi", "tvm-ffi", "sparge.integrations.tvm_ffi"),
        ("xfuser", "xdit", "sparge.integrations.xdit.register(None)"),
    ],
)
def test_the_error_names_the_package_and_the_extra(missing, extra, code):
    error = last_words(missing, code)
    assert re.match(rf'ModuleNotFoundError: .*{missing}.*pip install "sparge\[{extra}\]"', error)
    assert f"\n{extra} = [" in PROJECT


def test_a_command_says_it_without_a_traceback():
    error = last_words("torch", "from sparge.bench.cli import main; main(['mla'])")
    assert re.match(r'Error: .*pip install "sparge\[torch\]"', error)


def test_sdpa_sends_numpy_arrays_to_attention():
    error = last_words("torch", "sparge.scaled_dot_product_attention(*np.ones((3, 1, 8)))")
    assert re.match(r"TypeError: .*For NumPy, call attention", error)
