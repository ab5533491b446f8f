"""Under checkpointing, the forward pass and its recomputation give one result."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import sparge
from sparge._dropin.call import IS_CHECKPOINTED
from tests.inputs import make_qkv, random_map

SELECTOR = sparge.MeanSim(topk=0.25)
patched = partial(sparge.patch, SELECTOR, min_tokens=0)
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
ignore_fallbacks = pytest.mark.filterwarnings("ignore::sparge.SlowPathWarning")


class OwnCheckpoint(torch.autograd.Function):
    """Libraries such as DeepSpeed and Stable Diffusion have one of their own."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(ctx.x), ctx.x, grad)


class CheckpointWithoutCtx(torch.autograd.Function):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs[0], inputs[1].detach().requires_grad_()

    backward = OwnCheckpoint.backward


reentrant = partial(checkpoint, use_reentrant=True)
non_reentrant = partial(checkpoint, use_reentrant=False)
CHECKPOINTS = {
    "reentrant": reentrant,
    "non-reentrant": non_reentrant,
    "nested": lambda function, x: reentrant(partial(reentrant, function), x),
    "mixed": lambda function, x: non_reentrant(partial(reentrant, function), x),
    "own": OwnCheckpoint.apply,
}


def weighted(attend, qkv):
    """A function of weights whose gradient is its result at 1, and those weights."""
    weights = torch.ones_like(qkv[0], dtype=torch.float32, requires_grad=True)
    return lambda w: attend(*qkv).float() * w, weights


@on_host_and_gpu
@pytest.mark.every_case
@pytest.mark.parametrize("where", ["inside", "outside", "thread"])
@pytest.mark.parametrize("kind", [*CHECKPOINTS, "without ctx"])
def test_the_gradient_is_that_of_the_forward_pass(device, kind, where):
    function, w = weighted(sdpa, make_qkv(device, 256))
    with patched() as router:
        with pytest.warns(sparge.SlowPathWarning, match="checkpointing"):
            out = CHECKPOINTS.get(kind, CheckpointWithoutCtx.apply)(function, w)
        if where == "inside":
            out.sum().backward()
        if where == "thread":
            with ThreadPoolExecutor() as pool:
                pool.submit(out.sum().backward).result()
    if where == "outside":
        out.sum().backward()
    assert torch.equal(w.grad, out)
    assert router.report() == sparge.Report(0, None, {}, {IS_CHECKPOINTED: 1})


@on_host_and_gpu
@ignore_fallbacks
@pytest.mark.every_case
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("patch_is_inside", [False, True])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_modes_inside_the_checkpoint(device, kind, patch_is_inside, mode):
    """A frozen teacher turns autograd off. diffusers' hooks set the patch again in each run."""

    def attend(*qkv):
        with mode(), patched() if patch_is_inside else nullcontext():
            return sdpa(*qkv)

    function, w = weighted(attend, make_qkv(device, 256))
    with nullcontext() if patch_is_inside else patched():
        out = CHECKPOINTS[kind](function, w)
    out.sum().backward()
    assert torch.equal(w.grad, out)


@on_host_and_gpu
@pytest.mark.every_case
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_inference_stays_sparse(device, kind, mode):
    function, w = weighted(sdpa, qkv := make_qkv(device, 256))
    with mode(), patched():
        out = CHECKPOINTS[kind](function, w)
    assert torch.equal(out, sparge.attention(*qkv, SELECTOR).float())


def test_a_frozen_call_beside_a_checkpoint_stays_sparse():
    function, w = weighted(sdpa, qkv := make_qkv("cpu", 256))
    with patched():
        non_reentrant(torch.sin, function(w)).sum().backward()
    expected = sparge.attention(*qkv, SELECTOR).float()
    assert torch.equal(w.grad, expected.cos() * expected)


@on_host_and_gpu
@ignore_fallbacks
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_the_drop_in_with_a_query_that_is_trained(device, kind):
    q, k, v = make_qkv(device, 256)
    attend = partial(sparge.scaled_dot_product_attention, key=k, value=v, blocks=SELECTOR)
    out = CHECKPOINTS[kind](attend, q.requires_grad_())
    assert torch.equal(out, attend(q))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_given_map_serves_both_passes(kind):
    qkv = make_qkv("cpu", 256)
    blocks = random_map(*qkv[:2])
    for attend in (sparge.attention, sparge.scaled_dot_product_attention):
        function, w = weighted(partial(attend, blocks=blocks), qkv)
        CHECKPOINTS[kind](function, w).sum().backward()
        assert torch.equal(w.grad, sparge.attention(*qkv, blocks).float())


@on_host_and_gpu
@ignore_fallbacks
@pytest.mark.slow
@pytest.mark.parametrize("compiles", ["the checkpoint", "the function"])
@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_compiled_code(device, kind, compiles):
    def run(w):
        return checkpoint(function, w, use_reentrant=kind == "reentrant")

    torch.compiler.reset()
    function, w = weighted(sdpa, qkv := make_qkv(device, 256))
    if compiles == "the function":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    else:
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    for _ in range(2):  # Inference and training must not take each other's choice from a graph.
        with patched(), torch.no_grad():
            assert torch.equal(run(w), sparge.attention(*qkv, SELECTOR).float())
        with patched():
            out = run(w)
        w.grad = None
        out.sum().backward()
        assert torch.equal(w.grad, out)


@ignore_fallbacks
@pytest.mark.slow
def test_the_compiled_drop_in_refuses_a_reentrant_checkpoint():
    torch.compiler.reset()
    q, k, v = make_qkv("cpu", 256)
    attend = torch.compile(sparge.scaled_dot_product_attention, backend="aot_eager")
    out = reentrant(lambda q: attend(2 * q, k, v, blocks=sparge.Budget()), q.requires_grad_())
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        out.sum().backward()
