"""Seeded calls of MLA, whose cache holds NaN wherever no query may look."""

import random

import torch

from sparge import mla
from tests.truth.mla import assert_mla

MODES = ("slots", "positions", "dense")
FORMATS = ("bfloat16", "float16", "fp8", "e4m3", "v4_bfloat16", "v4_float16", "v4_fp8")
INT_MAX = 2**31 - 1


def as_fp8(tokens, generator):
    """With scales that are no powers of two, as other packers leave them."""
    packed = mla.pack_fp8_cache(tokens)
    scales = packed[..., 512:528].view(torch.float32)
    scales *= 0.5 + torch.rand(scales.shape, generator=generator)
    return packed


def make_cache(form, pages, page_size, used, generator):
    """All other slots are NaN in every format."""
    dim = 512 if form.startswith("v4") else 576
    dtype = torch.float16 if form.endswith("_float16") or form == "float16" else torch.bfloat16
    tokens = torch.randn(len(used), dim, generator=generator).to(dtype)
    if form == "v4_fp8":  # Each run of 64 gets a scale of its own.
        tokens *= torch.exp2(
            torch.randint(-3, 2, (len(used), 8), generator=generator)
        ).repeat_interleave(64, 1)
    tokens = as_fp8(tokens, generator) if form == "fp8" else tokens
    tokens = tokens.to(torch.float8_e4m3fn).view(torch.uint8) if form == "e4m3" else tokens
    cache = tokens.new_empty(pages * page_size, tokens.shape[1])
    cache.view(torch.uint8).fill_(0xFF)
    cache[used] = tokens
    return cache.view(pages, page_size, 1, -1), dim, dtype


class Decoding:
    def __init__(self, device, lengths, mode="slots", form="bfloat16", *, sq=1, heads=16, topk=96,
                 page_size=64, causal=False, topk_length=None, sinks=False, scale=None,
                 seed=0):  # fmt: skip
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        batch, width = len(lengths), max(-(-max(lengths) // page_size), 1) + seed % 2
        pages = batch * width + 1
        order = rng.sample(range(pages), pages)
        table = [order[b * width : (b + 1) * width] for b in range(batch)]
        indices, self.slots = [], []
        for b, length in enumerate(lengths):
            slot_of = [table[b][i // page_size] * page_size + i % page_size for i in range(length)]
            first_outside = pages * page_size if mode == "slots" else length
            outside = [-1, -1, -1, -2, -INT_MAX - 1, INT_MAX, first_outside, first_outside + 1]
            indices.append([])
            self.slots.append([])
            for i in range(sq):
                picks = rng.sample(range(length), min(length, topk))
                picks += [None] * (topk - len(picks))
                picks = [None if rng.random() < 0.1 * (seed % 3) else x for x in picks]
                rng.shuffle(picks)
                named = slot_of if mode == "slots" else range(length)
                indices[b].append([rng.choice(outside) if x is None else named[x] for x in picks])
                counted = picks[: max(topk_length[b], 0)] if topk_length else picks
                end = length - causal * (sq - 1 - i)
                seen = range(length) if mode == "dense" else counted
                self.slots[b].append([slot_of[x] for x in seen if x is not None and x < end])
            table[b][-(-length // page_size) :] = [INT_MAX] * (width + length // -page_size)

        used = sorted({slot for lists in self.slots for seen in lists for slot in seen})
        cache, dim, dtype = make_cache(form, pages, page_size, used, generator)

        def integers(values):
            return None if values is None else torch.tensor(values, dtype=torch.int32).to(device)

        self.q = (2 * torch.randn(batch, sq, heads, dim, generator=generator)).to(device, dtype)
        self.cache = cache.to(device)
        self.cache = mla.pack_fp8_cache(self.cache) if form == "v4_fp8" else self.cache
        self.extra = None
        self.table, self.lengths = integers(table), integers(lengths)
        self.options = {
            "softmax_scale": scale,
            "causal": causal,
            "is_fp8_kvcache": self.cache.element_size() == 1,
            "indices": None if mode == "dense" else integers(indices),
            "indices_are_positions": mode == "positions",
            "topk_length": integers(topk_length),
            "attn_sink": (4 + 2 * torch.randn(heads, generator=generator)).to(device)
            if sinks
            else None,
        }

    def with_extra(self, other):
        """The other's cache, indices and lengths become the extra ones."""
        self.extra = other.cache, other.slots
        self.options["extra_k_cache"] = other.cache
        self.options["extra_indices_in_kvcache"] = other.options["indices"]
        self.options["extra_topk_length"] = other.options["topk_length"]
        return self

    def run(self, metadata=None, **changes):
        metadata = metadata or mla.get_mla_metadata()[0]
        fixed = self.q, self.cache, self.table, self.lengths, 512, metadata
        return mla.flash_mla_with_kvcache(*fixed, **self.options | changes)

    def check(self, results=None, errors=None):
        out, lse = results or self.run()
        scale = self.options["softmax_scale"] or self.q.shape[-1] ** -0.5
        given = self.q, self.cache, self.slots, scale, self.options["attn_sink"]
        assert_mla(out, lse, *given, errors=errors, extra=self.extra)
        return out, lse

    def prefill_arguments(self):
        """Of `flash_mla_sparse_fwd`, for one query in each sequence and indices that are slots."""
        indices, sinks, lengths = map(self.options.get, ("indices", "attn_sink", "topk_length"))
        kv = self.cache if self.cache.shape[-1] == 584 else self.cache.flatten(0, 1)
        return self.q[:, 0], kv, indices, 0.05, 512, sinks, lengths

    def check_prefill(self, results=None, errors=None):
        extra = {name: x for name, x in self.options.items() if name.startswith("extra")}
        results = results or mla.flash_mla_sparse_fwd(*self.prefill_arguments(), **extra)
        out, max_logits, lse = results
        given = self.q, self.cache, self.slots, 0.05, self.options["attn_sink"]
        assert_mla(out[:, None], lse[..., None], *given, max_logits[..., None], errors, self.extra)
