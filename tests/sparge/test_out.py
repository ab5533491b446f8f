"""`out=`: the output goes to the caller's array, and nothing around it changes."""

import numpy as np
import pytest
import torch

import sparge
from tests.inputs import among_nans, make_qkv, sized
from tests.paged import as_pages, mixed_batch
from tests.variant_inputs import make_blocks


def assert_written(*inputs, **options):
    expected = sparge.attention(*inputs, **options)
    out = among_nans(torch.zeros_like(expected).view(-1, *expected.shape[-3:])).view(expected.shape)
    version = out._version
    assert sparge.attention(*inputs, out=out, **options) is out
    assert torch.equal(out, expected)
    assert out._version > version
    assert (~out._base.isnan()).sum() == out.numel()


@pytest.mark.parametrize("kind", ["dense", "keys", "Budget"])
def test_with_any_strides(device, kind):
    qkv = make_qkv(device, 130, 200, batch=sized(device, 2, 1), dim=40)
    assert_written(*qkv, make_blocks(kind, *qkv[:2]))


@pytest.mark.parametrize("layout", ["BHSD", "BSHD"])
def test_decoding_with_grouped_heads_and_split_keys(device, layout):
    qkv = make_qkv(device, 1, 2100, batch=sized(device, 2, 1), heads=4, kv_heads=2)
    assert_written(*(x if layout == "BHSD" else x.transpose(1, 2) for x in qkv), layout=layout)


def test_a_mixed_batch(device):
    (q, k, v), lengths, _ = mixed_batch(device)
    *pools, table = as_pages(k, v, lengths["kv_lens"], 16)
    assert_written(q[0].transpose(0, 1), *pools, block_table=table, **lengths)


def test_a_mask_that_moves_the_tokens():
    mask = sparge.patterns.sliding_tile((2, 8, 16), (1, 8, 8), (1, 1, 1))
    assert_written(*make_qkv("cpu", 256), attn_mask=mask)


def test_nothing_else_is_allocated_for_it(gpu):
    q, k, v = make_qkv(gpu, 4096, 64, heads=8)
    out = torch.empty_like(q)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sparge.attention(q, k, v, out=out)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes / 4


@pytest.mark.parametrize("cause", ["transposed", "it is q"])
def test_a_copy_is_reported(any_gpu, cause):
    q, k, v = make_qkv(any_gpu, 64)
    expected, out = sparge.attention(q, k, v), q if cause == "it is q" else torch.empty_like(q).mT
    with pytest.warns(sparge.SlowPathWarning, match="copied to out"):
        sparge.attention(q, k, v, out=out)
    assert torch.equal(out, expected)


def test_numpy():
    q, k, v = (x.numpy() for x in make_qkv("cpu", 9, dtype=torch.float32))
    out = np.empty_like(q)
    assert sparge.attention(q, k, v, out=out) is out
    assert (out == sparge.attention(q, k, v)).all()


@pytest.mark.slow
def test_compiled_and_differentiated(device):
    q, k, v = make_qkv(device, 70)
    expected = sparge.attention(q.requires_grad_(), k, v)
    write = torch.compile(
        lambda q, out: sparge.attention(q, k, v, out=out), fullgraph=True, backend="aot_eager"
    )
    write(q, out := torch.empty_like(expected))
    assert torch.equal(out, expected)
    assert torch.equal(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, expected)))


BAD = {
    r"out has shape \[1, 2, 4, 64\]": lambda x: x[:, :, :4],
    "out is float32, but the output is bfloat16": lambda x: x.float(),
    "read-only or broadcast": lambda x: x[:, :1].expand(x.shape),
    "out must be": lambda x: [0],
}


@pytest.mark.every_case
@pytest.mark.parametrize("message", BAD)
def test_a_bad_one_is_refused(message):
    qkv = make_qkv("cpu", 5)
    with pytest.raises((ValueError, TypeError), match=message):
        sparge.attention(*qkv, out=BAD[message](torch.empty_like(qkv[0])))
