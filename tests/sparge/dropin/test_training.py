"""`patch(train=True)`: sparse in both passes, under every kind of checkpoint."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import sparge
from sparge._dropin.router_impl import MAY_DIFFER
from tests.inputs import make_qkv
from tests.sparge.dropin.test_checkpointing import (
    CHECKPOINTS,
    CheckpointWithoutCtx,
    on_host_and_gpu,
)
from tests.supports import require_feature
from tests.truth.gradients import noise_like

LAYERS = sparge.MeanSim(topk=0.25), None, sparge.Budget(0.4), sparge.MeanSim(topk=0.7)
KINDS = CHECKPOINTS | {
    "none": lambda function, x: function(x),
    "twice non-reentrant": lambda f, x: CHECKPOINTS["non-reentrant"](
        lambda y: CHECKPOINTS["non-reentrant"](f, 1 * y).tanh(), x
    ),
}
training = partial(sparge.patch, min_tokens=0, train=True)


@pytest.fixture(autouse=True)
def backward_pass(request):
    if "device" in request.fixturenames:
        require_feature(request.getfixturevalue("device"), "the backward pass")


def model(x, wrap, attends):
    """Two checkpoints of two layers each."""
    for pair in attends[:2], attends[2:]:
        x = wrap(lambda y, pair=pair: (pair[1](*[pair[0](y, y, y) + y] * 3) + y) / 8, x)
    return x


def as_called(blocks):
    return partial(sparge.attention, blocks=blocks)


def gradient(out, x):
    x.grad = None
    out.backward(noise_like(out))
    return x.grad


@on_host_and_gpu
@pytest.mark.every_case
@pytest.mark.parametrize("where", ["inside", "outside", "thread"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_layer_has_its_own_blocks_in_both_passes(device, kind, where):
    x = make_qkv(device, 256)[0].requires_grad_()
    with training(lambda layer, step: LAYERS[layer % 4]) as router:
        out = model(x, KINDS[kind], [sdpa] * 4)
        found = gradient(out, x) if where == "inside" else None
    if where == "thread":
        with ThreadPoolExecutor() as pool:
            found = pool.submit(gradient, out, x).result()
    found = gradient(out, x) if found is None else found
    expected = model(x, KINDS[kind], [*map(as_called, LAYERS)])
    assert torch.equal(out, expected)
    assert torch.equal(found, gradient(expected, x))
    assert (router.report().sparse, sum(router.report().dense.values())) == (3, 1)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_it_means_blocks_with_or_without_a_gradient(needs_gradient):
    q, k, v = make_qkv("cpu", 130, 2100, heads=1)
    with training(sparge.Budget(0.3)):
        out = sdpa(q.requires_grad_(needs_gradient), k, v)
    assert torch.equal(out, sparge.attention(q, k, v, sparge.Budget(0.3, granularity="block")))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_patch_inside_a_checkpoint_stays_inside(kind):
    def function(y):
        y = sdpa(y, y, y)
        with training(LAYERS[0]):
            return sdpa(y, y, y)

    x = make_qkv("cpu", 256)[0].requires_grad_()
    assert torch.equal(gradient(CHECKPOINTS[kind](function, x), x), gradient(function(x), x))


def test_offloading_is_no_checkpoint():
    x = make_qkv("cpu", 256)[0].requires_grad_()
    with training(LAYERS[0]), torch.autograd.graph.save_on_cpu():
        out = sdpa(x, x, x)
    assert torch.equal(gradient(out, x), gradient(sparge.attention(x, x, x, LAYERS[0]), x))


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_a_checkpoint_frees_its_tensors_with_no_garbage_collection(kind):
    x = make_qkv("cpu", 256)[0].requires_grad_()
    gc.disable()
    try:
        with training(LAYERS[0]):
            out = CHECKPOINTS[kind](lambda y: sdpa(y, y, y), saved := 2 * x)
        alive = weakref.ref(saved)
        del saved, out
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["a float mask", "no ctx"])
def test_a_call_whose_recomputation_could_differ_falls_back_in_both_passes(kind):
    def function(y):
        return sdpa(y, y, y, y[..., :1].mT.tanh() if kind == "a float mask" else None)

    x = make_qkv("cpu", 256)[0].requires_grad_()
    wrap = CheckpointWithoutCtx.apply if kind == "no ctx" else CHECKPOINTS["reentrant"]
    with pytest.warns(sparge.SlowPathWarning, match="could differ|of its mask"):
        with training(LAYERS[0]) as router:
            out = wrap(function, x)
        found = gradient(out, x)
    assert router.report().passed_on == {MAY_DIFFER: 1}
    assert torch.equal(found, gradient(function(x), x))


def test_a_float_mask_in_a_non_reentrant_checkpoint_is_sparse():
    x = make_qkv("cpu", 256)[0].requires_grad_()
    mask = noise_like(x.new_empty(256, 256))
    with training(LAYERS[0]):
        out = checkpoint(sdpa, x, x, x, mask, use_reentrant=False)
    expected = sparge.attention(x, x, x, LAYERS[0], attn_mask=mask)
    assert torch.equal(gradient(out, x), gradient(expected, x))


@pytest.mark.slow
def test_flex_attention_stays_with_torch(gpu):
    x = make_qkv(gpu, 256)[0].requires_grad_()
    with training(LAYERS[0]) as router, pytest.warns(sparge.SlowPathWarning):
        gradient(flex_attention(x, x, x), x)
    assert ["flex_attention" in reason for reason in router.report().passed_on] == [True]


@on_host_and_gpu
@pytest.mark.slow
@pytest.mark.parametrize("blocks", LAYERS[:3:2], ids=["MeanSim", "Budget"])
@pytest.mark.parametrize("kind", ["none", "reentrant", "non-reentrant", "compiled too"])
def test_compiled_code(device, kind, blocks):
    def layer(y):
        return sdpa(y, y, y, is_causal=True)

    torch.compiler.reset()
    x, backend = make_qkv(device, 256)[0].requires_grad_(), "aot_eager"
    compiled = partial(torch.compile, fullgraph=True, backend=backend)
    if kind == "compiled too":
        run = compiled(lambda y: checkpoint(layer, y, use_reentrant=False))
    else:
        run = partial(KINDS[kind], compiled(layer))
    expected = sparge.attention(x, x, x, blocks, is_causal=True)
    with training(blocks) as router:
        out = run(x)
    assert torch.equal(out, expected)
    assert torch.equal(gradient(out, x), gradient(expected, x))
    assert router.report().sparse == 1


@pytest.mark.parametrize(
    ("blocks", "settings", "message"),
    [
        (sparge.Budget(granularity="key"), {}, "Single keys have no backward pass"),
        (sparge.Budget(), {"reuse_steps": 2}, "With train=True, leave it at 1"),
    ],
)
def test_refusals(blocks, settings, message):
    with pytest.raises(ValueError, match=message), training(blocks, torch.nn.ReLU(), **settings):
        pass
