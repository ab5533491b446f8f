"""Every kernel compiles for its targets, with no GPU."""

import re

import pytest

from sparge.plans import cdna, hopper
from sparge.plans.blockmap import blockmap_program
from sparge.plans.budget import budget_program
from sparge.plans.order import order_program
from sparge.plans.support import SUPPORT
from sparge.runtime import hiprtc, nvrtc
from sparge.runtime.params import struct_types
from sparge.runtime.source import Program
from tests.compilers import clang, run_clang
from tests.isa.code_object import read_descriptors, read_notes
from tests.isa.loop_report import waves_per_simd

DIMS = [64, 128, 192, 256]
DTYPES = dict(zip(DIMS, ["float16", "bfloat16"] * 2, strict=True))


def portable_programs(dim):
    dtype = DTYPES[dim]
    return blockmap_program(dtype, dim), order_program(dtype, dim), budget_program(dtype, dim, dim)


PORTABLE = [SUPPORT, *(program for dim in DIMS for program in portable_programs(dim))]


def assert_clean(report):
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
    assert not re.search("warning|Performance Loss|ignored", report), report


def assert_fits_cdna(compiler, program, target):
    """A scalar that spills goes to a vector register, which only the tuned target must avoid."""
    image = compiler(program, target)
    kernels, descriptors = read_notes(image), read_descriptors(image)
    for name, notes in kernels.items():
        assert notes[".private_segment_fixed_size"] == notes[".vgpr_spill_count"] == 0, name
        assert notes[".sgpr_spill_count"] == 0 or target != "gfx942", name
        assert notes[".group_segment_fixed_size"] <= 2**16
        assert notes[".wavefront_size"] == 64
        assert descriptors[name]["float_denorm_mode_32"] == 3, name  # Not flushed.
    return kernels


@pytest.mark.parametrize("program", PORTABLE, ids=str)
@pytest.mark.parametrize("target", ["gfx90a", "gfx942"])
def test_portable_kernels_for_cdna(compiler, program, target):
    assert_fits_cdna(compiler, program, target)


@pytest.mark.parametrize(("blkq", "stand_ins"), [(64, False), (128, False), (128, True)])
@pytest.mark.parametrize("v_dim", DIMS)
@pytest.mark.parametrize("dim", DIMS)
def test_attention_for_gfx942(compiler, dim, v_dim, blkq, stand_ins):
    small = dim == v_dim <= 128
    for dtype in ("float16", "bfloat16") if small else (DTYPES[dim],):
        for scale in (1, -1) if small else (1 if dim == v_dim else -1,):
            config = cdna.choose_config(dim, v_dim, blkq, scale, stand_ins)
            notes = assert_fits_cdna(compiler, config.program(dtype), "gfx942")["attention"]
            assert notes[".group_segment_fixed_size"] == config.lds_bytes
            assert waves_per_simd(notes) >= max(config.waves_per_simd, 2 * small)


def attention_programs(dim):
    configs = {"float16": (dim, dim, 64, 1), "bfloat16": (dim, dim, 128, 1)}
    configs = [*configs.items(), (DTYPES[dim], (dim, dim, 128, 1, True))]
    return [cdna.choose_config(*config).program(dtype) for dtype, config in configs]


@pytest.mark.parametrize("dim", DIMS)
def test_attention_for_gfx90a(compiler, dim):
    for program in attention_programs(dim):
        assert_fits_cdna(compiler, program, "gfx90a")


@pytest.mark.parametrize("dim", DIMS)
def test_all_kernels_for_gfx950(amd_tools, dim):
    """With clang alone: this target is newer than the hipRTC that can be installed."""
    for program in (SUPPORT, *portable_programs(dim), *attention_programs(dim)):
        assert_fits_cdna(clang, program, "gfx950")


def test_python_lays_out_the_parameters_as_a_compiler_does(amd_tools):
    checks = [
        f"static_assert(__builtin_offsetof({name}, {field}) == {getattr(kind, field).offset}"
        f" && sizeof({name}::{field}) == {getattr(kind, field).size});"
        for name, kind in struct_types().items()
        for field, _ in kind._fields_
    ]
    assert len(checks) > 50
    source = '#include "common/params.h"\nusing namespace sparge;\n' + "\n".join(checks)
    run_clang(source, "--offload-arch=gfx942")


@pytest.mark.parametrize("program", PORTABLE, ids=str)
def test_portable_kernels_for_hopper(program):
    assert_clean(nvrtc.build(program, "sm_90a")[1])


@pytest.mark.parametrize(("blkq", "stand_ins"), [(64, False), (128, False), (128, True)])
@pytest.mark.parametrize("v_dim", DIMS)
@pytest.mark.parametrize("dim", DIMS)
def test_attention_for_hopper(dim, v_dim, blkq, stand_ins):
    config = hopper.choose_config(dim, v_dim, blkq, 1 if dim == v_dim else -1, stand_ins)
    assert_clean(nvrtc.build(config.program(DTYPES[dim]), "sm_90a")[1])


def test_a_compile_error_shows_nvrtcs_words():
    with pytest.raises(RuntimeError, match=r"(?s)sm_90a:.*missing\.hip"):
        nvrtc.build(Program("missing.hip"), "sm_90a")


def test_a_compile_error_shows_hiprtcs_words(amd_tools):
    with pytest.raises(RuntimeError, match=r"(?s)gfx942:.*missing\.hip"):
        hiprtc.build(Program("missing.hip"), "gfx942")
