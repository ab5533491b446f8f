"""Any `attn_mask` of torch's SDPA: the options that it becomes, and how often it is read."""

import random
import weakref

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as theirs

import sparge
from sparge import scaled_dot_product_attention as ours
from sparge._dropin import call, devices
from sparge._dropin.call import SdpaCall
from sparge._dropin.work import work_of
from sparge._masks import dense
from tests.inputs import make_qkv
from tests.supports import require_feature

SELECTOR, S = sparge.MeanSim(topk=0.5), 300
TOKENS = torch.arange(S)
Q, K = TOKENS[:, None], TOKENS
IS_TEXT = (TOKENS < 20) | (TOKENS >= 70)
HEADS = torch.arange(2)[:, None, None]
CAUSAL, WINDOW = {"is_causal", "q_offset"}, {"window_size", "q_offset"}
# Each mask, and the options that it must become
MASKS = {
    "causal": (Q >= K, CAUSAL),
    "causal and padded": ((Q >= K) & IS_TEXT, CAUSAL | {"key_padding_mask"}),
    "padded on both sides": (IS_TEXT[Q] & IS_TEXT, {"key_padding_mask"}),
    "sliding window": ((Q >= K) & (Q - 90 < K), CAUSAL | WINDOW),
    "two-sided window": ((Q - 90 < K) & (Q + 40 > K), WINDOW),
    "later keys": (Q + 9 <= K, WINDOW | {"key_padding_mask"}),
    "block-causal": (Q // 110 >= K // 110, {"key_ranges"}),
    "prefix": ((Q >= K) | (K < 140), {"key_ranges"}),
    "chunked": ((Q // 110 == K // 110) & (Q >= K), CAUSAL | {"key_ranges"}),
    "padded documents": ((Q // 110 == K // 110) & IS_TEXT, {"key_ranges", "key_padding_mask"}),
    "sink and window": ((Q >= K) & ((Q - 90 < K) | (K < 4)), CAUSAL | {"attn_mask"}),
    "dilated": ((Q - K) % 3 == 0, {"attn_mask"}),
    "a window for each head": ((Q - K).abs() < 50 + 70 * HEADS, {"attn_mask"}),
    "padding for each head": (K < 200 + 50 * HEADS, {"attn_mask"}),
    "Chroma": ((IS_TEXT[Q] & IS_TEXT).float(), {"attn_mask"}),
    "ALiBi": (torch.where(Q >= K, (K - Q) / 16, -torch.inf), CAUSAL | {"attn_mask"}),
    "bias of the keys": (K[None] / 128, {"attn_mask"}),
}
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)


def mask_on(device, name):
    require_feature(device, "token masks")
    mask = MASKS[name][0]
    return mask.to(device, torch.bfloat16 if mask.is_floating_point() else None, copy=True)


def assert_exact(out, qkv, mask):
    mask = mask.double() if mask.is_floating_point() else mask
    exact = theirs(*(x.cpu().double() for x in qkv), mask.cpu())
    torch.testing.assert_close(out.cpu().double(), exact, atol=0.02, rtol=0.02)


@pytest.fixture
def readings(monkeypatch):
    """Fills with the step of each scan of a mask's rows, and with each classification."""
    log = []

    def spy(module, name, describe):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x: log.append(describe(*x)) or function(*x))

    spy(dense, "_scan", lambda _, step: step)
    spy(sparge._classify.forward, "classify", lambda sources, *_: "bits" * sources.has_bits)
    return log


@on_host_and_gpu
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_gets_its_cheapest_options(device, name):
    qkv, mask = make_qkv(device, S), mask_on(device, name)
    additive = mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf).bfloat16()
    for given in (mask, additive):
        assert SdpaCall(*qkv, given).parse_mask().options.keys() - {dense.PAIRS} == MASKS[name][1]
        assert_exact(ours(*qkv, given), qkv, given)


@on_host_and_gpu
@pytest.mark.parametrize("seed", range(200))
def test_random_masks(device, seed, monkeypatch):
    require_feature(device, "token masks")
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    monkeypatch.setattr(dense, "ELEMENTS_AT_ONCE", 5000)
    monkeypatch.setattr(dense, "SAMPLED_ROWS", 8)
    sq, sk = rng.choice([1, 70, 130]), rng.choice([1, 70, 260])
    k, q = torch.arange(sk), torch.arange(sq)[:, None] + rng.choice([0, sk - sq, -9, 20])
    sizes = torch.tensor([30, 45])[:, None, None, None]
    rules = [k <= q, k > q - 25, k < q + 12, k // 30 <= q // 30, k // sizes == q // sizes]
    shapes = (2, 1, 1, sk), (2, 1, sq, 1), (sk,), rng.choice([(2, 1, sk), (sq, sk)])
    rules += [torch.rand(shape, generator=generator) < 0.8 for shape in shapes]
    mask = torch.ones(1, 1, dtype=torch.bool)
    for rule in rng.sample(rules, rng.randint(1, 3)):
        mask = mask & rule
    if rng.random() < 0.4:
        mask = torch.where(mask, rng.choice([0, 0, 2, k % 3]), -torch.inf).bfloat16()
    qkv = make_qkv(device, sq, sk, batch=2)
    with torch.inference_mode(rng.random() < 0.5):
        assert_exact(ours(*qkv, mask.to(device, copy=True)), qkv, mask)


@on_host_and_gpu
@pytest.mark.parametrize("name", ["block-causal", "chunked", "sink and window", "Chroma"])
@pytest.mark.parametrize("blocks", [SELECTOR, sparge.Budget(0.6, dense_last_queries=1)], ids=str)
def test_a_selector_works_under_the_mask(device, name, blocks):
    qkv, mask = make_qkv(device, S), mask_on(device, name)
    options = {"attn_mask": mask, "is_causal": "is_causal" in MASKS[name][1]}
    expected, stats = sparge.attention(*qkv, blocks, return_stats=True, **options)
    with sparge.patch(blocks, min_tokens=128) as router:
        torch.testing.assert_close(theirs(*qkv, mask), expected)
    assert router.report() == sparge.Report(1, pytest.approx(stats.density), {}, {})


@pytest.mark.parametrize("name", [x for x in MASKS if "pad" not in x or "head" in x or "doc" in x])
def test_the_work_is_what_the_mask_leaves(name):
    mask = mask_on("cpu", name)
    visible = (mask > -9984 if mask.is_floating_point() else mask).expand(1, 2, S, S).sum().item()
    for is_sampled in (False, True):
        with torch.inference_mode(is_sampled):
            sdpa = SdpaCall(*make_qkv("cpu", S), mask.clone())
            assert work_of(sdpa, sdpa.parse_mask()) == pytest.approx(visible, rel=0.02 * is_sampled)


@on_host_and_gpu
def test_layers_share_one_reading_until_the_mask_changes(device, readings):
    qkv, mask = make_qkv(device, S), mask_on(device, "dilated")
    for _ in range(3):
        ours(*qkv, mask[..., :S])
    assert readings == [1, "bits"]
    assert_exact(ours(*qkv, mask.T.flip(0)), qkv, mask.T.flip(0))
    mask[:, 100:200] = False
    assert_exact(ours(*qkv, mask), qkv, mask)
    assert_exact(ours(*qkv, mask.T), qkv, mask.T)


def test_a_mask_that_broadcasts_is_read_again_for_other_lengths():
    mask = mask_on("cpu", "bias of the keys")
    for qkv in (make_qkv("cpu", 70, S), make_qkv("cpu", 200, S)):
        assert_exact(ours(*qkv, mask), qkv, mask)


@on_host_and_gpu
def test_an_inference_tensor_is_read_in_each_call(device, readings):
    qkv = make_qkv(device, S)
    with torch.inference_mode():
        mask = mask_on(device, "block-causal")
        ours(*qkv, mask)
        assert readings == [2, "bits"]  # A sample of the rows shows that the rest cannot help.
        mask.copy_(MASKS["chunked"][0])
        assert_exact(ours(*qkv, mask), qkv, mask)


@on_host_and_gpu
def test_a_pure_bias_is_only_classified(device, readings):
    ours(*make_qkv(device, S), mask_on(device, "Chroma"))
    assert readings == ["bits"]


@pytest.mark.parametrize("name", ["Chroma", "chunked", "dilated"])
def test_a_mask_and_its_reading_die_with_the_last_use(name):
    mask = mask_on("cpu", name)
    ours(*make_qkv("cpu", S), mask[None])
    storage = weakref.ref(mask.untyped_storage())
    del mask
    assert storage() is None


def test_a_mask_is_read_again_on_another_stream(gpu, readings):
    qkv, mask = make_qkv(gpu, S), mask_on(gpu, "dilated")
    expected = ours(*qkv, mask)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(ours(*qkv, mask), expected)
    assert readings == [1, "bits"] * 2


@pytest.mark.parametrize("name", ["block-causal", "dilated", "Chroma"])
def test_a_mask_that_was_read_waits_for_nothing_and_a_graph_follows_its_changes(gpu, name):
    qkv, mask, graph = make_qkv(gpu, S), mask_on(gpu, name), torch.cuda.CUDAGraph()
    with sparge.patch(SELECTOR, min_tokens=128):
        theirs(*qkv, mask)
        torch.cuda._sleep(2**30)
        theirs(*qkv, mask)
        assert not torch.cuda.current_stream().query()
        with torch.cuda.graph(graph):
            out = theirs(*qkv, mask)
    mask.copy_(mask.flip(0))
    graph.replay()
    assert torch.equal(out, sparge.attention(*qkv, SELECTOR, attn_mask=mask))


@on_host_and_gpu
def test_a_compiled_call_takes_any_mask(device):
    qkv = make_qkv(device, S)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for mask in (mask_on(device, name) for name in ("causal", "dilated", "Chroma")):
        assert_exact(compiled(*qkv, mask), qkv, mask)


@on_host_and_gpu
@pytest.mark.full("needs Inductor")
def test_masks_that_share_a_buffer_of_compiled_code(device):
    require_feature(device, "token masks")

    def model(q, k, v):
        for size in (70, 110, 130):
            frames = torch.arange(S, device=q.device) // size + (q[0, 0, :, 0] > 999)
            q = theirs(q, k, v, (frames[:, None] >= frames)[None, None])
        return q

    qkv = make_qkv(device, S)
    torch.compiler.reset()
    with sparge.patch(None, min_tokens=0):
        torch.testing.assert_close(torch.compile(model, fullgraph=True)(*qkv), model(*qkv))


def test_a_main_loop_without_token_masks_passes_them_on(monkeypatch):
    monkeypatch.setattr(devices, "missing_at", lambda _: ["token masks"])
    qkv = make_qkv("cpu", S)
    with sparge.patch(None, min_tokens=0) as router:
        theirs(*qkv, mask_on("cpu", "two-sided window"))
        for mask in (mask_on("cpu", name) for name in ("chunked", "Chroma")):
            with pytest.warns(sparge.SlowPathWarning, match="main loop takes no other"):
                theirs(*qkv, mask)
    assert router.report() == sparge.Report(
        0, None, {"blocks is None": 1}, {call.NO_TOKEN_MASKS: 2}
    )
