"""Token masks under torch.compile, autograd, vmap and CUDA graphs."""

import random

import pytest
import torch

import sparge
from sparge._classify import api
from tests.inputs import make_qkv
from tests.token_masks import block_causal, random_token_mask


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    torch.compiler.reset()
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.mark.parametrize("kind", ["ranges", "boolean", "additive", "prebuilt"])
@pytest.mark.parametrize("blocks", [None, sparge.Budget(0.4), sparge.MeanSim(topk=0.4)], ids=repr)
def test_compiled(device, kind, blocks):
    def attend(qkv, mask):
        return sparge.attention(*qkv, blocks, return_lse=True, **mask)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for tokens in 300, 450, 520:  # The second makes the lengths symbolic.
        qkv = make_qkv(device, tokens, heads=1)
        if kind == "prebuilt":
            options = {"order": torch.arange(tokens).flip(0), "device": device}
            mask = {
                "attn_mask": sparge.token_mask((tokens,) * 2, mask_mod=block_causal(99), **options)
            }
        else:
            mask = random_token_mask(kind, random.Random(1), device, 1, 1, tokens, tokens)
        assert all(map(torch.equal, compiled(qkv, mask), attend(qkv, mask)))


def test_a_bare_function_is_refused_in_compiled_code():
    torch.compiler.reset()
    attend = torch.compile(sparge.attention, fullgraph=True, backend="eager")
    with pytest.raises(Exception, match=r"Classify it once, outside that code"):
        attend(*make_qkv("cpu", 16), mask_mod=block_causal(4))


@pytest.mark.parametrize("kind", ["ranges", "additive"])
def test_the_op_that_classifies(kind):
    from sparge._classify.torch_ops import _classify

    mask = random_token_mask(kind, random.Random(0), "cpu", 1, 1, 200, 300)
    x = api.as_sources(
        (1, 1, 200, 300), torch.device("cpu"), None, *map(mask.get, ("attn_mask", "key_ranges"))
    )
    torch.library.opcheck(_classify, (x.attn_mask, x.key_ranges, list(x.shape), "auto"))


def test_a_bias_that_needs_a_gradient_is_not_taken_for_a_constant():
    out = sparge.attention(*make_qkv("cpu", 16), attn_mask=torch.zeros(16, 16, requires_grad=True))
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


def test_vmap_over_masks():
    qkv = make_qkv("cpu", 150, heads=1)
    masks = torch.rand(2, 150, 150, generator=torch.Generator().manual_seed(0)) < 0.5
    outs = torch.vmap(lambda mask: sparge.attention(*qkv, attn_mask=mask))(masks)
    assert torch.equal(outs, torch.stack([sparge.attention(*qkv, attn_mask=x) for x in masks]))


@pytest.mark.parametrize("kind", ["function", "ranges", "boolean", "additive"])
def test_a_call_waits_for_nothing_and_a_graph_follows_the_mask(gpu, kind):
    qkv, budget = make_qkv(gpu, 1500), sparge.Budget(0.3)
    mask = random_token_mask(kind, random.Random(0), gpu, 1, 2, 1500, 1500)
    (given,) = mask.values()
    table = given if kind != "function" else given.__closure__[1].cell_contents
    before = sparge.attention(*qkv, budget, **mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sparge.attention(*qkv, budget, **mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sparge.attention(*qkv, budget, **mask)
    table.copy_(table.roll(200, -1) if kind in ("boolean", "additive") else table + 200)
    graph.replay()
    assert torch.equal(out, sparge.attention(*qkv, budget, **mask))
    assert not torch.equal(out, before)


def test_a_long_mask_takes_room_for_its_partial_blocks_alone(gpu):
    qkv, ids = make_qkv(gpu, 2**17, heads=1), torch.arange(2**17, device=gpu) // 3000
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = sparge.attention(*qkv, mask_mod=lambda b, h, q, k: ids[q] == ids[k])
    assert torch.cuda.max_memory_allocated() - before < 2**26
    assert torch.equal(
        out, sparge.attention(*qkv, key_ranges=torch.stack([ids, ids + 1], 1) * 3000)
    )
