"""Each way in which torch records or transforms a function, with each operation."""

import io
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import sparge
from sparge import mla
from tests.inputs import make_qkv

SELECTOR = sparge.MeanSim(topk=0.25)
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)


def attention(q, k, v, n):
    return sparge.attention(q, k, v, SELECTOR, kv_lens=n, return_lse=True)


def budget(q, k, v, n):
    return sparge.attention(q, k, v, sparge.Budget(0.5), kv_lens=n)


def causal(q, k, v, n):
    return sparge.attention(q, k, v, is_causal=True, q_offset=k.shape[2] - q.shape[2])


def score_mod(q, k, v, n):
    return sparge.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * (j < n[b]))


def varlen(q, k, v, n):
    bounds = torch.cat([0 * n, n // 2, n])
    flat = [x[0].transpose(0, 1) for x in (q, k, v)]
    return sparge.attention(*flat, cu_seqlens_q=bounds, cu_seqlens_k=bounds, max_seqlen_q=n[0])


def blockmap(q, k, v, n):
    blocks = sparge.blockmap(q, k, topk=0.5, kv_lens=n)
    others = sparge.BlockMap.from_mask(blocks.block_map == 0, blkq=128, blkk=64)
    return blocks.lut, sparge.attention(q, k, v, others)


def latents(q, k, n):
    """16 heads of one query, 64 cached tokens, and the indices of 32."""
    q, cache = (x.flatten()[: rows * 576].view(rows, 1, 576) for x, rows in ((q, 16), (k, 64)))
    return (
        q.transpose(0, 1),
        cache,
        ((n + torch.arange(32, device=n.device)) % 64).int()[None, None],
    )


def mla_decoding(q, k, v, n):
    q, cache, indices = latents(q, k, n)
    metadata = mla.get_mla_metadata()
    return mla.flash_mla_with_kvcache(
        q[None], cache[None], None, None, 512, *metadata, indices=indices
    )


def mla_prefill(q, k, v, n):
    return mla.flash_mla_sparse_fwd(*latents(q, k, n), 0.1)


def pack_fp8_cache(q, k, v, n):
    return mla.pack_fp8_cache(latents(q, k, n)[1])


def gemm(q, k, v, n):
    return sparge.segment_gemm(q[0, 0], k[0, :, :64], seg_lens=torch.cat([n, q.shape[2] - n]))


def gemm_into(q, k, v, n):
    out = torch.zeros_like(q[0, 0])
    sparge.segment_gemm(q[0, 0], k[0, :, :64], seg_lens=torch.cat([n, q.shape[2] - n]), out=out)
    return out


def padding(k, n):
    return (torch.arange(k.shape[2], device=k.device) < n)[None, None, None]


def drop_in(q, k, v, n):
    return sparge.scaled_dot_product_attention(q, k, v, padding(k, n), blocks=SELECTOR)


def plain(q, k, v, n):
    return sdpa(q, k, v, padding(k, n))


DIRECT = [attention, budget, causal, varlen, blockmap, mla_decoding, mla_prefill, gemm, gemm_into]
OPERATIONS = [*DIRECT, pack_fp8_cache, drop_in]


def inputs(device, seed=0, sq=200):
    return *make_qkv(device, sq, 320, seed=seed), torch.tensor([190 - 70 * seed], device=device)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v, n):
        return self.function(q, k, v, n)


def saved_and_loaded(library, recorded):
    library.save(recorded, file := io.BytesIO())
    file.seek(0)
    return library.load(file)


def export(function, example, **options):
    program = torch.export.export(Module(function), example, **options)
    return saved_and_loaded(torch.export, program).module()


def by_vmap(function, example):
    def run(*given):
        stacked = [torch.stack(pair, 1) for pair in zip(example, given, strict=True)]
        results = torch.vmap(function, in_dims=1)(*stacked)
        return torch.utils._pytree.tree_map(lambda x: x[1], results)

    return run


# From a function and example inputs to a function that must serve other inputs too
TRACERS = {
    "jit.trace": lambda f, x: saved_and_loaded(torch.jit, torch.jit.trace(Module(f), x)),
    "make_fx": lambda f, x: make_fx(f)(*x),
    "make_fx pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(*x),
    "make_fx fake": lambda f, x: make_fx(f, tracing_mode="fake")(*x),
    "make_fx symbolic": lambda f, x: make_fx(f, tracing_mode="symbolic")(*x),
    "export": partial(export, strict=False),
    "export strict": partial(export, strict=True),
    "vmap": by_vmap,
    "functionalize": lambda f, x: torch.func.functionalize(f),
}


REFUSALS = {
    ("jit.trace", pack_fp8_cache): "Pack the cache outside",
    ("functionalize", gemm_into): "sparge::segment_gemm_into",  # torch's limit for custom ops
}


@on_host_and_gpu
@pytest.mark.every_case(tracer="jit.trace")
@pytest.mark.parametrize("function", OPERATIONS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_recorded_operation_serves_new_inputs(device, tracer, function):
    if (tracer, function) == ("vmap", pack_fp8_cache) and torch.__version__ < "2.13":
        pytest.skip("older versions of vmap may lack a view as another dtype")
    new, refusal = inputs(device, seed=1), REFUSALS.get((tracer, function))
    with pytest.raises(RuntimeError, match=refusal) if refusal else nullcontext():
        assert_equal(TRACERS[tracer](function, inputs(device))(*new), function(*new))


@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx", "export"])
def test_moving_a_map_is_recorded(tracer):
    def move(q, k, v, n):
        return sparge.blockmap(q, k, topk=0.5).to(q.device).lut

    new = inputs("cpu", seed=1)
    assert_equal(TRACERS[tracer](move, inputs("cpu"))(*new), move(*new))


@pytest.mark.parametrize("tracer", [x for x in TRACERS if "export" not in x])
def test_the_tables_of_a_score_mod_are_inputs(tracer):
    new = inputs("cpu", seed=1)
    assert_equal(TRACERS[tracer](score_mod, inputs("cpu"))(*new), score_mod(*new))


@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx", "make_fx fake"])
def test_a_scalar_that_a_score_mod_computes_from_an_input_is_not_a_constant(tracer):
    def function(q, k, v, n):
        return sparge.attention(q, k, v, score_mod=lambda s, *_: s * (n.sum() / 100))

    old, new = inputs("cpu"), inputs("cpu", seed=1)
    assert not torch.equal(old[3], new[3])
    assert_equal(TRACERS[tracer](function, old)(*new), function(*new))


@on_host_and_gpu
@pytest.mark.every_case
@pytest.mark.parametrize("tracer", [x for x in TRACERS if x != "export strict"])
def test_what_is_recorded_under_patch_stays_sparse(device, tracer):
    new = inputs(device, seed=1)
    with sparge.patch(SELECTOR, min_tokens=0) as router:
        recorded = TRACERS[tracer](plain, inputs(device))
        assert_equal(recorded(*new), drop_in(*new))
    if tracer not in ("vmap", "functionalize"):
        assert_equal(recorded(*new), drop_in(*new))
    assert not router.report().passed_on


@pytest.mark.parametrize("function", [causal, drop_in])
@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx symbolic", "export"])
def test_lengths_may_be_symbolic(tracer, function):
    shapes = {2: torch.export.Dim.DYNAMIC}, None, None, None
    options = {"dynamic_shapes": shapes} if tracer == "export" else {}
    new = inputs("cpu", seed=1, sq=260)
    assert_equal(TRACERS[tracer](function, inputs("cpu"), **options)(*new), function(*new))


def test_export_under_patch_reaches_into_torchs_modules():
    layer, x = torch.nn.MultiheadAttention(128, 2).eval(), torch.randn(200, 1, 128)
    with torch.no_grad(), sparge.patch(SELECTOR, min_tokens=0):
        program = torch.export.export(layer, (x, x, x), {"need_weights": False}, strict=False)
        expected = layer(x, x, x, need_weights=False)[0]
    assert_equal(program.module()(x, x, x, need_weights=False)[0], expected)


def test_a_graph_that_outlives_its_router_passes_the_call_on():
    with sparge.patch(SELECTOR, min_tokens=0):
        graphs = []
        torch.compile(plain, backend=lambda *graph: graphs.append(graph) or graph[0])(
            *inputs("cpu")
        )
    graph, example = graphs[0]
    example = [x + 1 if x.dtype == torch.int64 and not x.ndim else x for x in example]  # The handle
    expected = plain(*inputs("cpu"))
    with sparge.patch(SELECTOR, min_tokens=0):
        with pytest.warns(sparge.SlowPathWarning, match="outlived"):
            assert_equal(graph(*example)[0], expected)
        assert not torch.equal(plain(*inputs("cpu")), expected)


def describe(results):
    return torch.utils._pytree.tree_map(lambda x: (x.shape, x.dtype, x.device), results)


@on_host_and_gpu
@pytest.mark.every_case
@pytest.mark.parametrize("function", OPERATIONS)
def test_fake_tensors(device, function):
    expected, mode = describe(function(*inputs(device))), FakeTensorMode()
    fakes = [mode.from_tensor(x) for x in inputs(device)]
    with mode:
        assert describe(function(*fakes)) == expected


def test_fake_tensors_leave_nothing_behind():
    real, mode = latents(*inputs("cpu")[:2], torch.tensor(0)), FakeTensorMode()
    metadata, _ = mla.get_mla_metadata()
    q, cache, indices = map(mode.from_tensor, real)
    with mode, sparge.patch(SELECTOR, min_tokens=0) as router:
        mla.flash_mla_with_kvcache(q[None], cache[None], None, None, 512, metadata, indices=indices)
        sdpa(*torch.empty(3, 1, 2, 256, 64))
        with pytest.raises(TypeError, match="outside the traced"):
            _ = sparge.blockmap(*torch.empty(2, 1, 2, 256, 64)).density
        with pytest.raises(ValueError, match="needs four axes"):
            sparge.attention(*torch.empty(3, 2, 256, 64))
    assert not metadata.have_initialized
    assert router.report() == sparge.Report(1, None, {}, {})


@pytest.mark.every_case
@pytest.mark.parametrize("function", DIRECT)
def test_meta_tensors_are_refused(function):
    with pytest.raises(ValueError, match="cannot compute on meta"):
        function(*inputs("meta"))


@on_host_and_gpu
@pytest.mark.parametrize("function", [budget, mla_prefill, gemm])
def test_a_subclass_that_wraps_tensors_gets_the_op(device, function):
    first, second = inputs(device), inputs(device, seed=1)
    results = function(*map(TwoTensor, first, second))
    assert_equal(torch.utils._pytree.tree_map(lambda x: x.b, results), function(*second))


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.namespaces.add(op.namespace)
        return op(*args, **(kwargs or {}))


@on_host_and_gpu
@pytest.mark.parametrize("function", [*DIRECT, drop_in])
def test_a_dispatch_mode_sees_the_op(device, function):
    with Names() as mode:
        results = function(*inputs(device))
    assert_equal(results, function(*inputs(device)))
    assert "sparge" in mode.namespaces


def dual(function, q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(q, q))).tangent


def backward_of_vmap(function, q):
    q = q[None].clone().requires_grad_()
    return torch.autograd.grad(torch.vmap(function)(q), q)


def jvp(function, q):
    return torch.func.jvp(function, (q,), (q,))[1]


def inside_another(function, q):
    """The inner transform does not differentiate the call, and hides the outer one."""
    one = torch.ones((), device=q.device)
    return jvp(lambda q: torch.func.grad(lambda w: w * function(q + 0))(one), q)


# From a function of q that returns a number, and q, to a derivative
DERIVATIVES = {
    "grad": lambda f, q: torch.func.grad(f)(q),
    "jacrev": lambda f, q: torch.func.jacrev(f)(q),
    "jvp": jvp,
    "dual": dual,
    "vmap of grad": lambda f, q: torch.vmap(torch.func.grad(f))(q[None]),
    "jvp of vmap": lambda f, q: jvp(torch.vmap(f), q[None]),
    "backward of vmap": backward_of_vmap,
    "inside another": inside_another,
    "compiled jvp": lambda f, q: torch.compile(jvp, backend="aot_eager")(f, q),
}


def differentiate(way, function, device):
    def total(q):
        return torch.utils._pytree.tree_leaves(function(q, *others))[0].float().sum()

    torch.compiler.reset()
    q, *others = inputs(device)
    return DERIVATIVES[way](total, q)


@on_host_and_gpu
@pytest.mark.parametrize("function", [attention, budget, varlen, mla_decoding, gemm, gemm_into])
@pytest.mark.parametrize("way", DERIVATIVES)
def test_a_derivative_is_right_or_refused(device, way, function):
    if way == "backward of vmap" and function in (attention, budget, varlen):
        (batched,) = differentiate(way, function, device)
        q, *others = inputs(device)
        out = torch.utils._pytree.tree_leaves(function(q.requires_grad_(), *others))[0]
        assert_equal(batched[0], torch.autograd.grad(out.float().sum(), q)[0])
        return
    with pytest.raises(RuntimeError, match=r"cannot be differentiated|no backward pass"):
        differentiate(way, function, device)


@on_host_and_gpu
@pytest.mark.every_case
@pytest.mark.parametrize("way", DERIVATIVES)
def test_a_derivative_is_passed_on(device, way):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # For forward mode
        expected = differentiate(way, plain, device)
        with pytest.warns(sparge.SlowPathWarning, match=r"gradient|torch\.func"):
            assert_equal(differentiate(way, drop_in, device), expected)
        with sparge.patch(SELECTOR, min_tokens=0), pytest.warns(sparge.SlowPathWarning):
            assert_equal(differentiate(way, plain, device), expected)


@on_host_and_gpu
@pytest.mark.parametrize("function", [budget, drop_in, gemm])
@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_a_constant_call_inside_a_derivative_is_computed(device, transform, function):
    given = inputs(device)
    found = transform(lambda w: w * function(*[x + 0 for x in given]).float().sum())
    assert_equal(found(torch.ones((), device=device)), function(*given).float().sum())


@on_host_and_gpu
@pytest.mark.parametrize("tracer", ["jit.trace", "make_fx", "export"])
@pytest.mark.parametrize("way", ["grad", "jvp", "dual"])
def test_a_recorded_graph_refuses_a_derivative_too(device, way, tracer):
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        differentiate(way, TRACERS[tracer](budget, inputs(device)), device)


def test_forward_mode_under_a_dispatch_mode():
    with forward_ad.dual_level(), Names():
        out = budget(*inputs("cpu"))
    assert_equal(out, budget(*inputs("cpu")))


def test_a_derivative_by_a_scale_is_refused():
    qkv, one = make_qkv("cpu", 64, dtype=torch.float8_e4m3fn), torch.ones(())
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        dual(lambda scale: sparge.attention(*qkv, scale_v=scale), one)
    with pytest.raises(TypeError, match="scale needs a gradient"):
        sparge.attention(*qkv, scale=one.requires_grad_())


def test_capture_refuses_wrapped_tensors(tmp_path):
    with pytest.raises(ValueError, match="Run the plain model"), sparge.capture(tmp_path):
        torch.vmap(sdpa)(*make_qkv("cpu", 64))


def test_vmap_refuses_one_out_for_all_entries():
    x, weights, out = torch.ones(2, 4, 8), torch.ones(1, 8, 8), torch.ones(4, 8)
    with pytest.raises(ValueError, match="Map out too"):
        torch.vmap(lambda x: sparge.segment_gemm(x, weights, seg_lens=[4], out=out))(x)


CALLS = {
    "attention": lambda q, k, v, n: sparge.attention(q, k, v),
    "varlen": lambda q, k, v, n: sparge.attention(q, k, v, cu_seqlens_q=n, cu_seqlens_k=n),
    "blockmap": lambda q, k, v, n: sparge.blockmap(q, k),
    "from_mask": lambda q, k, v, n: sparge.BlockMap.from_mask(q, blkq=64, blkk=64),
    "mla": lambda q, k, v, n: mla.flash_mla_sparse_fwd(q, k, n, 0.1),
    "pack_fp8_cache": lambda q, k, v, n: mla.pack_fp8_cache(q),
    "gemm": lambda q, k, v, n: sparge.segment_gemm(q, k, seg_lens=[1]),
    "drop_in": lambda q, k, v, n: sparge.scaled_dot_product_attention(q, k, v),
}


@pytest.mark.parametrize("name", CALLS)
def test_symbolic_trace_is_refused(name):
    with pytest.raises(TypeError, match=r"torch\.fx\.wrap"):
        torch.fx.symbolic_trace(CALLS[name])


def leaf(q, k, v):
    return sparge.attention(q, k, v, SELECTOR)


torch.fx.wrap("leaf")


def test_symbolic_trace_with_wrap_and_under_patch():
    qkv = make_qkv("cpu", 256)
    assert_equal(torch.fx.symbolic_trace(lambda q, k, v: leaf(q, k, v))(*qkv), leaf(*qkv))
    with sparge.patch(SELECTOR, min_tokens=0):
        assert_equal(torch.fx.symbolic_trace(lambda q, k, v: sdpa(q, k, v))(*qkv), leaf(*qkv))


@pytest.mark.parametrize("function", [attention, blockmap, mla_prefill, gemm])
def test_script_is_refused(function):
    with pytest.raises((RuntimeError, torch.jit.frontend.FrontendError)):
        torch.jit.script(function)


def to_onnx(function):
    """The exporter that needs no other package before it has translated the graph."""
    torch.onnx.export(Module(function), inputs("cpu"), io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("function", [attention, mla_prefill, gemm])
def test_onnx_export_names_the_op_that_it_lacks(function):
    with pytest.raises(RuntimeError, match="sparge::"):
        to_onnx(function)


def test_onnx_export_gets_torchs_attention():
    with warnings.catch_warnings(record=True) as caught, sparge.patch(SELECTOR, min_tokens=0):
        warnings.simplefilter("always")
        try:
            to_onnx(plain)
        except torch.onnx.OnnxExporterError as error:
            assert "onnx is not installed" in str(error)
    assert any("ONNX has no operator" in str(x.message) for x in caught)
