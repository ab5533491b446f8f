"""The targets of paged caches, in vLLM's layout with shuffled pages."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

import sparge
from benchmarks.targets.compare import ROUNDS, Figure, K, Result, cudnn, time_ratio
from sparge.bench.machine import Machine
from sparge.bench.timing import LONG_BURST_MS, Call

Q_HEADS, KV_HEADS, DIM = 32, 8, 128
CHUNK, DECODING_ROWS = 8 * K, 64
FP8 = torch.float8_e4m3fn


def _random(*shape: int) -> Any:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def _integers(values: Sequence[int]) -> Any:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Cache:
    def __init__(
        self, batch: int, tokens: int, page_size: int, dtype: Any = torch.bfloat16
    ) -> None:
        torch.manual_seed(0)
        pages = batch * tokens // page_size
        self.pool = _random(pages, KV_HEADS, page_size, 2 * DIM).to(dtype)
        self.table = torch.randperm(pages, device="cuda").int().view(batch, -1)

    def call(
        self, q_lens: Sequence[int], k_lens: Sequence[int], blocks: Any = None, first_row: int = 0
    ) -> Call:
        """A causal call, with its lengths on the GPU as a server has them."""
        return partial(
            sparge.attention,
            _random(sum(q_lens), Q_HEADS, DIM),
            self.pool[..., :DIM],
            self.pool[..., DIM:],
            blocks,
            block_table=self.table[first_row : first_row + len(q_lens)],
            cu_seqlens_q=_integers([*accumulate(q_lens, initial=0)]),
            kv_lens=_integers(k_lens),
            max_seqlen_q=max(q_lens),
            max_seqlen_k=max(k_lens),
            is_causal=True,
            q_offset=_integers(k_lens) - _integers(q_lens),
        )


def _contiguous(tokens: int) -> list[Any]:
    return [_random(1, heads, tokens, DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS)]


def _uneven_lengths() -> list[int]:
    random = torch.Generator().manual_seed(0)
    return [32 * K, *torch.randint(1, 32 * K, (DECODING_ROWS - 1,), generator=random).tolist()]


def _in_turn(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def paged_prefill(machine: Machine) -> Iterator[Result]:
    tokens = 32 * K
    q, k, v = _contiguous(tokens)
    caches = {"16": Cache(1, tokens, 16), "1": Cache(1, tokens, 1)}
    caches["16 in FP8"] = Cache(1, tokens, 16, FP8)
    calls = {name: x.call([tokens], [tokens]) for name, x in caches.items()}
    calls["contiguous"] = partial(sparge.attention, q, k, v, is_causal=True)
    ms = machine.time(calls, 4, LONG_BURST_MS)
    for name, target in zip(caches, (0.9, 0.8, 0), strict=True):
        what = f"causal, 32K, pages of {name} / contiguous"
        result = time_ratio(what, ms[name], ms["contiguous"], target)
        yield result if target else Figure(*result)


def paged_chunks(machine: Machine) -> Iterator[Result]:
    tokens = 128 * K
    cache, budget = Cache(1, tokens, 16), sparge.Budget(0.125)
    chunks = [cache.call([CHUNK], [end], budget) for end in range(CHUNK, tokens + 1, CHUNK)]
    calls = {"cuDNN": cudnn(_contiguous(tokens), True)}
    calls["ours"] = partial(_in_turn, chunks)
    ms = machine.time(calls, 4, LONG_BURST_MS)
    yield time_ratio("Budget(0.125), 128K in chunks of 8K / cuDNN", ms["ours"], ms["cuDNN"], 4)


def paged_decoding(machine: Machine) -> Iterator[Result]:
    """The copy is as large as the keys and values that are read. It reads and writes each byte."""
    lengths = _uneven_lengths()
    for name, dtype in (("16 bits", torch.bfloat16), ("FP8", FP8)):
        cache = Cache(DECODING_ROWS, 32 * K, 16, dtype)
        source = cache.pool.view(-1)[: sum(lengths) * KV_HEADS * 2 * DIM]
        calls = {"ours": cache.call([1] * DECODING_ROWS, lengths)}
        calls["copy"] = partial(torch.empty_like(source).copy_, source)
        ms = machine.time(calls, ROUNDS)
        ours, copy = source.nbytes / ms["ours"] / 1e6, 2 * source.nbytes / ms["copy"] / 1e6
        detail = f"{ours:.0f} / {copy:.0f} GB/s, {ms['ours']:.3f} ms"
        yield Result(f"decoding 64 rows in {name} / a copy's bandwidth", ours / copy, 0.8, detail)


def paged_mixed(machine: Machine) -> Iterator[Result]:
    cache, lengths = Cache(DECODING_ROWS + 1, 32 * K, 16), _uneven_lengths()
    ones = [1] * DECODING_ROWS
    for queries, keys in ((2 * K, 8 * K), (CHUNK, 32 * K)):
        apart = cache.call(ones, lengths), cache.call([queries], [keys], first_row=DECODING_ROWS)
        calls = {"one": cache.call([*ones, queries], [*lengths, keys])}
        calls["two"] = partial(_in_turn, apart)
        ms = machine.time(calls, ROUNDS)
        what = f"64 rows and {queries // K}K queries on {keys // K}K / two calls"
        yield time_ratio(what, ms["one"], ms["two"], 1)
