import pytest
import torch
from torch.autograd import forward_ad

import sparge
from tests.inputs import make_qkv, random_map

BACKEND = "aot_eager"  # Traces as the default does, with no need for a C++ compiler.


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_without_a_graph_break(device, dynamic):
    def model(q, k, v, offsets, given):
        rule = sparge.MeanSim(topk=0.5, simthreshd1=[0.1, None])
        own = sparge.blockmap(q, k, cdfthreshd=0.7, is_causal=True, q_offset=offsets)
        edited = sparge.BlockMap.from_mask(own.block_map == 0, blkq=128, blkk=64)
        return (
            sparge.attention(q, k, v, rule, is_causal=True, q_offset=k.shape[2] - q.shape[2]),
            *sparge.attention(q, k, v, own, scale=0.2, return_lse=True),
            sparge.attention(q, k, v, edited),
            sparge.attention(q, k, v, given),
            sparge.attention(*(x.transpose(1, 2) for x in (q, k, v)), layout="BSHD"),
        )

    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=BACKEND)
    for sq in (200, 300):
        q, k, v = make_qkv(device, sq, 500, v_dim=32)
        arguments = q, k, v, torch.tensor([90], device=device), random_map(q, k)
        torch.testing.assert_close(compiled(*arguments), model(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_budget_and_reuse_without_a_graph_break(device, dynamic):
    def model(q, k, v, earlier):
        prompt = [(-20, None)]
        out, stats = sparge.attention(
            q, k, v, sparge.Budget(dense_ranges=prompt), return_stats=True
        )
        return (
            out,
            stats.order.k,
            sparge.attention(2 * q, k, v, stats.blocks),
            sparge.attention(q, k, v, earlier),
            *sparge.attention(q, k, v, sparge.Within(0.1, order=stats.order), return_lse=True),
            sparge.attention(q, k, v, sparge.Within(0.1), is_causal=True),
            sparge.attention(q, k, v, sparge.MeanSim(topk=0.1, dense_ranges=prompt)),
        )

    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=BACKEND)
    for sq in (600, 700):
        qkv = make_qkv(device, sq, 900, v_dim=32)
        earlier = sparge.attention(*qkv, sparge.Budget(0.5), return_stats=True)[1].blocks
        torch.testing.assert_close(compiled(*qkv, earlier), model(*qkv, earlier), rtol=0, atol=0)


@pytest.mark.parametrize(
    "blocks", [sparge.MeanSim(topk=0.5), sparge.Budget()], ids=["rule", "budget"]
)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("needs_grad", range(3))
def test_forward_works_and_differentiating_raises(device, compiled, needs_grad, blocks):
    def model(*qkv):
        return sparge.attention(*qkv, blocks)

    qkv = make_qkv(device, 200)
    expected = model(*qkv)
    qkv[needs_grad].requires_grad_()
    out = (torch.compile(model, fullgraph=True, backend=BACKEND) if compiled else model)(*qkv)
    assert torch.equal(out, expected)
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


def test_forward_mode_raises_too(device):
    q, k, v = make_qkv(device, 100)
    with forward_ad.dual_level():
        assert sparge.attention(q, k, v).shape == q.shape
        with pytest.raises(RuntimeError, match="cannot be differentiated"):
            sparge.attention(q, forward_ad.make_dual(k, torch.ones_like(k)), v)
