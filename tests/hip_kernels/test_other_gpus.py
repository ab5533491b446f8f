"""All that a Radeon or an RTX card runs compiles for it, and Triton's kernel for each family."""

import re

import pytest

from sparge._attention.kernels.features import PLAIN, Features
from sparge._attention.kernels.triton import fitting_kernel
from sparge._attention.kernels.warp_tiles import choose_config
from sparge._attention.plan import combine_program
from sparge._attention.quantize import quantize_program
from sparge._runtime.arch import RTX_SHARED_KIB, arch_of
from sparge._runtime.jit import hiprtc, nvrtc
from sparge._runtime.support import SUPPORT
from tests.compilers import SMALL_SPILL, assert_clean
from tests.compilers.clang_22 import clang
from tests.hip_kernels.programs import (
    DIMS,
    DTYPES,
    FEWER_DIMS,
    KEY_LISTS,
    VARIANTS,
    key_programs,
    portable_programs,
)
from tests.isa.code_object import disassemble, read_descriptors, read_notes
from tests.tiers import full

pytestmark = pytest.mark.slow
RADEONS = ["gfx1100", "gfx1151", "gfx1201"]
NVIDIAS = ["sm_80", "sm_86", "sm_89", "sm_120"]
MATRIX_INSTRUCTIONS = {"gfx1": "v_wmma_f32_16x16x16", "gfx9": "v_mfma_f32", "sm_9": "wgmma.mma"}
STATIC_SHARED_BYTES = 48 * 1024  # NVIDIA's limit for a kernel that asks for no more
INT8 = Features(qk_element="int8")
EVERYTHING = Features(scale_is_usual=False, block_means=True, masked=True, options=("softcap",))


def matrix_instruction(target):
    if target == "sm_100":
        return "tcgen05.mma"
    return MATRIX_INSTRUCTIONS.get(target[:4], "mma.sync.aligned.m16n8k16")


def programs(dim):
    quantizer = quantize_program(DTYPES[dim], dim, dim, fp8_pv=False, key_lists=dim > 128)
    return *portable_programs(dim), SUPPORT, combine_program("float16", EVERYTHING), quantizer


def multiplies(program):
    return program.file in ("select/budget/budget.hip", "select/budget/order.hip")


@pytest.mark.parametrize("dim", [64, 128, *full([192, 256])])
@pytest.mark.parametrize("target", ["gfx1100", *full(["gfx1151"]), "gfx1201"])
def test_hip_kernels_for_rdna(compiler, target, dim):
    """Only the kernels that multiply may spill, and the quantizer with wide heads."""
    for program in programs(dim):
        image = compiler(program, target)
        for name, notes in read_notes(image).items():
            assert notes[".wavefront_size"] == arch_of(target).wave == 32
            assert notes[".group_segment_fixed_size"] <= 1024 * arch_of(target).shared_kib
            is_wide = name == "quantize_blocks" and dim > 128
            assert notes[".vgpr_spill_count"] <= 64 * multiplies(program) or is_wide, name
        if compiler is clang:  # hipRTC sets reserved bits, and then LLVM 22 reads no descriptor.
            assert {x["float_denorm_mode_32"] for x in read_descriptors(image).values()} == {3}
        assert (matrix_instruction(target) in disassemble(image)) == multiplies(program)


@pytest.mark.parametrize("dim", FEWER_DIMS)
@pytest.mark.parametrize("target", ["sm_80", *full(["sm_86", "sm_89"]), "sm_120"])
def test_hip_kernels_for_nvidia(target, dim):
    for program in programs(dim):
        report = nvrtc.build(program, target)[1]
        assert max(map(int, re.findall(r"(\d+) bytes smem", report))) <= STATIC_SHARED_BYTES
        spill = max(map(int, re.findall(r"(\d+) bytes spill", report)))
        assert spill <= (64 if dim <= 128 else 512), report


@pytest.mark.parametrize("dim", FEWER_DIMS)
@pytest.mark.parametrize(
    "target", ["gfx1100", "gfx1201", "sm_89", *full(["gfx1151", "sm_80", "sm_86", "sm_120"])]
)
def test_single_keys(amd_tools, target, dim):
    for program in key_programs(dim)[dim > 128 :: 2]:  # Without a causal mask, or with one
        if target in NVIDIAS:
            report = nvrtc.build(program, target)[1]
            assert max(map(int, re.findall(r"(\d+) bytes smem", report))) <= STATIC_SHARED_BYTES
        else:
            assert "s_swappc" not in disassemble(hiprtc.binary(program, target))  # A call


def loops(target, dim, blkq, variants):
    arch = arch_of(target)
    kinds = [x for x in variants if arch.fp8 or x.v_bytes == 2]
    return [choose_config(dim, dim, blkq, x, arch) for x in kinds]


LOOP_CASES = [(dim, blkq, [PLAIN, INT8]) for dim in DIMS for blkq in (64, 128)]
LOOP_CASES += [(128, 128, [*VARIANTS.values()][i::3]) for i in range(3)]
LOOP_CASES += [(dim, 128, [*KEY_LISTS.values()]) for dim in (64, 128)]


@pytest.mark.parametrize(("dim", "blkq", "variants"), LOOP_CASES)
@pytest.mark.parametrize("target", RADEONS)
def test_the_main_loop_for_rdna(compiler, target, dim, blkq, variants):
    for config in loops(target, dim, blkq, variants):
        notes = read_notes(compiler(config.program(DTYPES[dim]), target))["attention"]
        assert notes[".private_segment_fixed_size"] == 0 or dim > 128, config
        assert notes[".group_segment_fixed_size"] == config.lds_bytes <= 2**16, config


@pytest.mark.parametrize(("dim", "blkq", "variants"), LOOP_CASES)
@pytest.mark.parametrize("target", NVIDIAS)
def test_the_main_loop_for_nvidia(target, dim, blkq, variants):
    for config in loops(target, dim, blkq, variants):
        assert_clean(nvrtc.build(config.program(DTYPES[dim]), target)[1], SMALL_SPILL)
        assert config.lds_bytes <= 1024 * RTX_SHARED_KIB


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
@pytest.mark.parametrize(
    "target",
    [
        "gfx1100",
        "gfx1201",
        "gfx942",
        "sm_89",
        "sm_90a",
        "sm_100",
        *full(["gfx1151", "sm_80", "sm_86", "sm_120"]),
    ],
)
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
