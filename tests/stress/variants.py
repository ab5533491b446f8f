"""The options of `attention` that are compiled in, in random combinations."""

import os
import random
from dataclasses import dataclass

import torch

from tests.token_masks import KINDS as TOKEN_MASKS

HEAD_SIZES = [(64, 64), (128, 128)] * 4 + [(192, 128), (256, 256), (192, 192), (64, 128)]
HEAD_SIZES += [(128, 64), (64, 256), (256, 64), (128, 192)]
OCP = [torch.float8_e4m3fn, torch.float8_e5m2]
FNUZ = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
INPUTS_OF_KEYS = ["16 bits", "16 bits", "pages", "pages", "FP8 pages", "FP8 cache"]
INPUTS = [*INPUTS_OF_KEYS[1:], "FP8", *["for training"] * 4]  # Only these have a backward pass.


def is_triton():
    return os.environ.get("SPARGE_BACKEND") == "triton"


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype
    fp8: torch.dtype | None  # Of q, k and v
    cache: torch.dtype | None  # Of k and v alone
    paged: bool
    trains: bool
    precision: str | None
    widths: tuple[int, int]  # The head sizes, rounded up to 64
    blkq: int
    granularity: str | None  # Of `Budget` and `Within`, or None for the other kinds of blocks
    masked: bool
    positive: bool  # The scale
    has_softcap: bool
    has_score_mod: bool
    has_pvthreshd: bool
    has_sinks: bool
    token_mask: str | None

    @classmethod
    def draw(cls, number):
        def deal(field, deck):
            """Each field goes through its shuffled deck, so even few variants have every value."""
            lap, place = divmod(number, len(deck))
            return random.Random(f"{field} {lap}").sample(deck, len(deck))[place]

        def one_in(count, field):
            return deal(field, [True] + [False] * (count - 1))

        is_tuned = not is_triton()
        granularity = deal("granularity", [None] * 5 + ["block"] * 2 + ["key"] * 2 * is_tuned)
        has_keys, in_triton = granularity == "key", ["16 bits"] * 6 + ["FP8"]
        inputs = deal("inputs", INPUTS_OF_KEYS if has_keys else INPUTS if is_tuned else in_triton)
        trains, is_fp8 = inputs == "for training", inputs == "FP8"
        precisions = [None] * 5 + ["int8", "int8" if has_keys else "int8_fp8"]
        token_mask = deal("token_mask", [None] * 12 + [*TOKEN_MASKS]) if is_tuned else None
        return cls(
            dtype=deal("dtype", [torch.float16, torch.bfloat16]),
            fp8=deal("fp8", OCP + OCP[:1]) if is_fp8 else None,
            cache=deal("cache", OCP + FNUZ) if inputs.startswith("FP8 ") else None,
            paged=inputs.endswith("pages"),
            trains=trains,
            precision=None if is_fp8 else deal("precision", precisions),
            widths=deal("widths", HEAD_SIZES),
            blkq=128 if granularity else deal("blkq", [64, 128, 128]),
            granularity=granularity,
            masked=one_in(2, "masked") or inputs.endswith("pages"),
            positive=not one_in(7, "scale"),
            has_softcap=one_in(5, "softcap"),
            has_score_mod=one_in(4, "score_mod") and not granularity,
            has_pvthreshd=one_in(4, "pvthreshd") and not (trains or has_keys),
            has_sinks=one_in(4, "sinks") and token_mask != "additive" and is_tuned,
            token_mask=token_mask,
        )
