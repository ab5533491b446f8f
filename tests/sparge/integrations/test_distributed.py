"""Ulysses: the ranks' results, put together, are those of one process."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention.flex_attention import create_block_mask

import sparge
from sparge._support import BACKWARD
from sparge.integrations.distributed import _shard_heads, ulysses_attention
from tests.inputs import make_qkv, random_map
from tests.sparge.integrations.ranks import on_ranks
from tests.supports import missing_on
from tests.truth import relative_l1
from tests.truth.gradients import noise_like


def own(x, group=None):
    return x.tensor_split(dist.get_world_size(group), 2)[dist.get_rank(group)]


def assert_as_one_process(qkv, blocks, group=None, **options):
    expected = sparge.attention(*qkv, blocks, return_lse=True, **options)
    shards = [own(x, group) for x in qkv]
    results = ulysses_attention(*shards, blocks, group=group, return_lse=True, **options)
    # On a GPU the number of heads decides the KV splits, and so the last bit.
    slack = 0.02 if qkv[0].is_cuda else 0
    torch.testing.assert_close(results, [own(x, group) for x in expected], atol=slack, rtol=0)


def check_masks(device):
    def chunks(b, h, q_idx, kv_idx):
        return q_idx // 150 >= kv_idx // 150

    def by_head(b, h, q_idx, kv_idx):
        return q_idx + 50 * h >= kv_idx

    qkv, tokens = make_qkv(device, 403, heads=6, kv_heads=3), torch.arange(403, device=device)
    dense = by_head(0, tokens[:6, None, None], tokens[:, None], tokens)
    shared = sparge.token_mask((403, 403), mask_mod=chunks, device=device)
    for mask in (
        {"key_ranges": torch.stack([tokens // 150 * 150, tokens + 1], 1)},
        *({"mask_mod": x} for x in (chunks, by_head)),
        *({"attn_mask": x} for x in (shared, dense[0], dense, dense[None].bfloat16())),
    ):
        assert_as_one_process(qkv, sparge.MeanSim(topk=0.5), **mask)
    assert_as_one_process(qkv, create_block_mask(chunks, None, None, 403, 403, device))

    shards = [*map(own, qkv)]
    with pytest.raises(ValueError, match="attn_mask has 3 heads, but needs 1 or all 6"):
        ulysses_attention(*shards, attn_mask=dense[:3])
    with pytest.raises(ValueError, match="attn_mask is a TokenMask that depends on the head"):
        ulysses_attention(*shards, attn_mask=sparge.token_mask((1, 6, 403, 403), attn_mask=dense))
    with pytest.raises(ValueError, match="blocks is a BlockMask that depends on the head"):
        ulysses_attention(*shards, create_block_mask(by_head, None, None, 403, 403, device))


def check_gradients(device):
    """With uneven shards, and with copies of the KV head."""
    for heads, kv_heads, blocks in (4, 4, sparge.Budget(0.5)), (5, 1, sparge.MeanSim(topk=0.5)):
        qkv = make_qkv(device, 403, 517, heads=heads, kv_heads=kv_heads, v_dim=32)
        qkv, shards = ([f(x).detach().requires_grad_() for x in qkv] for f in (torch.clone, own))
        results = sparge.attention(*qkv, blocks, return_lse=True)
        given = [*map(noise_like, results)]
        expected = torch.autograd.grad(results, qkv, given)
        results = ulysses_attention(*shards, blocks, return_lse=True)
        found = torch.autograd.grad(results, shards, [*map(own, given)])
        assert max(map(relative_l1, found, map(own, expected))) < 0.005


def check_all(device):
    ranks = dist.get_world_size()
    for heads, kv_heads in ((4, 4), (8, 2), (6, 3), (5, 1)):
        qkv = make_qkv(device, 403, 517, batch=2, heads=heads, kv_heads=kv_heads, v_dim=32)
        each = torch.linspace(0.2, 0.8, heads, device=device)
        assert_as_one_process(qkv, None, is_causal=True, q_offset=114)
        assert_as_one_process(qkv, sparge.MeanSim(topk=each), kv_lens=[517, 300], softcap=9)
        assert_as_one_process(qkv, sparge.Budget(0.5), is_causal=True)
        if kv_heads % ranks == 0:  # Otherwise keys are ordered for fewer query heads.
            assert_as_one_process(qkv, sparge.Budget(0.5, dense_ranges=[(-30, None)]))
        pvthreshd = None if "pvthreshd" in missing_on(device) else (9 * each).tolist()
        assert_as_one_process(qkv, random_map(*qkv[:2]), pvthreshd=pvthreshd)

    if "token masks" not in missing_on(device):
        check_masks(device)
    assert_as_one_process(make_qkv(device, 403, heads=5), sparge.Budget(0.5))
    qkv = make_qkv(device, 256, heads=4)
    shards, lengths = [own(x).transpose(1, 2) for x in qkv], {"q_lengths": [256 // ranks] * ranks}
    out, stats = ulysses_attention(
        *shards, sparge.Budget(), layout="BSHD", return_stats=True, **lengths
    )
    assert stats.order.q.shape == (1, 4 // ranks, 256)
    assert torch.equal(out.transpose(1, 2), own(sparge.attention(*qkv, sparge.Budget())))
    assert torch.equal(ulysses_attention(*shards, stats.blocks, layout="BSHD"), out)
    assert_as_one_process(qkv, sparge.MeanSim(topk=0.5), dist.new_subgroups(2)[0])

    with pytest.raises(ValueError, match="ranks needs one"):
        ulysses_attention(*make_qkv(device, 8, heads=1))
    with pytest.raises(ValueError, match=r"q_lengths is \[8\]"):
        ulysses_attention(*make_qkv(device, 8, heads=4), q_lengths=[8])
    with pytest.raises(TypeError, match="takes no score_mod"):
        ulysses_attention(*qkv, score_mod=lambda x, *_: x)
    if BACKWARD not in missing_on(device):
        check_gradients(device)


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.full("starts slowly"))])
def test_processes_on_gloo(count, tmp_path):
    on_ranks(count, check_all, tmp_path, "cpu")


def test_two_processes_share_a_gpu(gpu, tmp_path):
    on_ranks(2, check_all, tmp_path, gpu)


def test_heads_are_sharded_evenly_with_the_fewest_copies():
    assert _shard_heads(32, 8, 4) == ([8] * 4, [2] * 4, 1)
    assert _shard_heads(32, 2, 8) == ([4] * 8, [1] * 8, 4)
    assert _shard_heads(12, 12, 8) == ([1, 2] * 4, [1, 2] * 4, 1)


def test_without_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ulysses_attention(*make_qkv("cpu", 8))
