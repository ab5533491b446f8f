"""CDNA's loops of MLA, the indexer and the segment GEMM, from the interpreter's trace."""

import numpy as np
import pytest
import torch

import sparge
from tests.compilers import ALL_COMPILERS
from tests.isa.costs import bank_conflicts
from tests.isa.loop_report import class_of
from tests.isa.targets import chosen_target
from tests.sparge.gemm.cases import FP8, assert_product, operands, scaled
from tests.sparge.indexer.cases import Indexing
from tests.sparge.mla.cases import Decoding


def on_each_toolchain(test):
    test = pytest.mark.parametrize("compiler", ALL_COMPILERS, indirect=True)(test)
    return pytest.mark.parametrize("device", ["gfx942", "gfx950"], indirect=True)(test)


def steady_iteration(trace, barriers_per_iteration):
    """The classes of a wave's steps, and where its second iteration starts and ends."""
    classes = [class_of(step.instruction.name) for step in trace]
    barriers = [i for i, label in enumerate(classes) if label == "barriers"]
    return classes, *barriers[barriers_per_iteration - 1 :: barriers_per_iteration][:2]


def assert_steady_state(launch, barriers_per_iteration, mfmas, most_vector=np.inf):
    """Each load from memory has a whole iteration's MFMAs before it is waited for.

    `mfmas` counts gfx942's. Those of gfx950 have twice the depth.
    """
    traces, target = [x for x in launch.traces if len(x) > 1000], chosen_target()
    mfmas //= 2 if target.name == "gfx950" else 1
    assert (len(traces), launch.notes[".private_segment_fixed_size"]) == (4, 0)
    for trace in traces:
        classes, first, end = steady_iteration(trace, barriers_per_iteration)
        assert classes[first:end].count("MFMA") == mfmas
        assert sum(bank_conflicts(step, target) for step in trace[first:end]) == 0
        assert classes[first:end].count("other vector ALU") <= most_vector
        loads = [i for i in range(first, end) if "_load" in trace[i].instruction.name]
        loads = [i for i in loads if not trace[i].instruction.name.startswith("s_")]
        assert len(loads) >= 6
        assert all(classes[i : trace[i].awaited_at].count("MFMA") == mfmas for i in loads)


@on_each_toolchain
@pytest.mark.every_case(compiler="hipRTC", device="gfx942")
@pytest.mark.every_case(compiler="hipRTC", form="bfloat16")
@pytest.mark.every_case(compiler="hipRTC", form="fp8")
@pytest.mark.every_case(compiler="AMD LLVM 22", device="gfx942", form="bfloat16")
@pytest.mark.every_case(compiler="AMD LLVM 23", device="gfx942", form="fp8")
@pytest.mark.parametrize("form", ["bfloat16", "fp8", "v4_fp8", "e4m3"])
def test_mla(device, hip_runtime, compiler, form):
    """Copies of the accumulators would take over 100 more vector instructions."""
    case, hip_runtime.tracing = Decoding(device, [160], "positions", form, heads=64, topk=160), True
    case.check(case.run(split_keys=False))
    mfmas = 64 if form == "v4_fp8" else 68
    assert_steady_state(hip_runtime.launches[-1], 3, mfmas, 350 if form == "bfloat16" else 1050)


@on_each_toolchain
@pytest.mark.every_case(compiler="hipRTC", column_major=False)
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8[0]], ids=str)
def test_segment_gemm(device, hip_runtime, compiler, dtype, column_major):
    x, weights = operands(device, [128], 512, 128, dtype, column_major=column_major)
    hip_runtime.tracing = True
    out = sparge.segment_gemm(x, weights, seg_lens=[128], weight_column_major=column_major)
    assert_product(out, x, weights, [128], column_major=column_major)
    is_deeper = dtype == FP8[0] and chosen_target().name == "gfx950"  # By a factor of four
    assert_steady_state(hip_runtime.launches[-1], 2, 16 if is_deeper else 32)


@on_each_toolchain
@pytest.mark.every_case(compiler="hipRTC")
def test_block_scales(device, hip_runtime, compiler):
    pairs, real = scaled(device, [128], 512, 128)
    hip_runtime.tracing = True
    out = sparge.segment_gemm(*pairs, seg_lens=[128], weight_column_major=True)
    assert_product(out, *real, [128], column_major=True)
    assert_steady_state(hip_runtime.launches[-1], 2, 16 if chosen_target().name == "gfx950" else 32)


@on_each_toolchain
@pytest.mark.every_case(compiler="hipRTC")
@pytest.mark.parametrize("is_paged", [False, True])
def test_the_indexer(device, hip_runtime, compiler, is_paged):
    """The keys of the next tile are in flight during all of this tile's MFMAs."""
    case, hip_runtime.tracing = Indexing(device, [[(0, 160)] * 2], 160), True
    case.check_paged(20, 16) if is_paged else case.check_flat(20)
    trace = max(hip_runtime.launches[0].traces, key=len)
    classes = [class_of(step.instruction.name) for step in trace]
    products = [i for i, label in enumerate(classes) if label == "MFMA"]
    each = len(products) // 5
    assert each == (8 if chosen_target().name == "gfx950" else 32)
    second = range(products[each - 1], products[2 * each - 1])
    loads = [i for i in second if "load_dwordx4" in trace[i].instruction.name]
    assert len(loads) == 4
    assert all(classes[i : trace[i].awaited_at].count("MFMA") == each for i in loads)


def test_both_on_gfx90a(gfx90a):
    case = Decoding(gfx90a, [70], "positions", "fp8", heads=16, topk=70)
    case.check(case.run())
    x, weights = operands(gfx90a, [40, 9], 72, 40, torch.float16)
    assert_product(sparge.segment_gemm(x, weights, seg_lens=[40, 9]), x, weights, [40, 9])
