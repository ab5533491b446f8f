"""A generation with no sparse call gives one warning, with the true cause."""

import warnings
from contextlib import contextmanager

import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention as sdpa

import sparge
from sparge.integrations.diffusers import disable, enable
from sparge.integrations.xdit import AttentionFunction
from tests.inputs import make_qkv
from tests.sparge.integrations import diffusion_models as models
from tests.sparge.integrations.diffusion_models import build, generate, wan22

SELECTOR = sparge.MeanSim(topk=0.25)
BYPASS, NO_CALL = "but not the model's self-attention", "saw no attention call"
SCHEDULE = "blocks was None for every layer and step"


@contextmanager
def warns(*causes):
    """Exactly these warnings of sparge's, in this order."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(x.message) for x in caught if x.category is sparge.SlowPathWarning]
    assert len(messages) == len(causes), messages
    assert all(cause in message for cause, message in zip(causes, messages, strict=True)), messages


def without_sdpa(model):
    for block in model.blocks:
        block.attn1.processor = lambda attention, x, *_: x
    return model


@pytest.mark.parametrize("min_tokens", [0, 256, 8192])
def test_self_attention_that_bypasses_sdpa_in_a_pipeline(min_tokens):
    pipeline = wan22()
    without_sdpa(pipeline.transformer), without_sdpa(pipeline.transformer_2)
    enable(pipeline, SELECTOR, min_tokens=min_tokens)
    with warns(BYPASS):
        generate(pipeline, 2)


def test_a_back_end_that_is_changed_between_generations():
    pipeline = wan22()
    enable(pipeline, SELECTOR, min_tokens=256)
    with warns():
        generate(pipeline, 2)
    without_sdpa(pipeline.transformer), without_sdpa(pipeline.transformer_2)
    with warns(BYPASS):
        generate(pipeline, 2)


def test_a_model_that_makes_no_call():
    model, inputs = build(models.wan)
    router = enable(model, SELECTOR)
    for block in model.blocks:
        block.attn1.processor = block.attn2.processor = lambda attention, x, *_: x
    with warns(NO_CALL):
        model(**inputs), model(**inputs), router.reset(), router.reset(), disable(model)


def test_each_generation_of_a_pipeline_is_judged_alone():
    pipeline = wan22()
    enable(pipeline, lambda layer, step: SELECTOR if step else None, min_tokens=256)
    with warns():
        generate(pipeline, 2)
    with warns(SCHEDULE):
        generate(pipeline, 1)
    enable(pipeline, SELECTOR)
    with warns("256 queries and 256 keys are too few for min_tokens=8192"):
        generate(pipeline, 2)


@pytest.mark.parametrize("make", [models.flux, models.sd3], ids=["flux", "with no cache methods"])
@pytest.mark.parametrize("end", ["pipeline", "reset", "disable", "reversal"])
def test_each_end_of_a_generation(make, end):
    model, inputs = build(make)
    router = enable(model, lambda *_: SELECTOR)
    with warns():
        model(**inputs), model(**inputs | {"timestep": inputs["timestep"] - 1})
    with warns("276 queries and 276 keys are too few"):
        {
            "pipeline": lambda: model._reset_stateful_cache(),
            "reset": router.reset,
            "disable": lambda: disable(model),
            "reversal": lambda: model(**inputs),
        }[end]()


def test_patch_names_the_cause():
    (model, inputs), long, short = build(models.wan), make_qkv("cpu", 300), make_qkv("cpu", 64)
    with warns(NO_CALL), sparge.patch(SELECTOR):
        pass
    with warns(BYPASS), sparge.patch(SELECTOR, min_tokens=256):
        without_sdpa(model)(**inputs)
    with warns(SCHEDULE), sparge.patch(lambda *_: None, min_tokens=256):
        sdpa(*long), sdpa(*short)
    with warns("dropout"), sparge.patch(SELECTOR, min_tokens=256):
        sdpa(*long, dropout_p=0.1), sdpa(*short)
    with warns("head size", "64 keys are too few"), sparge.patch(SELECTOR, min_tokens=256):
        sdpa(*short), sdpa(*short), sdpa(*[torch.ones(1, 1, 300, 512)] * 3)  # As a VAE's


def test_patch_is_quiet_if_it_did_as_asked_or_an_error_ends_it():
    qkv = make_qkv("cpu", 256)
    for blocks in (None, SELECTOR):
        with warns(), sparge.patch(blocks, min_tokens=256) as router:
            router.reset(), sdpa(*qkv), router.reset()
    with warns(), pytest.raises(KeyError), sparge.patch(SELECTOR):
        sdpa(*qkv)
        raise KeyError


def test_xdit_with_the_model():
    model = build(models.wan)[0]
    function = AttentionFunction(SELECTOR, model)
    with warns(NO_CALL):
        model._reset_stateful_cache()
    with warns("64 keys are too few"):
        function(*make_qkv("cpu", 64))
        model._reset_stateful_cache()
    function.close()
    assert "_reset_stateful_cache" not in vars(model)


def test_transformers_at_reset():
    router = sparge.integrations.transformers.register(SELECTOR, name="sparge-short")
    config = transformers.LlamaConfig(
        vocab_size=9,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="sparge-short"
    )
    with warns("40 queries and 40 keys are too few"):
        model.generate(torch.full((1, 40), 5), max_new_tokens=2)
        router.reset()
