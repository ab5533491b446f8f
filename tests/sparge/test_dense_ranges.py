from functools import partial

import pytest
import torch

import sparge
from tests.inputs import make_qkv, sized
from tests.truth import assert_attention, checked_blockmap

RANGES = [(-77, None), slice(130, 150), range(140, 200), (5000, 6000)]


def dense_tokens(length):
    return [*range(130, 200), *range(length - 77, length)]


@pytest.mark.parametrize(("blkq", "blkk"), [(128, 64), (64, 128)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_rule_keeps_their_blocks_besides_its_own(device, blkq, blkk, is_causal):
    q, k, _ = make_qkv(device, 700, 900)
    options = {"blkq": blkq, "blkk": blkk, "is_causal": is_causal}
    expected = sparge.blockmap(q, k, topk=0.1, backend="host", **options).block_map
    expected[:, :, [x // blkq for x in dense_tokens(700)]] = 1
    expected[..., [x // blkk for x in dense_tokens(900)]] = 1
    expected &= sparge.blockmap(q, k, topk=1, backend="host", **options).block_map
    blocks = checked_blockmap(q, k, topk=0.1, dense_ranges=RANGES, **options)
    assert torch.equal(blocks.block_map, expected)


SELECTORS = {
    "MeanSim": lambda **options: sparge.MeanSim(topk=0.01, **options),
    "Budget": lambda **options: sparge.Budget(0.01, **options),
    "Within": lambda **options: sparge.Within(1, **options),
}


@pytest.mark.parametrize("name", SELECTORS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_their_queries_are_exact_and_their_keys_are_seen(device, name, is_causal):
    sq, sk = sized(device, (1500, 1700), (600, 700))
    qkv = make_qkv(device, sq, sk, heads=1)
    options = {"is_causal": is_causal, "q_offset": sk * is_causal}
    out, stats = sparge.attention(
        *qkv, SELECTORS[name](dense_ranges=RANGES), return_stats=True, **options
    )
    assert stats.density < 0.9
    assert_attention(out, *qkv, queries=dense_tokens(sq), **options)
    keys = torch.tensor(dense_tokens(sk), device=device)
    positions = stats.order.k[0, 0].argsort()[keys] if stats.order else keys
    assert stats.blocks.block_map[..., positions // 64].all()
    if stats.order:  # So they take as few blocks as they can.
        assert positions.tolist() == [*range(len(keys))]


def test_they_hold_under_an_order_that_was_found_without_them(device):
    qkv = make_qkv(device, 600, heads=1)
    _, stats = sparge.attention(*qkv, sparge.Budget(), return_stats=True, backend="host")
    budget = sparge.Budget(0.01, dense_ranges=[(-2, None)], order=stats.order)
    out, stats = sparge.attention(*qkv, budget, return_stats=True)
    assert stats.density < 0.7
    assert_attention(out, *qkv, queries=[598, 599])


@pytest.mark.parametrize("name", SELECTORS)
@pytest.mark.parametrize(
    ("ranges", "error", "message"),
    [
        (5, TypeError, "list of .start, stop. pairs"),
        ((-226, None), TypeError, r"holds -226.*\[\(-226, None\)\]"),
        ([(1, 2, 3)], TypeError, "pair of integers"),
        ([(0.5, 9)], TypeError, "pair of integers"),
        ([(0, 9, "key")], ValueError, "side.*.queries., .keys."),
        ([(True, 9)], TypeError, "pair of integers"),
        ([slice(0, 9, 2)], TypeError, "no step"),
        ([(-226, 0)], ValueError, "empty. A stop of None"),
        ([(9, 9)], ValueError, "empty"),
        ([(-3, -9)], ValueError, "empty"),
        ([(i, i + 1) for i in range(33)], ValueError, "limit is 32"),
    ],
)
def test_bad_ranges(name, ranges, error, message):
    with pytest.raises(error, match=message):
        SELECTORS[name](dense_ranges=ranges)


@pytest.mark.parametrize("blkk", [64, 128])
def test_hidden_keys_in_a_range_do_not_keep_their_block(device, blkk):
    q, k, _ = make_qkv(device, 128, 1024, heads=8)
    mask = torch.ones(1, 1024, dtype=torch.bool, device=device)
    mask[:, 330:340] = mask[:, 600:609] = False
    options = {"topk": 0.1, "blkk": blkk, "key_padding_mask": mask, "kv_lens": 1000}
    expected = sparge.blockmap(q, k, **options).block_map
    expected[..., 609 // blkk] = 1
    ranges = [(330, 340), (600, 610), (1000, 1024)]
    assert torch.equal(checked_blockmap(q, k, dense_ranges=ranges, **options).block_map, expected)


def test_a_range_beyond_the_end_of_a_varlen_sequence_keeps_nothing(device):
    q, k, _ = make_qkv(device, 500, 900, heads=8)
    options = {"topk": 0.1, "cu_seqlens_q": [0, 9, 500], "cu_seqlens_k": [0, 400, 900]}
    plain, ranged = (
        sparge.blockmap(q, k, dense_ranges=ranges, **options).block_map[0]
        for ranges in ([], [(80, 90), (410, 420)])
    )
    plain[:, 0, 1] = 1
    assert torch.equal(ranged, plain)


@pytest.mark.parametrize(
    "selector",
    [
        SELECTORS["MeanSim"],
        partial(sparge.Budget, 0.01, granularity="block"),
        partial(sparge.Budget, 0.01, granularity="key"),
    ],
    ids=["MeanSim", "blocks", "keys"],
)
def test_a_range_may_name_one_side_alone(device, selector):
    """As in a chunk of an autoregressive video, where a sink of keys is as long as the queries."""
    qkv = make_qkv(device, 256, 1280, heads=1)
    sink = selector(dense_ranges=[(0, 256, "keys")])
    stats = sparge.attention(*qkv, sink, return_stats=True)[1]
    assert stats.blocks.block_map[..., :4].all()
    assert 0.2 <= stats.density < 0.35

    first = selector(dense_ranges=[(0, 128, "queries")])
    out, stats = sparge.attention(*qkv, first, return_stats=True)
    assert_attention(out, *qkv, queries=range(128))
    assert 0.5 <= stats.density < 0.57


def test_the_sides_reach_the_torch_op():
    qkv = make_qkv("cpu", 256, 1280, heads=1)
    budget = sparge.Budget(0.01, dense_ranges=[(-64, None, "keys"), (0, 9, "queries"), (70, 80)])
    traced = sparge.attention(qkv[0].clone().requires_grad_(), *qkv[1:], budget)
    assert torch.equal(traced, sparge.attention(*qkv, budget))
