"""Random inputs for `sparge-bench indexer`, and its peer."""

from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from host_ref.geometry import count_blocks
from sparge import mla
from sparge._core.arrays import is_gpu, to_numpy
from sparge._core.memory import require_host_memory
from sparge.bench.check import relative_l1
from sparge.bench.machine import Machine
from sparge.bench.op_benchmark import OURS, OpBenchmark

DIM, PAGE_SIZE = 128, 64
CHUNK_SCORES = 2**28  # That torch holds at once
SAMPLED_QUERIES = 4


@dataclass(frozen=True)
class Shape:
    paged: bool
    batch: int
    queries: int
    heads: int
    seqlen: int
    topk: int = 0  # 0 means the logits.


class Case:
    """Every query sees all keys of its sequence."""

    def __init__(self, machine: Machine, shape: Shape) -> None:
        self.shape, self._backend, device = shape, machine.backend, machine.place or "cpu"
        batch, width = shape.batch, count_blocks(shape.seqlen, PAGE_SIZE)
        if not is_gpu(machine.place):
            keys = batch * width * PAGE_SIZE
            require_host_memory(8 * keys * (DIM + shape.queries + shape.heads), "The indexer")
        normal = partial(torch.randn, device=device)
        self.q = normal(batch, shape.queries, shape.heads, DIM).to(torch.float8_e4m3fn)
        self.keys = normal(batch, width * PAGE_SIZE, DIM).to(torch.float8_e4m3fn)
        self.scales = 0.5 + torch.rand(batch, width * PAGE_SIZE, device=device)
        self.weights = normal(batch, shape.queries, shape.heads)
        self.ends = torch.full(self.q.shape[:2], shape.seqlen, dtype=torch.int32, device=device)
        self.flop = 2 * self.q.numel() * shape.seqlen

    def bind(self, topk: int) -> Any:
        length, weights = self.shape.seqlen, self.weights.flatten(0, 1)
        if not self.shape.paged:
            kv, ends = (self.keys[0, :length], self.scales[0, :length]), self.ends[0]
            given = self.q[0], kv, weights, torch.zeros_like(ends), ends
            run = partial(mla.fp8_mqa_topk, topk=topk) if topk else mla.fp8_mqa_logits
            return partial(run, *given, backend=self._backend)
        pages = self.scales.numel() // PAGE_SIZE
        fields = [x.view(pages, -1).view(torch.uint8) for x in (self.keys, self.scales)]
        order = torch.randperm(pages, device=self.q.device)
        cache = torch.cat(fields, 1)[order].view(pages, PAGE_SIZE, 1, -1)
        given = self.q, cache, weights, self.ends, order.argsort().int().view(len(self.q), -1)
        if topk:
            return partial(mla.fp8_paged_mqa_topk, *given, topk, backend=self._backend)
        return partial(mla.fp8_paged_mqa_logits, *given, None, length, backend=self._backend)

    def in_torch(self, dtype: Any, topk: int, batch: int | None, queries: int | None) -> Any:
        """`[rows, seqlen]`, or `[rows, topk]`."""
        length, results = self.shape.seqlen, []
        step = max(CHUNK_SCORES // (length * self.shape.heads), 1)
        for b in range(batch or len(self.q)):
            keys, scales = self.keys[b, :length].to(dtype), self.scales[b, :length]
            chunks = (x[b, :queries].to(dtype).split(step) for x in (self.q, self.weights))
            for q, weights in zip(*chunks, strict=True):
                logits = (weights[:, None] @ (q @ keys.T).relu_())[:, 0] * scales
                results.append(logits.topk(min(topk, length)).indices if topk else logits)
        return torch.cat(results)

    def measure_error(self) -> float:
        exact = self.in_torch(torch.float32, 0, 1, SAMPLED_QUERIES)
        return relative_l1(to_numpy(self.bind(0)()[: len(exact)]), to_numpy(exact))

    def benchmark(self) -> OpBenchmark:
        ours = {OURS: self.bind(self.shape.topk)}
        benchmark = OpBenchmark(asdict(self.shape), self.flop, ours, self.measure_error)
        dtype = torch.bfloat16 if self.q.is_cuda else torch.float32
        peer = partial(self.in_torch, dtype, self.shape.topk, None, None)
        benchmark.add_peer("torch, two matmuls" + " and topk" * bool(self.shape.topk), peer)
        return benchmark
