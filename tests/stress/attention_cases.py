"""Random arguments of `attention` and `blockmap`."""

import math
import random
from itertools import pairwise

import torch

import sparge
from tests.inputs import BACKEND, INTERPRETED, make_qkv, random_map, sized
from tests.stress import forms
from tests.stress.forms import FLOATS
from tests.stress.strides import list_or_tensor, scattered
from tests.stress.variants import is_triton
from tests.token_masks import random_token_mask
from tests.variant_inputs import alibi, as_fp8, random_masks, with_nan
from tests.varlen import varlen_qkv


class Call:
    """The truth takes `qkv`, which is BHSD, and `options`, for each sequence within any `bounds`.

    `attention` takes the same as `operands` and `arguments`: in any layout, perhaps in pages.
    """

    def __init__(self, case, variant):
        self._case, self._variant, self._rng = case, variant, case.rng
        rng, device = case.rng, case.device
        # Triton compiles for each head size and blkk, so there they belong to the variant.
        fixed = random.Random(repr(variant)) if is_triton() else rng
        unit = 16 if variant.cache else 8
        dim, v_dim = (x - fixed.choice([0, fixed.randrange(0, 64, unit)]) for x in variant.widths)
        self._blkk = fixed.choice([64, 128])
        self.kind = self._draw_kind()
        batch, kv_heads, group, sq, sk = self._draw_shape()
        shape = {"heads": kv_heads * group, "kv_heads": kv_heads, "dim": dim, "v_dim": v_dim}
        shape |= {"dtype": variant.dtype, "seed": case.data_seed}
        self.bounds, self.varlen, self._padded = {}, {}, (batch, kv_heads * group, sq, sk)
        if rng.random() < self._chance_of_varlen():
            qkv, self.options = self._draw_varlen(shape)
        else:
            qkv = make_qkv(device, sq, sk, batch=batch, **shape)
            self.options = self._draw_masks(batch, sq, sk)
        # One query's boolean mask would be padding, which is another variant.
        if variant.token_mask and (variant.token_mask != "boolean" or self._padded[2] > 1):
            self.options |= random_token_mask(variant.token_mask, rng, device, *self._padded)
        self.options |= self._draw_variant(qkv[0])
        self._shape_logits(*qkv[:2])
        self._store(qkv)
        self._draw_forms()
        case.note(variant=variant, kind=self.kind, **self.arguments)
        case.note(**dict(zip("qkv", self.operands, strict=True)))

    def as_given(self, x):
        """A BHSD tensor in the layout of the call."""
        x = x if self.arguments["layout"] == "BHSD" and not self._is_flat else x.transpose(1, 2)
        return x[0] if self._is_flat else x

    def as_bhsd(self, x):
        x = x[None] if self._is_flat else x
        return x if self.arguments["layout"] == "BHSD" and not self._is_flat else x.transpose(1, 2)

    def attend(self, blocks, **wanted):
        arguments = self.arguments | wanted
        if blocks is None and self._mask_is_blocks:
            blocks = arguments.pop("attn_mask")
        return sparge.attention(*self.operands, blocks, **arguments)

    def results(self, blocks, **wanted):
        """The output in BHSD, the LSE and the stats."""
        out, lse, stats = self.attend(blocks, return_lse=True, return_stats=True, **wanted)
        assert out.is_contiguous()
        return self.as_bhsd(out), lse[None] if self._is_flat else lse, stats

    def _store(self, qkv):
        """Sets `qkv`, `_stored`, which differs for an FP8 cache, and that cache's scales."""
        rng, variant, device = self._rng, self._variant, self._case.device
        broadcast = [[axis for axis in (0, 1) if rng.random() < 0.06] for _ in qkv]
        if variant.cache:  # Each head has its own scale.
            broadcast[1:] = [], []
        if not any(0 in axes for axes in broadcast):
            qkv = with_nan(qkv, self.options)
        if variant.fp8:
            qkv, scales = as_fp8(qkv, variant.fp8)
            self.options |= {x: list_or_tensor(rng, device, scales[x], FLOATS) for x in scales}
            self.options["out_dtype"] = variant.dtype
        self.qkv = [scattered(rng, x, axes) for x, axes in zip(qkv, broadcast, strict=True)]
        self._stored, self._cache_scales = self.qkv, {}
        if variant.cache:
            kv, real, self._cache_scales = forms.as_cache(rng, qkv[1:], variant.cache)
            self._stored = [self.qkv[0], *(scattered(rng, x) for x in kv)]
            self.qkv = [self.qkv[0], *real]

    def _draw_forms(self):
        """Sets `operands` and `arguments`."""
        rng, device = self._rng, self._case.device
        masks = forms.token_mask_options(rng, device, self._padded, self.options)
        self.arguments = {
            x: y for x, y in self.options.items() if x not in forms.TOKEN_MASK_OPTIONS
        }
        self.arguments |= masks | self.varlen | self._cache_scales
        self.arguments["layout"] = rng.choice(["BHSD", "BSHD"])
        has_two_loops = BACKEND[device] == "cuda" and not is_triton()
        self.arguments["backend"] = rng.choice(["auto", *["cuda-mma"] * has_two_loops])
        if "score_mod" in self.options and rng.random() < 0.5:
            self.arguments["score_mod"] = sparge.ScoreMod(self.options["score_mod"])
        is_object = not torch.is_tensor(masks.get("attn_mask", self.qkv[0]))
        self._mask_is_blocks = is_object and rng.random() < 0.5
        self._is_flat = bool(self.bounds) and rng.random() < 0.4
        q, *kv = self._stored
        kv = self._draw_pages(kv) if self._variant.paged else map(self.as_given, kv)
        self.operands = [self.as_given(q), *kv]

    def _draw_pages(self, kv):
        rng, arguments, (batch, _, _, sk) = self._rng, self.arguments, self._padded
        if self.bounds:
            starts = self.bounds["cu_seqlens_k"]
            kv = [forms.padded(x, starts, sk) for x in kv]
            lengths = [end - start for start, end in pairwise(starts)]
            arguments["kv_lens"] = list_or_tensor(rng, self._case.device, lengths)
            del arguments["cu_seqlens_k"]
        lengths = torch.as_tensor(arguments.get("kv_lens", [sk] * batch)).tolist()
        kv = [x.contiguous() for x in kv]
        pools, table = forms.in_pages(rng, kv, lengths, self._case.data_seed)
        arguments |= {"block_table": table, "max_seqlen_k": sk}
        page_size, has_shape = pools[0].shape[2], self._variant.token_mask or self.kind != "dense"
        if not (has_shape or "key_padding_mask" in arguments):
            if "kv_lens" in arguments and rng.random() < 0.5:
                del arguments["max_seqlen_k"]
            if not self.bounds and rng.random() < 0.3:  # A page outside the pool is masked.
                entry = rng.randrange(table.shape[1])
                table[:, entry] = rng.choice([-1, len(pools[0])])
                entries = torch.arange(sk, device=table.device)[None] // page_size
                self.options["key_padding_mask"] = entries != entry
        if page_size == 1 and rng.random() < 0.5:
            return [x[:, :, 0] for x in pools]
        return [x if arguments["layout"] == "BHSD" else x.transpose(1, 2) for x in pools]

    def _chance_of_varlen(self):
        """With a token mask, the truth cannot repeat the draw of a varlen sequence's keys."""
        variant = self._variant
        has_key_lists = variant.granularity == "key"
        if not variant.masked or variant.token_mask == "additive":
            return 0
        return 0 if variant.token_mask and has_key_lists else 0.5 if variant.paged else 0.25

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
            "granularity": self._variant.granularity,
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
            as_spargeattn=rng.random() < 0.2 and not self.bounds,
            dense_ranges=self._draw_ranges(),
        )

    def _draw_kind(self):
        variant = self._variant
        if variant.granularity:
            within = not variant.has_pvthreshd and self._case.device != INTERPRETED
            kinds = ["Budget", "Budget", "reused", *["Within"] * within]
            kinds += ["Selection"] * (variant.granularity == "block")
        else:
            kinds = ["BlockMap", *["MeanSim"] * (not variant.has_score_mod)]
            kinds += ["dense"] * (variant.blkq == 128) + ["dense"] * variant.paged
        return self._rng.choice(kinds)

    def _draw_length(self, most):
        rng = self._rng
        edge = 64 * rng.randint(1, most // 64) + rng.choice([-1, 0, 1])
        return rng.choice([1, rng.randint(2, 70), edge, edge, *rng.sample(range(1, most), 4)])

    def _draw_shape(self):
        """The batch, the KV heads, the query heads for each, and the lengths."""
        rng, device = self._rng, self._case.device
        batch, kv_heads, group = (rng.randint(1, x) for x in sized(device, (3, 2, 3), (2, 1, 2)))
        sq, sk = map(self._draw_length, sized(device, (600, 900), (140, 270)))
        form = rng.random()
        if form < 0.15:  # Decoding, which is split from 2,048 keys on
            batch, group = min(batch, 2), rng.choice(sized(device, [1, 4, 7], [2]))
            sq = rng.choice([1, 1, rng.randint(2, 9), sized(device, 130, 1)])
            sk = rng.randint(*sized(device, (2048, 6000), (200, 270)))
        elif form < 0.23 and device == "cuda":  # Up to three Q blocks for each worker of a Hopper
            sq, sk = rng.randint(130, 400), min(sk, 500)
            group = rng.randint(140, 400) // (batch * kv_heads * -(-sq // 128)) + 1
        if self.kind == "Within" and sq <= 512:  # With fewer, it is plain attention.
            sq, group = sq + 512, min(group, 3)
        if device == INTERPRETED and batch * group > 2:  # Its time grows with each head.
            batch, group = rng.choice([(1, 2), (2, 1)])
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
            if self._variant.paged and rng.random() < 0.5:
                masks.pop("key_padding_mask", None)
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
            bias = alibi(q)
            options["score_mod"] = lambda s, b, h, i, j, kv: bias(s * (1 - kv / 4), b, h, i, j)
        if variant.has_pvthreshd:
            each = [rng.uniform(30, 40) for _ in range(q.shape[1])]
            options["pvthreshd"] = rng.choice(
                [30, list_or_tensor(rng, self._case.device, each, FLOATS)]
            )
        if variant.has_sinks:
            each = [rng.choice([-math.inf, *[rng.uniform(-3, 9)] * 5]) for _ in range(q.shape[1])]
            options["sinks"] = rng.choice(
                [2.5, list_or_tensor(rng, self._case.device, each, FLOATS)]
            )
        if variant.precision:
            options["precision"] = variant.precision
        return options

    def _draw_ranges(self):
        rng = self._rng
        start = rng.randrange(300)
        ranges = [(0, rng.randint(1, 70)), (start, start + rng.randint(1, 70))]
        ranges += [] if self.bounds else [(-rng.randint(1, 70), None)]
        sides = [(), (), ("keys",), ("queries",)]
        return [x + rng.choice(sides) for x in ranges if rng.random() < 0.15]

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
        if variant.granularity:  # A mean of so few levels never lies at a tie of its rounding.
            queries, keys = (2 * queries).round() / 2, (3 * keys).round() / 4
            size = 2 ** round(math.log2(size))
        q[..., 0], k[..., 0] = size * queries, math.copysign(size, dot) * keys
