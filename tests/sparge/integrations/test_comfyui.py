"""The override by ComfyUI's calling convention, and the node in the checkout at `COMFYUI_PATH`."""

import asyncio
import logging

import pytest
import torch

import sparge
from sparge._dropin.router import TOO_SHORT
from sparge.integrations import comfyui
from sparge.integrations._comfyui_override import OVERRIDE
from tests.inputs import make_qkv
from tests.sparge.integrations.comfyui_models import MODELS, import_comfy, load, sample
from tests.truth import assert_attention

SELECTOR = sparge.MeanSim(topk=0.5)


def flat(x):
    return x.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
def test_each_layout(device, skip_reshape, skip_output_reshape):
    qkv = make_qkv(device, 200, 150, batch=2, heads=4, kv_heads=2)
    mask = torch.arange(150, device=device) < torch.tensor([[150], [70]], device=device)
    override, _ = comfyui.attention_override(None, min_tokens=0)
    given = qkv if skip_reshape else [*map(flat, qkv)]
    flags = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
    out = override(None, *given, 4, mask[:, None], scale=0.2, _inside_attn_wrapper=True, **flags)
    out = out if skip_output_reshape else out.unflatten(2, (4, 64)).transpose(1, 2)
    assert_attention(out, *qkv, key_padding_mask=mask, scale=0.2)


def test_a_fallback_reaches_the_previous_override_unchanged():
    qkv, bias = [*map(flat, make_qkv("cpu", 64))], torch.rand(64, 63)
    override, router = comfyui.attention_override(SELECTOR, lambda *x, **y: (x, y), min_tokens=64)
    with pytest.warns(sparge.SlowPathWarning, match="its head size"):
        args, kwargs = override(print, *qkv, heads=32, mask=bias, novel=1)
    assert [*map(id, args)] == [*map(id, (print, *qkv))]
    assert kwargs == {"heads": 32, "mask": bias, "novel": 1}
    alone, _ = comfyui.attention_override(SELECTOR)
    assert alone(lambda *_: "original", *qkv, 2) == "original"
    assert sum(router.report().passed_on.values()) == 1


@pytest.mark.parametrize("blocks", [None, SELECTOR])
def test_a_call_may_refuse_8_bits(blocks):
    qkv, flags = make_qkv("cpu", 256), {"skip_reshape": True, "skip_output_reshape": True}
    override, _ = comfyui.attention_override(blocks, min_tokens=0, precision="int8_fp8")
    for allows, precision in ((False, None), (True, "int8_fp8")):
        out = override(None, *qkv, qkv[0].shape[1], low_precision_attention=allows, **flags)
        assert torch.equal(out, sparge.attention(*qkv, blocks, precision=precision))


comfy = pytest.fixture(import_comfy, scope="module", name="comfy")


@pytest.mark.parametrize("name", ["WAN21_T2V", "FluxSchnell", "HunyuanVideo"])
def test_sampling_matches_and_a_second_call_replaces_the_first(comfy, name):
    model = load(comfy, name)
    expected = sample(comfy, model, name)
    patched, router = comfyui.enable(model, None, min_tokens=256)
    torch.testing.assert_close(sample(comfy, patched.clone(), name), expected, atol=1e-3, rtol=1e-3)
    assert router.report().dense["blocks is None"] >= 6
    assert set(router.report().passed_on) <= {TOO_SHORT}

    again, _ = comfyui.enable(patched, sparge.Budget(0.1), min_tokens=256)
    report = router.report()
    assert not torch.allclose(sample(comfy, again, name), expected, atol=1e-3, rtol=1e-3)
    assert router.report() == report
    assert torch.equal(sample(comfy, model, name), expected)


def test_steps_branches_and_generations(comfy, sparse_calls):
    name, log = "WAN21_T2V", []
    model, _ = comfyui.enable(
        load(comfy, name),
        lambda *x: log.append(x) or sparge.Budget(),
        min_tokens=256,
        reuse_steps=9,
    )
    first = sample(comfy, model, name, lengths=(20, 7))  # Of two lengths, so in separate calls
    assert log == [(layer, step) for step in range(3) for _ in "cu" for layer in (0, 1)]
    found = [call.stats.order for call in sparse_calls[:4]]
    assert [call.blocks.order for call in sparse_calls] == [None] * 4 + found * 2
    assert torch.equal(sample(comfy, model, name, lengths=(20, 7)), first)
    log.clear()
    sample(comfy, model, name, "dpm_2")  # It calls the model between the steps too.
    assert [step for layer, step in log if layer == 0] == [0, 0, 1, 1, 2]


def test_the_node_loads_and_runs_after_another_override(comfy, tmp_path, caplog):
    import nodes

    (tmp_path / "sparge_node.py").write_text(f"from {comfyui.__name__} import NODE_CLASS_MAPPINGS")
    assert asyncio.run(nodes.load_custom_node(str(tmp_path / "sparge_node.py")))
    node, keys = nodes.NODE_CLASS_MAPPINGS["SpargeAttention"], []

    def earlier(original, q, k, *args, **kwargs):
        keys.append(k.shape[1])
        return original(q, k, *args, **kwargs)

    model = load(comfy, "WAN21_T2V")
    model.model_options["transformer_options"][OVERRIDE] = earlier
    inputs = node.INPUT_TYPES()["required"]
    defaults = {name: x[1]["default"] for name, x in inputs.items() if len(x) > 1}
    for method in inputs["method"][0]:
        settings = defaults | {"method": method, "min_tokens": 256}
        (patched,) = getattr(node(), node.FUNCTION)(model=model, **settings)
        with caplog.at_level(logging.INFO):
            sample(comfy, patched, "WAN21_T2V")
    # The cross-attention of each method, and the four dense calls of each that has a schedule
    assert (keys.count(20), keys.count(256), len(keys)) == (24, 12, 36)
    assert "2 sparse, at a mean density of 0.250" in caplog.text


def test_a_second_call_replaces_the_first_also_behind_another_override(comfy):
    model, first = comfyui.enable(load(comfy, "WAN21_T2V"), SELECTOR, min_tokens=0)
    options, seen = model.model_options["transformer_options"], []
    ours = options[OVERRIDE]
    options[OVERRIDE] = lambda *x, **y: seen.append(1) or ours(*x, **y)
    model, second = comfyui.enable(model, SELECTOR, min_tokens=256)
    sample(comfy, model, "WAN21_T2V")
    assert (first.report().sparse, second.report().sparse, len(seen)) == (0, 6, 6)


def test_a_split_run_over_two_models_with_sage_set_later(comfy):
    from comfy.ldm.modules.attention import attention_pytorch

    def sage(_, q, k, *args, **kwargs):
        keys.append(k.shape[1])
        return attention_pytorch.__wrapped__(q, k, *args, **kwargs)

    log, keys, noise = [], [], torch.randn(MODELS["WAN21_T2V"][1])
    latent, prompt = torch.zeros_like(noise), [[torch.randn(1, 20, 16), {}]]
    for part in ({"last_step": 2}, {"start_step": 2}):
        model, router = comfyui.enable(
            load(comfy, "WAN21_T2V"),
            lambda layer, step: log.append(step) or (SELECTOR if step else None),
            min_tokens=256,
        )
        model = model.clone()
        model.model_options["transformer_options"][OVERRIDE] = sage
        with torch.inference_mode():
            settings = 4, 1.0, "euler", "simple", prompt, prompt, latent
            latent = comfy.sample.sample(model, noise, *settings, **part, disable_pbar=True)
        noise = torch.zeros_like(noise)
    assert log == [0, 0, 1, 1, 2, 2, 3, 3]
    assert (router.report().sparse, keys.count(20)) == (4, 8)
