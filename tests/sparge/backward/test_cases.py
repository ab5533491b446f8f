"""Inputs that have broken the backward passes of other libraries, and the error beside torch's."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sparge
from tests.inputs import among_nans, make_qkv, random_map, sized
from tests.sparge.backward.calls import gradients_of
from tests.truth import checked_gradients
from tests.truth.gradients import judged_over_draws, noise_like
from tests.truth.masks import in_map, in_reach


def assert_as_near_as_sdpa(qkv, blocks=None, is_causal=False):
    q, k, _ = qkv
    queries = torch.arange(q.shape[2], device=q.device)
    masks = {"is_causal": is_causal}
    if blocks is not None:
        seen = in_map(blocks, queries, k.shape[2]) & in_reach(queries, k.shape[2], is_causal)
        masks = {"attn_mask": seen}

    def draw(seed, errors):
        d_out = noise_like(q, seed)
        ours = gradients_of(sparge.attention, qkv, d_out, blocks=blocks, is_causal=is_causal)
        theirs = gradients_of(sdpa, qkv, d_out, **masks)
        exact = gradients_of(sdpa, [x.double() for x in qkv], d_out, **masks)
        for own, other, truth, gathered in zip(ours, theirs, exact, errors, strict=True):
            gathered.add(own, [other], truth)

    judged_over_draws(draw)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("kind", ["dense", "causal", "a map"])
def test_the_error_is_within_twice_that_of_torchs_sdpa(device, kind, dim, dtype):
    qkv = make_qkv(
        device, sized(device, 1500, 200), heads=sized(device, 4, 1), dim=dim, dtype=dtype
    )
    blocks = None
    if kind == "a map":
        mask = random_map(*qkv[:2], 128, 128).block_map
        mask[..., 0] = 1  # SDPA needs a key for each query.
        blocks = sparge.BlockMap.from_mask(mask, blkq=128, blkk=128)
    assert_as_near_as_sdpa(qkv, blocks, kind == "causal")


def test_logits_in_the_hundreds(device):
    q, k, v = make_qkv(device, sized(device, 700, 140), heads=1)
    assert (7 * q.float() @ (7 * k.float()).mT / 8).max() > 100
    assert_as_near_as_sdpa((7 * q, 7 * k, v))


def test_one_query_and_one_key(device):
    """dP - delta is 0 but for float32's rounding, which is 2**-20 of these dot products."""
    qkv = [3 * x for x in make_qkv(device, 1, heads=3, dim=16, dtype=torch.float16)]
    d_out = 3 * noise_like(qkv[0])
    dq, dk, dv = gradients_of(sparge.attention, qkv, d_out)
    assert torch.equal(dv, d_out)
    assert max(dq.abs().max(), dk.abs().max()) < 1e-4


def test_one_row_in_the_last_block(device):
    checked_gradients(*make_qkv(device, sized(device, 1025, 257), heads=1))


@pytest.mark.every_entry
@pytest.mark.parametrize("kind", ["transposed", "sliced", "every other column", "shifted", "a sum"])
def test_d_out_may_have_any_strides(device, kind):
    qkv = make_qkv(device, 70, batch=2, heads=2)
    d_out = noise_like(qkv[0])
    strided = {
        "transposed": d_out.transpose(1, 2).contiguous().transpose(1, 2),
        "sliced": among_nans(d_out),
        "every other column": d_out.repeat_interleave(2, 3)[..., ::2],
        "shifted": torch.cat([d_out.new_zeros(1), d_out.flatten()])[1:].view(d_out.shape),
        "a sum": d_out.new_ones(()).expand(d_out.shape),
    }[kind]
    expected = gradients_of(sparge.attention, qkv, strided.clone().contiguous())
    assert all(map(torch.equal, gradients_of(sparge.attention, qkv, strided), expected))


def test_q_k_and_v_are_read_in_place_among_nans(device):
    qkv = make_qkv(device, 70, 150, batch=2, heads=1, dim=40)
    expected = gradients_of(sparge.attention, qkv)
    assert all(map(torch.equal, gradients_of(sparge.attention, map(among_nans, qkv)), expected))


def test_varlen_keys_with_no_queries_at_a_head_size_of_256(device):
    qkv = make_qkv(device, 70, 200, heads=1, dim=256)
    varlen = {"cu_seqlens_q": [0, 0, 70, 70], "cu_seqlens_k": [0, 50, 130, 200]}
    ours = gradients_of(sparge.attention, qkv, **varlen)
    alone = gradients_of(sparge.attention, [qkv[0], *(x[:, :, 50:130] for x in qkv[1:])])
    torch.testing.assert_close(ours[0], alone[0])
    for own, expected in zip(ours[1:], alone[1:], strict=True):
        torch.testing.assert_close(own[:, :, 50:130], expected)
        assert not own[:, :, :50].any() and not own[:, :, 130:].any()


@pytest.mark.parametrize("filler", [3e38, torch.nan])
@pytest.mark.parametrize("how", ["cu_seqlens", "attn_mask"])
def test_padding_rows_of_q_and_d_out_may_hold_anything(device, how, filler):
    q, k, v = make_qkv(device, 128, 100, heads=1)
    is_padding = (torch.arange(128, device=device) >= 77)[:, None]
    masks = {"attn_mask": ~is_padding.expand(128, 100)}
    if how == "cu_seqlens":
        masks = {"cu_seqlens_q": [0, 77], "cu_seqlens_k": [0, 100]}

    def gradients(value):
        padded_q, d_out = (x.masked_fill(is_padding, value) for x in (q, noise_like(q)))
        return gradients_of(sparge.attention, (padded_q, k, v), d_out, **masks)

    assert all(map(torch.equal, gradients(filler), gradients(0)))


def test_a_q_block_that_keeps_nothing_and_a_k_block_that_nobody_keeps(device):
    mask = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 0, 1]], device=device)
    blocks = sparge.BlockMap.from_mask(mask, blkq=64, blkk=64)
    for gradient in checked_gradients(*make_qkv(device, 192, heads=1), blocks):
        assert not gradient[:, :, 64:128].any()


def test_dq_draws_on_all_channels_of_a_narrower_v(device):
    qkv = make_qkv(device, 70, heads=1, dim=192, v_dim=128)
    checked_gradients(*qkv)
    d_out = torch.zeros_like(qkv[2])
    d_out[..., -1] = 1
    assert gradients_of(sparge.attention, qkv, d_out)[0].ne(0).float().mean() > 0.99


def test_a_damaged_lut_reads_nothing_outside_the_tensors(any_gpu):
    qkv = make_qkv(any_gpu, 130, 200, heads=1)
    blocks = random_map(*qkv[:2], 64, 64)
    blocks.lut[0, 0] = torch.tensor([[1, 9, 1, 1], [-1, 2, 0, 0], [0, 0, 0, 2**31 - 1]])
    blocks.valid_block_num[0, 0] = torch.tensor([99, 2, -5])
    assert all(x.isfinite().all() for x in gradients_of(sparge.attention, qkv, blocks=blocks))
