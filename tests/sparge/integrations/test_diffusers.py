"""`enable` and `disable`, on small instances of the real classes."""

import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook

import sparge
from sparge._dropin.router import TOO_SHORT
from sparge.integrations.diffusers import disable, enable
from tests.sparge.integrations import diffusion_models as models
from tests.sparge.integrations.diffusion_models import PROMPT, build, wan22

FIRST, LAST = (0, PROMPT), (-PROMPT, None)
PROMPTS = {
    models.wan: (),
    models.cogvideox: (FIRST,),
    models.hunyuan: (LAST,),
    models.hunyuan15: ((-PROMPT - 5, None),),
    models.flux: (FIRST,),
    models.sd3: (FIRST, LAST),
}
every_model = pytest.mark.parametrize("make", PROMPTS, ids=lambda make: make.__name__)
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)


@on_host_and_gpu
@every_model
def test_dense_matches_and_disable_restores(device, make):
    model, inputs = build(make, device)
    expected = model(**inputs).sample
    router = enable(model, None, min_tokens=0)
    tolerance = 1e-5 if device == "cpu" else 1e-2
    torch.testing.assert_close(model(**inputs).sample, expected, atol=tolerance, rtol=tolerance)
    report = sparge.Report(0, None, {"blocks is None": 4 if make is models.wan else 2}, {})
    assert router.report() == report
    disable(model)
    assert torch.equal(model(**inputs).sample, expected)
    assert router.report() == report


@on_host_and_gpu
@every_model
def test_the_prompt_stays_dense(device, make, sparse_calls):
    model, inputs = build(make, device)
    router = enable(model, sparge.MeanSim(topk=0.01, dense_ranges=[(1, 2)]), min_tokens=256)
    model(**inputs)
    assert [call.blocks.dense_ranges for call in sparse_calls] == [((1, 2), *PROMPTS[make])] * 2
    assert router.report().density < 1
    assert router.report().passed_on == ({TOO_SHORT: 2} if make is models.wan else {})


@pytest.mark.parametrize("make", [models.cogvideox, models.hunyuan, models.flux, models.sd3])
def test_the_ranges_lie_where_the_model_puts_its_prompt(make, monkeypatch):
    """When the prompt changes, the first layer's keys change only within those ranges."""
    model, inputs = build(make)
    keys, attention = [], sparge._attention.api.attention
    monkeypatch.setattr(
        sparge._attention.api, "attention", lambda *x, **y: keys.append(x[1]) or attention(*x, **y)
    )
    enable(model, None, min_tokens=256)
    model(**inputs)
    model(**inputs | {"encoder_hidden_states": inputs["encoder_hidden_states"].flip(2)})
    changed = (keys[0] != keys[2]).any(3).any(0)
    changed = changed.any(int(changed.shape[0] > changed.shape[1]))
    assert changed.sum() == PROMPT
    assert any(changed[slice(*ends)].all() for ends in PROMPTS[make])


def generate(pipeline, steps=4, **options):
    generator = torch.Generator().manual_seed(0)
    prompt, negative = torch.randn(2, 1, PROMPT, 16, generator=generator)
    return pipeline(
        prompt_embeds=prompt,
        negative_prompt_embeds=negative,
        height=128,
        width=128,
        num_frames=13,
        num_inference_steps=steps,
        generator=generator,
        output_type="latent",
        **options,
    ).frames


def test_a_pipeline_has_layers_and_steps():
    pipeline, log = wan22(), []
    expected = generate(pipeline)
    enable(pipeline, sparge.Budget())
    enable(pipeline, lambda layer, step: log.append((layer, step)), min_tokens=256)
    torch.testing.assert_close(generate(pipeline), expected, atol=1e-4, rtol=1e-4)
    generate(pipeline, 1)
    generate(pipeline, 1)
    steps = [0, 1, 2, 3, 0, 0]
    assert log == [(layer, step) for step in steps for _ in ("cond", "uncond") for layer in (0, 1)]
    disable(pipeline)
    assert torch.equal(generate(pipeline), expected)


def test_orders_belong_to_one_transformer_layer_branch_and_generation(sparse_calls):
    def interrupt(*_):
        raise KeyboardInterrupt

    pipeline = wan22()
    router = enable(pipeline, sparge.Budget(0.5), min_tokens=256, reuse_steps=9)
    first = generate(pipeline)
    found = [call.stats.order for call in sparse_calls]
    expected = [None] * 4 + found[:4] + [None] * 4 + found[8:12]
    assert [call.blocks.order for call in sparse_calls] == expected
    assert not router._impl._orders
    with pytest.raises(KeyboardInterrupt):
        generate(pipeline, guidance_scale=2, callback_on_step_end=interrupt)
    assert torch.equal(generate(pipeline), first)


@on_host_and_gpu
@pytest.mark.parametrize(
    "make", [models.wan, models.hunyuan, models.flux], ids=lambda x: x.__name__
)
@pytest.mark.parametrize("scope", ["blocks", "whole"])
def test_compiled_with_no_graph_break(device, make, scope):
    (model, inputs), budget = build(make, device), sparge.Budget(0.8)
    blocks = budget if scope == "whole" else lambda layer, step: budget if layer + step else None
    torch.compiler.reset()
    router = enable(model, blocks, min_tokens=256)
    passes = [inputs | {"timestep": inputs["timestep"] - step} for step in range(2)]
    expected, report = [model(**x).sample for x in passes], router.report()

    router = enable(model, blocks, min_tokens=256)
    options = {"fullgraph": True, "backend": "aot_eager"}
    model.compile(**options) if scope == "whole" else model.compile_repeated_blocks(**options)
    assert torch.equal(model(**passes[0]).sample, expected[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model(**passes[1]).sample, expected[1])
    assert router.report() == report


def test_all_blocks_share_one_graph_and_can_be_switched_after_compiling():
    (model, inputs), graphs = build(models.wan), []
    torch.compiler.reset()
    model.compile_repeated_blocks(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    expected = model(**inputs).sample
    router = enable(model, sparge.Budget(), min_tokens=256)
    model(**inputs)
    disable(model)
    assert torch.equal(model(**inputs).sample, expected)
    assert router.report().sparse == 2
    assert sum("routed_attention" in graph.code for graph in graphs) == 1


def test_disable_under_a_later_hook():
    class Later(ModelHook):
        def new_forward(self, module, *args, **kwargs):
            return self.fn_ref.original_forward(*args, **kwargs)

    model, inputs = build(models.wan)
    expected = model(**inputs).sample
    enable(model, sparge.Budget(), min_tokens=0)
    for module in (model, *model.blocks):
        HookRegistry.check_if_exists_or_initialize(module).register_hook(Later(), "later")
    disable(model)
    assert torch.equal(model(**inputs).sample, expected)


def test_a_backend_that_is_not_sdpa_is_reported():
    model, inputs = build(models.wan)
    enable(model, sparge.Budget())
    for block in model.blocks:
        block.attn1.processor = block.attn2.processor = lambda attention, x, *_: x
    with pytest.warns(sparge.SlowPathWarning, match="saw no attention call"):
        model(**inputs)


@pytest.mark.parametrize("model", [torch.nn.Linear(1, 1), "wan", None])
def test_anything_else_is_refused(model):
    with pytest.raises(TypeError, match=r"use sparge\.patch"):
        enable(model, None)
