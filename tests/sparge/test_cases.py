"""Kinds of input that broke other attention libraries."""

import dataclasses
from contextlib import nullcontext

import pytest
import torch

import sparge
from tests.inputs import (
    BACKEND,
    among_nans,
    as_bshd,
    clustered_qkv,
    is_interpreted,
    make_qkv,
    random_map,
    sized,
)
from tests.supports import require_feature
from tests.truth import (
    assert_attention,
    assert_block_means,
    assert_follows_rule,
    checked_blockmap,
    relative_l1,
)


def check(q, k, v, queries=None, slow=False, **options):
    """Dense, top-k and `Budget` are all right. The interpreter runs the last only if `slow`."""
    for blocks in (None, checked_blockmap(q, k, topk=0.5, **options)):
        out, lse = sparge.attention(q, k, v, blocks, return_lse=True, **options)
        assert_attention(out, q, k, v, blocks, lse=lse, queries=queries, **options)
    if slow or not is_interpreted(q):
        out, stats = sparge.attention(q, k, v, sparge.Budget(0.5), return_stats=True, **options)
        assert_block_means(out, q, k, v, stats.blocks, queries=queries, **options)


def test_a_transposed_tensor_with_a_tail_gives_the_same_bits_each_time(device):
    tokens = sized(device, 4109, 397)
    q, k, v = (x.transpose(1, 2) for x in as_bshd(make_qkv(device, tokens, dim=128)))
    blocks = checked_blockmap(q, k, topk=0.5)
    first = sparge.attention(q, k, v, blocks)
    assert_attention(first, q, k, v, blocks, queries=range(tokens - 1, 0, -13))
    for _ in range(50 if device == "cuda" else 2):
        assert torch.equal(sparge.attention(q, k, v, sparge.MeanSim(topk=0.5)), first)


def test_slices_of_a_fused_projection(device):
    fused = torch.stack(as_bshd(make_qkv(device, 300, batch=2, heads=3)), dim=2)
    check(*(x.transpose(1, 2) for x in fused.unbind(2)))


@pytest.mark.one_case
@pytest.mark.parametrize("axis", range(3))
def test_offsets_past_32_bits(device, axis):
    """Untouched memory costs nothing, so a few rows can lie gigabytes apart."""
    small = make_qkv(device, 260, batch=2)
    strides = [2 * 260 * 64, 260 * 64, 64, 1]
    strides[axis] = 2**24 if axis == 2 else 2**32 + 2**18
    memory = torch.empty(2**32 + 2**26, dtype=torch.bfloat16, device=device)
    check(
        *(memory.as_strided(x.shape, strides, i * 80_000).copy_(x) for i, x in enumerate(small)),
        slow=True,
    )


def test_tokens_too_far_apart_for_amd_are_copied_with_a_warning(device):
    q, k, v = make_qkv(device, 70, heads=1)
    far = k.new_empty(70, 2**25 + 8)[None, None, :, :64].copy_(k)
    copies = BACKEND[device] == "hip"
    with pytest.warns(sparge.SlowPathWarning, match="32 MiB apart") if copies else nullcontext():
        check(q, far, v)


@pytest.mark.parametrize(("heads", "tokens"), [(56, 99_866), (96, 200_064)])
def test_a_large_fused_projection(gpu, heads, tokens):
    torch.manual_seed(0)
    fused = torch.randn(1, tokens, 3, heads, 128, dtype=torch.bfloat16, device=gpu)
    out = sparge.attention(*fused.unbind(2), sparge.MeanSim(topk=0.01), layout="BSHD")
    q, k, v, out = (x[:, :, -1:].transpose(1, 2) for x in (*fused.unbind(2), out))
    blocks = checked_blockmap(q, k, topk=0.01)
    assert_attention(out, q, k, v, blocks, queries=range(tokens - 1, 0, -997))


@pytest.mark.parametrize(
    ("sq", "sk"), [(1, 1), (9, 9), (127, 127), (1, 512), (256, 77), (1001, 503), (257, 257)]
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_short_lengths_and_tails_among_nans(device, sq, sk, is_causal):
    check(*map(among_nans, make_qkv(device, sq, sk, dim=72)), is_causal=is_causal)


@pytest.mark.parametrize("smooth_k", [False, True])
def test_whole_blocks_of_zero_rows(device, smooth_k):
    q, k, v = make_qkv(device, 640)
    q[:, :, 300:], k[:, :, 200:520] = 0, 0
    blocks = checked_blockmap(q, k, cdfthreshd=0.77, smooth_k=smooth_k)
    assert blocks.block_map[:, :, 3:].all()
    if not smooth_k:
        assert_follows_rule(blocks, q, k, cdfthreshd=0.77)
    assert_attention(sparge.attention(q, k, v, blocks), q, k, v, blocks)


def test_bf16_values_beyond_fp16(device):
    q, k, v = make_qkv(device, 300)
    check(q, k, v * 1e4 + 1e5)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (7, 1)])
def test_grouped_heads(device, heads, kv_heads):
    check(*make_qkv(device, sized(device, 300, 140), batch=2, heads=heads, kv_heads=kv_heads))


def test_expanded_heads_and_batch(device):
    q, k, v = make_qkv(device, 300, batch=2, heads=3, kv_heads=1)
    check(q, k[:1].expand(2, 3, -1, -1), v.expand(2, 3, -1, -1))


def test_tokens_that_overlap_in_memory(device):
    q, k, v = make_qkv(device, 70)
    check(q[:, :, :1].expand_as(q), k.as_strided(k.shape, (0, 1024, 8, 1)), v)


@pytest.mark.one_case
@pytest.mark.parametrize(("dim", "v_dim"), [(40, 40), (72, 72), (160, 160), (256, 256), (192, 128)])
def test_head_sizes(device, dim, v_dim):
    check(
        *map(among_nans, make_qkv(device, 300, dim=dim, v_dim=v_dim, dtype=torch.float16)),
        slow=True,
    )


@pytest.mark.parametrize(
    "distort",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: x.repeat_interleave(2, 3)[..., ::2],
        lambda x: torch.nn.functional.pad(x, (0, 3))[..., :-3],
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    ],
    ids=["transposed", "stepped", "odd stride", "odd address"],
)
def test_awkward_memory_is_copied_with_a_warning(device, distort):
    qkv = [distort(x) for x in make_qkv(device, 200)]
    if device == "cpu":
        check(*qkv)
    else:
        with pytest.warns(sparge.SlowPathWarning, match="is copied"):
            check(*qkv)


def test_a_causal_capture_with_every_block_kept_is_exact(device, capture):
    qkv, options = capture
    q, k, v = (x[:, :, : sized(device, 3000, 700)].to(device) for x in qkv)
    options = options | {"is_causal": True}
    out = sparge.attention(q, k, v, sparge.MeanSim(cdfthreshd=1), **options)
    assert_attention(out, q, k, v, queries=range(0, q.shape[2], 7), **options)


@pytest.mark.parametrize(
    ("shape", "blkq"),
    [((2, 2, 3, 4), 128), ((2, 2, 3, 5), 64), ((3, 2, 3, 5), 128), ((4, 3, 5), 128)],
)
def test_a_map_that_does_not_fit(device, shape, blkq):
    mask = torch.ones(shape, dtype=torch.bool, device=device)
    with pytest.raises(ValueError, match="block map has shape"):
        blocks = sparge.BlockMap.from_mask(mask, blkq=blkq, blkk=64)
        sparge.attention(*make_qkv(device, 300, batch=2), blocks)


@pytest.mark.every_entry
@pytest.mark.parametrize("entry", [5, 2**31 - 1, 2**25, -2, -(2**31)])
def test_a_damaged_lut_ends_at_the_first_entry_out_of_range(device, entry):
    q, k, v = map(among_nans, make_qkv(device, 100, 320))
    blocks = sparge.BlockMap.from_mask(
        torch.tensor([[1, 1, 0, 0, 0]], device=device), blkq=128, blkk=64
    )
    lut = blocks.lut.clone()
    lut[..., 2:] = entry
    damaged = dataclasses.replace(blocks, lut=lut, valid_block_num=blocks.valid_block_num + 2**30)
    assert_attention(sparge.attention(q, k, v, damaged), q, k, v, blocks)
    negative = dataclasses.replace(blocks, valid_block_num=-blocks.valid_block_num)
    assert (sparge.attention(q, k, v, negative) == 0).all()


def test_a_padding_mask_is_never_ignored(device):
    q, k, v = make_qkv(device, 128, batch=2)
    mask = torch.ones(2, 1, 1, 128, dtype=torch.bool, device=device)
    with pytest.raises(TypeError, match="masks of single tokens"):
        sparge.attention(q, k, v, mask)
    mask[1, ..., 70:] = False
    assert_attention(sparge.attention(q, k, v, attn_mask=mask), q, k, v, kv_lens=[128, 70])


def test_prompt_tokens_can_be_kept_dense(device):
    q, k, v = make_qkv(device, 1024 + 77)
    mask = sparge.blockmap(q, k, topk=0.2).block_map
    mask[:, :, 1024 // 128 :] = mask[..., 1024 // 64 :] = 1
    blocks = sparge.BlockMap.from_mask(mask, blkq=128, blkk=64)
    out = sparge.attention(q, k, v, blocks)
    assert_attention(out, q, k, v, blocks)
    assert_attention(out, q, k, v, queries=range(1024, 1024 + 77))


def test_a_million_tokens(gpu):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 2**20, 128, dtype=torch.bfloat16, device=gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    blocks = sparge.blockmap(q, k, topk=0.02)
    out = sparge.attention(q, k, v, blocks)
    results = out.nbytes + blocks.lut.nbytes + blocks.block_map.nbytes
    assert torch.cuda.max_memory_allocated() - before < results + q.nbytes / 8
    assert (blocks.valid_block_num == int(0.02 * 2**14)).all()
    assert_attention(out, q, k, v, blocks, queries=range(2**20 - 1, 0, -(2**15) - 1))


@pytest.mark.parametrize(("heads", "tokens"), [(2, 2**20), (96, 200_064)])
def test_a_budget_with_offsets_past_32_bits(gpu, heads, tokens):
    qkv = [x.expand(1, heads, -1, -1) for x in clustered_qkv(gpu, tokens, heads=1, dim=128)]
    out, stats = sparge.attention(*qkv, sparge.Budget(0.02, granularity="block"), return_stats=True)
    assert torch.equal(out[:, -1], out[:, 0])
    density = stats.blocks.block_map[:, -1].float().mean().item()
    assert density == pytest.approx(0.02, rel=1e-3)
    assert error_of_last_head(out, qkv) < 0.1
    out = sparge.attention(*qkv, sparge.Within(0.02, order=stats.order, granularity="block"))
    assert error_of_last_head(out, qkv) < 0.026


@pytest.mark.parametrize(("heads", "tokens"), [(2, 2**20), (96, 200_064)])
def test_single_keys_with_offsets_past_32_bits(gpu, heads, tokens):
    """They take one slab, or what finding the order does, beyond the output and the order."""
    require_feature(gpu, "single keys")
    qkv = [x.expand(1, heads, -1, -1) for x in clustered_qkv(gpu, tokens, heads=1, dim=128)]
    for blocks, most in (sparge.Budget(0.02), 0.1), (sparge.Within(0.02), 0.026):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        out = sparge.attention(*qkv, blocks)
        extra = torch.cuda.max_memory_allocated() - before - out.nbytes - 4 * heads * tokens
        assert extra <= max(2**29, 80 * heads * tokens)
        assert error_of_last_head(out, qkv) < most
        del out


def error_of_last_head(out, qkv):
    queries = [*range(out.shape[2] - 1, 0, -out.shape[2] // 500)]
    exact = sparge.attention(qkv[0][:, :1, queries], qkv[1][:, :1], qkv[2][:, :1])
    return relative_l1(out[:, -1:, queries], exact)


def test_a_map_moves_between_devices(device):
    q, k, v = make_qkv(device, 300)
    blocks = random_map(q, k)
    moved = blocks.to(None).to(device)
    assert torch.equal(sparge.attention(q, k, v, moved), sparge.attention(q, k, v, blocks))
