"""`flex_attention` under `patch`: eager, compiled alone, and inside a compiled model."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import sparge
from sparge._dropin import devices
from sparge._dropin.flex import HAS_SCORE_MOD
from sparge._dropin.router import ALL_DENSE, TOO_SHORT
from tests.inputs import make_qkv
from tests.sparge.dropin.test_dense_masks import on_host_and_gpu
from tests.supports import require_feature
from tests.tiers import full

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse"),
]
SELECTOR, S = sparge.MeanSim(topk=0.5), 400
BACKENDS = [None, "aot_eager", *full(["inductor"])]


@pytest.fixture(autouse=True)
def fresh_inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def run_by(backend, function=flex_attention, **options):
    return (
        torch.compile(function, backend=backend, fullgraph=True, **options) if backend else function
    )


def documents(device, size=150, tokens=S):
    require_feature(device, "token masks")
    ids = torch.arange(tokens, device=device) // size
    return create_block_mask(
        lambda b, h, q, k: ids[q] == ids[k], None, None, tokens, tokens, device
    )


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0.03, rtol=0.03)


@on_host_and_gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_block_mask_is_served_with_each_layers_blocks(device, backend):
    def model(q, k, v, mask):
        for _ in range(2):
            q = flex_attention(q, k, v, block_mask=mask, scale=0.1, enable_gqa=True)
        return q.transpose(1, 2).view(1, S, -1)

    q, k, v = make_qkv(device, S, heads=4, kv_heads=2)
    q, model = q.transpose(1, 2).contiguous().transpose(1, 2), run_by(backend, model)
    for mask in (documents(device), documents(device, 250)):
        with sparge.patch(lambda layer, _: [None, SELECTOR][layer], min_tokens=256) as router:
            out = model(q, k, v, mask)
        options = {"attn_mask": mask, "scale": 0.1}
        first = sparge.attention(q, k, v, **options)
        second, stats = sparge.attention(first, k, v, SELECTOR, return_stats=True, **options)
        torch.testing.assert_close(out, second.transpose(1, 2).flatten(2))
        report = router.report()
        assert (report.sparse, report.density) == (1, pytest.approx(stats.density))
        assert (sum(report.dense.values()), report.passed_on) == (1, {})


@on_host_and_gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_score_mod_and_the_lse(device, backend):
    qkv, mask = make_qkv(device, S), documents(device)
    slopes = torch.tensor([0.01, 0.05], device=device)

    def alibi(score, b, h, q, k):
        return score - slopes[h] * (q - k).abs()

    expected = flex_attention(*qkv, alibi, mask, return_lse=True)
    with sparge.patch(None, min_tokens=0) as router:
        out, lse = run_by(backend)(*qkv, alibi, mask, return_lse=True)
    assert_near((out, lse), expected)
    assert router.report() == sparge.Report(0, None, {ALL_DENSE: 1}, {})


@on_host_and_gpu
def test_without_a_mask_and_with_a_score_mod_that_does_nothing(device):
    qkv, blocks = make_qkv(device, S), sparge.Budget(0.5)
    with sparge.patch(blocks, min_tokens=256):
        out = flex_attention(*qkv, lambda score, *_: score)
    assert torch.equal(out, sparge.attention(*qkv, blocks))


@on_host_and_gpu
def test_the_work_is_that_of_the_listed_blocks(device):
    require_feature(device, "token masks")
    qkv, rows = make_qkv(device, 512), torch.arange(8, dtype=torch.int32, device=device)
    lists = torch.full_like(rows, 4)[None, None], ((rows[:, None] // 4 * 4 + rows) % 8)[None, None]
    mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=64)
    with sparge.patch(lambda layer, _: [SELECTOR, None][layer], min_tokens=256) as router:
        flex_attention(*qkv, block_mask=mask)
        flex_attention(*qkv)
    assert router.report().density == 0.5
    assert router.report().overall_density == pytest.approx((0.5 * 0.5 + 1) / 1.5)


@on_host_and_gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("reason", [HAS_SCORE_MOD, *full(["gradient", "mask_mod uses atan"])])
def test_what_stays_with_torch_is_reported(device, backend, reason):
    if (device, backend, reason) == ("cpu", "inductor", "gradient"):
        pytest.skip("Inductor has no flex_attention with a gradient on the CPU")
    qkv, options = make_qkv(device, S), {"block_mask": documents(device)}
    bias = torch.ones(S, device=device, requires_grad=reason == "gradient")
    if "atan" in reason:
        options["block_mask"].mask_mod = lambda b, h, q, k: torch.atan(q - k) < 1
    else:
        options["score_mod"] = lambda score, b, h, q, k: score * bias[k]
    function = run_by(backend)
    with torch.set_grad_enabled(reason == "gradient"):
        expected = function(*qkv, **options)
        with (
            sparge.patch(SELECTOR, min_tokens=256) as router,
            pytest.warns(sparge.SlowPathWarning, match=reason),
        ):
            outs = [function(*qkv, **options) for _ in range(2)]
    assert torch.equal(outs[1], expected)
    assert outs[1].requires_grad == expected.requires_grad
    assert [*router.report().passed_on.values()] == [2]


@pytest.mark.parametrize("backend", full([None, "aot_eager"]))
def test_a_short_call_stays_with_torch(backend):
    qkv, function = make_qkv("cpu", S), run_by(backend)
    with (
        pytest.warns(sparge.SlowPathWarning, match="400 queries and 400 keys are too few"),
        sparge.patch(SELECTOR) as router,
    ):
        out = function(*qkv)
    assert torch.equal(out, function(*qkv))
    assert router.report().passed_on == {TOO_SHORT: 1}


@on_host_and_gpu
@pytest.mark.full("compiles three times")
def test_lengths_and_captured_integers_may_vary(device):
    require_feature(device, "token masks")
    function = run_by("aot_eager", dynamic=True)
    for tokens, width in ((300, 70), (400, 150), (450, 90)):
        qkv = make_qkv(device, tokens)
        mask = create_block_mask(window(width), None, None, tokens, tokens, device)
        with sparge.patch(None, min_tokens=256) as router:
            out = function(*qkv, block_mask=mask)
        assert_near(out, sparge.attention(*qkv, window_size=(width, width)))
        assert router.report().dense == {ALL_DENSE: 1}


def window(width):
    return lambda b, h, q, k: (q - k).abs() <= width


@pytest.mark.full("the default tier has no time for it")
def test_a_main_loop_without_token_masks_passes_a_block_mask_on(monkeypatch):
    monkeypatch.setattr(devices, "missing_at", lambda _: ["token masks"])
    with sparge.patch(None, min_tokens=0), pytest.warns(sparge.SlowPathWarning, match="main loop"):
        flex_attention(*make_qkv("cpu", S), block_mask=documents("cpu"))


@pytest.mark.full("the default tier has no time for it")
def test_a_compiled_call_that_the_router_passes_on_is_exact():
    qkv, mask = make_qkv("cpu", S), documents("cpu")
    other = sparge.BlockMap.from_mask(torch.ones(1, 1, dtype=torch.bool), blkq=128, blkk=64)
    with sparge.patch(other, min_tokens=0), pytest.warns(sparge.SlowPathWarning, match="lengths"):
        out = run_by("aot_eager")(*qkv, block_mask=mask)
    assert_near(out, flex_attention(*qkv, block_mask=mask))


@pytest.mark.full("the default tier has no time for it")
def test_an_exported_call_stays_with_torch():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return flex_attention(q, k, v)

    qkv = make_qkv("cpu", S)
    with pytest.warns(sparge.SlowPathWarning) as caught, sparge.patch(SELECTOR, min_tokens=0):
        exported = torch.export.export(Model(), qkv)
    assert "exported graph" in str(caught.pop(sparge.SlowPathWarning).message)
    assert torch.equal(exported.module()(*qkv), Model()(*qkv))


@pytest.mark.full("the default tier has no time for it")
def test_capture_counts_only_sdpa(tmp_path):
    qkv = make_qkv("cpu", 64)
    with sparge.capture(tmp_path) as files:
        out = flex_attention(*qkv)
        assert_near(out, torch.nn.functional.scaled_dot_product_attention(*qkv))
    assert [x.name for x in files] == ["call_0000.safetensors"]
