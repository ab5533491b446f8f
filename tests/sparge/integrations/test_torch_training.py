"""Training a real model with checkpointing, while sparge is on."""

from contextlib import ExitStack
from functools import partial

import peft
import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import sparge
from sparge._support import BACKWARD
from sparge.integrations.diffusers import disable, enable
from sparge.integrations.transformers import register
from tests.sparge.integrations.diffusion_models import build, wan
from tests.supports import require_feature
from tests.truth import relative_l1

SELECTOR = sparge.MeanSim(topk=0.25)


@pytest.fixture(autouse=True)
def deterministic_backward():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield


@pytest.mark.filterwarnings("ignore::sparge.SlowPathWarning")
@pytest.mark.every_case
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("way", ["enable", "patch"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_lora_on_wan_gets_the_gradients_of_its_forward_pass(device, way, use_reentrant):
    """The LoRA comes after attention, so the first block's q, k and v can be frozen."""
    model, inputs = build(wan, device)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_out.0"], init_lora_weights=False))
    model.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=use_reentrant))
    inputs["hidden_states"].requires_grad_(use_reentrant)  # That kind needs such an input.

    def forward():
        if way == "enable":
            return model(**inputs).sample
        with sparge.patch(SELECTOR, min_tokens=128):
            return model(**inputs).sample

    def gradients(out):
        model.zero_grad()
        out.float().square().sum().backward()
        return [x.grad for x in model.parameters() if x.requires_grad]

    if way == "enable":
        enable(model, SELECTOR, min_tokens=128)
    with torch.no_grad():
        sparse = forward()
    found = gradients(out := forward())
    disable(model)
    expected = gradients(dense := model(**inputs).sample)
    assert torch.equal(out, dense)
    assert not torch.equal(sparse, dense)
    torch.testing.assert_close(found, expected)


def with_lora(device):
    model, inputs = build(wan, device)
    targets = ["to_q", "to_k", "to_v"]
    model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    inputs["hidden_states"].requires_grad_()
    return model, inputs


def lora_gradients(model, out):
    model.zero_grad()
    out.float().square().sum().backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("way", ["enable", "patch"])
@pytest.mark.parametrize(
    ("use_reentrant", "compiles"),
    [(None, None), (False, None), (True, None), (False, "blocks"), (False, "model")],
)
def test_a_lora_on_wan_trains_sparsely(device, way, use_reentrant, compiles):
    """Another pass, on other inputs, comes between the forward and the backward pass."""
    require_feature(device, BACKWARD)
    model, inputs = with_lora(device)
    dense = lora_gradients(model, model(**inputs).sample)
    blocks = sparge.Budget(0.4) if compiles else lambda layer, step: sparge.Budget(0.4 + step / 2)
    with sparge.patch(sparge.Budget(0.4), min_tokens=128, train=True):
        expected = lora_gradients(model, model(**inputs).sample)
    if use_reentrant is not None:
        model.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=use_reentrant))
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    if compiles == "blocks":
        model.compile_repeated_blocks(**options)
    run = torch.compile(model, **options) if compiles == "model" else model
    settings = {"min_tokens": 128, "train": True}
    with ExitStack() as stack:
        if way == "enable":
            router = enable(model, blocks, **settings)
        else:
            router = stack.enter_context(sparge.patch(blocks, model, **settings))
        out = run(**inputs).sample
        run(**inputs | {"timestep": inputs["timestep"] - 1})
    found = lora_gradients(model, out)
    assert router.report().sparse == 2 * len(model.blocks)
    assert relative_l1(found, expected) < 0.2 * relative_l1(dense, expected)


@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("kind", ["Llama", "GptOss"])
def test_a_language_model_trains(device, kind, use_reentrant):
    """Where every block is kept, as eager attention does. GptOss has sinks, which are trained."""
    require_feature(device, BACKWARD)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    sizes |= {"num_local_experts": 1, "num_experts_per_tok": 1} if kind == "GptOss" else {}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    model = model.bfloat16() if device == "cuda" else model
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    tokens = torch.randint(99, (2, 300), device=device)
    padding = torch.arange(300, device=device) < torch.tensor([[300], [200]], device=device)

    def gradients(implementation):
        model.set_attn_implementation(implementation)
        model.zero_grad()
        model(tokens, padding, labels=tokens.masked_fill(~padding, -100)).loss.backward()
        return [x.grad for name, x in model.named_parameters() if "self_attn" in name]

    router = register(sparge.Budget(1), name="sparge-training", min_tokens=0, train=True)
    found, expected = (
        torch.cat([*map(torch.ravel, gradients(x))]) for x in ("sparge-training", "eager")
    )
    assert relative_l1(found, expected) < (0.03 if device == "cuda" else 1e-4)
    assert router.report().sparse == 2
