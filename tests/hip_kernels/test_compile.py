"""Every kernel compiles for its targets, with no GPU."""

import re

import pytest

from host_ref.mla_cache import FP8_FORMATS, PLAIN_FORMATS
from sparge._attention.copies import copy_program
from sparge._attention.kernels import sm90, warp
from sparge._attention.kernels.features import Features
from sparge._attention.plan import combine_program
from sparge._attention.quantize import quantize_program
from sparge._gemm.plan import gemm_program
from sparge._gemm.problem import Access
from sparge._indexer.plan import indexer_program
from sparge._mla.plan import mla_program
from sparge._runtime.arch import arch_of
from sparge._runtime.jit import hiprtc, nvrtc
from sparge._runtime.jit.source import Program, kernel_files
from sparge._runtime.params import struct_types
from sparge._runtime.support import SUPPORT
from tests.compilers import COMPILERS, NEWER_COMPILERS, SMALL_SPILL, assert_clean
from tests.compilers.clang_22 import clang, run_clang
from tests.hip_kernels.programs import (
    DIMS,
    DTYPES,
    FEWER_DIMS,
    KEY_LISTS,
    VARIANTS,
    key_programs,
    portable_programs,
)
from tests.isa.code_object import read_descriptors, read_kernels, read_notes
from tests.isa.costs import waves_per_simd
from tests.isa.targets import TARGETS

pytestmark = pytest.mark.slow
MULTIPLYING = "attend_to_latents", "mqa_logits", "segment_gemm"
COMBINE = combine_program("bfloat16", Features(masked=True, block_means=True))
PORTABLE = [SUPPORT, COMBINE, *(program for dim in DIMS for program in portable_programs(dim))]
QUANTIZERS = [
    *(quantize_program(DTYPES[dim], dim, dim) for dim in DIMS),
    quantize_program("float8_e4m3fn", 128, 256),
    quantize_program("float8_e5m2", 192, 64),
    copy_program("float8_e4m3fn", "bfloat16", 256, paged=True),
]

# Every variant at the usual size, and the two that are furthest from plain at the others
VARIANT_CASES = [
    pytest.param(x, 128, 128, marks=[pytest.mark.quick] * (x == "masked")) for x in VARIANTS
]
VARIANT_CASES += [
    (name, dim, blkq)
    for name in ("masked", "int8")
    for dim, blkq in ((64, 128), (128, 64), (192, 64), (256, 128))
]


def assert_fits_cdna(compiler, program, target, spills=0):
    """Nothing goes to memory. `spills` vector registers may go to the accumulators' file.

    A scalar that spills goes to a vector register. That is limited only for gfx942, and not with
    AMD's builds of LLVM, which spill about 20 more outside the loops.
    """
    scalars = {"select_blocks": 8, "score_and_select": 8, "quantize_blocks": 24}
    scalars["score_keys"] = 16
    constants = dict(program.constants)
    scalars["attention"] = 48 * constants.get("masked", 0) + 32 * constants.get("key_lists", 0)
    limits_scalars = target == "gfx942" and compiler in COMPILERS.values()
    image = compiler(program, target)
    kernels, descriptors = read_notes(image), read_descriptors(image)
    for name, notes in kernels.items():
        assert notes[".private_segment_fixed_size"] == 0, name
        assert notes[".vgpr_spill_count"] <= spills, name
        assert notes[".sgpr_spill_count"] <= scalars.get(name, 0) or not limits_scalars, name
        assert notes[".group_segment_fixed_size"] <= 1024 * arch_of(target).shared_kib
        assert notes[".wavefront_size"] == 64
        assert descriptors[name]["float_denorm_mode_32"] == 3, name  # Not flushed.
    return kernels


def assert_loop_fits(compiler, target, dim, v_dim, blkq, features, dtype=None):
    """Returns the waves on a SIMD."""
    config = warp.choose_config(dim, v_dim, blkq, features, arch_of(target))
    notes = assert_fits_cdna(compiler, config.program(dtype or DTYPES[dim]), target)["attention"]
    assert notes[".group_segment_fixed_size"] == config.lds_bytes
    waves = waves_per_simd(notes, target=TARGETS[target])
    assert waves >= config.waves_per_simd
    return waves


@pytest.mark.parametrize("program", PORTABLE, ids=str)
def test_portable_kernels_for_gfx942(compiler, program):
    assert_fits_cdna(compiler, program, "gfx942")


@pytest.mark.every_case(dim=64, v_dim=128, blkq=64)  # For its prefetch depth
@pytest.mark.parametrize(("blkq", "block_means"), [(64, False), (128, False), (128, True)])
@pytest.mark.parametrize("v_dim", DIMS)
@pytest.mark.parametrize("dim", DIMS)
def test_attention_for_gfx942(compiler, dim, v_dim, blkq, block_means):
    small = dim == v_dim <= 128
    for dtype in ("float16", "bfloat16") if small else (DTYPES[dim],):
        for scale in (1, -1) if small else (1 if dim == v_dim else -1,):
            features = Features(scale > 0, block_means)
            waves = assert_loop_fits(compiler, "gfx942", dim, v_dim, blkq, features, dtype)
            assert waves >= (2 if small else 1)


@pytest.mark.parametrize("program", QUANTIZERS, ids=str)
def test_quantizers_for_cdna(compiler, program):
    assert_fits_cdna(compiler, program, "gfx942", spills=8)
    assert_fits_cdna(clang, program, "gfx950")


@pytest.mark.parametrize(("name", "dim", "blkq"), VARIANT_CASES)
def test_variants_for_gfx942(compiler, name, dim, blkq):
    assert_loop_fits(compiler, "gfx942", dim, dim, blkq, VARIANTS[name])


@pytest.mark.parametrize(("name", "dim", "blkq"), VARIANT_CASES)
def test_variants_for_other_cdna(compiler, name, dim, blkq):
    for target in ("gfx950",) if VARIANTS[name].v_element else ("gfx950", "gfx90a"):
        assert_loop_fits(compiler, target, dim, dim, blkq, VARIANTS[name])


def assert_plain_kernels_fit(compiler, target, dim):
    for program in (SUPPORT, COMBINE, *portable_programs(dim)):
        assert_fits_cdna(compiler, program, target)
    assert_loop_fits(compiler, target, dim, dim, 64, Features(), "float16")
    assert_loop_fits(compiler, target, dim, dim, 128, Features(), "bfloat16")
    assert_loop_fits(compiler, target, dim, dim, 128, Features(block_means=True))


@pytest.mark.parametrize("dim", FEWER_DIMS)
@pytest.mark.parametrize("target", ["gfx90a", "gfx950"])
def test_plain_kernels_for_other_cdna(compiler, target, dim):
    assert_plain_kernels_fit(compiler, target, dim)


@pytest.mark.full("the loop report takes these compilers in the default tier")
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize("compiler", NEWER_COMPILERS, indirect=True)
def test_all_kernels_with_newer_compilers(compiler, target, dim):
    assert_plain_kernels_fit(compiler, target, dim)
    for program in (*key_programs(dim), *long_context_programs(target) * (dim == 128)):
        assert_fits_cdna(compiler, program, target)
    for program in QUANTIZERS * (dim == 128):
        assert_fits_cdna(compiler, program, target, spills=8)
    variants = VARIANTS.values() if dim == 128 else (VARIANTS["masked"], VARIANTS["int8"])
    for features in (*variants, *KEY_LISTS.values()):
        assert_loop_fits(compiler, target, dim, dim, 128, features)


@pytest.mark.parametrize("name", ["all in 16 bits", "all in 8 bits"])
@pytest.mark.parametrize("compiler", ["AMD LLVM 23"], indirect=True)
def test_the_fullest_variants_where_a_back_end_vectorizes(compiler, monkeypatch, name):
    """One that is run apart from clang never sees -fno-slp-vectorize."""
    flags = hiprtc.flags
    monkeypatch.setattr(hiprtc, "flags", lambda *x: [f for f in flags(*x) if "slp" not in f])
    assert_loop_fits(compiler, "gfx942", 128, 128, 128, VARIANTS[name])


@pytest.mark.parametrize("dim", FEWER_DIMS)
@pytest.mark.parametrize(
    ("compiler", "target"),
    [("hipRTC", "gfx942"), ("hipRTC", "gfx90a"), ("hipRTC", "gfx950")],
    indirect=["compiler"],
)
def test_single_keys_for_cdna(compiler, target, dim):
    for program in key_programs(dim):
        assert_fits_cdna(compiler, program, target)
    for features in KEY_LISTS.values():
        assert_loop_fits(compiler, target, dim, dim, 128, features)


@pytest.mark.parametrize("dim", FEWER_DIMS)
def test_single_keys_for_hopper(dim):
    """A few registers may spill with wide heads."""
    loops = (sm90.choose_config(dim, dim, 128, x).program(DTYPES[dim]) for x in KEY_LISTS.values())
    for program in (*key_programs(dim), *loops):
        assert_clean(nvrtc.build(program, "sm_90a")[1], spill=SMALL_SPILL * (dim > 128))


def test_python_lays_out_the_parameters_as_a_compiler_does(amd_tools):
    checks = [
        f"static_assert(__builtin_offsetof({name}, {field}) == {getattr(kind, field).offset}"
        f" && sizeof({name}::{field}) == {getattr(kind, field).size});"
        for name, kind in struct_types().items()
        for field, _ in kind._fields_
    ]
    assert len(checks) > 50
    includes = [f'#include "{name}"' for name in kernel_files() if name.endswith("params.h")]
    run_clang("\n".join([*includes, "using namespace sparge;", *checks]), "--offload-arch=gfx942")


@pytest.mark.parametrize("program", PORTABLE, ids=str)
def test_portable_kernels_for_hopper(program):
    assert_clean(nvrtc.build(program, "sm_90a")[1])


@pytest.mark.parametrize("program", QUANTIZERS, ids=str)
def test_quantizers_for_hopper(program):
    is_crowded = ("dim", 256) in program.constants
    assert_clean(nvrtc.build(program, "sm_90a")[1], spill=SMALL_SPILL * is_crowded)


@pytest.mark.every_case(dim=128, v_dim=128)
@pytest.mark.parametrize(("blkq", "block_means"), [(64, False), (128, False), (128, True)])
@pytest.mark.parametrize("v_dim", DIMS)
@pytest.mark.parametrize("dim", DIMS)
def test_attention_for_hopper(dim, v_dim, blkq, block_means):
    config = sm90.choose_config(dim, v_dim, blkq, Features(dim == v_dim, block_means))
    assert_clean(nvrtc.build(config.program(DTYPES[dim]), "sm_90a")[1])


@pytest.mark.parametrize(("name", "dim", "blkq"), VARIANT_CASES)
def test_variants_for_hopper(name, dim, blkq):
    """A few registers may spill with all variants at once, or with 8 bits and the widest head."""
    config = sm90.choose_config(dim, dim, blkq, VARIANTS[name])
    is_crowded = name.startswith("all") or (name, dim) == ("int8", 256)
    assert_clean(
        nvrtc.build(config.program(DTYPES[dim]), "sm_90a")[1], spill=SMALL_SPILL * is_crowded
    )


def long_context_programs(target):
    """MLA's, the indexer's, and the segment GEMM's with each way to read each width of element."""
    depth, rows, one_by_one = Access
    programs = [mla_program(target, "bfloat16", x) for x in (*FP8_FORMATS, PLAIN_FORMATS[0])]
    programs += [mla_program(target, "float16", x) for x in PLAIN_FORMATS]
    fp8 = [] if target == "gfx90a" else [("float8_e4m3fn", "float16")]
    if fp8:
        programs.append(gemm_program(target, *fp8[0], (depth,) * 3, block_scales=True))
        programs.append(gemm_program(target, *fp8[0], (one_by_one, rows, depth), block_scales=True))
        for shape in ((4, 64, False), (4, 64, True), (1, 32, True)):
            programs.append(indexer_program(target, "float8_e4m3fn", *shape))
    for dtypes in [("bfloat16", "bfloat16"), *fp8]:
        for accesses in (
            (depth,) * 3,
            (depth, rows, depth),
            (one_by_one,) * 3,
            (one_by_one, rows, depth),
        ):
            programs.append(gemm_program(target, *dtypes, accesses))
    return programs


@pytest.mark.every_case
@pytest.mark.parametrize("program", long_context_programs("gfx942"), ids=str)
def test_mla_and_gemm_for_gfx942(compiler, program):
    assert_fits_cdna(compiler, program, "gfx942")
    (kernel,) = (
        x for name, x in read_kernels(compiler(program, "gfx942")).items() if name in MULTIPLYING
    )
    assert sum("v_mfma" in x.text for x in kernel.instructions) >= (
        8 if "indexer" in program.file else 32
    )


@pytest.mark.parametrize("target", ["gfx90a", "gfx950"])
def test_mla_and_gemm_for_other_cdna(amd_tools, target):
    for program in long_context_programs(target):
        assert_fits_cdna(clang, program, target)


def test_mla_and_gemm_for_hopper():
    pairs = [
        gemm_program("sm_90a", x, "bfloat16", (0, 0, 0), 2) for x in ("bfloat16", "float8_e5m2")
    ]
    for program in (*long_context_programs("sm_90a"), *pairs):
        assert_clean(nvrtc.build(program, "sm_90a")[1])


def test_a_compile_error_shows_nvrtcs_words():
    with pytest.raises(RuntimeError, match=r"(?s)sm_90a:.*missing\.hip"):
        nvrtc.build(Program("missing.hip"), "sm_90a")


def test_a_compile_error_shows_hiprtcs_words(amd_tools):
    with pytest.raises(RuntimeError, match=r"(?s)gfx942:.*missing\.hip"):
        hiprtc.build(Program("missing.hip"), "gfx942")


def test_each_nvidia_kernel_waits_for_the_one_before_it():
    """KERNEL sees to that. One that is declared otherwise must start with the wait."""
    for name, text in kernel_files().items():
        if name.endswith(".hip"):
            waiting = re.findall(r"ENTRY\([^{]*\{\s*griddepcontrol_wait\(\);", text)
            assert len(re.findall(r"ENTRY\(|__global__", text)) == len(waiting), name
