"""`kv_lens`, `key_padding_mask` and `window_size` on every back end."""

import pytest
import torch

import sparge
from tests.inputs import BLOCK_SIZES, clustered_qkv, make_qkv, sized
from tests.supports import granularity_on
from tests.truth import (
    assert_attention,
    assert_follows_rule,
    checked_attention,
    checked_blockmap,
    kept_keys,
    relative_l1,
)
from tests.variant_inputs import (
    HEAD_SIZES,
    MAPS,
    MASKS,
    make_blocks,
    make_mask,
    masked_qkv,
    with_nan,
)


@pytest.mark.every_entry
@pytest.mark.parametrize("kind", ["dense", "map", "MeanSim", "Budget"])
@pytest.mark.parametrize("mask", MASKS)
def test_each_mask_with_each_kind_of_blocks(device, mask, kind):
    (q, k, v), masks = masked_qkv(device, mask)
    turn = MASKS.index(mask)
    blocks = make_blocks(MAPS[turn % 4] if kind == "map" else kind, q, k, turn)
    checked_attention(q, k, v, blocks, layout=["BHSD", "BSHD"][turn % 2], **masks)


@pytest.mark.parametrize("mask", ["left padding", "holes", "all at once"])
def test_a_selection_made_without_the_mask(device, mask):
    (q, k, v), masks = masked_qkv(device, mask)
    checked_attention(q, k, v, make_blocks("Selection", q, k), **masks)


@pytest.mark.parametrize(("dim", "v_dim"), HEAD_SIZES)
def test_head_sizes(device, dim, v_dim):
    shape = {"dim": dim, "v_dim": v_dim, "heads": 2, "kv_heads": 1, "dtype": torch.float16}
    (q, k, v), masks = masked_qkv(device, "all at once", **shape)
    checked_attention(q[:, :, : sized(device, None, 40)], k, v, **masks)


@pytest.mark.every_entry
@pytest.mark.parametrize("mask", MASKS)
def test_maps_equal_the_hosts_and_follow_the_rule(device, mask):
    qkv = make_qkv(device, *sized(device, (900, 2500), (200, 600)), batch=2, kv_heads=1)
    masks, turn = make_mask(mask, device, *qkv[:2]), MASKS.index(mask)
    q, k, _ = with_nan(qkv, masks)
    rules = [
        {"cdfthreshd": 0.7, "simthreshd1": 0.3, "smooth_k": turn % 2 == 0},
        {"topk": 0.3, "attention_sink": True},
        {"topk": 0.5, "simthreshd1": 0.5, "smooth_k": True},
    ]
    for number, rule in enumerate(rules[: sized(device, None, 1)], turn):
        options = rule | masks | dict(zip(("blkq", "blkk"), BLOCK_SIZES[number % 4], strict=True))
        assert_follows_rule(checked_blockmap(q, k, **options), q, k, **options)


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("window", "q_offset"),
    [((0, 0), 0), ((63, -1), 1), ((None, 64), -70), ((1, 0), 250), ((2**31 - 1, 2**31 - 1), 9)],
)
def test_the_edges_of_a_window(device, window, q_offset):
    qkv = make_qkv(device, 130, 260, heads=1)
    checked_attention(*qkv, window_size=window, q_offset=q_offset)


@pytest.mark.quick
def test_every_length_around_the_edges_of_tiles(device):
    lengths = sized(device, [*range(260)], [1, 31, 32, 33, 64, 65, 128])
    qkv = make_qkv(device, 3, 260, batch=len(lengths), heads=1)
    checked_attention(*with_nan(qkv, {"kv_lens": lengths}), kv_lens=lengths)


def test_the_forms_of_lengths_and_masks_agree(device):
    qkv = with_nan(make_qkv(device, 9, 150, batch=2, heads=1), {"kv_lens": 77})
    expected, _ = checked_attention(*qkv, kv_lens=77)
    lengths = torch.tensor([77, 0, 77], device=device)
    for form in ([77, 77], lengths[0], lengths[::2], lengths[:1].short()):
        assert torch.equal(sparge.attention(*qkv, kv_lens=form), expected)
    mask = torch.arange(150, device=device)[None] < 77
    for form in (mask, 256 * mask.expand(2, -1), mask.repeat(2, 1).T.contiguous().T):
        assert torch.equal(sparge.attention(*qkv, key_padding_mask=form), expected)


@pytest.mark.parametrize("kind", ["dense", "MeanSim", "Budget"])
def test_lengths_on_a_gpu_are_clamped(any_gpu, kind):
    qkv = make_qkv(any_gpu, 9, 200, batch=4, heads=1)
    lengths = torch.tensor([-(2**31), 201, 2**31 - 1, -1], dtype=torch.int32, device=any_gpu)
    blocks = make_blocks(kind, *qkv[:2])
    expected = sparge.attention(*qkv, blocks, kv_lens=[0, 200, 200, 0])
    assert torch.equal(sparge.attention(*qkv, blocks, kv_lens=lengths), expected)
    if kind == "dense":
        assert torch.equal(sparge.attention(*qkv, kv_lens=2**32 * lengths.long()), expected)


@pytest.mark.parametrize("kind", ["dense", "128x64", "MeanSim", "Budget"])
def test_no_kept_key_at_all(device, kind):
    masks = {"key_padding_mask": torch.zeros(1, 100, dtype=torch.bool, device=device)}
    qkv = with_nan(make_qkv(device, 70, 100, heads=1), masks)
    out, _ = checked_attention(*qkv, make_blocks(kind, *qkv[:2]), **masks)
    assert not out.any()


@pytest.mark.parametrize("kind", ["MeanSim", "Budget"])
def test_hidden_keys_play_no_part_in_the_choice(device, kind):
    (q, k, v), masks = masked_qkv(device, "holes")
    blocks = make_blocks(kind, q, k)
    first, second = (
        sparge.attention(q, k.nan_to_num(x), v.nan_to_num(x), blocks, **masks) for x in (0, 1e30)
    )
    assert torch.equal(first, second)


@pytest.mark.every_entry
@pytest.mark.parametrize("hidden_by", ["kv_lens", "key_padding_mask", "window_size"])
def test_hidden_blocks_cost_nothing(gfx942, hip_runtime, hidden_by, monkeypatch):
    """Two blocks of 32 are visible."""
    monkeypatch.setattr("sparge._attention.plan.MAX_SPLITS", 1)
    qkv, hip_runtime.tracing = make_qkv(gfx942, 64, 2048, heads=1), True

    def instructions(**options):
        hip_runtime.launches.clear()
        sparge.attention(*qkv, **options)
        waves = [trace for launch in hip_runtime.launches for trace in launch.traces]
        names = [x.instruction.name for trace in waves for x in trace]
        return len(names), sum("mfma" in name for name in names)

    options = {
        "kv_lens": {"kv_lens": torch.tensor([128])},
        "key_padding_mask": {"key_padding_mask": (torch.arange(2048) // 64 % 16 == 9)[None]},
        "window_size": {"window_size": (64, 0), "q_offset": 1024},
    }
    (ours, our_mfmas), (full, all_mfmas) = instructions(**options[hidden_by]), instructions()
    assert 0 < our_mfmas <= all_mfmas * 2 / 32
    assert ours < full / 3


@pytest.mark.parametrize("padding", ["left", "right", "scattered"])
@pytest.mark.parametrize("granularity", ["block", "key"])
def test_a_padded_budget_is_as_accurate_as_an_unpadded_one(device, padding, granularity):
    tokens = sized(device, 2048, 512)
    q, k, v = clustered_qkv(device, tokens, heads=1)
    exact = sparge.attention(q, k, v, backend="host")
    budget = sparge.Budget(0.4, granularity=granularity)
    unpadded = sparge.attention(q, k, v, budget, backend="host")
    at = torch.arange(2 * tokens + 30, device=device)
    mask = {"left": at >= tokens + 30, "right": at < tokens, "scattered": (at % 2 > 0) & (at > 30)}
    padded = torch.full((2, 1, 1, len(at), 64), torch.nan, dtype=k.dtype, device=device)
    padded[:, :, :, mask[padding]] = torch.stack([k, v])
    options = {"key_padding_mask": mask[padding][None]}
    out, stats = checked_attention(q, *padded, budget, **options)
    assert relative_l1(out, exact) <= 1.2 * relative_l1(unpadded, exact)
    if granularity == "key":
        assert 0.37 < stats.density <= 0.4
        return
    assert stats.blocks.block_map.sum() == int(0.4 * (tokens // 128) * (tokens // 64))
    assert torch.equal(stats.order.k[0, 0, tokens:].long(), at[~mask[padding]])


@pytest.mark.parametrize("mask", ["holes", "causal window"])
def test_a_gpu_chooses_as_the_host_does(any_gpu, mask):
    """Small whole numbers make the logits exact, so the orders must be equal."""
    qkv = make_qkv(any_gpu, *sized(any_gpu, (3000, 5001), (140, 900)), batch=2, heads=1)
    masks = make_mask(mask, any_gpu, *qkv[:2]) | {"scale": 0.02, "return_stats": True}
    qkv = with_nan([(2 * x).round() for x in qkv], masks)
    budget = sparge.Budget(
        0.7, dense_ranges=[(3, 20), (-70, -2)], granularity=granularity_on(any_gpu)
    )
    ours, hosts = (sparge.attention(*qkv, budget, backend=x, **masks)[1] for x in ("auto", "host"))
    if mask == "holes":
        assert torch.equal(ours.order.q, hosts.order.q)
        assert torch.equal(ours.order.k, hosts.order.k)
    assert ours.density == hosts.density
    assert (ours.blocks.block_map == hosts.blocks.block_map).float().mean() > 0.95


def test_kept_flags_follow_an_order_that_was_found_without_them(device):
    (q, k, v), masks = masked_qkv(device, "holes")
    clean = q, k.nan_to_num(1), v.nan_to_num(1)
    _, stats = sparge.attention(*clean, sparge.Budget(), return_stats=True, backend="host")
    _, again = checked_attention(q, k, v, sparge.Budget(0.4, order=stats.order), **masks)
    assert torch.equal(again.order.k, stats.order.k)


def test_a_dense_range_forces_a_block_only_through_a_kept_key(device):
    qkv = make_qkv(device, 9, 640, batch=2, heads=1)
    qkv[1][:, :, 256:320] = -qkv[0].mean(2, keepdim=True)  # Never the best block
    mask = torch.ones(2, 640, dtype=torch.bool, device=device)
    mask[0, :70] = mask[0, 300:310] = False
    options = {"key_padding_mask": mask, "is_causal": True, "q_offset": 631}
    budget = sparge.Budget(0.01, dense_ranges=[(300, 310)], dense_last_queries=0)
    _, stats = checked_attention(*qkv, budget, **options)
    assert stats.blocks.block_map[:, 0, 0, [0, 1, 4, 9]].tolist() == [[0, 1, 0, 1], [1, 0, 1, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("mask", MASKS)
def test_within_keeps_its_bound_in_each_sequence(device, mask):
    qkv = make_qkv(device, 1500, 2600, batch=2, kv_heads=1)
    masks = make_mask(mask, device, *qkv[:2])
    qkv = with_nan(qkv, masks)
    out, stats = checked_attention(*qkv, sparge.Within(0.05), **masks)
    exact = sparge.attention(*qkv, **masks)
    assert stats.density < 0.9
    for b in kept_keys(qkv[1], **masks)[:, 0].any(1).nonzero():
        assert relative_l1(out[b], exact[b]) <= 0.06


def test_within_finds_the_hosts_density(any_gpu):
    sq, sk = sized(any_gpu, (4000, 6000), (520, 800))
    mask = torch.arange(sk, device=any_gpu)[None] % 300 > 80
    masks = {"key_padding_mask": mask, "window_size": (sq, None), "q_offset": sk - sq}
    qkv = with_nan(make_qkv(any_gpu, sq, sk, heads=1), masks)
    within = sparge.Within(0.1, granularity=granularity_on(any_gpu))
    _, ours = checked_attention(*qkv, within, **masks)
    _, hosts = sparge.attention(*qkv, within, backend="host", return_stats=True, **masks)
    assert hosts.density < 0.9
    assert ours.density == pytest.approx(hosts.density, abs=0.03)


@pytest.mark.parametrize("kind", ["dense", "MeanSim", "Budget"])
def test_a_graph_replays_with_new_lengths_and_masks(gpu, kind):
    qkv = make_qkv(gpu, 333, 1111, batch=2)
    lengths = torch.tensor([1111, 5], dtype=torch.int32, device=gpu)
    mask = torch.ones(2, 1111, dtype=torch.bool, device=gpu)
    blocks, masks = make_blocks(kind, *qkv[:2]), {"kv_lens": lengths, "key_padding_mask": mask}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparge.attention(*qkv, blocks, **masks)
    for step, new in enumerate(([700, 1000], [0, 129]), 1):
        lengths.copy_(torch.tensor(new))
        mask[:, : 50 * step] = False
        graph.replay()
        assert torch.equal(out, checked_attention(*qkv, blocks, **masks)[0])


def test_many_uneven_q_blocks(gpu):
    """Each worker takes several Q blocks, so its pipeline runs across empty and padded ones."""
    qkv = make_qkv(gpu, 300, 1500, batch=24, heads=8, kv_heads=2)
    generator = torch.Generator().manual_seed(0)
    mask = (torch.rand(24, 30, generator=generator) < 0.6).repeat_interleave(50, 1).to(gpu)
    masks = {"key_padding_mask": mask, "kv_lens": [max(0, 70 * b - 140) for b in range(24)]}
    qkv = with_nan(qkv, masks)
    for blocks in (None, make_blocks("128x64", *qkv[:2])):
        out, lse = sparge.attention(*qkv, blocks, return_lse=True, **masks)
        assert_attention(out, *qkv, blocks, lse=lse, **masks)
