"""Random inputs for `sparge-bench mla`, and its peers."""

import importlib
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from host_ref.geometry import count_blocks
from host_ref.mla_cache import V4, V32, V_DIM
from sparge import mla
from sparge._core.arrays import is_gpu, to_numpy
from sparge._core.memory import require_host_memory
from sparge.bench.check import relative_l1
from sparge.bench.machine import Machine
from sparge.bench.op_benchmark import OURS, OpBenchmark

PAGE_SIZE = 64
CHUNK_TOKENS = 2**19  # Tokens that are made or gathered in one step
SAMPLED_QUERIES = 4


@dataclass(frozen=True)
class Shape:
    prefill: bool
    batch: int
    queries: int
    heads: int
    seqlen: int
    topk: int  # 0 means dense.
    cache: str
    dim: int = V32.qk_dim


class Case:
    """Each sequence's pages lie in random places, and each query picks its tokens at random."""

    def __init__(self, machine: Machine, shape: Shape) -> None:
        self.shape, self._backend, device = shape, machine.backend, machine.place or "cpu"
        batch, width = shape.batch, count_blocks(shape.seqlen, PAGE_SIZE)
        if not is_gpu(machine.place):
            rows = batch * (width * PAGE_SIZE + shape.queries * shape.heads)
            require_host_memory(
                4 * shape.dim * rows + 8 * batch * shape.queries * shape.topk, "MLA"
            )
        dtype = torch.float16 if shape.cache == "fp16" else torch.bfloat16
        normal = partial(torch.randn, dtype=dtype, device=device)
        self.q = normal(batch, shape.queries, shape.heads, shape.dim)
        self.table = torch.randperm(batch * width, device=device).int().view(batch, width)
        self.lengths = torch.full((batch,), shape.seqlen, dtype=torch.int32, device=device)
        store = mla.pack_fp8_cache if shape.cache == "fp8" else lambda x: x
        chunks = self.table.flatten().split(CHUNK_TOKENS // PAGE_SIZE)
        self.cache = torch.cat(
            [store(normal(len(chunk), PAGE_SIZE, 1, shape.dim)) for chunk in chunks]
        )

        positions = torch.arange(shape.seqlen, device=device)
        slots = (self.table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE).int()
        self.slots = slots[:, None].expand(-1, shape.queries, -1)
        if shape.topk:
            picks = [
                rows.gather(1, torch.rand_like(rows, dtype=torch.float32).topk(shape.topk).indices)
                for sequence in self.slots
                for rows in sequence.split(max(64 * CHUNK_TOKENS // shape.seqlen, 1))
            ]
            self.slots = torch.cat(picks).view(batch, shape.queries, shape.topk)
        self.flop = 2 * self.slots.numel() * shape.heads * (shape.dim + V_DIM)

    def bind(self, module: Any, **options: Any) -> Any:
        """The call through `module`, which is `sparge.mla` or `flash_mla`."""
        if module is mla:
            options["backend"] = self._backend
        if self.shape.prefill:
            kv = self.cache if self.shape.cache == "fp8" else self.cache.flatten(0, 1)
            given = self.q[0], kv, self.slots[0, :, None], self.shape.dim**-0.5
            return partial(module.flash_mla_sparse_fwd, *given, **options)
        return partial(
            module.flash_mla_with_kvcache,
            *(self.q, self.cache, self.table, self.lengths, V_DIM, *module.get_mla_metadata()),
            is_fp8_kvcache=self.shape.cache == "fp8",
            indices=self.slots if self.shape.topk else None,
            **options,
        )

    def in_torch(self, dtype: Any, queries: int | None = None) -> Any:
        """A gather and two matmuls. The result is `[queries, heads, 512]`."""
        q, step = self.q.flatten(0, 1)[:queries], max(CHUNK_TOKENS // self.slots.shape[2], 1)
        results, all_slots = [], self.slots.flatten(0, 1)[:queries]
        for rows, slots in zip(q.split(step), all_slots.split(step), strict=True):
            keys = self._gather(slots).to(dtype)
            logits = rows.to(dtype) @ keys.mT * self.shape.dim**-0.5
            results.append(logits.softmax(-1) @ keys[..., :V_DIM])
        return torch.cat(results)

    def _gather(self, slots: Any) -> Any:
        if self.shape.cache != "fp8":
            return self.cache.flatten(0, 2)[slots]
        form = V4 if self.shape.dim == V4.qk_dim else V32
        if form is V4:
            pages = self.cache.flatten(1).tensor_split([PAGE_SIZE * form.value_bytes], 1)
            at = slots // PAGE_SIZE, slots % PAGE_SIZE
            tokens, exponents = (x.unflatten(1, (PAGE_SIZE, -1))[at] for x in pages)
            scales = torch.exp2(exponents[..., :-1].float() - 127)
        else:
            tokens = self.cache.flatten(0, 2)[slots]
            scales = tokens[..., V_DIM : V_DIM + form.scale_bytes].view(torch.float32)
        values = tokens[..., : form.fp8_columns].view(torch.float8_e4m3fn).to(self.q.dtype)
        values = values.unflatten(-1, (-1, form.scale_columns)) * scales.to(values.dtype)[..., None]
        rope = tokens[..., -2 * (form.qk_dim - form.fp8_columns) :].view(values.dtype)
        return torch.cat([values.flatten(-2), rope], -1)

    def benchmark(self) -> OpBenchmark:
        ours = self.bind(mla)

        def measure_error() -> float:
            out = ours()[0].view(-1, self.shape.heads, V_DIM)[:SAMPLED_QUERIES]
            exact = self.in_torch(torch.float32, SAMPLED_QUERIES)
            return relative_l1(to_numpy(out), to_numpy(exact))

        benchmark = OpBenchmark(asdict(self.shape), self.flop, {OURS: ours}, measure_error)
        plain = self.q.dtype if self.q.is_cuda else torch.float32  # Faster on most CPUs
        benchmark.add_peer("torch, gather and matmul", partial(self.in_torch, plain))
        try:
            benchmark.add_peer("FlashMLA", self.bind(importlib.import_module("flash_mla")))
        except (ImportError, TypeError) as error:
            benchmark.notes.append(f"FlashMLA was left out: {error}")
        return benchmark
