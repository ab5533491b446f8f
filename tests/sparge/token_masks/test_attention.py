"""Attention and every selector under token masks, on every back end."""

import math
import random
from functools import partial

import pytest
import torch

import sparge
from tests.inputs import BLOCK_SIZES, clustered_qkv, make_qkv, random_map, sized
from tests.token_masks import KINDS, block_causal, documents, patchwork, random_token_mask
from tests.truth import assert_attention, checked_attention, relative_l1
from tests.variant_inputs import random_masks, with_nan

SELECTORS = {
    "MeanSim": sparge.MeanSim(topk=0.3),
    "Budget of blocks": sparge.Budget(0.3, granularity="block"),
    "Budget of keys": sparge.Budget(0.3, granularity="key"),
    "Within of blocks": sparge.Within(0.1, granularity="block"),
    "Within of keys": sparge.Within(0.1, granularity="key"),
}


def run(qkv, blocks, **options):
    return sparge.attention(*qkv, blocks, return_stats=True, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_mask(device, kind):
    rng, (sq, sk) = random.Random(1), sized(device, (500, 901), (200, 333))
    qkv = make_qkv(device, sq, sk, batch=sized(device, 2, 1), kv_heads=1)
    checked_attention(*qkv, **random_token_mask(kind, rng, device, len(qkv[0]), 2, sq, sk))


@pytest.mark.parametrize("seed", range(120))
def test_random_shapes_masks_and_selectors(device, seed):
    rng = random.Random(seed)
    sq, sk = (rng.randint(most // 8, most) for most in sized(device, (900, 1500), (260, 500)))
    batch, kv_heads, group = (rng.randint(1, x) for x in sized(device, (2, 2, 2), (2, 1, 1)))
    heads, dim = kv_heads * group, rng.choice([64, 64, 128, 200]) if seed > 11 else 64
    options = random_masks(rng, device, batch, sq, sk) if seed % 2 else {}
    options = options if seed > 11 else options | {"softcap": None}
    qkv = make_qkv(device, sq, sk, batch=batch, heads=heads, kv_heads=kv_heads, dim=dim, seed=seed)
    qkv = with_nan(qkv, options)
    options |= random_token_mask(list(KINDS)[seed % 5], rng, device, batch, heads, sq, sk)
    choices = [*list(SELECTORS.values())[2::-1], random_map(*qkv[:2], seed=seed), None]
    blocks = choices[seed % 4 if seed < 12 else rng.randrange(5)]
    checked_attention(*qkv, blocks, layout=rng.choice(["BHSD", "BSHD"]), **options)


@pytest.mark.full("each case compiles a main loop")
@pytest.mark.parametrize("kind", ["all", "additive"])
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int8"},
        {"precision": "int8_fp8"},
        {"softcap": 3.0},
        {"scale": -0.2},
        {"pvthreshd": 60.0},
        {"score_mod": lambda score, b, h, q, k: score * 0.5 + (q - k) % 3},
    ],
    ids=lambda x: str(next(iter(x))),
)
@pytest.mark.parametrize("dim", [64, 128])
def test_with_each_option_of_the_logits(device, kind, options, dim):
    qkv = make_qkv(device, 200, 400, heads=1, dim=dim)
    mask = random_token_mask(kind, random.Random(3), device, 1, 1, 200, 400)
    checked_attention(*qkv, **mask, **options)


@pytest.mark.one_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_an_additive_mask_of_another_dtype(device, dtype):
    qkv = make_qkv(device, 130, 200, heads=1)
    bias = torch.randn(130, 200, generator=torch.Generator().manual_seed(0))
    checked_attention(*qkv, attn_mask=bias.to(device, dtype))


@pytest.mark.one_case
@pytest.mark.parametrize(("blkq", "blkk"), BLOCK_SIZES)
def test_maps_of_each_block_size(device, blkq, blkk):
    rng, (sq, sk) = random.Random(2), sized(device, (700, 1100), (200, 450))
    qkv = make_qkv(device, sq, sk)
    mask = random_token_mask("boolean", rng, device, 1, 2, sq, sk)
    checked_attention(*qkv, sparge.MeanSim(topk=0.3, blkq=blkq, blkk=blkk), **mask)
    band = {"window_size": (150, 70), "q_offset": 100}
    checked_attention(*qkv, sparge.MeanSim(topk=0.3, blkq=blkq, blkk=blkk), **band, **mask)


@pytest.mark.one_case
@pytest.mark.parametrize("name", SELECTORS)
def test_no_output_draws_on_a_hidden_value(device, name):
    """Column 0 of V is 1 in the second document alone, and no frame ends on a block's edge."""
    tokens = sized(device, 3000, 700)
    q, k, v = clustered_qkv(device, tokens, heads=1)
    ids = (torch.arange(tokens, device=device) * 3 // (tokens + 50)).int()
    v[..., 0] = ids == 1
    out, stats = run((q, k, v), SELECTORS[name], mask_mod=lambda b, h, i, j: ids[i] == ids[j])
    assert stats.density < 1
    assert not out[:, :, ids != 1, 0].any()
    torch.testing.assert_close(out[:, :, ids == 1, 0], v[:, :, ids == 1, 0], atol=0.02, rtol=0)


@pytest.mark.one_case
@pytest.mark.parametrize("name", [None, "a map that keeps it", *SELECTORS])
def test_an_empty_block_is_never_read(device, name):
    qkv = make_qkv(device, 640, 1024, heads=1)
    keys = torch.arange(1024, device=device)
    for x in qkv[1:]:
        x[:, :, keys // 64 % 3 == 1] = math.nan
    mask = {"mask_mod": lambda b, h, q, k: k // 64 % 3 != 1}
    every = sparge.BlockMap.from_mask(keys.new_ones(5, 8), blkq=128, blkk=128)
    assert run(qkv, name and SELECTORS.get(name, every), **mask)[0].isfinite().all()


@pytest.mark.one_case
@pytest.mark.parametrize(("granularity", "error"), [("block", 0.03), ("key", 0.1)])
def test_within_measures_the_error_of_the_visible_keys(device, granularity, error):
    """Each query gives almost all of its unmasked attention to keys that it does not see."""
    tokens = sized(device, 2048, 640)
    q, k, v = make_qkv(device, tokens, heads=1)
    q[..., 0], k[:, :, :32, 0] = 8, 16
    within = sparge.Within(error, granularity=granularity)
    mask = {"mask_mod": lambda b, h, i, j: (j >= 32) | (i % 128 == 0)}
    out, stats = run((q, k, v), within, **mask)
    assert relative_l1(out, sparge.attention(q, k, v, **mask)) < 1.3 * error
    hosts = run((q, k, v), within, backend="host", **mask)[1]
    assert stats.density == pytest.approx(hosts.density, rel=0.03)


@pytest.mark.one_case
@pytest.mark.parametrize("name", SELECTORS)
def test_a_gpu_chooses_as_the_host_does(any_gpu, name):
    sq, sk, heads = sized(any_gpu, (3000, 3301, 2), (520, 700, 1))
    qkv = [
        x[:, :, :n]
        for x, n in zip(clustered_qkv(any_gpu, sk, heads=heads), (sq, sk, sk), strict=True)
    ]
    mask = random_token_mask("function", random.Random(4), any_gpu, 1, heads, sq, sk)
    hosts = run(qkv, SELECTORS[name], backend="host", **mask)[1]
    ours = checked_attention(*qkv, SELECTORS[name], **mask)[1]
    assert ours.density == pytest.approx(hosts.density, rel=0.02)
    assert (ours.blocks.block_map == hosts.blocks.block_map).float().mean() > 0.97


@pytest.mark.parametrize("name", ["MeanSim", "Budget of blocks", "Budget of keys"])
def test_a_choice_is_used_again(name):
    qkv, mask = make_qkv("cpu", 900, heads=1), {"mask_mod": block_causal(300)}
    out, stats = run(qkv, SELECTORS[name], **mask)
    again, reused = run(qkv, stats.blocks, **mask)
    assert torch.equal(again, out)
    assert reused.density == stats.density < 1


@pytest.mark.one_case
@pytest.mark.parametrize("name", [None, "Budget of keys"])
def test_varlen_sequences_count_from_their_own_start(device, name):
    qkv, edges = make_qkv(device, 700, heads=1), [0, 270, 700]
    ids = documents(random.Random(0), device, 2, 430)

    def attend(b, qkv, **options):
        mask = lambda i, h, q, k: ids[b + i, q] >= ids[b + i, k]  # noqa: E731
        return sparge.attention(*qkv, SELECTORS.get(name), mask_mod=mask, backend="auto", **options)

    out = attend(0, qkv, cu_seqlens_q=edges, cu_seqlens_k=edges)
    for b, tokens in enumerate(map(slice, edges, edges[1:])):
        alone = attend(b, [x[:, :, tokens] for x in qkv])
        assert relative_l1(out[:, :, tokens], alone) < (0.05 if name else 1e-3)


def test_few_queries_split_their_visible_keys(device):
    sk = sized(device, 20000, 2500)
    qkv = make_qkv(device, 3, sk, heads=1)
    checked_attention(*qkv, attn_mask=patchwork(random.Random(0), (1, 1, 3, sk)).to(device))


def test_a_mask_with_an_order_gives_the_callers_order_back(device):
    qkv, mask_mod = make_qkv(device, 384, heads=1), lambda b, h, q, k: q % 3 == k % 3
    order = (torch.arange(384) % 3).argsort(stable=True)
    mask = sparge.token_mask((384, 384), mask_mod=mask_mod, order=order, device=device)
    assert mask.blocks[0, 0].tolist() == torch.eye(3).repeat_interleave(2, 1).tolist()
    padding = {"key_padding_mask": torch.arange(384, device=device)[None] < 300}
    out, lse = sparge.attention(*qkv, mask, return_lse=True, **padding)
    assert_attention(out, *qkv, lse=lse, mask_mod=mask_mod, **padding)

    attend = partial(sparge.attention, layout="BSHD")
    qkv = [x.transpose(1, 2) for x in qkv]
    in_order = attend(*[x[:, order] for x in qkv], mask.without_order())
    assert torch.equal(attend(*qkv, mask)[:, order], in_order)


def test_a_mask_of_keys_alone_lets_tokens_be_reordered():
    qkv, keys = make_qkv("cpu", 600, heads=1), torch.arange(600)[None] < 500
    out, stats = run(qkv, sparge.Budget(0.3), attn_mask=keys[:, None, None].expand(1, 1, 600, 600))
    assert stats.order is not None
    assert torch.equal(out, sparge.attention(*qkv, sparge.Budget(0.3), key_padding_mask=keys))
