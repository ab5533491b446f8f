"""Varlen batches on every back end: each sequence is computed as if it were called alone."""

from dataclasses import replace

import pytest
import torch

import sparge
from tests.inputs import make_qkv
from tests.truth import assert_attention, assert_result, checked_blockmap, relative_l1
from tests.variant_inputs import as_fp8, make_blocks
from tests.varlen import blocks_of, options_of, sequences, varlen_qkv


def checked_varlen(qkv, blocks, varlen, **options):
    out, lse, stats = sparge.attention(
        *qkv, blocks, return_lse=True, return_stats=True, **varlen, **options
    )
    unused = torch.ones(out.shape[2], dtype=torch.bool, device=out.device)
    for b, queries, alone in sequences(qkv, varlen):
        used = blocks_of(stats.blocks, b, *alone[:2], not isinstance(blocks, sparge.BlockMap))
        assert_result(
            out[:, :, queries], *alone, used, lse=lse[:, :, queries], **options_of(b, options)
        )
        unused[queries] = False
    assert not out[:, :, unused].any()
    assert lse[:, :, unused].isneginf().all()
    return out, stats


def positions(name, varlen):
    q_lens, k_lens = (torch.tensor(x).diff() for x in varlen.values())
    moved = {"q_offset": (k_lens - q_lens).tolist()}
    causal = {"is_causal": True, **moved}
    return {"all": {}, "causal": causal, "window": {"window_size": (200, 9), **moved}}[name]


@pytest.mark.every_entry
@pytest.mark.parametrize("kind", ["dense", "MeanSim", "Budget", "keys"])
@pytest.mark.parametrize("position", ["all", "causal", "window"])
def test_each_sequence_is_computed_as_if_alone(device, kind, position):
    """Small whole numbers make the logits exact, so even a GPU's order must be the host's."""
    qkv, varlen = varlen_qkv(device)
    qkv, options = [(2 * x).round() for x in qkv], positions(position, varlen) | {"scale": 0.02}
    blocks = make_blocks(kind, *qkv[:2])
    out, stats = checked_varlen(qkv, blocks, varlen, **options)
    for b, queries, alone in sequences(qkv, varlen):
        expected, theirs = sparge.attention(
            *alone, blocks, backend="host", return_stats=True, **options_of(b, options)
        )
        if device == "cpu":
            assert torch.equal(out[:, :, queries], expected)
        if ours := blocks_of(stats.blocks, b, *alone[:2]):
            differ = ours.block_map != theirs.blocks.block_map
            assert ours.block_map.sum() == theirs.blocks.block_map.sum() or kind == "keys"
            assert differ.sum() <= (0 if kind == "MeanSim" else 4)
        if theirs.order:
            assert torch.equal(ours.order.q, theirs.order.q)
            assert torch.equal(ours.order.k, theirs.order.k)


@pytest.mark.parametrize("kind", ["128x128", "64x64"])
def test_a_map_has_the_shape_of_a_padded_batch(device, kind):
    qkv, varlen = varlen_qkv(device)
    sq, sk = (int(torch.tensor(x).diff().max()) for x in varlen.values())
    shape = len(varlen["cu_seqlens_q"]) - 1, qkv[0].shape[1]
    padded = [torch.empty(*shape, tokens, 0, device=device) for tokens in (sq, sk)]
    checked_varlen(qkv, make_blocks(kind, *padded), varlen)


def test_blockmap_gives_each_sequence_its_own_map(device):
    qkv, varlen = varlen_qkv(device)
    rule = {"cdfthreshd": 0.6, "simthreshd1": 0.2, "blkq": 64, "dense_ranges": [(70, 75)]}
    blocks = checked_blockmap(*qkv[:2], **rule, **varlen)
    kept = visible = 0
    for b, _, (q, k, _) in sequences(qkv, varlen):
        alone = sparge.blockmap(q, k, backend="host", **rule).block_map
        assert torch.equal(blocks_of(blocks, b, q, k).block_map, alone)
        kept, visible = kept + int(alone.sum()), visible + alone.numel()
    assert blocks.block_map.sum() == kept
    assert blocks.density == kept / visible


@pytest.mark.parametrize("granularity", ["block", "key"])
def test_a_selection_and_an_order_are_used_again(device, granularity):
    qkv, varlen = varlen_qkv(device, [9, 130], [200, 260])
    budget = sparge.Budget(0.4, dense_ranges=[(0, 5)], granularity=granularity)
    out, stats = checked_varlen(qkv, budget, varlen)
    assert torch.equal(sparge.attention(*qkv, stats.blocks, **varlen), out)
    again = replace(budget, order=stats.order)
    assert torch.equal(sparge.attention(*qkv, again, **varlen), out)
    for _, queries, alone in sequences(qkv, varlen):
        assert_attention(out[:, :, queries], *alone, queries=range(5))


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("position", ["all", "causal"])
@pytest.mark.parametrize("granularity", ["block", "key"])
def test_within_keeps_its_bound_in_each_sequence(device, position, granularity):
    qkv, varlen = varlen_qkv(device, [1500, 0, 30, 900], [2000, 0, 700, 1300], heads=2, kv_heads=1)
    options = positions(position, varlen)
    within = sparge.Within(0.05, granularity=granularity)
    out, stats = checked_varlen(qkv, within, varlen, **options)
    exact = sparge.attention(*qkv, **varlen, **options)
    assert stats.density < 0.9
    for _, queries, _ in sequences(qkv, varlen):
        assert relative_l1(out[:, :, queries], exact[:, :, queries]) <= 0.06


@pytest.mark.one_case
@pytest.mark.parametrize("granularity", ["block", "key"])
def test_within_keeps_every_block_of_a_short_sequence(device, granularity):
    qkv, varlen = varlen_qkv(device, [513, 130], [200, 400], heads=1, kv_heads=1)
    out, stats = checked_varlen(qkv, sparge.Within(0.9, granularity=granularity), varlen)
    _, (_, queries, short) = sequences(qkv, varlen)
    assert stats.density < 0.9
    assert stats.blocks.block_map[1, 0, :2].all()
    assert_attention(out[:, :, queries], *short)


def test_the_layouts_and_the_forms_of_lengths_agree(device):
    qkv, varlen = varlen_qkv(device, [20, 0, 9], [70, 5, 33], heads=2, kv_heads=1, dim=40, v_dim=24)
    expected, _ = checked_varlen(qkv, None, varlen)
    _, expected_lse = sparge.attention(*qkv, return_lse=True, **varlen)
    bshd = [x.transpose(1, 2).contiguous() for x in qkv]
    out, lse = sparge.attention(*bshd, layout="BSHD", return_lse=True, **varlen)
    assert torch.equal(out.transpose(1, 2), expected)
    assert torch.equal(lse, expected_lse)
    for dtype, longest in (
        (torch.int32, {}),
        (torch.int64, {"max_seqlen_q": 20, "max_seqlen_k": 130}),
    ):
        tensors = {name: torch.tensor(x, dtype=dtype, device=device) for name, x in varlen.items()}
        out, lse = sparge.attention(*(x[0] for x in bshd), return_lse=True, **tensors, **longest)
        assert torch.equal(out.transpose(0, 1), expected[0])
        assert torch.equal(lse, expected_lse[0])


@pytest.mark.parametrize("kind", ["dense", "Budget"])
@pytest.mark.parametrize("variant", ["softcap", "int8", "fp8"])
def test_with_a_variant(device, variant, kind):
    qkv, varlen = varlen_qkv(device, [9, 0, 70], [200, 5, 131])
    qkv[1][:, :, 208:] += 9  # Each sequence needs its own mean key,
    qkv[2][:, :, 208:] *= 1 if variant == "fp8" else 2**16  # and its own scales for V.
    options = {"softcap": 3.0} if variant == "softcap" else {"precision": "int8_fp8"}
    if variant == "fp8":
        qkv, options = as_fp8(qkv)
    checked_varlen(qkv, make_blocks(kind, *qkv[:2]), varlen, **options)


def test_single_keys_in_int8(device):
    qkv, varlen = varlen_qkv(device, [9, 0, 170], [200, 5, 431])
    qkv[1][:, :, 208:] += 9
    checked_varlen(qkv, make_blocks("keys", *qkv[:2]), varlen, precision="int8")


def test_a_score_mod_counts_within_a_sequence_and_gets_its_number(device):
    qkv, varlen = varlen_qkv(device, [9, 0, 70], [200, 5, 131])

    def score_mod(sequence):
        return lambda score, b, h, i, j: score - abs(j - i * (b + sequence)) / 16

    out, lse = sparge.attention(*qkv, score_mod=score_mod(0), return_lse=True, **varlen)
    for b, queries, alone in sequences(qkv, varlen):
        assert_attention(out[:, :, queries], *alone, lse=lse[:, :, queries], score_mod=score_mod(b))


@pytest.mark.parametrize("kind", ["dense", "MeanSim", "Budget", "keys"])
def test_lengths_on_a_gpu_are_clamped(any_gpu, kind):
    qkv = make_qkv(any_gpu, 60, 400, heads=1)
    blocks = make_blocks(kind, *qkv[:2])
    wild = {"cu_seqlens_q": [0, 40, 45, 2**31 - 1], "cu_seqlens_k": [0, 300, 250, 10**6]}
    wild = {name: torch.tensor(x, dtype=torch.int32, device=any_gpu) for name, x in wild.items()}
    out, lse, stats = sparge.attention(
        *qkv, blocks, max_seqlen_q=30, max_seqlen_k=200, return_lse=True, return_stats=True, **wild
    )
    for b, queries, keys in ((0, slice(30), slice(200)), (2, slice(45, 60), slice(250, 400))):
        q, k, v = qkv[0][:, :, queries], qkv[1][:, :, keys], qkv[2][:, :, keys]
        assert_result(
            out[:, :, queries], q, k, v, blocks_of(stats.blocks, b, q, k), lse=lse[:, :, queries]
        )
    assert not out[:, :, 30:45].any()
    assert lse[:, :, 30:45].isneginf().all()


@pytest.mark.parametrize("kind", ["dense", "MeanSim", "Budget", "keys"])
def test_a_graph_replays_with_new_lengths(gpu, kind):
    qkv = make_qkv(gpu, 1000)
    starts = torch.tensor([0, 300, 600, 1000], dtype=torch.int32, device=gpu)
    blocks, longest = make_blocks(kind, *qkv[:2]), {"max_seqlen_q": 800, "max_seqlen_k": 800}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparge.attention(*qkv, blocks, cu_seqlens_q=starts, cu_seqlens_k=starts, **longest)
    for new in ([0, 1, 743, 1000], [0, 500, 500, 757]):
        starts.copy_(torch.tensor(new))
        graph.replay()
        varlen = {"cu_seqlens_q": new, "cu_seqlens_k": new, **longest}
        assert torch.equal(out, checked_varlen(qkv, blocks, varlen)[0])


def test_many_sequences(gpu):
    lengths = [37 * b % 300 for b in range(150)]
    qkv, varlen = varlen_qkv(gpu, lengths, lengths)
    checked_varlen(qkv, None, varlen, is_causal=True)
