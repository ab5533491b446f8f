"""What `Budget` and `Within` promise at either granularity: for the last queries, under padding,
and with outliers in V."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sparge
from tests.inputs import sized
from tests.truth import relative_l1

pytestmark = pytest.mark.parametrize("granularity", ["block", "key"])
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
LAST = 64


def run(qkv, blocks, **options):
    return sparge.attention(*qkv, blocks, return_stats=True, **options)


def dense(qkv, **options):
    return sdpa(*(x.float() for x in qkv), enable_gqa=True, **options)


def local_qkv(device, tokens, *, batch=1, sharpness=8, noise=0.5, dim=64, seed=0):
    """One head, whose queries and keys drift together: attention is mostly local."""
    generator = torch.Generator().manual_seed(seed)
    knots = torch.randn(batch, dim, tokens // 64 + 2, generator=generator)
    drift = torch.nn.functional.interpolate(knots, tokens, mode="linear").mT[:, None]
    q, k, v = torch.randn(3, batch, 1, tokens, dim, generator=generator)
    gain = (sharpness / dim**0.5) ** 0.5
    qkv = gain * (drift + noise * q), gain * (drift + noise * k), v + drift
    return [x.to(device, torch.bfloat16).contiguous() for x in qkv]


def with_needle(device, tokens):
    """The last query attends to one early key, which all others shun along with its neighbours."""
    q, k, v = local_qkv(device, tokens, sharpness=16, seed=tokens)
    q[..., :2], k[..., :2] = 0, 0
    q[..., :-1, 0], k[..., 64:192, 0] = 12, -12
    q[..., -1, 1], k[..., 100, 1] = 100, 4
    return q, k, v


def as_given(sequence, blocks):
    return sparge.attention(*sequence, blocks, is_causal=True)


def as_last_chunk(sequence, blocks):
    q, k, v = sequence
    return sparge.attention(q[:, :, 200:], k, v, blocks, is_causal=True, q_offset=200)


def padded(sequence, before, after):
    return [torch.nn.functional.pad(x, (0, 0, before, after)) for x in sequence]


def padded_on_the_right(sequence, blocks):
    tokens = sequence[0].shape[2]
    out = sparge.attention(*padded(sequence, 0, 300), blocks, is_causal=True, kv_lens=tokens)
    return out[:, :, :tokens]


def masked_on_both_sides(sequence, blocks):
    keep = padded([torch.ones_like(sequence[0][0, ..., :1])], 128, 300)[0][..., 0].bool()
    qkv = padded(sequence, 128, 300)
    return sparge.attention(*qkv, blocks, is_causal=True, key_padding_mask=keep)[:, :, :-300]


def between_other_sequences(sequence, blocks):
    tokens = sequence[0].shape[2]
    bounds = [0, 50, 50 + tokens, 50 + 2 * tokens + 200]
    qkv = padded(sequence, 50, tokens + 200)
    out = sparge.attention(*qkv, blocks, is_causal=True, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    return out[:, :, : bounds[2]]


CALLS = as_given, as_last_chunk, padded_on_the_right, masked_on_both_sides, between_other_sequences


@pytest.mark.one_case
@pytest.mark.parametrize("call", CALLS)
def test_a_budget_finds_a_key_that_only_the_last_query_attends_to(device, granularity, call):
    qkv = with_needle(device, sized(device, 4000, 800))
    out = call(qkv, sparge.Budget(0.25, granularity=granularity))
    assert_last_queries_are_exact(out, qkv)


@on_host_and_gpu
@pytest.mark.parametrize("call", CALLS)
def test_within_finds_it_too(device, granularity, call):
    qkv = with_needle(device, 4000)
    assert_last_queries_are_exact(call(qkv, sparge.Within(0.05, granularity=granularity)), qkv)


def assert_last_queries_are_exact(out, qkv):
    exact, needle = dense(qkv, is_causal=True), qkv[2][:, :, 100]
    assert relative_l1(exact[:, :, -1], needle) < 0.01
    assert max(relative_l1(out[:, :, i], exact[:, :, i]) for i in range(-LAST, 0)) < 0.01


@pytest.mark.parametrize("selector", [sparge.Budget, sparge.Within])
def test_without_dense_last_queries_that_key_is_lost(granularity, selector):
    qkv = with_needle("cpu", 4000)
    out = as_given(qkv, selector(dense_last_queries=0, granularity=granularity))
    assert relative_l1(out[:, :, -1], qkv[2][:, :, 100]) > 0.5


@on_host_and_gpu
@pytest.mark.parametrize(("queries", "on_top"), [(4096, False), (512, True)])
def test_the_last_queries_take_at_most_half_of_the_budget(device, granularity, queries, on_top):
    q, k, v = local_qkv(device, 4096)
    first, budget = 4096 - queries, sparge.Budget(0.25, granularity=granularity)
    _, stats = run((q[:, :, first:], k, v), budget, is_causal=True, q_offset=first)
    visible = torch.arange(first + 128, 4096 + 1, 128)  # To each Q block
    last = float(visible[-1] / visible.sum())
    assert stats.density == pytest.approx(0.25 + on_top * 0.75 * last, rel=0.03)


@on_host_and_gpu
def test_with_no_causal_mask_the_last_queries_are_like_all_others(device, granularity):
    qkv, options = local_qkv(device, 2500), {"window_size": (2000, 0)}
    budgets = (sparge.Budget(dense_last_queries=x, granularity=granularity) for x in (0, 500))
    assert torch.equal(*(sparge.attention(*qkv, x, **options) for x in budgets))


@pytest.mark.one_case
@pytest.mark.parametrize("side", ["right", "left"])
def test_padded_queries_do_not_count_in_the_error(device, granularity, side):
    """They all attend to one key, which is easy, and would hide the others' error."""
    real, extra = sized(device, (1000, 3000), (330, 330))
    before, after = (0, extra) if side == "right" else (extra, 0)
    sequence = local_qkv(device, real)
    q, k, v = padded(sequence, before, after)
    keep = v[:, 0].any(2)
    q[:, 0][~keep] = 8 * sequence[1][0, 0, 0]
    mask = {"kv_lens": real} if side == "right" else {"key_padding_mask": keep}
    out = sparge.attention(q, k, v, sparge.Within(0.05, granularity=granularity), **mask)
    assert relative_l1(out[:, :, before : before + real], dense(sequence)) <= 1.2 * 0.05


@on_host_and_gpu
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_short_sequence_in_a_long_batch_gets_a_full_sample(device, granularity, is_causal):
    """An even sample would have 30 of its queries, too few for each of 8 sequences to hold."""
    sequences = local_qkv(device, 600, batch=8, noise=0.8)
    within = sparge.Within(0.05, granularity=granularity)
    out = sparge.attention(*padded(sequences, 0, 9000), within, kv_lens=600, is_causal=is_causal)
    exact = dense(sequences, is_causal=is_causal)
    assert max(map(relative_l1, out[:, :, :600], exact)) <= 1.1 * 0.05


def rare_token(q, k, v):
    """One query in hundreds attends to one early key, whose value is large."""
    tokens = q.shape[2]
    q[..., 0], k[..., 0] = 0, 0
    q[:, :, tokens // 2 :: tokens // 7, 0], k[:, :, tokens // 8, 0] = 60, 4
    v[:, :, tokens // 8] *= 1000
    return q, k, v


def rare_element(q, k, v):
    q, k, _ = rare_token(q, k, v.clone())
    v[:, :, q.shape[2] // 8, 11] = 8000
    return q, k, v


def large_channel(q, k, v):
    """The other channels are constant, so all the error lies in this one."""
    wide = v.new_ones(*v.shape[:3], 256)
    wide[..., 11] = 1000 * (v[..., 0] - v[..., 0].roll(1, 2))
    return q, k, wide


@pytest.mark.every_case(plant=large_channel, is_causal=False, granularity="key")
@pytest.mark.one_case
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("plant", [rare_token, rare_element, large_channel])
def test_outliers_in_v_that_an_even_sample_would_miss(device, granularity, plant, is_causal):
    tokens, batch = sized(device, (3000, 4), (640, 1))
    qkv = plant(*local_qkv(device, tokens, batch=batch, sharpness=12))
    out, stats = run(qkv, sparge.Within(0.05, granularity=granularity), is_causal=is_causal)
    assert max(map(relative_l1, out, dense(qkv, is_causal=is_causal))) <= 1.3 * 0.05
    assert stats.density < 0.9


@on_host_and_gpu
@pytest.mark.parametrize("factor", [10, 100, 1000])
@pytest.mark.parametrize(("kind", "count"), [("tokens", 8), ("channels", 2), ("elements", 30)])
def test_outliers_in_the_values_of_real_inputs(device, granularity, capture, kind, count, factor):
    qkv, options = capture
    q, k, v = qkv = [x.to(device, torch.bfloat16) for x in qkv]
    generator = torch.Generator().manual_seed(0)
    tokens, channels = (torch.randint(x, (count,), generator=generator) for x in v.shape[2:])
    every = slice(None)
    places = {
        "tokens": (tokens, every),
        "channels": (every, channels),
        "elements": (tokens, channels),
    }
    v[(..., *places[kind])] *= factor
    out = sparge.attention(q, k, v, sparge.Within(0.05, granularity=granularity), **options)
    assert relative_l1(out, dense(qkv, **options)) <= 1.3 * 0.05


@on_host_and_gpu
@pytest.mark.parametrize("rel_l1", [0.02, 0.05, 0.1])
def test_the_error_on_real_inputs(device, granularity, capture, rel_l1):
    qkv, options = capture
    qkv = [x.to(device) for x in qkv]
    out = sparge.attention(*qkv, sparge.Within(rel_l1, granularity=granularity), **options)
    assert relative_l1(out, dense(qkv, **options)) <= 1.1 * rel_l1
