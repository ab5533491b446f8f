"""Models that choose their own keys, against their eager attention."""

import pytest
import torch
from transformers import AttentionInterface

from sparge.integrations import _transformers_sparse
from sparge.integrations._transformers_sparse import BY_MLA
from sparge.integrations.transformers import register
from tests.sparge.integrations.test_transformers import (
    assert_near,
    generate,
    on_host_and_gpu,
    padded,
    small,
    with_attention,
)
from tests.supports import require_feature

COMMON = {"moe_intermediate_size": 32, "q_lora_rank": 32, "index_n_heads": 16, "index_head_dim": 64}
COMMON |= {"n_routed_experts": 2, "num_experts_per_tok": 2}
V32 = {"kv_lora_rank": 32, "num_key_value_heads": 4, "head_dim": 64, "index_topk": 24}
V4 = {
    "num_key_value_heads": 1,
    "sliding_window": 16,
    "index_topk": 6,
    "o_groups": 2,
    "o_lora_rank": 16,
}
KINDS = "sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def deepseek(version, device, **config):
    """On a GPU only the first layer chooses keys, or rounding would change the choice."""
    layers = {"num_hidden_layers": 1} if device != "cpu" else {}
    if version == "v32":
        return small("deepseek_v32", device, **COMMON | V32 | layers | config)
    layers = {"num_hidden_layers": 3, "layer_types": list(KINDS[:: 1 if device == "cpu" else -1])}
    rates = dict(zip(KINDS[1:], (16, 4), strict=True))
    return small("deepseek_v4", device, **COMMON | V4 | layers | config, compress_rates=rates)


@on_host_and_gpu
@pytest.mark.every_case
@pytest.mark.parametrize(("version", "head_dim"), [("v32", 64), ("v4", 64), ("v4", 512)])
def test_prefill_and_decoding_match_eager_attention(device, version, head_dim):
    require_feature(device, "MLA" if head_dim == 512 else "token masks")
    router, model = register(), deepseek(version, device, head_dim=head_dim)
    inputs = padded(device, (90, 61))
    real = inputs["attention_mask"].bool()
    results = {}
    for name in ("eager", "sparge"):
        with_attention(model, name)
        forced = {"prefix_allowed_tokens_fn": lambda batch, ids: [len(ids)]}
        results[name] = model(**inputs).logits[real], generate(model, inputs, **forced)[1]
    for ours, theirs in zip(results["sparge"], results["eager"], strict=True):
        assert_near(ours, theirs)
    report = router.report()
    assert not report.passed_on and (list(report.dense) == [BY_MLA]) == (head_dim == 512)


@pytest.mark.parametrize("mask", [None, torch.bool, torch.float32], ids=str)
def test_indices_are_joined_to_a_mask_that_lacks_them(mask):
    """transformers 5.17 passes only the causal mask beside them."""
    register()
    torch.manual_seed(0)
    (q, k, v), indices = torch.randn(3, 2, 2, 70, 16), torch.randint(-1, 70, (2, 70, 20)).int()
    indices[..., 0], causal = torch.arange(70), torch.ones(1, 1, 70, 70).tril().bool()
    given = {None: None, torch.bool: causal, torch.float32: causal.float().log()}[mask]
    out, _ = AttentionInterface()["sparge"](None, q, k, v, given, is_causal=True, indices=indices)
    chosen = (indices[..., None] == torch.arange(70)).any(2)[:, None]
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, causal & chosen)
    assert_near(out, expected.transpose(1, 2))


def test_training_v4_raises_with_advice_that_works():
    register()
    model, ids = deepseek("v4", "cpu", head_dim=512), padded("cpu", [20])["input_ids"]
    with torch.enable_grad():
        with pytest.raises(ValueError, match=r'MLA, which has no backward.*implementation="eager"'):
            with_attention(model, "sparge")(ids)
        with_attention(model, "eager")(ids).logits.sum().backward()


def test_v4_on_a_gpu_without_mla_names_that_as_the_cause(monkeypatch):
    register()
    monkeypatch.setattr(_transformers_sparse, "missing_at", lambda _: ["MLA"])
    model = with_attention(deepseek("v4", "cpu", head_dim=512), "sparge")
    with pytest.raises(ValueError, match=r'MLA, which this GPU lacks.*implementation="eager"'):
        model(padded("cpu", [20])["input_ids"])
