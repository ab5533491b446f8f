"""Pages and FP8 caches on the other AMD targets, and the registers of their main loops."""

import re
from dataclasses import replace

import pytest
import torch

from sparge._attention.kernels import sm90
from sparge._attention.kernels.features import Features
from sparge._attention.kernels.warp_tiles import LONE_WAVE_QUERIES, choose_config
from sparge._runtime.arch import arch_of
from sparge._runtime.jit import nvrtc
from tests.compilers import SMALL_SPILL, assert_clean, clang
from tests.isa.code_object import read_notes
from tests.paged import as_fp8_cache, checked_paged, mixed_batch
from tests.tiers import full
from tests.variant_inputs import make_blocks

pytestmark = pytest.mark.slow
PAGED = Features(masked=True, paged=True)
KINDS = {
    "FP8": replace(PAGED, scale_is_usual=False, cache_element="float8_e4m3fn", options=("sinks",)),
    "plain": PAGED,
    "key lists": replace(PAGED, key_lists=True),
    "block means": replace(PAGED, block_means=True),
}


@pytest.fixture(params=["gfx950", "gfx1100", *full(["gfx1201", "gfx90a"])])
def other_amd(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("kind", ["FP8", "dense", *full(["keys", "Budget"])])
def test_a_mixed_batch(other_amd, kind):
    qkv, lengths, offsets = mixed_batch(
        other_amd, [70, 1], [200, 130], dim=128, dtype=torch.bfloat16
    )
    qkv, options = as_fp8_cache(qkv) if kind == "FP8" else (qkv, {})
    blocks = None if options else make_blocks(kind, *qkv[:2])
    options |= {"sinks": [1, 3]} if options else {}
    checked_paged(qkv, blocks, lengths, 5, "apart", is_causal=True, q_offset=offsets, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_no_spill_on_amd(amd_tools, target, kind):
    program = choose_config(128, 128, 128, KINDS[kind], arch_of(target)).program("bfloat16")
    assert read_notes(clang(program, target))["attention"][".private_segment_fixed_size"] == 0


@pytest.mark.parametrize(("kind", "blkq"), [*((x, 128) for x in KINDS if x != "FP8"), ("FP8", 64)])
def test_no_spill_on_hopper(kind, blkq):
    log = nvrtc.build(
        sm90.choose_config(128, 128, blkq, KINDS[kind]).program("bfloat16"), "sm_90a"
    )[1]
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"]
    assert "serialized" not in log


@pytest.mark.parametrize("dim", [128, *full([64, 256])])
@pytest.mark.parametrize("target", ["sm_90a", "sm_89", *full(["sm_80", "sm_120"])])
@pytest.mark.parametrize("blkq", LONE_WAVE_QUERIES)
def test_the_registers_of_a_lone_wave(blkq, target, dim):
    arch = arch_of(target).for_loop("cuda-mma")
    config = choose_config(dim, dim, blkq, KINDS["FP8"], arch)
    assert config.waves == 1
    assert_clean(nvrtc.build(config.program("bfloat16"), target)[1], SMALL_SPILL)
