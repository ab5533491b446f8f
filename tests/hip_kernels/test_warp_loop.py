"""Each feature of the warp-level main loop on the AMD targets beside gfx942, and in mma.sync.

SPARGE_EMULATE_ARCH and SPARGE_BACKEND=cuda-mma run all other tests of attention on these loops.
"""

import pytest
import torch

import sparge
from sparge._attention import plan as plans
from sparge._attention.kernels.warp import WarpLoop
from tests.inputs import BACKEND, INTERPRETED, make_qkv, sized
from tests.isa.targets import RDNA
from tests.stress.spy import gpu_of, record_launches
from tests.truth import checked_attention
from tests.variant_inputs import alibi, as_fp8, make_blocks, masked_qkv

# The mask, the kind of blocks, the shape and the options
CASES = {
    "MeanSim": ("holes", "MeanSim", {"dim": 128}, {"layout": "BSHD"}),
    "narrow heads": ("all at once", "64x128", {"dim": 72, "v_dim": 40}, {"scale": -0.1}),
    "wide heads": ("causal window", "dense", {"dim": 256, "dtype": torch.float16}, {}),
    "block means": ("left padding", "Selection", {"dim": 192, "v_dim": 128}, {"softcap": 5.0}),
    "variants": ("window", "64x64", {}, {"score_mod": alibi, "pvthreshd": 30}),
    "int8": ("a static cache", "128x128", {"dim": 128}, {"precision": "int8"}),
    "keys": ("lengths", "keys", {"dim": 128, "dtype": torch.float16}, {}),
    "keys in int8": ("left padding", "keys", {}, {"precision": "int8"}),
}
DEVICES = ["gpu", "gfx950", "gfx90a", *RDNA]
WITH_FP8 = ["gpu", "gfx950", "gfx1201"]


@pytest.fixture
def launched(monkeypatch):
    """The plan of each launch so far. All must be of this loop."""
    seen = record_launches(monkeypatch)
    yield seen
    assert all(isinstance(plan.main_loop, WarpLoop) for plan in seen)


@pytest.fixture
def attend(device, launched):
    def checked(*arguments, **options):
        backend = "cuda-mma" if BACKEND[device] == "cuda" else "hip"
        checked_attention(*arguments, backend=backend, **options)
        assert launched

    return checked


@pytest.mark.every_entry
@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_masks_blocks_and_options(device, attend, case):
    mask, kind, shape, options = CASES[case]
    (q, k, v), masks = masked_qkv(device, mask, **shape)
    options = {name: x(q) if callable(x) else x for name, x in options.items()}
    attend(q, k, v, make_blocks(kind, q, k), **masks, **options)


@pytest.mark.every_entry
@pytest.mark.parametrize("device", WITH_FP8, indirect=True)
@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8(device, attend, dtype):
    qkv, masks = masked_qkv(device, "holes", dim=128)
    (q, k, v), options = as_fp8(qkv, dtype) if dtype else (qkv, {"precision": "int8_fp8"})
    attend(q, k, v, make_blocks("128x64", q, k), **masks, **options)


@pytest.mark.parametrize("device", DEVICES, indirect=True)
def test_split_keys(device, attend, launched, monkeypatch):
    if device == INTERPRETED:
        monkeypatch.setattr(gpu_of(device), "compute_units", 16)
    monkeypatch.setattr(plans, "MIN_KEYS_IN_SPLIT", 128)
    plans.plan_attention.cache_clear()
    attend(*make_qkv(device, 5, sized(device, 2901, 601), heads=2, kv_heads=1, dim=128))
    plans.plan_attention.cache_clear()
    assert launched[0].splits > 1


def test_rdna_3_names_the_precision_that_it_has(gfx1100):
    with pytest.raises(sparge.UnsupportedError, match=r'gfx1100.*no fp8.*precision="int8"'):
        sparge.attention(*make_qkv(gfx1100, 70), precision="int8_fp8")


def test_amd_refuses_the_loop_of_nvidia(gfx942):
    with pytest.raises(ValueError, match=r'"cuda-mma".*hip GPU'):
        sparge.attention(*make_qkv(gfx942, 70), backend="cuda-mma")
