"""Learned sinks: one more logit in each head's softmax, whose value is 0."""

import pytest
import torch

import sparge
from tests.inputs import make_qkv, sized
from tests.paged import as_fp8_cache, checked_paged, mixed_batch
from tests.truth import checked_attention, checked_gradients
from tests.truth.gradients import noise_like
from tests.variant_inputs import make_blocks


def sinks_for(q):
    return torch.linspace(2, 7, q.shape[1]).tolist()


@pytest.mark.parametrize("kind", ["dense", "Budget", "64x64", "int8_fp8"])
def test_each_kind_of_blocks(device, kind):
    qkv = make_qkv(device, 130, 200, kv_heads=1)
    options = {"precision": kind} if kind == "int8_fp8" else {"blocks": make_blocks(kind, *qkv[:2])}
    checked_attention(*qkv, sinks=sinks_for(qkv[0]), is_causal=True, q_offset=-3, **options)


@pytest.mark.one_case
@pytest.mark.parametrize("sk", [330, 2100])  # With one split, and with several
def test_single_keys_keep_their_share_of_the_softmax(device, sk):
    qkv = make_qkv(device, 100, sk, heads=sized(device, 2, 1))
    blocks, sinks = make_blocks("keys", *qkv[:2]), torch.tensor(sinks_for(qkv[0]), device=device)
    plain, plain_lse = sparge.attention(*qkv, blocks, return_lse=True)
    out, lse = sparge.attention(*qkv, blocks, return_lse=True, sinks=sinks)
    torch.testing.assert_close(lse, plain_lse.logaddexp(sinks[:, None]))
    expected = plain * (plain_lse - sinks[:, None]).sigmoid()[..., None]
    torch.testing.assert_close(out.float(), expected, rtol=2**-7, atol=1e-5)


def test_decoding_with_split_keys(device):
    qkv = make_qkv(device, 1, sized(device, 9000, 2100), heads=4, kv_heads=sized(device, 2, 1))
    checked_attention(*qkv, sinks=[9, -torch.inf, 200, 11])


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_mixed_batch_under_a_window(device, is_fp8):
    qkv, lengths, offsets = mixed_batch(device)
    qkv, scales = as_fp8_cache(qkv) if is_fp8 else (qkv, {})
    options = {"q_offset": offsets, "window_size": (127, 0), "sinks": sinks_for(qkv[0])}
    checked_paged(qkv, None, lengths, **options, **scales)


def test_a_sequence_with_no_keys_has_its_sinks_for_an_lse(device):
    varlen = {"cu_seqlens_q": [1, 3], "cu_seqlens_k": [0, 0]}
    out, lse = sparge.attention(*make_qkv(device, 3), sinks=[1, 2], return_lse=True, **varlen)
    assert not out.any()
    torch.testing.assert_close(lse[0].cpu(), torch.tensor([[-torch.inf, 1, 1], [-torch.inf, 2, 2]]))


def test_gradients_of_q_k_and_v(device):
    qkv = make_qkv(device, 130, 200, kv_heads=1)
    checked_gradients(*qkv, sinks=sinks_for(qkv[0]), is_causal=True)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_their_own_gradient(device, compiled):
    q, k, v = make_qkv(device, 70, 130, batch=2, dtype=torch.float16)
    sinks = torch.tensor(sinks_for(q), device=device, requires_grad=True)

    def attend(sinks):
        return sparge.attention(q, k, v, sinks=sinks, return_lse=True)

    results = (torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend)(
        sinks
    )
    noise = [noise_like(x) for x in results]
    logits = q.double() @ k.double().mT / 8
    lse = logits.logsumexp(3).logaddexp(sinks.double()[:, None])
    exact = (logits - lse[..., None]).exp() @ v.double(), lse
    expected = torch.autograd.grad(exact, sinks, [x.double() for x in noise])
    torch.testing.assert_close(
        torch.autograd.grad(results, sinks, noise), expected, rtol=5e-3, atol=5e-3
    )


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("sinks has 3 values", {"sinks": [1, 2, 3]}),
        ("sinks is NaN", {"sinks": torch.nan}),
        ("sinks holds inf", {"sinks": [0, torch.inf]}),
        ("additive attn_mask", {"sinks": 1, "attn_mask": torch.eye(5)}),
    ],
)
def test_bad_sinks(message, options):
    with pytest.raises(ValueError, match=message):
        sparge.attention(*make_qkv("cpu", 5), **options)
