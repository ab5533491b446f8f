"""The calls that vLLM and SGLang make."""

import math

import pytest
import torch

import sparge
from sparge import mla
from tests.inputs import sized
from tests.sparge.mla.cases import Decoding
from tests.truth.mla import assert_mla


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("split_keys", [False, True])
def test_out_is_written_where_it_lies(device, split_keys):
    case = Decoding(device, [150, 9], sq=2, heads=3, topk=150)
    wide = case.q.new_full((2, 5, 2, 520), 7)
    out, version = wide[:, 1:4, :, 8:].transpose(1, 2), wide._version
    results = case.run(out=out, split_keys=split_keys)
    assert results[0] is out and wide._version > version
    assert_same(results, case.run(split_keys=split_keys))
    out.fill_(7)
    assert (wide == 7).all()


def test_out_in_prefill(device):
    case = Decoding(device, [40, 9], heads=3)
    expected, out = mla.flash_mla_sparse_fwd(*case.prefill_arguments()), case.q.new_empty(2, 8, 512)
    results = mla.flash_mla_sparse_fwd(*case.prefill_arguments(), out[:, :3])
    assert_same((out[:, :3], *results[1:]), expected)


def test_an_unaligned_out_is_filled_with_a_warning_and_q_is_refused(any_gpu):
    case = Decoding(any_gpu, [20], form="v4_bfloat16", heads=2)
    out = case.q.new_empty(1, 1, 2, 513)[..., 1:]
    with pytest.warns(sparge.SlowPathWarning, match="copied to out"):
        case.run(out=out)
    assert_same(out, case.run()[0])
    with pytest.raises(ValueError, match="out is q"):
        case.run(out=case.q)


@pytest.mark.parametrize("mode", ["slots", "positions"])
def test_int64_lists(device, mode):
    """An index past 2**32 is out of range, even if its lower 32 bits are not."""
    case = Decoding(device, [20], mode, topk=30, topk_length=[25])
    expected, indices = case.run(), case.options["indices"].long()
    case.table, case.lengths = case.table.long(), case.lengths.long()
    indices = torch.where(indices < 0, 2**32 + indices.clamp(0, 63).max(), indices)
    assert_same(case.run(indices=indices, topk_length=case.options["topk_length"].long()), expected)


@pytest.mark.parametrize("split_keys", [False, True])
def test_an_fp8_q_and_a_plain_fp8_cache_with_their_factors(device, split_keys):
    case = Decoding(device, [200, 3], "dense", "e4m3", sq=2, heads=4, causal=True, sinks=True)
    case.q, case.cache = case.q.to(torch.float8_e4m3fn), case.cache.view(torch.float8_e4m3fn)
    descale_q, descale_k = torch.tensor([1.3, 0.25], device=case.q.device).split(1)
    factors = {"descale_q": descale_q, "descale_k": descale_k[0]}
    out, lse = case.run(is_fp8_kvcache=False, split_keys=split_keys, **factors)
    given = case.q.bfloat16(), case.cache.bfloat16() / 4, case.slots, 1.3 * 576**-0.5
    assert_mla(out, lse, *given, case.options["attn_sink"])


def test_statistics_in_base_2():
    given = Decoding("cpu", [30, 0]).prefill_arguments()
    out, *natural = mla.flash_mla_sparse_fwd(*given, use_legacy=False, return_log2_lse=None)
    results = mla.flash_mla_sparse_fwd(*given, use_legacy=True, return_log2_lse=True)
    torch.testing.assert_close(results, (out, *(x * math.log2(math.e) for x in natural)))


@pytest.mark.parametrize(("form", "name"), [("fp8", "V32"), ("v4_fp8", "V4")])
def test_the_format_may_be_named(form, name):
    case = Decoding("cpu", [30], form=form)
    assert_same(case.run(kv_format=name, use_legacy=True), case.run())


def test_the_schedule_describes_its_call_and_can_be_reset(device):
    meta, case = mla.FlashMLASchedMeta(), Decoding(device, [90, 5], sq=2, heads=3, page_size=16)
    case.with_extra(Decoding(device, [4, 4], sq=2, topk=5, page_size=2)).run(meta)
    assert meta.config == mla.FlashMLASchedMeta.Config(2, 2, 3, 16, 1, False, False, 96, 2, 5)
    meta.have_initialized, other = False, Decoding(device, [70], "dense", heads=1)
    other.check(other.run(meta))
    assert meta.have_initialized and len(meta.num_splits) == 2
    assert (meta.config.b, meta.config.topk, meta.config.extra_topk) == (1, None, None)


def test_tensors_stand_in_for_the_schedule_and_are_never_read(device):
    case = Decoding(device, [300], "dense", heads=1)
    expected, tensors = (
        case.run(),
        mla.get_mla_decoding_metadata(case.lengths, 1, 1, None, False, None),
    )
    assert [(x.shape, x.dtype) for x in tensors] == [((2, 8), torch.int32), ((2,), torch.int32)]
    partitions, num_splits = (x.fill_(2**30) for x in tensors)
    assert_same(case.run(mla.FlashMLASchedMeta(True, None, partitions, num_splits)), expected)
    given = case.q, case.cache, case.table, case.lengths, 512, partitions, num_splits
    assert_same(mla.flash_mla_with_kvcache(*given), expected)


def test_each_way_to_ask_for_batch_invariance_splits_nothing(gfx942, hip_runtime):
    case, meta = Decoding(gfx942, [200], "dense", heads=1), mla.get_mla_metadata()[0]
    expected = case.run(enable_batch_invariant=True)
    meta.tile_scheduler_metadata = torch.zeros(1, 8, dtype=torch.int32)
    assert_same(case.run(meta), expected)
    assert [x.kernel for x in hip_runtime.launches] == ["attend_to_latents"] * 2


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_thousands_of_queries_in_one_sequence(device):
    sq = sized(device, 8192, 257)
    case = Decoding(device, [500], form="fp8", sq=sq, heads=64, topk=8)
    out, lse = case.run()
    some = slice(None, None, sq // 16)
    given = case.q[:, some], case.cache, [case.slots[0][some]], 576**-0.5
    assert_mla(out[:, some], lse[..., some], *given)
