"""Logits that jump past the running row_max, so that a guess at it goes wrong."""

import pytest
import torch

import sparge
from tests.inputs import make_qkv
from tests.truth.calls import checked_attention

dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
RISING = slice(3, None, 37)  # Of the queries


def with_jumps(device, dtype, jump):
    """The first column raises the logits of a few queries at key 300, and again at key 600."""
    q, k, v = make_qkv(device, 128, 768, heads=1, dtype=dtype)
    q[..., 0] = 0
    q[:, :, RISING, 0] = 8
    k[..., 0] = jump * (torch.arange(768, device=device) // 300)
    return q, k, v


@pytest.mark.every_entry
@dtypes
@pytest.mark.parametrize("jump", [9, 14, 24, 100, 6000])
def test_a_jump_within_and_beyond_the_range_of_p(device, dtype, jump):
    checked_attention(*with_jumps(device, dtype, jump))


@dtypes
def test_a_jump_changes_no_bit_of_the_other_queries(any_gpu, dtype):
    q, k, v = with_jumps(any_gpu, dtype, 100)
    q[:, :, 5, 0] = 0.7  # It rises too, within the headroom.
    calm = q.clone()
    calm[:, :, RISING] = 0
    results = [sparge.attention(x, k, v) for x in (q, calm)]
    for out in results:
        out[:, :, RISING] = 0
    assert torch.equal(*results)
