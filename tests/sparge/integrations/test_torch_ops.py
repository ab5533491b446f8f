import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import sparge
from sparge._dropin.router_impl import RouterImpl
from sparge._dropin.torch_ops import RoutedAttention
from tests.inputs import make_qkv, random_map

BACKEND = "aot_eager"  # Traces as the default does, with no need for a C++ compiler.


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.one_case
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
@pytest.mark.parametrize("sk", [900, 2100], ids=["blocks", "keys"])
@pytest.mark.every_case
def test_compile_budget_and_reuse_without_a_graph_break(device, dynamic, sk):
    def model(q, k, v, earlier):
        prompt = [(-20, None)]
        out, stats = sparge.attention(
            q, k, v, sparge.Budget(dense_ranges=prompt), return_stats=True
        )
        return (
            out,
            stats.order.k,
            stats.blocks.block_map.flatten(),
            sparge.attention(2 * q, k, v, stats.blocks),
            sparge.attention(q, k, v, earlier),
            *sparge.attention(q, k, v, sparge.Within(0.1, order=stats.order), return_lse=True),
            sparge.attention(q, k, v, sparge.Within(0.1), is_causal=True),
            sparge.attention(q, k, v, sparge.MeanSim(topk=0.1, dense_ranges=prompt)),
        )

    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=BACKEND)
    for sq in (600, 700):
        qkv = make_qkv(device, sq, sk, v_dim=32)
        earlier = sparge.attention(*qkv, sparge.Budget(0.5), return_stats=True)[1].blocks
        torch.testing.assert_close(compiled(*qkv, earlier), model(*qkv, earlier), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_one_compiled_function_passes_from_blocks_to_keys(device):
    def model(q, k, v):
        out, stats = sparge.attention(q, k, v, sparge.Budget(), return_stats=True)
        return out, sparge.attention(2 * q, k, v, stats.blocks)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=BACKEND)
    for sk in (2000, 2100, 1900):
        qkv = make_qkv(device, 300, sk, heads=1)
        torch.testing.assert_close(compiled(*qkv), model(*qkv), rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("needs_grad", range(3))
def test_with_single_keys_forward_works_and_differentiating_raises(device, compiled, needs_grad):
    def model(*qkv):
        return sparge.attention(*qkv, sparge.Budget(granularity="key"))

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


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sparge":
            self.calls.append((op, tuple(x.detach() if torch.is_tensor(x) else x for x in args)))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_every_op_passes_opcheck(device):
    """With the arguments that the public functions give it."""
    q, k, v = make_qkv(device, 200, 300, batch=2, heads=4, kv_heads=2, v_dim=32)
    lengths = torch.tensor([300, 99], device=device)
    routed = RoutedAttention(RouterImpl(sparge.Budget(), min_tokens=0))
    with Recorder() as recorder:
        sparge.attention(q.requires_grad_(), k, v, is_causal=True, q_offset=100, softcap=20)
        sparge.attention(q, k, v, sparge.MeanSim(topk=0.5, as_spargeattn=True), kv_lens=lengths)
        for budget in sparge.Budget(granularity="key"), sparge.Budget():
            _, stats = sparge.attention(q, k, v, budget, return_stats=True)
            sparge.attention(q, k, v, stats.blocks)
        torch.ops.sparge.encode_lut(stats.blocks.block_map)
        for is_bshd in (False, True):
            arguments = (
                q.detach(),
                k,
                v,
                None,
                0.0,
                False,
                None,
                True,
                routed._handle,
                9,
                0,
                torch.arange(300, device=device) % 100 < 5 if is_bshd else None,
                is_bshd,
            )
            torch.ops.sparge.routed_attention(*arguments)
    names = {"attention", "blockmap", "budget_attention", "encode_lut", "routed_attention"}
    assert {op.overloadpacket.__name__ for op, _ in recorder.calls} == names
    for op, args in recorder.calls:
        torch.library.opcheck(op, args)
        if op.overloadpacket.__name__ in ("attention", "budget_attention"):
            with_grad = args[0].clone().requires_grad_(), *args[1:]
            torch.library.opcheck(op, with_grad, test_utils="test_autograd_registration")


@pytest.mark.parametrize(
    "blocks",
    [None, sparge.MeanSim(topk=0.5), sparge.Budget(), sparge.Budget(granularity="key")],
    ids=str,
)
def test_inductor_captures_a_graph(gpu, blocks):
    def model(q, k, v):
        return 2 * sparge.attention(2 * q, k, v, blocks, is_causal=True)

    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # It warms up, records and replays.
        qkv = make_qkv(gpu, 700, seed=seed)
        assert torch.equal(compiled(*qkv), model(*qkv))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
