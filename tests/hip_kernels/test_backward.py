"""The backward pass's kernels fit each family, and run on the AMD targets beside gfx942."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from sparge._attention.backward import sm90, warp
from sparge._attention.backward.plan import helper_program
from sparge._attention.backward.side import Side
from sparge._attention.kernels.features import Features
from sparge._runtime.arch import ARCHS, RTX_SHARED_KIB, arch_of
from sparge._runtime.jit import hiprtc, nvrtc
from tests.compilers import SMALL_SPILL, assert_clean, require_hiprtc_for
from tests.hip_kernels.programs import DIMS, DTYPES, RELATIVE
from tests.inputs import BACKEND, make_qkv
from tests.isa.code_object import read_notes
from tests.isa.targets import RDNA
from tests.tiers import full
from tests.token_masks import block_causal
from tests.truth import checked_gradients
from tests.variant_inputs import alibi, make_blocks, masked_qkv

MASKED = Features(masked=True)
FEATURES = {
    "plain": Features(),
    "masked": MASKED,
    "block means": replace(MASKED, block_means=True),
    "token mask": replace(MASKED, token_mask=True),
    "additive": replace(MASKED, token_mask=True, bias_dtype="bfloat16"),
    "variants": Features(options=("softcap",), score_mod=RELATIVE),
}
# The mask, the kind of blocks, the shape and the options
CASES = {
    "MeanSim": ("holes", "MeanSim", {"dim": 128}, {"layout": "BSHD"}),
    "narrow heads": ("all at once", "64x128", {"dim": 72, "v_dim": 40}, {"scale": -0.1}),
    "wide heads": ("causal window", "dense", {"dim": 256}, {}),
    "block means": ("left padding", "Selection", {"dim": 192, "v_dim": 128}, {"softcap": 5.0}),
    "variants": ("window", "64x64", {}, {"score_mod": alibi}),
    "token mask": ("lengths", "128x128", {}, {"mask_mod": lambda q: block_causal(50)}),
}


def sides(dim, name="plain"):
    return [Side.of(dim, dim, owns_keys, FEATURES[name]) for owns_keys in (False, True)]


def block_rows(side, name):
    return 64 if side.owns_keys and name in ("block means", "token mask", "additive") else 128


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("dim", [128, *full([64, 192, 256])])
def test_hopper_neither_spills_nor_serializes(dim, name):
    for side in sides(dim, name):
        for config in sm90.choose_configs(side, block_rows(side, name)):
            log = nvrtc.build(config.program(DTYPES[dim]), "sm_90a")[1]
            assert_clean(log, SMALL_SPILL * (name != "plain"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FEATURES][:4])
@pytest.mark.parametrize("dim", [128, *full([64])])
@pytest.mark.parametrize("target", ["sm_89", *full(["sm_80", "sm_120"])])
def test_mma_sync_fits_an_rtx_card(target, dim, name):
    for side in sides(dim, name):
        for config in warp.choose_configs(side, block_rows(side, name), arch_of(target)):
            assert config.lds_bytes <= 1024 * RTX_SHARED_KIB
            assert_clean(nvrtc.build(config.program(DTYPES[dim]), target)[1], SMALL_SPILL)


@pytest.mark.parametrize("dim", [128, *full([64])])
@pytest.mark.parametrize("target", ["gfx942", *full(["gfx950", "gfx90a", *RDNA])])
def test_amd_spills_nothing_up_to_a_head_size_of_128(amd_tools, target, dim):
    require_hiprtc_for(target)
    for side in sides(dim):
        for config in warp.choose_configs(side, 128, arch_of(target)):
            (notes,) = read_notes(hiprtc.binary(config.program("bfloat16"), target)).values()
            assert notes[".private_segment_fixed_size"] == 0
            assert notes[".group_segment_fixed_size"] == config.lds_bytes


@pytest.mark.full("is slow")
@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_each_compiler_builds_them(compiler, target):
    configs = [x for side in sides(128) for x in warp.choose_configs(side, 128, arch_of(target))]
    for program in helper_program("bfloat16"), *(x.program("bfloat16") for x in configs):
        for name, notes in read_notes(compiler(program, target)).items():
            assert notes[".private_segment_fixed_size"] <= SMALL_SPILL, name


@pytest.mark.parametrize("arch", ARCHS, ids=lambda arch: arch.name)
def test_every_shape_has_tiles_that_fit_shared_memory(arch):
    arch = arch._replace(
        target=arch.target.replace(".", "0"), mma=arch.mma.replace("tcgen05", "mma_sync")
    )
    for dim, v_dim, owns_keys, rows in product(DIMS, DIMS, (False, True), (64, 128)):
        side = Side.of(dim, v_dim, owns_keys, FEATURES["additive"])
        if arch.mma == "wgmma":
            configs = sm90.choose_configs(side, rows)
            assert all(x.shared_bytes <= 1024 * arch.shared_kib for x in configs)
        else:
            configs = warp.choose_configs(side, rows, arch)
            assert all(x.lds_bytes <= 1024 * arch.shared_kib for x in configs)
        assert sum(x.side.summed_columns for x in configs) == dim + v_dim * owns_keys
        assert len({x.rows for x in configs}) == 1 and configs[0].rows <= rows


def backend_of(device):
    return "cuda-mma" if BACKEND[device] == "cuda" else "hip"


@pytest.mark.parametrize(
    "device", ["gpu", "gfx950", "gfx1100", "gfx1201", *full(["gfx90a"])], indirect=True
)
@pytest.mark.every_entry
def test_the_warp_loop(device):
    q, k, v = make_qkv(device, 70, 100, heads=2, kv_heads=1)
    checked_gradients(q, k, v, is_causal=True, backend=backend_of(device))


@pytest.mark.full("the interpreter is slow")
@pytest.mark.parametrize("device", ["gpu", "gfx950", "gfx90a", *RDNA], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_the_warp_loop_with_masks_blocks_and_options(device, case, request):
    mask, kind, shape, options = CASES[case]
    is_half = case == "narrow heads" and "gfx90a" not in request.node.name
    (q, k, v), masks = masked_qkv(
        device, mask, **shape, dtype=torch.half if is_half else torch.bfloat16
    )
    options = {name: x(q) if callable(x) else x for name, x in options.items()}
    checked_gradients(
        q, k, v, make_blocks(kind, q, k), backend=backend_of(device), **masks, **options
    )
