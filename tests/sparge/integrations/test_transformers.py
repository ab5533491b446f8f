"""`attn_implementation="sparge"`, against the same model's SDPA."""

from contextlib import nullcontext
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import sparge
from sparge._dropin.router import TOO_SHORT
from sparge.integrations.transformers import register
from tests.compilers import require

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SELECTOR = sparge.MeanSim(topk=0.25, attention_sink=True)
SMALL = {
    "vocab_size": 97,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.1,
}
# Each family's extra config, and the implementation to compare with, which supports all of it
FAMILIES = {
    "llama": ({}, "sdpa"),
    "mistral": ({"sliding_window": 70}, "sdpa"),
    "gemma2": ({"sliding_window": 70, "attn_logit_softcapping": 0.5}, "eager"),
    "gpt_oss": ({"sliding_window": 70, "num_local_experts": 1, "num_experts_per_tok": 1}, "eager"),
}
CACHES = {
    "dynamic": {},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "chunked": {"prefill_chunk_size": 64},
    "static-chunked": {
        "cache_implementation": "static",
        "prefill_chunk_size": 64,
        "disable_compile": True,
    },
}
on_host_and_gpu = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def smol():
    register()
    try:
        model = AutoModelForCausalLM.from_pretrained(
            SMOL, dtype=torch.float32, attn_implementation="sparge"
        )
    except OSError as error:
        require(False, f"needs {SMOL} ({error})")
    return model, AutoTokenizer.from_pretrained(SMOL, padding_side="left")


def small(family, device="cpu", kind=AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | config)
    dtype = torch.float32 if device == "cpu" else torch.float16
    return kind.from_config(config).to(device, dtype).eval()


def padded(device, lengths=(203, 120), side="left"):
    ids = torch.randint(
        2, 97, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0)
    )
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def with_attention(model, name):
    model.set_attn_implementation(name)
    assert model.config._attn_implementation == name
    return model


def generate(model, inputs, tokens=4, **options):
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    result = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **wanted, **options)
    return result.sequences, torch.stack(result.logits)


def assert_near(ours, theirs):
    tolerance = 3e-2 if ours.is_cuda else 2e-4
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


class MaskDetector(TorchDispatchMode):
    """Records each op whose result could be an `[Sq, Sk]` mask, with Sq > 1 and Sk in `keys`."""

    def __init__(self, keys):
        super().__init__()
        self.keys, self.seen = keys, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if (
            torch.is_tensor(out)
            and out.ndim == 4
            and out.shape[2] > 1
            and out.shape[3] in self.keys
        ):
            self.seen.append(op)
        return out


@pytest.mark.parametrize("cache", CACHES)
def test_smol_generates_the_same_tokens(smol, cache):
    model, tokenizer = smol
    inputs = tokenizer(
        [topics["assert"][:420], "The capital of France is"], padding=True, return_tensors="pt"
    )
    assert inputs.input_ids.shape[1] > 64
    router = register(None, min_tokens=0)
    tokens, logits = generate(with_attention(model, "sparge"), inputs, 6, **CACHES[cache])
    expected, expected_logits = generate(with_attention(model, "sdpa"), inputs, 6, **CACHES[cache])
    assert torch.equal(tokens, expected)
    assert_near(logits, expected_logits)
    calls = sum(router.report().dense.values())
    assert (calls, router.report().passed_on) == (30 * (7 if "chunked" in cache else 6), {})


@pytest.mark.full("takes 20 seconds")
def test_smol_keeps_its_loss_with_half_of_the_blocks(smol):
    model, tokenizer = smol
    ids = tokenizer(topics["specialnames"], return_tensors="pt").input_ids[:, :1536]
    router = register(sparge.Budget(0.5), min_tokens=1024)
    loss, exact = (with_attention(model, x)(ids, labels=ids).loss for x in ("sparge", "sdpa"))
    assert 0 < abs(loss - exact) < 0.05 * exact
    assert router.report().sparse == 30
    assert 0.49 < router.report().density <= 0.5


@on_host_and_gpu
@pytest.mark.parametrize("lengths", [(203,), (203, 120)], ids=["one", "padded"])
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_matches_and_builds_no_mask(device, family, cache, lengths):
    config, peer = FAMILIES[family]
    model, inputs = small(family, device, **config), padded(device, lengths)
    for layer in model.model.layers:
        getattr(layer.self_attn, "sinks", torch.zeros(4)).normal_(2, 1)
    router, keys = register(None, min_tokens=0), {*range(133, 210)}
    with MaskDetector(keys) as detector:
        tokens, logits = generate(with_attention(model, "sparge"), inputs, **CACHES[cache])
    with MaskDetector(keys) as peer_detector:
        expected, expected_logits = generate(with_attention(model, peer), inputs, **CACHES[cache])
    assert torch.equal(tokens, expected) or device != "cpu"
    alike = (tokens == expected)[:, -5:-1].cummin(1).values.T  # A near-tie may go either way.
    assert_near(logits[alike], expected_logits[alike])
    assert (detector.seen, router.report().passed_on) == ([], {})
    assert peer_detector.seen or len(lengths) == 1


@on_host_and_gpu
@pytest.mark.parametrize("lengths", [(203,), (203, 120)], ids=["one", "padded"])
@pytest.mark.parametrize(
    ("family", "config"), [("bert", {}), ("modernbert", {"local_attention": 64})]
)
def test_encoders(device, family, config, lengths):
    model, inputs = small(family, device, AutoModel, **config), padded(device, lengths, "right")
    log = []
    router = register(lambda layer, step: log.append((layer, step)), min_tokens=0)
    ours, theirs = (with_attention(model, x)(**inputs)[0] for x in ("sparge", "sdpa"))
    real = inputs["attention_mask"].bool()
    assert_near(ours[real], theirs[real])
    assert (log, router.report().passed_on) == ([(0, 0), (1, 0)], {})


def test_layers_without_an_index_are_counted():
    model, log = small("dinov2", kind=AutoModel), []
    register(lambda layer, step: log.append(layer), min_tokens=0)
    picture = torch.randn(1, 3, 112, 112)
    for _ in range(2):
        assert_near(*(with_attention(model, x)(picture)[0] for x in ("sparge", "sdpa")))
    assert log == [0, 1, 0, 1]


@on_host_and_gpu
@pytest.mark.parametrize("cache", ["chunked", "static-chunked"])
def test_blocks_by_layer_and_step_and_dense_decoding(device, cache, sparse_calls):
    log = []

    def blocks(layer, step):
        log.append((layer, step))
        return SELECTOR if layer else None

    router = register(blocks, min_tokens=128)
    generate(
        with_attention(small("llama", device), "sparge"), padded(device, [256]), 3, **CACHES[cache]
    )
    assert log == [(layer, step) for step in (64, 128, 192) for layer in (0, 1)]
    assert [call.options["q_offset"] for call in sparse_calls] == [64, 128, 192]
    report = router.report()
    assert report.density == pytest.approx(sum(x.stats.density for x in sparse_calls) / 3)
    assert report.dense == {
        TOO_SHORT: 2,
        "blocks is None for its layer and step": 3,
        "it decodes. See sparse_decoding": 4,
    }


@on_host_and_gpu
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("entry", ["register", "patch"])
def test_a_prefill_in_chunks_of_1024_is_sparse_by_default(device, cache, entry, sparse_calls):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = small("llama", device, **sizes, max_position_embeddings=2**14)
    options = CACHES[cache] | {"prefill_chunk_size": 1024}
    context = sparge.patch(SELECTOR) if entry == "patch" else nullcontext(register(SELECTOR))
    with context as router:
        model = with_attention(model, "sdpa" if entry == "patch" else "sparge")
        generate(model, padded(device, [10240]), 3, **options)
    assert [call.options["q_offset"] for call in sparse_calls] == [8192, 9216]
    report = router.report()
    assert sum((report.dense | report.passed_on).values()) == 8 + 2
    # In squares of 1,024. Under patch, the mask of a call with too few keys is not read.
    dense = 35 if (entry, cache) == ("patch", "dynamic") else 32
    expected = (dense + 18 * report.density) / (dense + 18)
    assert report.overall_density == pytest.approx(expected, abs=0.001)


def test_a_narrow_sliding_window_is_too_short():
    model = small("gemma2", sliding_window=16, layer_types=["sliding_attention", "full_attention"])
    router = register(SELECTOR, min_tokens=256)
    with_attention(model, "sparge")(**padded("cpu", [256]))
    assert (router.report().sparse, router.report().dense) == (1, {TOO_SHORT: 1})


@on_host_and_gpu
@pytest.mark.parametrize("lengths", [(600,), (600, 400)], ids=["one", "padded"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_sparse_decoding_keeps_the_newest_keys(device, cache, lengths, sparse_calls):
    register(lambda _, step: SELECTOR if step else None, min_tokens=512, sparse_decoding=True)
    model = with_attention(small("llama", device), "sparge")
    generate(model, padded(device, lengths), 3, **CACHES[cache])
    assert len(sparse_calls) == 4
    for call in sparse_calls:
        assert call.stats.density < 0.6
        assert call.stats.blocks.block_map[..., 600 // 64].all()


@on_host_and_gpu
@pytest.mark.parametrize(
    "family", ["llama", pytest.param("mistral", marks=pytest.mark.full("compiles slowly"))]
)
def test_a_compiled_model_with_a_static_cache(device, family):
    model, inputs = small(family, device, **FAMILIES[family][0]), padded(device)
    register(sparge.Budget(0.75), min_tokens=0)
    expected = generate(with_attention(model, "sparge"), inputs, **CACHES["static-chunked"])
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_near(generate(model, inputs, **CACHES["static-chunked"])[1], expected[1])


def test_generate_compiles_its_decoding(gpu):
    register()
    model, inputs = with_attention(small("llama", gpu), "sparge"), padded(gpu)
    expected = generate(model, inputs, 6, **CACHES["static"])
    torch.compiler.reset()
    config = transformers.CompileConfig(fullgraph=True)
    ours = generate(model, inputs, 6, cache_implementation="static", compile_config=config)
    assert torch.equal(ours[0], expected[0])
    assert_near(ours[1], expected[1])


def test_a_dense_4d_mask_is_parsed():
    model, ids = small("llama"), padded("cpu", [100])["input_ids"]
    mask, router = torch.ones(1, 1, 100, 100).tril().bool(), register()
    assert_near(*(with_attention(model, x)(ids, mask).logits for x in ("sparge", "sdpa")))
    assert router.report().dense == {TOO_SHORT: 2}


@pytest.mark.parametrize("reason", ["gradient", "position bias", "float64"])
def test_what_sparge_lacks_goes_to_sdpa_with_its_mask(reason):
    model, inputs = small("mistral", sliding_window=70), padded("cpu")
    if reason == "position bias":
        model = small("t5", kind=AutoModel, d_kv=32)
        inputs["decoder_input_ids"] = inputs["input_ids"][:, -9:]
    elif reason == "float64":
        model = model.double()
    router = register(SELECTOR, min_tokens=0)
    with torch.set_grad_enabled(reason == "gradient"):
        expected = with_attention(model, "sdpa")(**inputs)[0]
        with pytest.warns(sparge.SlowPathWarning, match=reason):
            assert_near(with_attention(model, "sparge")(**inputs)[0], expected)
    assert router.report().sparse == 0


def test_refusals():
    register()
    ids = padded("cpu", [50])["input_ids"]
    model = with_attention(small("gpt_oss", **FAMILIES["gpt_oss"][0]), "sparge")
    with torch.enable_grad(), pytest.raises(ValueError, match=r"gradient.*sinks.*eager"):
        model(ids)
    with pytest.raises(ValueError, match=r"attention weights.*eager"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match=r"needs \[batch, queries, topk\]"):
        model(ids, indices=ids)
    with pytest.raises(ValueError, match="sparge-2"):
        register(name="sparge-flash")


def test_two_names_have_their_own_blocks():
    first, second = register(SELECTOR, min_tokens=0), register(name="sparge-2")
    with_attention(small("llama"), "sparge-2")(**padded("cpu"))
    assert (first.report().sparse, second.report().dense) == (0, {TOO_SHORT: 2})


def test_patch_routes_a_model_that_was_loaded_for_sdpa():
    model, inputs = with_attention(small("llama"), "sdpa"), padded("cpu")
    with sparge.patch(None, min_tokens=0) as router:
        tokens, logits = generate(model, inputs, **CACHES["static-chunked"])
    expected, expected_logits = generate(model, inputs, **CACHES["static-chunked"])
    assert torch.equal(tokens, expected)
    assert_near(logits, expected_logits)
    assert router.report().dense == {"blocks is None": 14}


def loaded_with(name, family, kind, **config):
    """Unlike `set_attn_implementation`, loading checks nothing of the model."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=97, pad_token_id=0, **config)
    return kind.from_config(config, attn_implementation=name).eval()


@pytest.mark.parametrize("lengths", [(30,), (30, 9)])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bloom", {}),
        ("xglm", {"d_model": 64, "ffn_dim": 32, "num_layers": 1, "attention_heads": 2}),
        ("mpt", {"d_model": 64, "n_layers": 1, "n_heads": 2}),
    ],
)
def test_a_model_with_attention_of_its_own_is_refused(family, config, lengths):
    register()
    model = loaded_with("sparge", family, AutoModelForCausalLM, **config)
    with pytest.raises((AttributeError, ValueError), match=r"works on its mask.*sparge\.patch"):
        model(**padded("cpu", lengths))


@pytest.mark.parametrize("family", ["pegasus_x", "nllb-moe"])
def test_a_model_without_sdpa_is_causal_where_its_mask_is(family):
    router, ids = register(), padded("cpu", (30,))["input_ids"]
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = {f"{side}_{x}": n for side in ("encoder", "decoder") for x, n in sizes.items()}
    models = (loaded_with(x, family, AutoModel, d_model=64, **config) for x in ("sparge", "eager"))
    torch.testing.assert_close(*(x(ids, decoder_input_ids=ids).last_hidden_state for x in models))
    assert router.report().dense


def test_a_model_without_sdpa_is_not_causal_without_a_mask():
    """Its layers have no `is_causal`, which SDPA would read as true."""
    router, ids = register(), padded("cpu", (30,))["input_ids"]
    config = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    ours, theirs = (loaded_with(x, "splinter", AutoModel, **config) for x in ("sparge", "eager"))
    x = theirs.embeddings(ids)
    torch.testing.assert_close(ours.encoder(x)[0], theirs.encoder(x)[0])
    assert router.report().dense == {TOO_SHORT: 1}


def test_a_model_with_attention_of_its_own_gets_another_pattern_as_an_additive_mask():
    register()
    config = {"d_model": 64, "ffn_dim": 32, "num_layers": 1, "attention_heads": 2}
    ids, positions = padded("cpu", (30,))["input_ids"], torch.arange(30)[None] % 17
    models = (loaded_with(x, "xglm", AutoModel, **config) for x in ("sparge", "eager"))
    torch.testing.assert_close(
        *(x(ids, position_ids=positions, use_cache=False)[0] for x in models)
    )
