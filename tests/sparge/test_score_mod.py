"""`score_mod` within attention, on every back end. The truth calls the same function on tensors."""

import pytest
import torch

import sparge
from tests.inputs import make_qkv
from tests.truth import assert_attention, checked_attention
from tests.variant_inputs import MAPS, alibi, make_blocks, masked_qkv, small_qkv


def noise(device, *shape, seed=0):
    return 2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def relative_bias(table):
    """The table is `[heads, 81]`."""
    return lambda score, b, h, i, j: score + table[h, torch.clamp(j - i, -40, 40) + 40]


@pytest.mark.parametrize("kind", ["dense", *MAPS])
def test_alibi_with_each_kind_of_map(device, kind):
    q, k, v = small_qkv(device, batch=1)
    layout = "BSHD" if kind in MAPS[1::2] else "BHSD"
    checked_attention(q, k, v, make_blocks(kind, q, k, 1), layout=layout, score_mod=alibi(q))


@pytest.mark.parametrize(("dim", "v_dim"), [(72, 72), (256, 256)])
def test_head_sizes(device, dim, v_dim):
    qkv = make_qkv(device, 70, 200, kv_heads=1, dim=dim, v_dim=v_dim, dtype=torch.float16)
    checked_attention(*qkv, score_mod=relative_bias(noise(device, 2, 81)))


def test_each_index_is_right(device):
    """The tables fit exactly, so a lookup for a tile's padding would leave them."""
    qkv = make_qkv(device, 35, 70, batch=2, heads=4, kv_heads=2)
    bias, gains = noise(device, 2, 4, 35, 70), noise(device, 2)

    def score_mod(score, batch, head, q_idx, kv_idx, kv_head):
        return score * gains[kv_head] + bias[batch, head, q_idx, kv_idx]

    checked_attention(*qkv, score_mod=score_mod, is_causal=True, q_offset=[35, 9])


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_it_sees_the_scaled_logit(device, scale):
    qkv = make_qkv(device, 70, 200, heads=1)
    checked_attention(*qkv, score_mod=alibi(qkv[0]), scale=scale)


def test_minus_infinity_hides_keys_tiles_and_whole_rows(device):
    qkv = make_qkv(device, 150, 300, heads=1)
    of_query, of_key = (torch.arange(n, device=device) // run for n, run in ((150, 40), (300, 130)))

    def same_document(score, b, h, i, j):
        return torch.where(of_query[i] == of_key[j], score, -torch.inf)

    out, _ = checked_attention(*qkv, score_mod=same_document)
    assert not out[:, :, 120:].any()


@pytest.mark.parametrize("mask", ["a static cache", "all at once"])
def test_the_cap_comes_first_and_the_masks_last(device, mask):
    """The score_mod would bring a hidden key back, and its bias is beyond the cap."""
    qkv, masks = masked_qkv(device, mask)

    def score_mod(score, b, h, i, j):
        return torch.abs(score) + (i + j) % 7

    checked_attention(*qkv, score_mod=score_mod, softcap=2.0, **masks)


def test_tables_change_with_no_compile(device, tmp_path, monkeypatch):
    qkv, table = make_qkv(device, 70, 100, dim=72, dtype=torch.float16), noise(device, 2, 81)
    traced = sparge.ScoreMod(relative_bias(table))
    assert_attention(sparge.attention(*qkv, score_mod=traced), *qkv, score_mod=relative_bias(table))
    monkeypatch.setenv("SPARGE_CACHE_DIR", str(tmp_path))
    table.copy_(noise(device, 2, 81, seed=1))
    assert_attention(sparge.attention(*qkv, score_mod=traced), *qkv, score_mod=relative_bias(table))
    checked_attention(*qkv, score_mod=relative_bias(noise(device, 3, 90, seed=2)))
    assert not [*tmp_path.iterdir()]


def test_a_graph_replays_with_new_table_values(gpu):
    qkv, table = make_qkv(gpu, 300, dim=72, dtype=torch.float16), noise(gpu, 2, 81)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = sparge.attention(*qkv, score_mod=relative_bias(table))
    table.copy_(noise(gpu, 2, 81, seed=1))
    graph.replay()
    assert_attention(out, *qkv, score_mod=relative_bias(table))


@pytest.mark.parametrize("kind", ["MeanSim", "Budget", "Within", "Selection"])
def test_selectors_refuse_it_and_name_the_cure(device, kind):
    q, k, v = make_qkv(device, 600, 70, heads=1)
    blocks = sparge.Within() if kind == "Within" else make_blocks(kind, q, k)
    with pytest.raises((TypeError, ValueError), match=r"(?s)score_mod.*blockmap"):
        sparge.attention(q, k, v, blocks, score_mod=alibi(q))
