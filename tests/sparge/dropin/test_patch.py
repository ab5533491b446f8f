"""`sparge.patch`: where calls go, the report, layers, steps and reuse."""

import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sparge
from sparge._dropin.density import density_of
from sparge._dropin.router import TOO_SHORT
from tests.inputs import make_qkv, random_map

SELECTOR = sparge.MeanSim(topk=0.25)
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)


class Layer(torch.nn.Module):
    def forward(self, x):
        few = x.split([8, x.shape[2] - 8], 2)[0].unflatten(2, (2, 4)).flatten(2, 3)
        return sdpa(sdpa(x, x, x), few, few) + x


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(Layer(), Layer())

    def forward(self, x, timestep=None):
        return self.layers(x)


def logged(log, blocks=SELECTOR):
    return lambda layer, step: log.append((layer, step)) or blocks


def test_calls_are_routed_and_reported(device):
    qkv, short = make_qkv(device, 256), make_qkv(device, 100)
    with sparge.patch(SELECTOR, min_tokens=256) as router:
        out, left = sdpa(*qkv), sdpa(*short)
        sdpa(qkv[0][:, :, :63], *qkv[1:])
        with pytest.warns(sparge.SlowPathWarning, match="dropout"):
            sdpa(query=qkv[0], key=qkv[1], value=qkv[2], dropout_p=0.1)
    assert torch.equal(out, sparge.attention(*qkv, SELECTOR))
    assert torch.equal(left, sdpa(*short))
    assert not torch.equal(out, sdpa(*qkv))
    dropout = "it has dropout. For inference, call model.eval()"
    assert router.report() == sparge.Report(1, 0.25, {}, {TOO_SHORT: 2, dropout: 1})
    assert str(router.report()).splitlines()[1:3] == [
        "     1 sparse, at a mean density of 0.250",
        f"     2 passed on: {TOO_SHORT}",
    ]


def test_a_map_is_used_only_for_calls_of_its_lengths():
    qkv = make_qkv("cpu", 300)
    blocks = random_map(*qkv[:2])
    with sparge.patch(blocks, min_tokens=0):
        out = sdpa(*qkv)
        with pytest.warns(sparge.SlowPathWarning, match="other lengths"):
            sdpa(*make_qkv("cpu", 300, 77))
    assert torch.equal(out, sparge.attention(*qkv, blocks))


def test_precision_skips_the_calls_that_a_schedule_keeps_dense():
    qkv = make_qkv("cpu", 256)
    with sparge.patch(lambda layer, _: [None, SELECTOR][layer], min_tokens=0, precision="int8_fp8"):
        first, second = sdpa(*qkv), sdpa(*qkv)
    assert torch.equal(first, sparge.attention(*qkv))
    assert torch.equal(second, sparge.attention(*qkv, SELECTOR, precision="int8_fp8"))


@on_host_and_gpu
@pytest.mark.parametrize("seed", range(64))
def test_the_density_is_that_of_the_stats(device, seed):
    rng = random.Random(seed)
    sq, sk = rng.randint(1, 700), rng.randint(1, 700)
    qkv, options = make_qkv(device, sq, sk, batch=2), {}
    if rng.random() < 0.4:
        keys = torch.arange(sk, device=device)
        options["key_padding_mask"] = torch.stack([keys % 400 > 140, keys < rng.randint(0, sk)])
    if rng.random() < 0.6:
        options |= rng.choice([{"is_causal": True}, {"window_size": (150, rng.choice([None, 70]))}])
        options["q_offset"] = rng.choice([0, sk - sq, torch.tensor([90], device=device)])
    blocks = rng.choice([SELECTOR, sparge.Budget(0.4), random_map(*qkv[:2], 64, 128)])
    _, stats = sparge.attention(*qkv, blocks, return_stats=True, **options)
    kept, whole = density_of(stats.blocks, not isinstance(blocks, sparge.BlockMap))
    assert kept.sum().item() / whole == pytest.approx(stats.density)


@on_host_and_gpu
@pytest.mark.parametrize("seed", range(32))
def test_the_density_under_a_token_mask_is_that_of_the_stats(device, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sq, sk = rng.randint(130, 700), rng.randint(130, 700)
    qkv, shape = make_qkv(device, sq, sk, batch=2), (rng.choice([1, 2]), rng.choice([1, 2]), 5, 7)
    tiles = (torch.rand(shape, generator=generator) < 0.5).to(device)
    mask = tiles.repeat_interleave(150, 2).repeat_interleave(100, 3)[..., :sq, :sk]
    options = rng.choice([{}, {"is_causal": True, "q_offset": 70}, {"window_size": (150, 70)}])
    if rng.random() < 0.4:
        options["key_padding_mask"] = torch.arange(sk, device=device)[None] % 400 > 140
    sizes = rng.choice([64, 128]), rng.choice([64, 128])
    blocks = [SELECTOR, sparge.Budget(0.4), random_map(*qkv[:2], *sizes)][seed % 3]
    _, stats = sparge.attention(*qkv, blocks, attn_mask=mask, return_stats=True, **options)
    kept, whole = density_of(stats.blocks, not isinstance(blocks, sparge.BlockMap))
    assert kept.sum().item() / whole == pytest.approx(stats.density)


@on_host_and_gpu
def test_the_mean_density_counts_each_of_many_calls_and_holds_few_maps(device, sparse_calls):
    rules, densities, maps = [sparge.MeanSim(topk=x) for x in (0.25, 0.5, 0.75)], [], []
    calls = [(256, False)] * 70 + [(256, True), (400, True), (400, False)] * 2
    with sparge.patch(lambda layer, _: rules[layer % 3], min_tokens=0) as router:
        for tokens, is_causal in calls:
            sdpa(*make_qkv(device, tokens), is_causal=is_causal)
            densities.append(sparse_calls[-1].stats.density)
            maps.append(weakref.ref(sparse_calls.pop().stats.blocks.block_map))
            assert router.report().density == pytest.approx(sum(densities) / len(densities))
            assert sum(x() is not None for x in maps) <= 32


@pytest.mark.parametrize(
    ("times", "steps"),
    [
        ([900, 900, 500, 500, 100, 900, 500], [0, 0, 1, 1, 2, 0, 1]),
        ([0.0, 0.5, 0.5, 0.75, 0.0, 0.5], [0, 1, 1, 2, 0, 1]),  # Some models count up.
        ([None] * 3, [0, 1, 2]),
    ],
)
def test_the_steps_follow_the_timestep(times, steps):
    model, x, log = Denoiser(), make_qkv("cpu", 128)[0], []
    with sparge.patch(logged(log), model, min_tokens=128):
        for i, time in enumerate(times):
            timestep = None if time is None else torch.tensor([0, time])
            model(x, timestep) if i % 2 else model(x, timestep=timestep)
    assert log == [(layer, step) for step in steps for layer in (0, 1)]
    assert not model._forward_pre_hooks


def test_without_a_model_each_outermost_module_that_attends_is_a_step():
    model, x, log = Denoiser(), make_qkv("cpu", 128)[0], []
    with sparge.patch(logged(log), min_tokens=128) as router:
        torch.nn.ReLU()(x)
        model(x)
        with pytest.raises(TypeError):
            model()
        model(torch.nn.ReLU()(x))
        router.reset()
        model(x)
    assert log == [(0, 0), (1, 0), (0, 1), (1, 1), (0, 0), (1, 0)]
    assert not torch.nn.modules.module._global_forward_pre_hooks


@on_host_and_gpu
def test_orders_are_kept_for_each_layer_branch_and_generation(device, sparse_calls):
    model, times = Denoiser(), [9, 9, 8, 8, 7, 7, 6, 6, 9, 9]
    with sparge.patch(sparge.Budget(0.5), model, min_tokens=128, reuse_steps=2):
        for seed, time in enumerate(times):
            model(make_qkv(device, 256, seed=seed)[0], time)
        model(make_qkv(device, 384)[0], 8)
    found = [call.stats.order for call in sparse_calls]
    expected = [None] * 4 + found[:4] + [None] * 4 + found[8:12] + [None] * 6
    assert [call.blocks.order for call in sparse_calls] == expected


def test_calls_at_one_timestep_do_not_pile_up_orders(sparse_calls):
    model, x = Denoiser(), make_qkv("cpu", 128)[0]
    with sparge.patch(sparge.Budget(0.5), model, min_tokens=128, reuse_steps=2):
        for _ in range(32):
            model(x, 9)
        with pytest.warns(sparge.SlowPathWarning, match=r"more than 32 times.*reset"):
            model(x, 9)
        orders = [weakref.ref(call.stats.order) for call in sparse_calls]
        sparse_calls.clear()
        assert [order() is not None for order in orders] == [True] * 64 + [False] * 2


def test_an_order_is_not_taken_from_an_earlier_generation(sparse_calls):
    model, x = Denoiser(), make_qkv("cpu", 256)[0]
    sparse = iter([True, False, False, True])
    now = None

    with sparge.patch(lambda *_: now, model, min_tokens=128, reuse_steps=4):
        for time in (9, 8, 9, 8):
            now = sparge.Budget() if next(sparse) else None
            model(x, time)
    assert [call.blocks.order for call in sparse_calls] == [None] * 4


@on_host_and_gpu
def test_it_intercepts_calls_inside_torch_modules(device):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 2, 64, batch_first=True, device=device)
    layer, x = layer.half().eval(), torch.randn(2, 200, 128, device=device).half()
    padding = torch.arange(200, device=device) >= torch.tensor([[200], [90]], device=device)
    with torch.no_grad():
        expected = layer(x, src_key_padding_mask=padding)
        with sparge.patch(None, min_tokens=0) as router:
            out = layer(x, src_key_padding_mask=padding)
    assert router.report() == sparge.Report(0, None, {"blocks is None": 1}, {})
    torch.testing.assert_close(out[~padding], expected[~padding], atol=0.01, rtol=0.01)


def test_patch_is_thread_local_and_ends_on_an_exception():
    qkv = make_qkv("cpu", 256)
    with pytest.raises(KeyError), sparge.patch(SELECTOR, min_tokens=0) as router:
        with ThreadPoolExecutor() as pool:
            pool.submit(sdpa, *qkv).result()
        raise KeyError
    sdpa(*qkv)
    assert router.report() == sparge.Report(0, None, {}, {})


@on_host_and_gpu
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_all_steps_lengths_and_routers_share_one_graph(device, backend):
    def blocks(layer, step):
        return sparge.Budget(0.5) if layer + step > 0 else None

    def generate(model, tokens):
        x = make_qkv(device, tokens)[0].transpose(1, 2).contiguous().transpose(1, 2)
        with sparge.patch(blocks, model, min_tokens=128, reuse_steps=2) as router:
            return [model(x, torch.tensor(time)) for time in (9, 8, 7)], router.report()

    torch.compiler.reset()
    compiled = torch.compile(Denoiser(), fullgraph=True, dynamic=True, backend=backend)
    for stance, tokens in (("default", 256), ("fail_on_recompile", 384)):
        with torch.compiler.set_stance(stance):
            outs, report = generate(compiled, tokens)
        expected, expected_report = generate(Denoiser(), tokens)
        torch.testing.assert_close(outs, expected, rtol=0, atol=0)
        assert (report, report.sparse) == (expected_report, 5)


def test_a_patched_model_does_not_synchronize_and_can_be_captured(gpu):
    model, x = Denoiser(), make_qkv(gpu, 512)[0]
    graph = torch.cuda.CUDAGraph()
    with sparge.patch(SELECTOR, min_tokens=128) as router:
        model(x)
        torch.cuda._sleep(2**30)
        model(x)
        assert not torch.cuda.current_stream().query()
        with torch.cuda.graph(graph):
            out = model(x)
        x.copy_(make_qkv(gpu, 512, seed=1)[0])
        graph.replay()
        assert torch.equal(out, model(x))
    assert (router.report().sparse, router.report().density) == (8, 0.25)


@pytest.mark.parametrize(
    ("args", "settings", "error", "message"),
    [
        ([0.25], {}, TypeError, "such as Budget"),
        ([sparge.Budget], {}, TypeError, "such as Budget"),
        ([lambda layer, step: 0.25], {"min_tokens": 0}, TypeError, "returned 0.25"),
        ([None, "model"], {}, TypeError, "torch.nn.Module"),
        ([None], {"min_tokens": -1}, ValueError, "0 or more"),
        ([None], {"reuse_steps": 0}, ValueError, "1 or more"),
        ([None], {"reuse_steps": 2}, ValueError, "Pass the model"),
        ([None], {"precision": "fp4"}, ValueError, "int8_fp8"),
        ([None], {"min_token": 1}, TypeError, "min_token"),
    ],
)
def test_bad_arguments(args, settings, error, message):
    with pytest.raises(error, match=message), sparge.patch(*args, **settings):
        sdpa(*make_qkv("cpu", 64))


@on_host_and_gpu
@pytest.mark.parametrize("is_causal", [False, True])
def test_with_single_keys_a_router_gets_the_density_and_the_order_alone(
    device, sparse_calls, is_causal
):
    qkv, budget = make_qkv(device, 700), sparge.Budget(0.6, granularity="key")
    with sparge.patch(budget, min_tokens=0) as router:
        outs = [sdpa(*qkv, is_causal=is_causal) for _ in range(40)]
    routed = sparse_calls[0].stats
    out, stats = sparge.attention(*qkv, budget, is_causal=is_causal, return_stats=True)
    assert torch.equal(outs[0], out)
    assert router.report().density == pytest.approx(stats.density)
    assert routed.order is stats.order is None or torch.equal(routed.order.q, stats.order.q)
    assert routed.blocks._fields == ("counts", "order")
