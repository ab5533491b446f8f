"""Random arguments of `attention` and `blockmap`."""

import math
import os
import random
from dataclasses import dataclass

import torch

import sparge
from tests.inputs import INTERPRETED, make_qkv, random_map, sized
from tests.stress.strides import list_or_tensor, scattered
from tests.token_masks import random_token_mask
from tests.variant_inputs import alibi, as_fp8, random_masks, with_nan
from tests.varlen import varlen_qkv

FLOATS = torch.float32, torch.float64
HEAD_SIZES = [(64, 64), (128, 128)] * 3 + [(192, 128), (256, 256), (192, 192), (64, 128)]
HEAD_SIZES += [(128, 64), (64, 256), (256, 64), (128, 192)]
TOKEN_MASKS = "ranges", "boolean", "additive"


def is_triton():
    return os.environ.get("SPARGE_BACKEND") == "triton"


@dataclass(frozen=True)
class Variant:
    """What is compiled in."""

    dtype: torch.dtype
    fp8: torch.dtype | None
    precision: str | None
    widths: tuple[int, int]  # The head sizes, rounded up to 64
    blkq: int
    block_means: bool
    masked: bool
    positive: bool
    has_softcap: bool
    has_score_mod: bool
    has_pvthreshd: bool
    token_mask: str | None  # One of the kinds that are tensors

    @property
    def key_lists(self):
        """For about half of those with `block_means` that allow it."""
        is_plain = not (
            self.fp8 or self.precision == "int8_fp8" or self.has_pvthreshd or is_triton()
        )
        return self.block_means and is_plain and random.Random(repr(self)).random() < 0.6

    @classmethod
    def draw(cls, number):
        rng = random.Random(f"variant {number}")
        block_means, bits = (
            number % 3 == 1,
            ["16", "16", "int8", "16", "16", "fp8", "16"][number % 7],
        )
        fp8 = rng.choice([torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2])
        return cls(
            dtype=rng.choice([torch.float16, torch.bfloat16]),
            fp8=fp8 if bits == "fp8" else None,
            precision=["int8", "int8_fp8"][number // 7 % 2] if bits == "int8" else None,
            widths=rng.choice(HEAD_SIZES),
            blkq=128 if block_means else rng.choice([64, 128, 128]),
            block_means=block_means,
            masked=number % 2 == 1,
            positive=rng.random() < 0.85,
            has_softcap=rng.random() < 0.2,
            has_score_mod=rng.random() < 0.15 and not block_means,
            has_pvthreshd=rng.random() < 0.2,
            token_mask=rng.choice(TOKEN_MASKS) if number % 5 == 4 and not is_triton() else None,
        )


class Call:
    """`qkv` is BHSD. `options` apply to each sequence, and `varlen` says where those lie."""

    def __init__(self, case, variant):
        self._case, self._variant, self._rng = case, variant, case.rng
        rng, device = case.rng, case.device
        # Triton compiles for each head size and blkk, so there they belong to the variant.
        fixed = random.Random(repr(variant)) if is_triton() else rng
        dim, v_dim = (x - fixed.choice([0, 8 * fixed.randrange(8)]) for x in variant.widths)
        self._blkk = fixed.choice([64, 128])
        self.kind = self._draw_kind()
        batch, kv_heads, group, sq, sk = self._draw_shape()
        shape = {"heads": kv_heads * group, "kv_heads": kv_heads, "dim": dim, "v_dim": v_dim}
        shape |= {"dtype": variant.dtype, "seed": case.data_seed}
        self.varlen, self._padded = {}, (batch, kv_heads * group, sq, sk)
        if variant.masked and rng.random() < 0.25:
            qkv, self.options = self._draw_varlen(shape)
        else:
            qkv = make_qkv(device, sq, sk, batch=batch, **shape)
            self.options = self._draw_masks(batch, sq, sk)
            if variant.token_mask and min(sq, sk) > 2:  # One query's mask would be padding.
                self.options |= random_token_mask(variant.token_mask, rng, device, *self._padded)
        self.options |= self._draw_variant(qkv[0])
        self._shape_logits(*qkv[:2])

        broadcast = [[axis for axis in (0, 1) if rng.random() < 0.06] for _ in qkv]
        if not any(0 in axes for axes in broadcast):
            qkv = with_nan(qkv, self.options)
        if variant.fp8:
            qkv, scales = as_fp8(qkv, variant.fp8)
            self.options |= {
                name: list_or_tensor(rng, device, x, FLOATS) for name, x in scales.items()
            }
            self.options["out_dtype"] = variant.dtype
        self.qkv = [scattered(rng, x, axes) for x, axes in zip(qkv, broadcast, strict=True)]
        self.layout = rng.choice(["BHSD", "BSHD"])
        case.note(variant=variant, kind=self.kind, layout=self.layout)
        case.note(**dict(zip("qkv", self.qkv, strict=True)), **self.options, **self.varlen)

    def given(self):
        """q, k and v in the layout of the call."""
        return [x if self.layout == "BHSD" else x.transpose(1, 2) for x in self.qkv]

    def attend(self, blocks, **wanted):
        options = self.options | self.varlen | wanted
        return sparge.attention(*self.given(), blocks, layout=self.layout, **options)

    def draw_blocks(self):
        rng, (batch, heads, sq, sk) = self._rng, self._padded
        if self.kind == "dense":
            return None
        if self.kind == "MeanSim":
            return self.draw_rule()
        if self.kind in ("BlockMap", "Selection"):
            if self.kind == "BlockMap":
                batch, heads = (rng.choice([x, x, x, 1]) for x in (batch, heads))
            q, k = (torch.empty(batch, heads, x, 0, device=self._case.device) for x in (sq, sk))
            if self.kind == "Selection":
                return sparge.Selection(random_map(q, k, seed=self._case.seed).block_map)
            return random_map(q, k, self._variant.blkq, self._blkk, self._case.seed)
        settings = {
            "dense_ranges": self._draw_ranges(),
            "dense_last_queries": rng.choice([0, 0, 64, 200]),
            "granularity": "key" if self._variant.key_lists else "block",
        }
        if self.kind == "Within":
            return sparge.Within(rng.choice([0.06, 0.2, 0.9]), **settings)
        budget = sparge.Budget(rng.choice([0.01, 0.3, rng.uniform(0.1, 1), 1]), **settings)
        if self.kind == "Budget":
            return budget
        stats = self.attend(budget, return_stats=True)[1]
        return rng.choice([stats.blocks, sparge.Budget(0.4, order=stats.order, **settings)])

    def draw_rule(self):
        rng = self._rng

        def threshold(low, high):
            values = [rng.uniform(low, high) for _ in range(self.qkv[0].shape[1])]
            return rng.choice(
                [values[0], high, list_or_tensor(rng, self._case.device, values, FLOATS)]
            )

        name = rng.choice(["topk", "cdfthreshd"])
        return sparge.MeanSim(
            **{name: threshold(0.01, 1.0)},
            simthreshd1=rng.choice([None, -1, threshold(0, 0.9)]),
            blkq=self._variant.blkq,
            blkk=self._blkk,
            attention_sink=rng.random() < 0.3,
            smooth_k=rng.random() < 0.3,
            as_spargeattn=rng.random() < 0.2 and not self.varlen,
            dense_ranges=self._draw_ranges(),
        )

    def _draw_kind(self):
        variant = self._variant
        if variant.block_means:
            within = not variant.has_pvthreshd and self._case.device != INTERPRETED
            kinds = ["Budget", "Budget", "Selection", "reused", *["Within"] * within]
        else:
            kinds = ["BlockMap", *["MeanSim"] * (not variant.has_score_mod)]
            kinds += ["dense"] * (variant.blkq == 128)
        return self._rng.choice(kinds)

    def _draw_length(self, most):
        rng = self._rng
        edge = 64 * rng.randint(1, most // 64) + rng.choice([-1, 0, 1])
        return rng.choice([1, rng.randint(2, 70), edge, edge, *rng.sample(range(1, most), 4)])

    def _draw_shape(self):
        """The batch, the KV heads, the query heads for each, and the lengths."""
        rng, device = self._rng, self._case.device
        batch, kv_heads, group = (rng.randint(1, x) for x in sized(device, (3, 2, 3), (2, 1, 2)))
        sq, sk = map(self._draw_length, sized(device, (600, 900), (140, 330)))
        form = rng.random()
        if form < 0.15:  # Decoding, which is split from 2,048 keys on
            batch, group = min(batch, 2), rng.choice(sized(device, [1, 4, 7], [2]))
            sq = rng.choice([1, 1, rng.randint(2, 9), sized(device, 130, 1)])
            sk = rng.randint(*sized(device, (2048, 6000), (200, 330)))
        elif form < 0.23 and device == "cuda":  # Up to three Q blocks for each worker of a Hopper
            sq, sk = rng.randint(130, 400), min(sk, 500)
            group = rng.randint(140, 400) // (batch * kv_heads * -(-sq // 128)) + 1
        if self.kind == "Within" and sq <= 512:  # With fewer, it is plain attention.
            sq, group = sq + 512, min(group, 3)
        return batch, kv_heads, group, sq, sk

    def _draw_varlen(self, shape):
        rng, device, (batch, heads, sq, sk) = self._rng, self._case.device, self._padded
        pairs = [(sq, sk)] + [
            [rng.choice([0, 1, *rng.choices(range(x + 1), k=3)]) for x in (sq, sk)]
            for _ in range(rng.randint(0, batch))
        ]
        q_lens, k_lens = zip(*rng.sample(pairs, len(pairs)), strict=True)
        qkv, self.bounds = varlen_qkv(device, q_lens, k_lens, **shape)
        self.varlen = {name: list_or_tensor(rng, device, x) for name, x in self.bounds.items()}
        if rng.random() < 0.5 or any(map(torch.is_tensor, self.varlen.values())):
            sq, sk = (x + rng.choice([0, 0, 70]) for x in (sq, sk))
            self.varlen |= {"max_seqlen_q": sq, "max_seqlen_k": sk}
        self._padded = len(pairs), heads, sq, sk
        window = rng.randint(0, sk), rng.choice([-1, 0, 33])
        options = rng.choice([{}, {"is_causal": True}, {"window_size": window}])
        offsets = [rng.choice([0, k - q]) for q, k in zip(q_lens, k_lens, strict=True)]
        return qkv, options and options | {"q_offset": offsets}

    def _draw_masks(self, batch, sq, sk):
        rng, device = self._rng, self._case.device
        if self._variant.masked:
            masks = random_masks(rng, device, batch, sq, sk)
            if "window_size" in masks and rng.random() < 0.4:
                return {x: masks[x] for x in masks if x not in ("kv_lens", "key_padding_mask")}
            return masks
        offsets = list_or_tensor(rng, device, [rng.randint(-sq - 5, sk + 5) for _ in range(batch)])
        causal = {"is_causal": True, "q_offset": rng.choice([0, sk - sq, offsets])}
        return rng.choice([{}, causal])

    def _draw_variant(self, q):
        rng, variant = self._rng, self._variant
        # With a uniform P, FP8 inputs leave the model no error, while Hopper's short sums do.
        scales = [None, None, 0.03] if variant.positive else [-0.1, -0.03 if variant.fp8 else 0.0]
        options = {"scale": rng.choice(scales)}
        if variant.has_softcap:
            options["softcap"] = rng.choice([2.0, 5.0, 30.0])
        if variant.has_score_mod:
            options["score_mod"] = alibi(q)
        if variant.has_pvthreshd:
            each = [rng.uniform(30, 40) for _ in range(q.shape[1])]
            options["pvthreshd"] = rng.choice(
                [30, list_or_tensor(rng, self._case.device, each, FLOATS)]
            )
        if variant.precision:
            options["precision"] = variant.precision
        return options

    def _draw_ranges(self):
        rng = self._rng
        start = rng.randrange(300)
        ranges = [(0, rng.randint(1, 70)), (start, start + rng.randint(1, 70))]
        ranges += [] if self.varlen else [(-rng.randint(1, 70), None)]
        return [x for x in ranges if rng.random() < 0.15]

    def _shape_logits(self, q, k):
        """The first column adds a pattern along the keys, of another height for each query."""
        rng, variant = self._rng, self._variant
        place = torch.linspace(0, 1, k.shape[2])
        patterns = {
            "ramp": place,
            "jump": place > rng.random(),
            "stairs": (4 * place).floor() / 4,
            "sink": place == 0,
            "spikes": torch.arange(len(place)) % rng.randint(50, 300) == 37,
        }
        name = rng.choice([*patterns, *[None] * 4])
        # Hopper sums FP8 in 14 bits, and float32 loses a bias that cancels a large logit.
        heights = [2, 3] if variant.fp8 else [8, 30] if variant.has_score_mod else [8, 30, 100, 300]
        height = rng.choice(heights) * rng.choice([1, 1, -1])
        if not name:
            return
        self._case.note(logits=(name, height))
        dot = height / (self.options["scale"] or q.shape[3] ** -0.5)
        queries = torch.cos(torch.arange(q.shape[2]) / 9.0).clamp(min=-0.3)
        keys, size = patterns[name].float(), abs(dot) ** 0.5
        if variant.block_means:  # A mean of so few levels never lies at a tie of its rounding.
            queries, keys = (2 * queries).round() / 2, (3 * keys).round() / 4
            size = 2 ** round(math.log2(size))
        q[..., 0], k[..., 0] = size * queries, math.copysign(size, dot) * keys
