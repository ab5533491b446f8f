"""The backward pass under torch's machinery, and what it refuses."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sparge
from sparge import patterns
from sparge._support import BACKWARD
from tests.inputs import make_qkv, random_map
from tests.sparge.backward.calls import gradients_of
from tests.supports import require_feature
from tests.truth import assert_gradients, relative_l1
from tests.truth.gradients import noise_like
from tests.variant_inputs import as_fp8

BUDGET = sparge.Budget(0.5, granularity="block")
SELECTORS = {"dense": None, "MeanSim": sparge.MeanSim(topk=0.5), "Budget": BUDGET}
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
each_selector = pytest.mark.parametrize("blocks", SELECTORS.values(), ids=SELECTORS)


def are_equal(first, second):
    return all(map(torch.equal, first, second))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sparge":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


@on_host_and_gpu
@pytest.mark.slow
@each_selector
def test_opcheck(device, blocks):
    with Recorder() as recorder:
        gradients_of(sparge.attention, make_qkv(device, 140, 200, kv_heads=1), blocks=blocks)
    assert sum("attention" in op.name() for op in recorder.calls) == 2
    for op, args in recorder.calls.items():
        leaves = [x.detach().requires_grad_("backward" not in op.name()) for x in args[:2]]
        others = [x.detach() if torch.is_tensor(x) else x for x in args[2:]]
        torch.library.opcheck(op, (*leaves, *others))


@on_host_and_gpu
@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@each_selector
def test_compiled_with_no_graph_break(device, blocks, dynamic):
    def attend(q, k, v):
        out, lse = sparge.attention(q, k, v, blocks, layout="BSHD", return_lse=True, kv_lens=190)
        return torch.cat([out.float(), lse.mT[..., None]], 3)

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend=backend)
    for tokens in 200, 330:
        qkv = [x.transpose(1, 2) for x in make_qkv(device, tokens, heads=4, kv_heads=2)]
        assert are_equal(gradients_of(compiled, qkv), gradients_of(attend, qkv))


@on_host_and_gpu
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("attend", [sparge.attention, sparge.scaled_dot_product_attention])
@each_selector
def test_checkpointing(device, blocks, attend, use_reentrant):
    require_feature(device, BACKWARD)
    qkv = [x.requires_grad_() for x in make_qkv(device, 300)]
    out = checkpoint(partial(attend, blocks=blocks), *qkv, use_reentrant=use_reentrant)
    out.backward(noise_like(out))
    assert are_equal([x.grad for x in qkv], gradients_of(sparge.attention, qkv, blocks=blocks))


@on_host_and_gpu
@pytest.mark.parametrize("attend", [sparge.attention, sparge.scaled_dot_product_attention])
def test_autocast(device, attend):
    require_feature(device, BACKWARD)
    qkv = make_qkv(device, 300, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = gradients_of(attend, qkv, blocks=BUDGET)
    expected = gradients_of(sparge.attention, [x.bfloat16() for x in qkv], blocks=BUDGET)
    assert are_equal(found, [x.float() for x in expected])


@each_selector
def test_a_cuda_graph_of_both_passes_serves_new_inputs(gpu, blocks):
    """So nothing waits for the device."""
    qkv, lengths = make_qkv(gpu, 3000, kv_heads=1), torch.tensor([2900], device=gpu)
    step = partial(
        gradients_of, sparge.attention, qkv, noise_like(qkv[0]), blocks=blocks, kv_lens=lengths
    )
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    for x, new in zip(qkv, make_qkv(gpu, 3000, kv_heads=1, seed=5), strict=True):
        x.copy_(new)
    lengths.fill_(1500)
    graph.replay()
    assert are_equal(found, step())


@each_selector
def test_a_step_frees_its_tensors_with_no_garbage_collection(blocks):
    gradients_of(sparge.attention, qkv := make_qkv("cpu", 140), blocks=blocks)
    gc.disable()
    try:
        out = sparge.attention(q := qkv[0].clone().requires_grad_(), *qkv[1:], blocks)
        out.backward(out)
        alive = weakref.ref(q), weakref.ref(out)
        del q, out
        assert [x() for x in alive] == [None, None]
    finally:
        gc.enable()


def test_memory_grows_with_the_length_and_the_map_alone(gpu):
    def beyond_gradients(tokens):
        qkv = torch.randn(3, 1, 1, tokens, 64, device=gpu, dtype=torch.bfloat16).unbind()
        out = sparge.attention(*[x.requires_grad_() for x in qkv], is_causal=True)
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        torch.autograd.grad(out, qkv, out)
        return torch.cuda.max_memory_allocated() - before - 3 * out.nbytes

    assert beyond_gradients(2**18) - beyond_gradients(2**16) < 16 * 2**18


@on_host_and_gpu
@pytest.mark.parametrize("trained", range(3))
def test_one_operand_alone_and_the_lse_alone(device, trained):
    qkv = make_qkv(device, 140)
    leaf = qkv[trained].requires_grad_()
    lse = sparge.attention(*qkv, return_lse=True)[1]
    (found,) = torch.autograd.grad(lse.sum(), leaf)
    expected = gradients_of(lambda *x: sparge.attention(*x, return_lse=True)[1], qkv, lse**0)
    assert_gradients(expected, qkv, None, torch.zeros_like(qkv[2]), lse.detach() ** 0)
    assert torch.equal(found, expected[trained])


@on_host_and_gpu
@pytest.mark.parametrize("name", ["block_causal", "sliding_tile", "radial", "BlockMask"])
def test_patterns(device, name):
    grid, qkv = (4, 8, 12), make_qkv(device, 384)
    if name == "BlockMask":
        mask = create_block_mask(lambda b, h, i, j: i // 96 >= j // 96, 1, 1, 384, 384, device)
    else:
        sizes = {"tile": (2, 4, 4), "window": (1, 1, 3)} if name == "sliding_tile" else {}
        mask = getattr(patterns, name)(grid, **sizes, device=device)
    eye = torch.eye(384, device=device, dtype=torch.bfloat16).split(192, 1)
    zeros = torch.zeros_like(qkv[0][:, :1])
    seen = torch.cat([sparge.attention(zeros, zeros, x[None, None], mask) > 0 for x in eye], 3)
    assert not seen.all()
    found = gradients_of(sparge.attention, qkv, blocks=mask)
    assert_gradients(found, qkv, None, noise_like(qkv[2]), attn_mask=seen)


@on_host_and_gpu
@pytest.mark.parametrize(
    "kind", ["padding", "padded queries", "additive", "a shared batch", "3 axes"]
)
def test_the_drop_in_has_torchs_gradients(device, kind):
    require_feature(device, BACKWARD)
    q, k, v = make_qkv(device, 200, batch=2)
    kept = torch.arange(200, device=device) < torch.tensor([[150], [70]], device=device)
    mask = {
        "padding": kept[:, None, None],
        "padded queries": kept[:, None, None] & kept[:, None, :, None],
        "additive": noise_like(q.new_empty(200, 200)),
    }.get(kind)
    qkv = {"a shared batch": (q, k[:1], v[:1]), "3 axes": (q[0], k[0], v[0])}.get(kind, (q, k, v))
    found = gradients_of(sparge.scaled_dot_product_attention, qkv, attn_mask=mask)
    mask = mask.double() if kind == "additive" else mask
    exact = gradients_of(sdpa, [x.double() for x in qkv], attn_mask=mask)
    assert max(map(relative_l1, found, exact)) < 0.02


@pytest.mark.parametrize("cause", ["keys", "a mask"])
def test_the_drop_in_falls_back_where_sparge_has_no_gradient(cause):
    qkv, mask = make_qkv("cpu", 70), torch.zeros(70, 70, dtype=torch.bfloat16)
    blocks = sparge.Budget(0.5) if cause == "keys" else BUDGET
    options = {"attn_mask": mask.requires_grad_(cause == "a mask")}
    with pytest.warns(sparge.SlowPathWarning, match="granularity" if cause == "keys" else "mask"):
        found = gradients_of(sparge.scaled_dot_product_attention, qkv, blocks=blocks, **options)
    assert are_equal(found, gradients_of(sdpa, qkv, **options))


def refused_calls(device):
    qkv, table = make_qkv(device, 140), torch.ones(2, device=device, requires_grad=True)
    stored, scales = as_fp8(qkv)
    bias = torch.zeros(140, 140, device=device, requires_grad=True)
    return {
        'single keys.*granularity="block"': (qkv, {"blocks": sparge.Budget(granularity="key")}),
        "FP8 inputs.*16 bits": (stored, scales),
        "pvthreshd.*leave it out": (qkv, {"pvthreshd": 9}),
        "table of score_mod.*Detach": (qkv, {"score_mod": lambda s, b, h, i, j: s * table[h]}),
        "attn_mask.*Detach": (qkv, {"attn_mask": bias}),
    }


@on_host_and_gpu
@pytest.mark.every_case
@pytest.mark.parametrize("message", refused_calls("cpu"))
def test_what_has_no_backward_pass_raises_when_it_is_differentiated(device, message):
    qkv, options = refused_calls(device)[message]
    out = sparge.attention(*[x.requires_grad_() for x in qkv], **options)
    with pytest.raises(RuntimeError, match=message) as raised:
        out.sum().backward()
    assert "has no backward pass" in str(raised.value)


def test_long_calls_take_single_keys_by_default_and_say_so():
    qkv = make_qkv("cpu", 130, 2100, heads=1)
    with pytest.raises(RuntimeError, match='granularity="block"'):
        gradients_of(sparge.attention, qkv, blocks=sparge.Budget())


def test_a_second_derivative_raises():
    q, k, v = make_qkv("cpu", 70)
    (dq,) = torch.autograd.grad(
        sparge.attention(q.requires_grad_(), k, v).sum(), q, create_graph=True
    )
    with pytest.raises(RuntimeError, match=r"The gradient of .* has no backward pass"):
        dq.sum().backward()


def test_triton_names_the_back_end_that_trains(gpu):
    with pytest.raises(sparge.UnsupportedError, match=r'To train, pass backend="(cuda-mma|hip)"'):
        gradients_of(sparge.attention, make_qkv(gpu, 70), backend="triton")


def test_mi200_refuses_float16(gfx90a):
    with pytest.raises(sparge.UnsupportedError, match="Train in bfloat16"):
        gradients_of(sparge.attention, make_qkv(gfx90a, 9, heads=1, dtype=torch.float16))


def test_a_map_that_changes_before_the_backward_pass_is_noticed():
    qkv = [x.requires_grad_() for x in make_qkv("cpu", 140)]
    out = sparge.attention(*qkv, blocks := random_map(*qkv[:2]))
    blocks.lut.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_cpu_tensors_on_a_gpu_back_end(hip_runtime):
    qkv = make_qkv("cpu", 70, heads=1)
    found = gradients_of(sparge.attention, qkv, backend="hip")
    assert_gradients(found, qkv, None, noise_like(qkv[2]))
