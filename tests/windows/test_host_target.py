"""On Windows, hipRTC gives clang MSVC's rules, such as a `long` of 32 bits."""

import re
from collections import Counter

import pytest

from sparge._runtime.jit import hiprtc
from tests.compilers.clang_22 import run_clang
from tests.isa.code_object import disassemble
from tests.windows.programs import programs_for

AS_ON_WINDOWS = "-target", "x86_64-pc-windows-msvc", "-fms-extensions", "-fms-compatibility"


@pytest.mark.full("compiles each kernel twice")
@pytest.mark.parametrize("target", ["gfx1100", "gfx1201"])
def test_radeons_get_the_machine_code_that_is_tested_on_linux(amd_tools, target):
    def instructions(program, *flags):
        """With their operands. The order of independent moves differs between the two hosts."""
        image = run_clang(program.text(), *flags, *hiprtc.flags(program, target))
        text = re.sub(r"\s*//.*", "", disassemble(image).split(".text", 1)[1])
        return Counter(re.split(r"\n\s*| :: ", text))

    programs = programs_for(target)
    assert len(programs) >= 5
    assert [str(x) for x in programs if instructions(x, *AS_ON_WINDOWS) != instructions(x)] == []
