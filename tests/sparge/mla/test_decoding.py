"""`flash_mla_with_kvcache` and `flash_mla_sparse_fwd` against float64."""

import math
import random

import numpy as np
import pytest
import torch

import sparge
from sparge import mla
from sparge._core.arrays import from_numpy, to_numpy
from tests.inputs import sized
from tests.sparge.mla.cases import FORMATS, MODES, Decoding


@pytest.mark.every_entry
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_and_format(device, mode, form):
    lengths, topk = sized(device, ([1, 700, 0, 64, 2500], 1000), ([200, 0, 33], 160))
    Decoding(device, lengths, mode, form, topk=topk, heads=sized(device, 128, 40), seed=1).check()


@pytest.mark.every_entry
@pytest.mark.parametrize("heads", [1, 16, 24, 32, 64, 65, 96, 128])
def test_head_counts(device, heads):
    Decoding(device, sized(device, [300, 90], [40]), heads=heads, sinks=True).check()


@pytest.mark.every_entry
@pytest.mark.parametrize(("sq", "heads"), [(2, 16), (5, 24), (3, 64)])
@pytest.mark.parametrize("mode", ["positions", "dense"])
def test_a_causal_mask_ends_at_the_last_token(device, mode, sq, heads):
    """The mask crosses a tile's edge, and leaves a short sequence's first queries with no key."""
    Decoding(device, [65, 2], mode, sq=sq, heads=heads, topk=65, causal=True).check()


@pytest.mark.every_entry
@pytest.mark.parametrize("seed", range(60))
def test_random_decoding(device, seed):
    rng = random.Random(seed)
    most, batches = sized(device, (1500, [1, 2, 7, 40]), (150, [1, 2, 3]))
    mode, batch = rng.choice(MODES), rng.choice(batches)
    most = most // 8 if batch > 7 else most
    topk = rng.choice([1, 64, 128, rng.randint(1, most)])
    shortened = mode != "dense" and rng.random() < 0.4
    case = Decoding(
        device,
        [rng.choice([rng.randint(0, 70), rng.randint(1, most), 128]) for _ in range(batch)],
        mode,
        form := rng.choice(FORMATS),
        sq=rng.choice(sized(device, [1, 1, 2, 3], [1, 1, 2])),
        heads=rng.choice(sized(device, [16, 32, 64, 80, 128], [16, 32, 48])),
        topk=topk,
        page_size=rng.choice([1, 16, 48, 64, 256]),
        causal=mode != "slots" and rng.random() < 0.5,
        topk_length=[rng.randint(-2, topk + 2) for _ in range(batch)] if shortened else None,
        sinks=rng.random() < 0.3,
        scale=rng.choice([None, 0.0722, 0.3]),
        seed=seed,
    )
    if mode != "dense" and rng.random() < 0.4:
        shape = {"sq": case.q.shape[1], "page_size": rng.choice([2, 61]), "seed": seed + 1}
        lengths = [rng.randint(0, 100) for _ in range(batch)]
        case.with_extra(Decoding(device, lengths, form=form, topk=rng.randint(1, 100), **shape))
    case.check(case.run(split_keys=rng.random() < 0.8))


@pytest.mark.parametrize("form", FORMATS)
def test_prefill(device, form):
    queries, topk = (150, 200) if device == "cuda" else (3, 70)
    lengths = [0, *range(topk + 20, topk + 19 + queries)]
    shortened = [topk - i % 5 * 30 for i in range(queries)]
    Decoding(device, lengths, form=form, topk=topk, heads=sized(device, 128, 16)).check_prefill()
    Decoding(
        device, lengths, form=form, topk=topk, topk_length=shortened, sinks=True, seed=2
    ).check_prefill()


@pytest.mark.parametrize("split_keys", [False, True])
def test_infinite_sinks_and_no_keys(device, split_keys):
    case = Decoding(device, [0, 260], topk=260, sinks=True)
    case.options["attn_sink"][:2] = torch.tensor([math.inf, -math.inf])
    out, lse = case.check(case.run(split_keys=split_keys))
    assert not out[0].any() and (lse[0] == math.inf).all()
    assert not out[1, :, 0].any() and out[1, :, 1].any()


def test_a_split_sequence_with_no_key_at_all(device):
    Decoding(device, [0], topk=300, sinks=True).check()


@pytest.mark.quick
def test_a_maximum_that_keeps_growing(device):
    """Each tile then rescales the output, and a sequence's first split counts for little."""
    case = Decoding(device, [300], "dense", page_size=300)
    ramp = torch.linspace(0, 3, 300, device=case.q.device)[:, None, None]
    case.cache[int(case.table[0, 0])] += ramp * case.q[0, 0, 0].sign()
    case.check(case.run(split_keys=False))
    case.check()


def test_a_repeated_index_counts_each_time(device):
    case = Decoding(device, [8], topk=8)
    case.options["indices"][0, 0, :3] = case.slots[0][0][3]
    case.slots[0][0][:3] = [case.slots[0][0][3]] * 3
    case.check()


@pytest.mark.parametrize("mode", ["positions", "dense"])
def test_a_page_or_a_length_out_of_range_is_never_read(device, mode):
    case = Decoding(device, [64, 64], mode, page_size=16, topk=64)
    for b, (column, page) in enumerate([(1, -1), (2, len(case.cache))]):
        lost = int(case.table[b, column])
        case.slots[b][0] = [slot for slot in case.slots[b][0] if slot // 16 != lost]
        case.table[b, column], case.cache[lost] = page, math.nan
    case.lengths[0] = 2**31 - 1
    case.check()
    case.lengths[1], case.slots[1][0] = -(2**31), []
    case.check()


@pytest.mark.parametrize("form", ["bfloat16", "fp8"])
def test_views_are_read_in_place(device, form):
    case = Decoding(device, [100, 70], form=form, sq=2, page_size=16)
    expected = case.run()
    pages, _, _, width = case.cache.shape
    wide = case.cache.new_empty(pages, 2, 17, 1, width + 16)
    wide.view(torch.uint8).fill_(0xFF)
    case.cache = wide[:, 1, :16, :, 16:].copy_(case.cache)
    case.q = case.q.new_full((16, 2, 2, 640), math.nan)[..., 64:].permute(2, 1, 0, 3).copy_(case.q)
    case.options["indices"] = case.options["indices"].mT.contiguous().mT
    assert all(map(torch.equal, case.run(), expected))


def test_an_unaligned_view_is_copied_with_a_warning(any_gpu):
    case = Decoding(any_gpu, [50])
    expected = case.run()
    case.cache = torch.nn.functional.pad(case.cache, (1, 0))[..., 1:]
    with pytest.warns(sparge.SlowPathWarning, match="k_cache is copied"):
        assert all(map(torch.equal, case.run(), expected))


def test_pages_more_than_32_bits_apart(device):
    case = Decoding(device, [20], page_size=16)
    expected = case.run()
    strides = 2**30 + 2**20, 576, 576, 1
    spread = torch.empty_strided(case.cache.shape, strides, dtype=case.q.dtype, device=device)
    case.cache = spread.copy_(case.cache)
    assert all(map(torch.equal, case.run(), expected))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_fp8_cache_may_have_any_byte_dtype(device, dtype):
    case = Decoding(device, [50], form="fp8")
    expected = case.run()
    case.cache = case.cache.view(dtype)
    assert all(map(torch.equal, case.run(), expected))


def test_every_fp8_value_widens_as_ocp(device):
    """With one key the output is its value. FNUZ would halve it, and take minus zero for NaN."""
    case = Decoding(device, [1, 1], form="fp8", topk=1)
    codes = torch.arange(512).to(torch.uint8)
    finite = torch.where(codes & 0x7F == 0x7F, 0, codes)
    for b, row in enumerate([finite, codes]):
        case.cache.view(-1, 656)[case.slots[b][0][0], :512] = row.to(device)
    out, _ = case.run()
    scales = case.cache.view(-1, 656)[case.slots[0][0][0], 512:528].view(torch.float32).cpu()
    values = finite.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(128)
    assert torch.equal(out[0, 0].cpu(), values.bfloat16().expand(16, 512))
    assert out[1].isnan().all()


def test_every_e8m0_scale_widens(device):
    exponents = torch.tensor([[0, 1, 100, 127, 128, 200, 240, 255], [127] * 6 + [255, 0]])
    case = Decoding(device, [1, 1], form="v4_fp8", topk=1, page_size=2)
    case.q.zero_()
    for row, ((slot,),) in zip(exponents, case.slots, strict=True):
        page = case.cache[slot // 2].view(-1)
        page[:448], page[2 * 576 :][:8] = 0x78, row  # 256 in e4m3
    out, _ = case.run()
    expected = torch.exp2(exponents[0, :7] + 8.0 - 127).repeat_interleave(64)
    assert torch.equal(out[0, 0, 0, :448].cpu(), expected.bfloat16())
    assert out[1].isnan().all()


@pytest.mark.every_case(form="v4_fp8", mode="slots")
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("mode", ["slots", "positions"])
def test_an_extra_cache(device, mode, form):
    """Either list may be empty, or end within a tile. The page sizes differ."""
    topk = sized(device, 1000, 130)
    main = {"topk": 70, "topk_length": [70, 0, 33, 0], "causal": mode == "positions"}
    case = Decoding(device, [90] * 4, mode, form, sinks=True, seed=1, **main)
    extra = {"topk": topk, "topk_length": [topk, 65, 0, -1], "page_size": 2, "seed": 2}
    case.with_extra(Decoding(device, [topk] * 4, "slots", form, **extra)).check()
    if mode == "slots":
        case.check_prefill()


@pytest.mark.parametrize("page_size", [1, 3])
def test_pages_of_584_bytes_that_are_not_aligned_are_copied(any_gpu, page_size):
    case = Decoding(any_gpu, [20], form="v4_fp8", page_size=page_size, topk=20)
    expected = case.check()
    case.cache = case.cache.contiguous()
    with pytest.warns(sparge.SlowPathWarning, match="k_cache is copied"):
        assert all(map(torch.equal, case.run(), expected))


def test_an_empty_batch_or_cache(device):
    case = Decoding(device, [5])
    q, kv, indices, *_ = case.prefill_arguments()
    assert [x.shape for x in mla.flash_mla_sparse_fwd(q[:0], kv, indices[:0], 1)] == [
        (0, 16, 512),
        (0, 16),
        (0, 16),
    ]
    out, max_logits, lse = mla.flash_mla_sparse_fwd(q, kv[:0], indices, 1)
    assert not out.any() and (max_logits == -math.inf).all() and (lse == math.inf).all()
    case.q = case.q[:0]
    assert [x.shape for x in case.run(indices=indices[:0])] == [(0, 1, 16, 512), (0, 16, 1)]


@pytest.mark.parametrize("form", ["fp8", "v4_fp8"])
def test_numpy_arrays_on_the_host_and_staged(hip_runtime, form):
    case = Decoding("cpu", [200], "positions", form, topk=200, page_size=7, sinks=True)
    arrays = [to_numpy(x) for x in (case.q, case.cache, case.table, case.lengths)]
    options = {k: to_numpy(x) if torch.is_tensor(x) else x for k, x in case.options.items()}
    for backend in ("host", "hip"):
        results = mla.flash_mla_with_kvcache(
            *arrays, 512, *mla.get_mla_metadata(), **options, backend=backend
        )
        assert all(isinstance(x, np.ndarray) for x in results)
        case.check([from_numpy(x, case.q.device) for x in results])
    assert hip_runtime.launches[-1].kernel == "combine_few_splits"


@pytest.mark.parametrize("form", ["fp8", "v4_fp8"])
def test_the_size_of_deepseek(gpu, form):
    case = Decoding(gpu, [2100 + 13 * b for b in range(40)], form=form, sq=2, heads=128, topk=2048)
    first = case.check()
    for _ in range(30):
        assert all(map(torch.equal, case.run(), first))
