"""transformers' masks beyond the causal one and windows, against the same model's SDPA."""

import inspect
import random
from contextlib import nullcontext

import pytest
import torch
import transformers
from transformers import AutoModel, masking_utils
from transformers.models.t5gemma2.modeling_t5gemma2 import T5Gemma2TextEncoder

import sparge
from sparge._dropin import call, devices
from sparge._masks import dense
from sparge.integrations._transformers_masks import LazyMask, describe_mask
from sparge.integrations.transformers import register
from tests.inputs import make_qkv
from tests.sparge.integrations.test_transformers import (
    CACHES,
    SELECTOR,
    SMALL,
    MaskDetector,
    assert_near,
    generate,
    no_grad,  # noqa: F401
    on_host_and_gpu,
    padded,
    small,
    with_attention,
)
from tests.supports import require_feature
from tests.tiers import full

LLAMA4 = {"attention_chunk_size": 90, "no_rope_layers": [1, 0], "moe_layers": []}
LLAMA4 |= {"intermediate_size_mlp": 64}
ENTRIES = pytest.mark.parametrize("entry", ["register", "patch"])


def routed(entry, model, blocks=None):
    """A context that gives the router."""
    require_feature(model.device.type, "token masks")
    if entry == "patch":
        with_attention(model, "sdpa")
        return sparge.patch(blocks, min_tokens=0)
    router = register(blocks, min_tokens=0)
    with_attention(model, "sparge")
    return nullcontext(router)


def packed(device, tokens=203, lengths=(110, 75)):
    positions = torch.arange(tokens, device=device)
    positions = torch.stack([positions % lengths[0], positions % lengths[1] + 5])
    ids = padded(device, (tokens, tokens))["input_ids"]
    return {"input_ids": ids, "position_ids": positions, "use_cache": False}


def encoder(family, device):
    """Its last layer has a two-sided window. T5Gemma 2 has a mask function of its own for that."""
    if family == "modernbert":
        return small(family, device, AutoModel, local_attention=64)
    torch.manual_seed(0)
    layers = {"sliding_window": 64, "layer_types": ["sliding_attention"] * 2}
    model = T5Gemma2TextEncoder(
        transformers.T5Gemma2TextConfig(**SMALL, **layers, dropout_rate=0), 2
    )
    return model.to(device, torch.float32 if device == "cpu" else torch.float16).eval()


def gemma3(device):
    """With two pictures of 16 tokens in each prompt."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    text = SMALL | {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=16, image_token_index=1
    )
    torch.manual_seed(0)
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = transformers.Gemma3ForConditionalGeneration(config).to(device, dtype).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.normal_(0, 0.1)
    inputs = padded(device)
    inputs["input_ids"][:, 90:106] = inputs["input_ids"][:, 120:136] = 1
    inputs["token_type_ids"] = (inputs["input_ids"] == 1).long()
    return model, inputs | {"pixel_values": torch.randn(4, 3, 16, 16).to(device, dtype)}


def assert_generates_as_sdpa(entry, model, inputs, cache, **options):
    detector = MaskDetector({*range(133, 210)})
    with routed(entry, model) as router, detector:
        tokens, logits = generate(model, inputs, **CACHES[cache], **options)
    expected = generate(with_attention(model, "sdpa"), inputs, **CACHES[cache], **options)
    alike = (tokens == expected[0])[:, -5:-1].cummin(1).values.T  # A near-tie may go either way.
    assert_near(logits[alike], expected[1][alike])
    assert router.report().dense
    assert not router.report().passed_on
    assert bool(detector.seen) == (entry == "patch")


@on_host_and_gpu
@ENTRIES
@pytest.mark.parametrize("lengths", [(203,), (203, 120)], ids=["one", "padded"])
@pytest.mark.parametrize("cache", CACHES)
def test_llama_4s_chunks(device, entry, lengths, cache):
    accepted = inspect.signature(masking_utils.create_chunked_causal_mask).parameters
    if "static" in cache and not accepted.keys() & {"block_sequence_ids", "kwargs"}:
        pytest.skip("this transformers cannot make a chunked mask for a static cache")
    model = small("llama4_text", device, **LLAMA4)
    assert_generates_as_sdpa(entry, model, padded(device, lengths), cache)


@on_host_and_gpu
@ENTRIES
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gemma_3s_pictures(device, entry, cache):
    assert_generates_as_sdpa(entry, *gemma3(device), cache, suppress_tokens=[1])


@on_host_and_gpu
@ENTRIES
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_packed_documents_keep_the_rules_for_causal_masks(device, entry, family, sparse_calls):
    model, inputs = small(family, device, sliding_window=70), packed(device)
    expected = with_attention(model, "sdpa")(**inputs).logits
    with routed(entry, model):
        assert_near(model(**inputs).logits, expected)
    with routed(entry, model, SELECTOR) as router:
        model(**inputs)
    assert [(x.options["is_causal"], "key_ranges" in x.options) for x in sparse_calls] == [
        (True, True)
    ] * 2
    assert router.report().density == pytest.approx(sum(x.stats.density for x in sparse_calls) / 2)


@on_host_and_gpu
@ENTRIES
@pytest.mark.parametrize("family", ["modernbert", "t5gemma2"])
def test_two_sided_windows(device, entry, family, sparse_calls):
    model, inputs = encoder(family, device), padded(device, side="right")
    expected, real = with_attention(model, "sdpa")(**inputs)[0], inputs["attention_mask"].bool()
    with routed(entry, model):
        assert_near(model(**inputs)[0][real], expected[real])
    with routed(entry, model, SELECTOR):
        model(**inputs)
    assert "window_size" in sparse_calls[-1].options
    assert not sparse_calls[-1].options.get("is_causal")


@on_host_and_gpu
@pytest.mark.parametrize("is_additive", [False, True])
def test_a_4d_mask_with_a_soft_cap(device, is_additive):
    model = small("gemma2", device, attn_logit_softcapping=0.5)
    ids, tokens = padded(device, [203])["input_ids"], torch.arange(203, device=device)
    mask = ((tokens[:, None] - tokens) % 3 == 0)[None, None]
    additive = torch.where(mask, is_additive * tokens / 128, -torch.inf).to(model.dtype)
    expected = with_attention(model, "eager")(ids, additive).logits
    with routed("register", model):
        assert_near(model(ids, additive if is_additive else mask).logits, expected)


def test_a_models_own_function_is_read_once_in_inference_mode(monkeypatch):
    scans, scan = [], dense._scan
    monkeypatch.setattr(dense, "_scan", lambda *x: scans.append(x[1]) or scan(*x))
    model = encoder("t5gemma2", "cpu")
    with routed("register", model), torch.inference_mode():
        model(**padded("cpu"))
    assert scans == [1]


@on_host_and_gpu
@pytest.mark.parametrize("case", ["packed", "window", *full(["two-sided", "chunks", "pictures"])])
def test_compiled(device, case):
    inputs = padded(device)
    if case == "pictures":
        model, inputs = gemma3(device)
    elif case == "chunks":
        model = small("llama4_text", device, **LLAMA4)
    elif case == "two-sided":
        model = encoder("modernbert", device)
    elif case == "window":
        model = small("mistral", device, num_hidden_layers=1, sliding_window=70)
    else:  # Long enough for dense_last_queries to matter
        model, inputs = small("llama", device, num_hidden_layers=1), packed(device, 900, (900, 700))
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=case != "pictures", backend=lambda x, _: graphs.append(x.code) or x
    )
    with routed("register", model, None if case == "pictures" else sparge.Budget(0.3)):
        assert_near(compiled(**inputs)[0], model(**inputs)[0])
    assert ("classify_mask" in "".join(graphs)) == (case not in ("window", "two-sided"))


@pytest.mark.parametrize("reason", ["gradient", "main loop"])
def test_a_fallback_gets_the_ranges_as_a_mask(reason, monkeypatch):
    if reason == "main loop":
        monkeypatch.setattr(devices, "missing_at", lambda _: ["token masks"])
    model, inputs = small("llama"), packed("cpu")
    expected = with_attention(model, "sdpa")(**inputs).logits
    with (
        routed("register", model),
        torch.set_grad_enabled(reason == "gradient"),
        pytest.warns(sparge.SlowPathWarning, match=reason),
    ):
        assert_near(model(**inputs).logits, expected)


@pytest.mark.parametrize("seed", range(150))
def test_any_combination_of_mask_functions(seed):
    rng, m = random.Random(seed), masking_utils
    tokens = torch.arange(60)
    runs = torch.stack([tokens // 13, tokens // 21])
    ids = rng.choice([runs, runs, runs % 2, torch.where(runs == 1, -1, runs)])
    leaves = [
        *(m.causal_mask_function, m.bidirectional_mask_function),
        *(m.sliding_window_overlay(9), m.sliding_window_bidirectional_overlay(5)),
        *(m.chunked_overlay(16, torch.tensor([0, 7])), m.packed_sequence_mask_function(ids)),
        m.blockwise_overlay(ids),
    ]
    function, has_ranges = rng.choice(leaves[:2]), ids is runs
    for leaf in rng.sample(leaves[2:], rng.randint(1, 3)):
        is_usual = rng.random() < 0.9
        function = (m.or_masks if (leaf is leaves[-1]) == is_usual else m.and_masks)(function, leaf)
        has_ranges &= is_usual
    start, evicted = rng.choice([(0, 0), (25, 0), (25, 10)])
    sq, sk = rng.choice([20, 60 - start]), 60 - evicted
    padding = torch.stack([tokens >= 0, tokens >= rng.choice([0, 7])]) & (tokens < start + sq)
    given = 2, sq, sk, start, evicted, function, padding
    options = {"config": transformers.LlamaModel.config_class(), "allow_is_causal_skip": False}
    mask, expected = describe_mask(*given, **options), m.sdpa_mask(*given, **options)
    if has_ranges or isinstance(mask, LazyMask):
        assert torch.equal(mask.build("cpu").expand_as(expected), expected)
        q, k, v = make_qkv("cpu", sq, sk, batch=2, dim=8, dtype=torch.float32)
        used = call.SdpaCall(q, k[:, :, : mask.used], v[:, :, : mask.used])
        out = call.run_sparge(used, None, mask.to("cpu").parse()).out
        assert_near(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, expected))
    else:
        assert torch.equal(mask, expected)


@on_host_and_gpu
@pytest.mark.full("needs Inductor")
def test_patch_serves_a_model_that_was_loaded_for_flex_attention(device):
    require_feature(device, "token masks")
    model, inputs = small("llama4_text", device, **LLAMA4), padded(device)
    expected, real = with_attention(model, "sdpa")(**inputs).logits, inputs["attention_mask"].bool()
    torch.compiler.reset()
    with sparge.patch(None, min_tokens=0) as router:
        out = with_attention(model, "flex_attention")(**inputs).logits
    assert_near(out[real], expected[real])
    assert router.report().dense == {"blocks is None": 2}
