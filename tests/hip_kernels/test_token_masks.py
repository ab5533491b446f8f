"""The kernels of token masks fit the registers of each family."""

import pytest

from sparge._attention.kernels import sm90
from sparge._attention.kernels.warp_tiles import choose_config
from sparge._runtime.arch import arch_of
from sparge._runtime.jit import hiprtc, nvrtc
from tests.compilers import SMALL_SPILL, assert_clean, require_hiprtc_for
from tests.hip_kernels.programs import DTYPES, TOKEN_MASKS, token_mask_programs
from tests.isa.code_object import read_notes
from tests.tiers import full

NAMES = ["plain", "additive with key lists"]
NAMES += full([x for x in TOKEN_MASKS if x not in NAMES])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dim", [128, *full([64])])
def test_the_main_loop_for_hopper(name, dim):
    """With a bias and Q in registers, a few spill in a workgroup's first tile."""
    program = sm90.choose_config(dim, dim, 128, TOKEN_MASKS[name]).program(DTYPES[dim])
    assert_clean(nvrtc.build(program, "sm_90a")[1], spill=SMALL_SPILL * (name == "additive"))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("target", ["gfx1100", "sm_89", *full(["gfx942", "gfx950", "gfx1201"])])
def test_the_warp_loop(amd_tools, name, target):
    program = choose_config(128, 128, 128, TOKEN_MASKS[name], arch_of(target)).program("bfloat16")
    if target.startswith("sm"):
        assert_clean(nvrtc.build(program, target)[1], SMALL_SPILL)
    else:
        require_hiprtc_for(target)
        notes = read_notes(hiprtc.binary(program, target))["attention"]
        assert notes[".private_segment_fixed_size"] == 0


@pytest.mark.full("is slow")
@pytest.mark.parametrize("dim", [64, 128])
def test_classifying_and_choosing_for_hopper(dim):
    for program in token_mask_programs(dim):
        assert_clean(nvrtc.build(program, "sm_90a")[1])


@pytest.mark.full("the interpreter compiles them in the default tier")
@pytest.mark.parametrize("dim", [64, 128])
def test_classifying_and_choosing_for_gfx942(amd_tools, dim):
    for program in token_mask_programs(dim):
        for name, notes in read_notes(hiprtc.binary(program, "gfx942")).items():
            assert notes[".private_segment_fixed_size"] == 0, name
