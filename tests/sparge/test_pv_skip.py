"""`pvthreshd` on every back end."""

import math

import pytest
import torch

import sparge
from tests.inputs import make_qkv, sized
from tests.truth import assert_attention, checked_attention
from tests.variant_inputs import KINDS, make_blocks, masked_qkv, small_qkv

FAR = slice(128, 384)  # Whole tiles of any back end
SCALE = math.log(2)  # Makes a dot product a base-2 logit


def with_far_keys(device, sq=70, far=FAR, **shape):
    """The far keys' logits lie 20 octaves below the others, give or take one."""
    q, k, v = make_qkv(device, sq, 400, **{"heads": 1} | shape)
    q /= 64
    q[..., 0], k[..., 0] = 1, 0
    k[:, :, far, 0] = -20
    return q, k, v


def only_far_values(qkv, far=FAR):
    """An output is then zero just if their tiles are dropped."""
    q, k, v = qkv
    v = torch.zeros_like(v)
    v[:, :, far] = 1
    return q, k, v


@pytest.mark.parametrize("kind", ["dense", "64x64", "128x128"])
def test_far_tiles_are_dropped_by_the_threshold_of_each_head(device, kind):
    q, k, v = with_far_keys(device, sized(device, 300, 70), heads=2, kv_heads=1)
    v[:, :, FAR] *= 2.0**30
    blocks = None
    if kind != "dense":
        size = int(kind.split("x")[0])
        blocks = sparge.blockmap(q, k, topk=1, blkq=size, blkk=size, backend="host")
    thresholds = torch.tensor([17.0, 23.0], device=device) if kind == "dense" else [17, 23]
    out = sparge.attention(q, k, v, blocks, scale=SCALE, pvthreshd=thresholds)
    near = (k[:, 0, :, 0] == 0).contiguous()
    assert_attention(out[:, :1], q[:, :1], k, v, scale=SCALE, key_padding_mask=near)
    assert_attention(out[:, 1:], q[:, 1:], k, v, scale=SCALE)


def test_a_dropped_tile_leaves_the_denominator_and_the_lse(device):
    q, k, v = with_far_keys(device)
    k[..., 0] /= 4
    out, lse = sparge.attention(q, k, v, scale=SCALE, pvthreshd=3, return_lse=True)
    assert_attention(out, q, k, v, lse=lse, scale=SCALE, key_padding_mask=k[:, 0, :, 0] == 0)


@pytest.mark.every_entry
@pytest.mark.parametrize(
    "reason", ["they come first", "a key is near", "a query needs them", "off"]
)
def test_far_tiles_stay(device, reason):
    far = slice(256) if reason == "they come first" else FAR
    q, k, v = only_far_values(with_far_keys(device, far=far), far)
    queries = None
    if reason == "a key is near":
        k[:, :, 135:384:32, 0] = -9
    if reason == "a query needs them":
        q[:, :, 37, 0], queries = 0.5, [37]
    out = sparge.attention(q, k, v, scale=SCALE, pvthreshd=math.inf if reason == "off" else 15)
    assert_attention(out, q, k, v, scale=SCALE, queries=queries)


@pytest.mark.parametrize(
    "variant", ["wide heads", "softcap", "score_mod", "int8", "fp8", "masks", "MeanSim", "Budget"]
)
def test_it_drops_with_a_variant(device, variant):
    qkv = only_far_values(with_far_keys(device, 40, dim=256 if variant == "wide heads" else 64))
    mask = torch.arange(400, device=device)[None] % 32 != 7
    options = {
        "softcap": {"softcap": 20.0},  # Leaves 17 octaves
        "score_mod": {"score_mod": lambda score, b, h, i, j: 0.85 * score},
        "int8": {"precision": "int8_fp8"},
        "masks": {"key_padding_mask": mask},
        "MeanSim": {"blocks": sparge.MeanSim(topk=1)},
        "Budget": {"blocks": sparge.Budget(1), "is_causal": True, "q_offset": 360},
    }.get(variant, {})
    if variant == "masks":
        qkv[1][:, :, 7::32, 0] = 50  # Hidden, so neither the maximum nor a reason to keep a tile
    if variant == "fp8":
        qkv = [x.to(torch.float8_e4m3fn) for x in qkv]
    kept_from = 18.5 if variant in ("softcap", "score_mod") else 22
    assert not sparge.attention(*qkv, scale=SCALE, pvthreshd=15, **options).any()
    assert sparge.attention(*qkv, scale=SCALE, pvthreshd=kept_from, **options).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_high_threshold_costs_no_accuracy(device, kind):
    q, k, v = small_qkv(device, batch=1)
    checked_attention(q, k, v, make_blocks(kind, q, k, 1), pvthreshd=30, scale=1.0)


def test_queries_that_have_seen_no_key_yet_keep_their_tiles(device):
    qkv, masks = masked_qkv(device, "all at once")
    checked_attention(*qkv, pvthreshd=30, scale=1.0, **masks)


def test_many_q_blocks_that_drop_different_tiles(gpu):
    qkv = make_qkv(gpu, 1500, 3000, heads=32, kv_heads=4)
    checked_attention(*qkv, pvthreshd=30, scale=1.0, is_causal=True, q_offset=1500)


def test_within_refuses_it(device):
    with pytest.raises(ValueError, match="pvthreshd"):
        sparge.attention(*make_qkv(device, 600, 70, heads=1), sparge.Within(), pvthreshd=20)
