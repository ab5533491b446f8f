"""Seeded calls of the indexer, and their logits in float64."""

import math

import torch

from sparge import mla
from tests.inputs import exact_in_fp8

E4M3 = torch.float8_e4m3fn


class Indexing:
    """`ranges[b][i]` has the first key that a query sees, and one past its last."""

    def __init__(self, device, ranges, tokens, *, heads=64, dim=128, dtype=E4M3, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.ranges = torch.tensor(ranges, dtype=torch.int32, device=device)
        batch, sq, _ = self.ranges.shape

        def normal(*shape):
            return torch.randn(shape, generator=self.generator).to(device)

        self.q = exact_in_fp8(normal(batch, sq, heads, dim)).to(dtype)
        self.keys = exact_in_fp8(normal(batch, tokens, dim)).to(dtype)
        self.scales, self.weights = normal(batch, tokens).exp(), normal(batch, sq, heads)

    def flat(self):
        """The first arguments of `fp8_mqa_logits`, for one sequence."""
        return self.q[0], (self.keys[0], self.scales[0]), self.weights[0], *self.ranges[0].T

    def paged(self, page_size=64):
        """Those of `fp8_paged_mqa_logits`. Pages lie in random places, and one more is all NaN."""
        (batch, tokens, dim), device = self.keys.shape, self.q.device
        width = -(-tokens // page_size)
        fields = self.keys.view(torch.uint8), self.scales[..., None].view(torch.uint8)
        padding = 0, 0, 0, width * page_size - tokens
        fields = [torch.nn.functional.pad(x, padding, value=255) for x in fields]
        pages = torch.cat([x.view(batch * width, -1) for x in fields], 1)
        table = 1 + torch.randperm(batch * width, generator=self.generator).to(device)
        cache = pages.new_full((len(pages) + 1, pages.shape[1] + -pages.shape[1] % 16), 255)
        cache = cache[:, : pages.shape[1]]
        cache[table] = pages
        lists = self.ranges[..., 1].clamp(max=tokens), table.int().view(batch, width)
        return self.q, cache.view(-1, page_size, 1, dim + 4), self.weights.flatten(0, 1), *lists

    def exact(self):
        """`[rows, tokens]`, and a bound for what summing the heads in float32 loses."""
        q, keys, weights = self.q.double(), self.keys.double().mT[:, None], self.weights.double()
        scores, sizes = (q @ keys).relu(), q.abs() @ keys.abs()
        logits = torch.einsum("bqh,bqhk,bk->bqk", weights, scores, self.scales.double())
        sizes = torch.einsum("bqh,bqhk,bk->bqk", weights.abs(), sizes, self.scales.double())
        key = torch.arange(logits.shape[-1], device=logits.device)
        hidden = (key < self.ranges[..., :1]) | (key >= self.ranges[..., 1:])
        return logits.masked_fill(hidden, -math.inf).flatten(0, 1), 2**-20 * sizes.flatten(0, 1)

    def check_logits(self, logits):
        exact, bound = self.exact()
        assert (logits.shape, logits.dtype, logits.device) == (
            exact.shape,
            torch.float32,
            exact.device,
        )
        assert (((logits - exact).abs() <= bound) | (logits == exact)).all()

    def check_topk(self, indices, logits):
        """They are exactly what a stable sort makes of the logits."""
        topk, rows = indices.shape[-1], self.ranges.view(-1, 2).clamp(0, logits.shape[1]).tolist()
        assert indices.dtype == torch.int32
        for found, row, (start, end) in zip(
            indices.view(-1, topk), logits.cpu(), rows, strict=True
        ):
            best = start + row[start:end].sort(descending=True, stable=True).indices[:topk]
            assert found.tolist() == sorted(best.tolist()) + [-1] * (topk - len(best))

    def check_flat(self, topk):
        self.check_logits(logits := mla.fp8_mqa_logits(*self.flat()))
        self.check_topk(mla.fp8_mqa_topk(*self.flat(), topk), logits)

    def check_paged(self, topk, page_size=64):
        given = self.paged(page_size)
        self.check_logits(
            logits := mla.fp8_paged_mqa_logits(*given, None, self.keys.shape[1], True)
        )
        indices = mla.fp8_paged_mqa_topk(*given, topk)
        assert indices.shape == (*self.q.shape[:2], topk)
        self.check_topk(indices, logits)
