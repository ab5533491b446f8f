"""Random shapes, masks and blocks under combinations of the variants, on every back end."""

import random

import pytest

from tests.inputs import make_qkv, sized
from tests.truth import checked_attention
from tests.variant_inputs import KINDS, alibi, as_fp8, make_blocks, random_masks, with_nan

# A head size, a Q block and variants. Each needs its own kernels, so they are few.
PROFILES = [
    (40, 128, ""),
    (128, 128, "softcap pvthreshd"),
    (64, 64, "softcap score_mod pvthreshd"),
    (128, 128, "int8 softcap"),
    (72, 64, "int8 score_mod pvthreshd"),
    (160, 128, "fp8 softcap pvthreshd"),
]


@pytest.mark.every_entry
@pytest.mark.parametrize("seed", range(120))
def test_random_combinations(device, seed):
    rng = random.Random(seed)
    dim, blkq, variants = PROFILES[seed % len(PROFILES)]
    sq, sk = (
        rng.randint(1, rng.choice([130, most])) for most in sized(device, (600, 900), (140, 330))
    )
    batch, kv_heads, group = (rng.randint(1, x) for x in sized(device, (3, 2, 3), (2, 1, 2)))
    shape = {"batch": batch, "heads": kv_heads * group, "kv_heads": kv_heads, "dim": dim}
    options = random_masks(rng, device, batch, sq, sk)
    qkv = with_nan(make_qkv(device, sq, sk, **shape, seed=seed), options)
    options["scale"] = rng.choice([None, None, 0.03, -0.1])
    for name, more in (
        ("softcap", {"softcap": rng.choice([5.0, 30.0])}),
        ("score_mod", {"score_mod": alibi(qkv[0])}),
        ("pvthreshd", {"pvthreshd": 30}),
        ("int8", {"precision": "int8_fp8"}),
    ):
        options |= more if name in variants else {}
    if "fp8" in variants:
        qkv, scales = as_fp8(qkv)
        options |= scales
    kinds = [x for x in KINDS if x.startswith("64x") == (blkq == 64)]
    blocks = make_blocks(rng.choice(kinds), *qkv[:2], seed)
    checked_attention(*qkv, blocks, layout=rng.choice(["BHSD", "BSHD"]), **options)
