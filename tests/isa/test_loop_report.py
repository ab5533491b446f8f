"""The report's measures see what they should, and the main loop meets its targets."""

import numpy as np
import pytest

from tests.compilers import ALL_COMPILERS, NEWER_COMPILERS
from tests.isa.code_object import parse_instruction
from tests.isa.costs import bank_conflicts
from tests.isa.loop_report import Report, exponentials_reach_lds, measure
from tests.isa.targets import RDNA, TARGETS
from tests.isa.wave import Step
from tests.tiers import full


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_targets(hip_runtime, compiler, dtype):
    report = measure(128, 128, dtype)
    assert [target for target, met in report.targets().items() if not met] == [], str(report)
    assert (report.count("MFMA"), report.count("global loads")) == (64, 8)
    assert report.lead_in_mfmas > 48


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_targets_on_gfx950(gfx950, compiler, dtype):
    report = measure(128, 128, dtype)
    assert [target for target, met in report.targets().items() if not met] == [], str(report)
    assert (report.count("MFMA"), report.count("LDS writes")) == (32, 0)
    assert report.opcodes["ds_read_b64_tr_b16"] == 32
    assert report.lead_in_mfmas > 32


@pytest.mark.every_entry
@pytest.mark.parametrize("compiler", NEWER_COMPILERS, indirect=True)
@pytest.mark.parametrize("device", ["gfx942", "gfx950", *full(RDNA)], indirect=True)
def test_the_targets_with_newer_compilers(device, compiler):
    report = measure(128, 128, "bfloat16")
    assert [target for target, met in report.targets().items() if not met] == [], str(report)


@pytest.mark.every_case(compiler="AMD LLVM 22", device="gfx942")
@pytest.mark.parametrize("compiler", ALL_COMPILERS, indirect=True)
@pytest.mark.parametrize("device", ["gfx942", "gfx950"], indirect=True)
def test_wide_accumulators_stay_where_they_are(device, compiler):
    """A copy of them to or from the AGPRs would take 128 instructions for each tile."""
    report = measure(256, 128, "bfloat16")
    assert report.notes[".private_segment_fixed_size"] == 0
    assert report.count("other vector ALU") < 240


def test_8_bits_take_gfx950s_deepest_products(gfx950):
    report = measure(128, 128, "bfloat16", precision="int8_fp8")
    mfmas = {name: count for name, count in report.opcodes.items() if "mfma" in name}
    pv, row_sums = 4, 1
    assert mfmas == {"v_mfma_i32_32x32x32_i8": 8, "v_mfma_f32_32x32x64_f8f6f4": pv + row_sums}
    assert (report.conflicts, report.opcodes["v_permlane32_swap_b32"]) == (0, 1)


@pytest.mark.one_case
@pytest.mark.parametrize("device", ["gfx942", "gfx950"], indirect=True)
def test_key_lists_cost_few_vector_instructions(device):
    """One for each score would be 32."""
    blocks, keys = (measure(128, 128, "bfloat16", key_lists=x) for x in (False, True))
    assert (keys.tile_keys, keys.conflicts, keys.p_in_lds) == (64, 0, False)
    assert keys.count("other vector ALU") < blocks.count("other vector ALU") + 32


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("device", RDNA, indirect=True)
def test_the_targets_on_rdna(device, compiler, dtype):
    report = measure(128, 128, dtype)
    assert [target for target, met in report.targets().items() if not met] == [], str(report)


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize(("dim", "blkq"), [(64, 128), (64, 64), (128, 64)])
@pytest.mark.parametrize("device", RDNA, indirect=True)
def test_other_tiles_on_rdna(device, dim, blkq, precision):
    report = measure(dim, blkq, "bfloat16", precision=precision)
    assert (report.conflicts, report.p_in_lds) == (0, False)
    assert report.lead_in_barriers == 2


@pytest.mark.parametrize(("dim", "blkq"), [(64, 128), (64, 64), (128, 64), (192, 64), (256, 128)])
@pytest.mark.parametrize("device", ["gfx942", "gfx950"], indirect=True)
def test_other_tiles_are_free_of_conflicts_too(device, dim, blkq):
    report = measure(dim, blkq, "bfloat16")
    assert (report.conflicts, report.p_in_lds, report.lead_in_barriers) == (0, False, 2)


@pytest.mark.parametrize(
    ("name", "size", "addresses", "lost"),
    [
        ("ds_read_b128", 16, 16 * np.arange(64), 0),
        ("ds_read_b128", 16, 32 * np.arange(64), 8),
        ("ds_read_b128", 16, 128 * np.arange(64), 56),
        ("ds_read_b128", 16, np.zeros(64, int), 0),  # A broadcast
        # Neighbours differ, but lanes 0 to 3 go with 20 to 23.
        ("ds_read_b128", 16, 16 * (np.arange(64) ^ np.arange(64) >> 4 << 2 & 4), 8),
        ("ds_write_b128", 16, 16 * (np.arange(64) ^ np.arange(64) >> 4 << 2 & 4), 0),
        ("ds_write_b64", 8, 16 * np.arange(64), 4),
        ("ds_read_b32", 4, 128 * np.arange(64), 62),
        ("ds_read_b32", 4, np.array([0, 128] + [-1] * 62), 1),  # Only two lanes are on.
    ],
)
def test_bank_conflicts(name, size, addresses, lost):
    assert bank_conflicts(Step(parse_instruction(f"{name} v0, v1"), [(addresses, size)])) == lost


@pytest.mark.parametrize(
    ("name", "size", "addresses", "lost"),
    [
        ("ds_read_b128", 16, 16 * np.arange(64), 0),
        ("ds_read_b128", 16, 32 * np.arange(64), 4),
        # This uses only half of the banks.
        ("ds_read_b128", 16, 16 * (np.arange(64) % 8 + np.arange(64) // 8 * 16), 4),
        ("ds_read_b64_tr_b16", 8, 8 * np.arange(64), 0),
        ("ds_read_b64_tr_b16", 8, 256 * np.arange(64), 62),
        ("ds_write_b64", 8, 16 * np.arange(64), 4),  # Writes still see 32 banks.
    ],
)
def test_bank_conflicts_on_gfx950(name, size, addresses, lost):
    step = Step(parse_instruction(f"{name} v0, v1"), [(addresses, size)])
    assert bank_conflicts(step, TARGETS["gfx950"]) == lost


@pytest.mark.parametrize(
    ("last", "reaches"),
    [
        ("ds_write_b64 v9, v[2:3]", True),
        ("ds_bpermute_b32 v8, v9, v3", True),
        ("ds_write_b32 v9, v1", False),
    ],
)
def test_p_is_followed_through_registers(last, reaches):
    code = ["v_exp_f32 v1, v0", "v_perm_b32 v3, v1, v0, s0", "v_mov_b32 v1, 0", "s_barrier", last]
    assert exponentials_reach_lds([Step(parse_instruction(text)) for text in code]) == reaches


@pytest.mark.every_case
@pytest.mark.parametrize(("target", "lost"), [("gfx1100", 4), ("gfx1201", 0)])
def test_the_lanes_that_read_together_on_rdna(target, lost):
    """Neighbours differ, but on RDNA 3 lanes 0 to 3 go with 20 to 23."""
    lane = np.arange(32)
    step = Step(parse_instruction("ds_load_b128 v[0:3], v4"), [(16 * (lane ^ lane >> 4 << 2), 16)])
    assert bank_conflicts(step, TARGETS[target]) == lost


@pytest.mark.every_case
@pytest.mark.parametrize(("target", "wmma"), [("gfx1100", 96), ("gfx1201", 40)])
def test_the_share_of_wmma(target, wmma):
    opcodes = {"v_wmma_f32_16x16x16_bf16": 2, "v_wmma_i32_16x16x16_iu8": 1, "v_exp_f32": 2}
    opcodes |= {"v_dual": 5, "v_mul_lo_u32": 1, "v_perm_b32": 3, "ds_load_b128": 9, "s_nop": 9}
    report = Report(TARGETS[target], {}, 0, 64, opcodes, 0, 0, False, 0, 0)
    assert report.wmma_share() == wmma / (wmma + 8 + 5 + 4 + 3)
    assert report.wmma_share(hides_transcendentals=True) == wmma / (wmma + 2 + 5 + 4 + 3)


@pytest.mark.full("compiles another main loop")
def test_the_report_on_tritons_loop_for_rdna(gfx1201):
    """A wave has 16 queries, and Triton waits for each load at once."""
    report = measure(64, 128, "bfloat16", "triton")
    assert (report.tile_keys, report.count("WMMA")) == (64, 2 * 64 * 64 // 16**2)
    assert not report.targets()["loads are a tile ahead"]
    assert "WMMA's share" in str(report)
