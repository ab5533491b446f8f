"""`granularity="key"` on every back end."""

import math
import pickle
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import sparge
from sparge._select.keys import plan, slabs
from tests.inputs import among_nans, clustered_qkv, make_qkv, sized
from tests.truth import assert_attention, assert_key_lists, checked_attention, relative_l1
from tests.variant_inputs import as_fp8, random_masks, with_nan

budget = partial(sparge.Budget, granularity="key", dense_last_queries=0)
within = partial(sparge.Within, granularity="key", dense_last_queries=0)
SIZES = [(128, 128, torch.bfloat16), (40, 64, torch.float16), (200, 136, torch.float16)]


def run(qkv, blocks, **options):
    return sparge.attention(*qkv, blocks, return_stats=True, **options)


@pytest.fixture
def limit(monkeypatch):
    """Sets the sizes of slabs and segments."""

    def set_limits(slab_bytes, segment_pairs=slabs.SEGMENT_PAIRS):
        plan.plan_keys.cache_clear()
        monkeypatch.setattr(slabs, "SLAB_BYTES", slab_bytes)
        monkeypatch.setattr(slabs, "SEGMENT_PAIRS", segment_pairs)

    yield set_limits
    plan.plan_keys.cache_clear()


@pytest.mark.every_entry
@pytest.mark.parametrize("seed", range(90))
def test_random_shapes_and_masks(device, seed):
    rng = random.Random(seed)
    dim, v_dim, dtype = SIZES[seed % len(SIZES)]
    sq, sk = (rng.randint(most // 8, most) for most in sized(device, (900, 2500), (260, 700)))
    batch, kv_heads, group = (rng.randint(1, x) for x in sized(device, (3, 2, 3), (2, 1, 1)))
    shape = {"batch": batch, "heads": kv_heads * group, "kv_heads": kv_heads, "dtype": dtype}
    options = random_masks(rng, device, batch, sq, sk)
    qkv = with_nan(make_qkv(device, sq, sk, dim=dim, v_dim=v_dim, seed=seed, **shape), options)
    options["scale"] = rng.choice([None, None, 0.03, -0.1, 0])
    ranges = [(5, 40), (-9, None)] * (seed % 4 == 3)
    last = rng.choice([0, 0, 64])
    blocks = budget(rng.choice([0.01, 0.3, 0.6]), dense_ranges=ranges, dense_last_queries=last)
    _, stats = checked_attention(*qkv, blocks, layout=rng.choice(["BHSD", "BSHD"]), **options)
    assert isinstance(stats.blocks, sparge.KeySelection)


@pytest.mark.every_case
@pytest.mark.parametrize("exponent", [-17, -15.9, 5.9, 7, 20])
def test_weights_at_extreme_scales(gpu, exponent):
    """The tensor cores take the scale in float16, where it fits."""
    q, k, v = make_qkv(gpu, 300, 1500, dim=128, dtype=torch.bfloat16)
    checked_attention(q * 2**-exponent / 11, k, v, budget(0.2), scale=2**exponent)


def test_a_lists_padding_counts_for_nothing_among_very_low_logits(device):
    q, k, v = make_qkv(device, 70, 300, heads=1, dim=64, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = 1024, -1024  # Far below the padding's log weight
    out, stats = run((q, k, torch.ones_like(v)), budget(0.3))
    assert stats.density < 1
    torch.testing.assert_close(out, torch.ones_like(out), atol=0.02, rtol=0)


@pytest.mark.parametrize("q_offset", [230, 1000])
def test_a_diagonal_past_the_last_key(device, q_offset):
    qkv = make_qkv(device, 140, 330, heads=1)
    checked_attention(*qkv, budget(0.01), is_causal=True, q_offset=q_offset)


@pytest.mark.parametrize("sq", [1, 129])
@pytest.mark.parametrize("sk", [1, 65, 1025])
def test_short_sequences_among_nans(device, sq, sk):
    qkv = map(among_nans, make_qkv(device, sq, sk, heads=1, dim=40))
    checked_attention(*qkv, budget(0.3))


@pytest.mark.parametrize("selector", [budget(0.4), within(0.05)], ids=["Budget", "Within"])
@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "q_offset": 200}, {"window_size": (300, 90), "softcap": 9.0}],
    ids=["all", "causal", "window"],
)
def test_a_gpu_chooses_as_the_host_does(any_gpu, selector, options):
    sq, sk, heads = sized(any_gpu, (5000, 5301, 4), (520, 700, 1))
    qkv = make_qkv(any_gpu, sq, sk, heads=heads, kv_heads=1, dim=128)
    hosts = run(qkv, selector, backend="host", **options)[1]
    same_order = type(selector)(**vars(selector) | {"order": hosts.order})
    ours = checked_attention(*qkv, same_order, **options)[1]
    assert hosts.density < 0.9
    assert ours.density == pytest.approx(hosts.density, rel=0.02)
    assert (ours.blocks.block_map == hosts.blocks.block_map).float().mean() > 0.97


@pytest.mark.parametrize("tokens", ["themes", "all equal", "zeros"])
@pytest.mark.parametrize("density", [0.1, 0.7])
def test_each_head_spends_nearly_all_of_its_budget(device, tokens, density):
    qkv = make_qkv(device, sized(device, 2000, 260), 2000, heads=1)
    if tokens != "themes":
        qkv = [x[:, :, :1].expand_as(x) * (tokens != "zeros") for x in qkv]
    out, stats = run(qkv, budget(density))
    assert sized(device, 0.95, 0.88) * density < stats.density <= density
    assert out.isfinite().all()


@pytest.mark.quick
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_full_budget_is_exact(device, is_causal):
    qkv = make_qkv(device, 300, 333, heads=1)
    out, stats = run(qkv, budget(1), is_causal=is_causal)
    assert stats.density == 1
    assert_attention(out, *qkv, is_causal=is_causal)


def test_dense_ranges_are_exact_and_every_query_sees_them(device):
    q, k, v = make_qkv(device, 500, 700, heads=1)
    k[:, :, 300], v[:, :, 300] = 6 * q[:, :, 77], 9
    out = sparge.attention(q, k, v, budget(0.01, dense_ranges=[(300, 301)]))
    assert_attention(out, q, k, v, queries=[300])
    assert out[:, :, 77].min() > 8.9


def test_the_residual_and_the_weights_leave_no_bias(device):
    """All queries are equal, so the probes know their attention. A plain sample would be off."""
    q, k, v = make_qkv(device, 128, 2000, heads=1)
    qkv = (q[:, :, :1] / 4).expand_as(q), k, v
    exact, exact_lse = sparge.attention(*qkv, backend="host", return_lse=True)
    out, lse, stats = run(qkv, budget(0.06), return_lse=True)
    assert (lse - exact_lse).abs().max() < 0.15
    stats.blocks._chances["draws"][..., 1] = 0
    without_residual = relative_l1(sparge.attention(*qkv, stats.blocks), exact)
    assert relative_l1(out, exact) < without_residual / 3


@pytest.mark.one_case
@pytest.mark.parametrize("later", [1e4, math.nan, math.inf])
def test_no_output_draws_on_a_later_value(device, later):
    q, k, v = make_qkv(device, 900, heads=1)
    before = sparge.attention(q, k, v, budget(0.6), is_causal=True)
    first = 600 if later == 1e4 else 640  # A P of 0 cannot hide a NaN within a computed block.
    v[:, :, first:] = later
    after = sparge.attention(q, k, v, budget(0.6), is_causal=True)
    assert torch.equal(after[:, :, :first], before[:, :, :first])


def test_later_tokens_reach_an_output_only_through_the_choice(device):
    qkv = make_qkv(device, 768, heads=1)
    before, stats = run(qkv, budget(0.6), is_causal=True)
    for x in qkv:
        x[:, :, 700:] *= -3
    after = sparge.attention(*qkv, stats.blocks, is_causal=True)
    assert torch.equal(after[:, :, :700], before[:, :, :700])


def test_nan_in_a_query_stays_in_its_row(device):
    qkv = make_qkv(device, 300, 700, kv_heads=1)
    clean, stats = run(qkv, budget(0.3))
    qkv[0][:, 0, 7] = math.nan
    out = sparge.attention(*qkv, budget(0.3, order=stats.order))
    assert torch.equal(out[:, 1], clean[:, 1])
    assert out[0, 0].isnan().any(1).nonzero().tolist() == [[7]]
    exact = sparge.attention(*qkv, backend="host")[:, 0, 8:]
    assert relative_l1(out[:, 0, 8:], exact) < 1.3 * relative_l1(clean[:, 0, 8:], exact)


def test_values_near_the_top_of_the_range(device):
    q, k, v = make_qkv(device, 130, 400, heads=1, dtype=torch.float16)
    assert sparge.attention(30 * q, 30 * k, 6.5e4 * v.sign(), budget(0.4)).isfinite().all()


def test_an_order_and_a_selection_are_used_again(device):
    qkv, next_step = (make_qkv(device, 300, 700, kv_heads=1, seed=seed) for seed in (0, 1))
    chooser = partial(budget, 0.4, dense_ranges=[(600, 610)])
    out, stats = run(qkv, chooser())
    assert torch.equal(sparge.attention(*qkv, chooser()), out)
    assert torch.equal(sparge.attention(*qkv, chooser(order=stats.order)), out)
    stored = pickle.loads(pickle.dumps(stats.blocks.to(None))).to(device)
    assert torch.equal(sparge.attention(*qkv, stored), out)

    again = checked_attention(*next_step, stored)[1]
    assert torch.equal(again.order.q, stats.order.q)
    assert torch.equal(again.blocks.block_map, stats.blocks.block_map)
    assert again.density == stats.density


def test_an_order_of_the_block_method_serves_too(device):
    qkv = make_qkv(device, 300, heads=1)
    order = run(qkv, sparge.Budget(0.4, granularity="block"), backend="host")[1].order
    stats = checked_attention(*qkv, budget(0.4, order=order))[1]
    assert torch.equal(stats.order.q, order.q)


def test_a_selection_follows_masks_that_have_moved(device):
    qkv = make_qkv(device, 300, 900, heads=1)
    _, stats = run(qkv, budget(0.4), is_causal=True, q_offset=600)
    masks = {"is_causal": True, "q_offset": 333, "kv_lens": 500}
    checked_attention(*with_nan(qkv, masks), stats.blocks, **masks)


def test_a_damaged_selection_stays_within_the_tensors(any_gpu):
    qkv = make_qkv(any_gpu, 300, 500, heads=1)
    blocks = run(qkv, budget(0.4))[1].blocks
    blocks._chances["draws"][0, 0, :, 0] = torch.tensor([math.nan, -1, 0])
    blocks._chances["scores"].fill_(255)
    assert sparge.attention(*qkv, blocks).shape == qkv[0].shape
    with pytest.raises(ValueError, match="same batch, heads and lengths"):
        sparge.attention(*make_qkv(any_gpu, 300, 600, heads=1), blocks)


@pytest.mark.one_case
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"precision": "int8"}], ids=str)
def test_no_bit_depends_on_slabs_or_rounds(any_gpu, limit, options):
    """Each head has two segments. A selection's density is not known, so its lists take rounds."""
    sq, sk = sized(any_gpu, (9100, 9100), (600, 640))
    qkv, pairs = make_qkv(any_gpu, sq, sk, heads=sized(any_gpu, 3, 2), kv_heads=1), sq * sk // 200
    limit(2**30, pairs)
    out, stats = checked_attention(*qkv, budget(0.8), **options)
    for slab_bytes in 1, 30 * pairs:
        limit(slab_bytes, pairs)
        assert torch.equal(sparge.attention(*qkv, budget(0.8), **options), out)
        again, reused = run(qkv, stats.blocks, **options)
        assert torch.equal(again, out)
        assert reused.density == stats.density


def long_problem(tokens, heads, is_causal):
    def map_shape(blkq, blkk):
        return 1, heads, tokens // blkq, tokens // blkk

    return SimpleNamespace(map_shape=map_shape, is_causal=is_causal)


@pytest.mark.parametrize("fitting", [6, 9, 13])
def test_causal_slabs_are_as_few_as_fit(fitting):
    """Each takes at least as long as a head's last Q block, which is dense."""
    found = slabs.cut_into_slabs(long_problem(2**17, 16, True), slabs.SLAB_BYTES // fitting)
    assert len(found) == math.ceil(sum(x.segments for x in found) / fitting)


@pytest.mark.parametrize("density", [0.003, 0.1, 0.25])
@pytest.mark.parametrize("tokens", [2**16, 2**17, 2**18])
def test_slabs_are_whole_multiples_of_what_the_splits_suit(tokens, density):
    """Otherwise a round of workgroups leaves much of the GPU idle."""
    problem = long_problem(tokens, 40, is_causal=False)
    size = int(slabs.segment_q_blocks(problem) * tokens * (1.2 + plan.ENTRY_BYTES * density))
    most = max(x.segments for x in slabs.cut_into_slabs(problem, size))
    assert most % slabs.usual_segments(problem) == 0


def test_keys_that_lie_more_than_2_gib_apart(any_gpu):
    """On AMD a list is padded wherever a buffer load's reach ends. Most pages are never touched."""
    q, k, v = make_qkv(any_gpu, 40, 330, heads=1)
    room = torch.empty(330, 2**22, dtype=k.dtype, device=any_gpu)
    wide = [room[None, None, :, 64 * i : 64 * i + 64].copy_(x) for i, x in enumerate((k, v))]
    out, stats = run((q, *wide), budget(0.5))
    assert_key_lists(out, q, k, v, stats.blocks)


def test_many_q_blocks_in_little_memory(gpu):
    qkv = clustered_qkv(gpu, 100_001, heads=5, dim=128)
    out, stats = run(qkv, budget(0.1))
    assert 0.099 < stats.density <= 0.1
    assert_key_lists(out, *qkv, stats.blocks, queries=range(0, 100_001, 1001))
    assert all(torch.equal(sparge.attention(*qkv, budget(0.1)), out) for _ in range(10))
    for blocks in budget(0.9), within(0.001):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = sparge.attention(*qkv, blocks)
        assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 512 * 2**20
        assert relative_l1(out, sparge.attention(*qkv)) < 0.005


@pytest.mark.parametrize(
    ("sk", "options", "takes_keys"),
    [
        (2048, {}, False),
        (1024, {"is_causal": True}, False),
        (1025, {"is_causal": True}, True),
        (2049, {}, True),
        (2049, {"softcap": 30.0, "is_causal": True}, True),
        (2049, {"precision": "int8"}, True),
        (2049, {"precision": "int8_fp8"}, False),
        (2049, {"pvthreshd": 20}, False),
    ],
)
def test_auto_goes_by_shapes_and_options(sk, options, takes_keys):
    qkv = make_qkv("cpu", 130, sk, heads=1)
    out, stats = run(qkv, sparge.Budget(0.3), **options)
    assert isinstance(stats.blocks, sparge.KeySelection) == takes_keys
    assert torch.equal(sparge.attention(*qkv, sparge.Budget(0.3), **options), out)
    qkv[0].requires_grad_()
    with_grad, stats = run(qkv, sparge.Budget(0.3), **options)
    assert isinstance(stats.blocks, sparge.KeySelection) == takes_keys
    assert torch.equal(with_grad, out)


def test_what_has_no_kernel_for_keys_says_so():
    qkv = make_qkv("cpu", 130, 300, heads=1)
    fp8, scales = as_fp8(qkv)
    with pytest.raises(sparge.UnsupportedError, match=r'FP8 inputs. Pass "auto" or "block"'):
        sparge.attention(*fp8, budget(0.3), **scales)
    with pytest.raises(sparge.UnsupportedError, match="precision"):
        sparge.attention(*qkv, budget(0.3), precision="int8_fp8")
    blocks = run(qkv, budget(0.3))[1].blocks
    with pytest.warns(UserWarning, match="each block that holds one is computed whole"):
        stats = checked_attention(*qkv, blocks, precision="int8_fp8")[1]
    assert torch.equal(stats.blocks.block_map, blocks.block_map)


@pytest.mark.parametrize(
    ("field", "error"),
    [
        ({"granularity": "keys"}, ValueError),
        ({"dense_last_queries": -1}, ValueError),
        ({"dense_last_queries": 0.5}, TypeError),
    ],
)
@pytest.mark.parametrize("kind", [sparge.Budget, sparge.Within])
def test_bad_settings_are_named(kind, field, error):
    with pytest.raises(error, match=next(iter(field))):
        kind(**field)
