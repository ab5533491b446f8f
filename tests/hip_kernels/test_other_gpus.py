"""What a GPU without a tuned main loop runs compiles for it: block maps, and the Triton kernel."""

import re

import pytest

from sparge._attention.kernels.features import PLAIN, Features
from sparge._attention.kernels.triton import fitting_kernel
from sparge._attention.plan import combine_program
from sparge._runtime.arch import arch_of
from sparge._runtime.jit import nvrtc
from sparge._runtime.support import SUPPORT
from tests.compilers import clang
from tests.hip_kernels.programs import DIMS, portable_programs
from tests.isa.code_object import disassemble, read_descriptors, read_notes

pytestmark = pytest.mark.slow
RADEONS = ["gfx1100", "gfx1151", "gfx1201"]
NVIDIAS = ["sm_80", "sm_89", "sm_120"]
MATRIX_INSTRUCTIONS = {"gfx1": "v_wmma_f32_16x16x16", "gfx9": "v_mfma_f32", "sm_9": "wgmma.mma"}
STATIC_SHARED_BYTES = 48 * 1024  # NVIDIA's limit for a kernel that asks for no more
EVERYTHING = Features(scale_is_positive=False, block_means=True, masked=True, options=("softcap",))


def matrix_instruction(target):
    return MATRIX_INSTRUCTIONS.get(target[:4], "mma.sync.aligned.m16n8k16")


def programs(dim):
    return *portable_programs(dim), SUPPORT, combine_program("float16", EVERYTHING)


def multiplies(program):
    return program.file in ("select/budget/budget.hip", "select/budget/order.hip")


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("target", RADEONS)
def test_hip_kernels_for_rdna(compiler, target, dim):
    """Only the kernels that multiply may spill: WMMA's operands take many registers."""
    for program in programs(dim):
        image = compiler(program, target)
        for name, notes in read_notes(image).items():
            assert notes[".wavefront_size"] == arch_of(target).wave == 32
            assert notes[".group_segment_fixed_size"] <= 1024 * arch_of(target).shared_kib
            assert notes[".vgpr_spill_count"] <= 64 * multiplies(program), name
        if compiler is clang:  # hipRTC sets reserved bits, and then LLVM 22 reads no descriptor.
            assert {x["float_denorm_mode_32"] for x in read_descriptors(image).values()} == {3}
        assert (matrix_instruction(target) in disassemble(image)) == multiplies(program)


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("target", NVIDIAS)
def test_hip_kernels_for_nvidia(target, dim):
    for program in programs(dim):
        report = nvrtc.build(program, target)[1]
        assert max(map(int, re.findall(r"(\d+) bytes smem", report))) <= STATIC_SHARED_BYTES
        spill = max(map(int, re.findall(r"(\d+) bytes spill", report)))
        assert spill <= (64 if dim <= 128 else 512), report


@pytest.mark.every_case(target="sm_80")
@pytest.mark.every_case(target="gfx942")
@pytest.mark.every_case(target="sm_90a")
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim", "blkq", "blkk", "features"),
    [
        ("float16", 64, 40, 64, 128, PLAIN),
        ("bfloat16", 128, 128, 128, 128, PLAIN),
        ("bfloat16", 128, 128, 128, 64, EVERYTHING),
        ("float16", 256, 192, 128, 64, Features(masked=True)),
    ],
)
@pytest.mark.parametrize("target", [*RADEONS, "gfx942", *NVIDIAS, "sm_90a"])
def test_the_triton_kernel(amd_tools, target, dtype, dim, v_dim, blkq, blkk, features):
    kernel = fitting_kernel(target, dtype, dim, v_dim, blkq, blkk, features)
    is_amd = target.startswith("gfx")
    text = disassemble(kernel.code.image) if is_amd else kernel.made.asm["ptx"]
    assert matrix_instruction(target) in text
    assert 0 < kernel.shared_bytes <= 1024 * arch_of(target).shared_kib
    if is_amd:
        notes = read_notes(kernel.code.image)["attention"]
        assert notes[".wavefront_size"] == arch_of(target).wave
        assert notes[".group_segment_fixed_size"] == 0  # All is in `shared_bytes`.
