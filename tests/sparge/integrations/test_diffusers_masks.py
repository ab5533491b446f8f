"""diffusers' transformers that pass a mask of their own, to SDPA or to `flex_attention`."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import sparge
from sparge._masks import dense
from sparge.integrations.diffusers import enable
from tests.sparge.integrations.diffusers_catalog import N, P, build
from tests.sparge.integrations.test_diffusers_catalog import run
from tests.supports import require_feature
from tests.tiers import full

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:flex_attention called")
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
SELECTOR = sparge.MeanSim(topk=0.01)


def skyreels():
    """Its blocks of 200 tokens do not end on the edge of a K block."""
    model, inputs = build("SkyReelsV2Transformer3DModel", num_frame_per_block=2)
    return model, inputs | {"hidden_states": torch.randn(1, 4, 6, 20, 20)}


def chroma():
    model, inputs = build("ChromaTransformer2DModel")
    tokens = torch.arange(P + N)[None]
    return model, inputs | {"attention_mask": ((tokens < 5) | (tokens >= P)).float()}


def wan_on_flex():
    model, inputs = build("WanTransformer3DModel")
    for block in model.blocks:
        block.attn1.set_attention_backend("flex")
    return model, inputs


def on(device, model, inputs):
    require_feature(device, "token masks")
    dtype = torch.float32 if device == "cpu" else torch.float16

    def move(x):
        return x.to(device, dtype if x.is_floating_point() else None)

    return model.to(device, dtype), tree_map_only(torch.Tensor, move, inputs)


def assert_near(ours, theirs):
    tolerance = 3e-2 if ours.is_cuda else 1e-4
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


@on_host_and_gpu
@pytest.mark.parametrize("make", [skyreels, chroma, *full([wan_on_flex])])
@pytest.mark.parametrize("mode", ["eager", "inference", *full(["compiled"])])
def test_dense_matches_and_a_selector_is_sparse(device, make, mode, sparse_calls):
    model, inputs = on(device, *make())
    expected = run(model, inputs)
    if mode == "compiled":
        torch.compiler.reset()
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    with torch.inference_mode() if mode == "inference" else torch.no_grad():
        enable(model, None, min_tokens=N)
        assert_near(run(model, inputs), expected)
        router = enable(model, SELECTOR, min_tokens=N)
        run(model, inputs)
    assert router.report().sparse == len(sparse_calls) == 2
    assert router.report().density == pytest.approx(sum(x.stats.density for x in sparse_calls) / 2)
    assert router.report().density < 1
    assert sparse_calls[0].blocks.dense_ranges == (((0, P),) if make is chroma else ())


@on_host_and_gpu
def test_skyreels_mask_is_read_once_and_no_frame_sees_a_later_block(device, monkeypatch):
    scans, scan = [], dense._scan
    monkeypatch.setattr(dense, "_scan", lambda *x: scans.append(x[1]) or scan(*x))
    model, inputs = on(device, *skyreels())
    enable(model, sparge.MeanSim(topk=1.0), min_tokens=N)
    before = run(model, inputs)
    assert scans == [1]
    inputs["hidden_states"][:, :, 4:] *= -1
    assert_near(run(model, inputs)[:, :, :4], before[:, :, :4])
