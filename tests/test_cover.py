"""The recorder of `--record-cover`, which no other run of the default tier loads."""

import subprocess
import sys

import pytest

from tests.compilers import ALL_COMPILERS, require
from tests.cover import ROOT

# In a child, since the recorder's spies stay in place.
RECORDING = """
import sys
from sparge._runtime.support import SUPPORT
from tests.compilers import ALL_COMPILERS
from tests.cover import Recorder

recorder = Recorder()
ALL_COMPILERS[sys.argv[1]](SUPPORT, "gfx942")
print(*recorder.facts)
"""


@pytest.mark.parametrize("name", ALL_COMPILERS)
def test_each_compiler_is_recorded(amd_tools, name):
    require(getattr(ALL_COMPILERS[name], "is_installed", True), f"needs {name}")
    command = [sys.executable, "-c", RECORDING, name]
    facts = subprocess.check_output(command, cwd=ROOT, text=True)
    front_end = "hipRTC" if "hipRTC" in name else "clang"
    assert facts.strip() == f"{front_end} builds support.hip for gfx942"
