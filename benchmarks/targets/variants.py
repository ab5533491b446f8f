"""The targets of 8-bit attention, softcap, score_mod, decoding and the Triton back end."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

import sparge
from benchmarks.targets.compare import (
    HEADS,
    ROUNDS,
    Figure,
    K,
    Result,
    cudnn,
    random_map,
    random_qkv,
    time_ratio,
)
from sparge.bench.machine import Machine
from sparge.bench.peers import flex_attention
from sparge.bench.timing import LONG_BURST_MS, Call

CAP = 30.0


def eight_bit(machine: Machine) -> Iterator[Result]:
    for tokens, target in ((8 * K, 2.8), (32 * K, 4.4), (128 * K, 4.9)):
        qkv = random_qkv(tokens)
        ours = partial(sparge.attention, *qkv, sparge.MeanSim(topk=0.25))
        calls: dict[str, Call] = {
            "cuDNN": cudnn(qkv),
            "8 bits": partial(ours, precision="int8_fp8"),
            "16 bits": ours,
        }
        ms = machine.time(calls, 4, LONG_BURST_MS)
        what = f"whole call, int8_fp8, top-k 0.25, {tokens // K}K / cuDNN"
        detail = f"{ms['8 bits']:.3f} against {ms['cuDNN']:.3f} ms; {ms['16 bits']:.3f} in 16 bits"
        yield Result(what, ms["cuDNN"] / ms["8 bits"], target, detail)


def eight_bit_gain(machine: Machine) -> Iterator[Result]:
    """Whole calls beside the same in 16 bits, on a random map."""
    for dim, kind in ((128, Result), (64, Figure)):
        plain = partial(
            sparge.attention, *random_qkv(32 * K, dim), random_map(32 * K, 128, 64, 0.25)
        )
        calls: dict[str, Call] = {"16": plain, "8": partial(plain, precision="int8_fp8")}
        ms = machine.time(calls, 6, LONG_BURST_MS)
        detail = f"{ms['8']:.3f} against {ms['16']:.3f} ms"
        yield kind(f"int8_fp8, D{dim} 32K, map of 0.25 / 16 bits", ms["16"] / ms["8"], 1.2, detail)


def auto_precision(machine: Machine) -> Iterator[Result]:
    """The shortest calls of each kind that take 8 bits, which must be quicker in them."""
    topk, by_blocks = sparge.MeanSim(topk=0.25), sparge.Budget(0.25, granularity="block")
    cases: dict[str, tuple[Any, dict[str, Any]]] = {
        "dense": (None, {}),
        "causal": (None, {"is_causal": True}),
        "top-k": (topk, {}),
        "top-k, blkq=64": (replace(topk, blkq=64), {}),
        "Budget by blocks": (by_blocks, {}),
        "dense, cuda-mma": (None, {"backend": "cuda-mma"}),
    }
    for (name, (blocks, options)), dim in product(cases.items(), (128, 64)):
        for tokens in range(2 * K, 65 * K, 2 * K):
            plain = partial(sparge.attention, *random_qkv(tokens, dim), blocks, **options)
            auto = partial(plain, precision="auto")
            if not torch.equal(plain(), auto()):
                ms = machine.time({"16": plain, "auto": auto}, 4, LONG_BURST_MS / 4)
                yield time_ratio(
                    f"auto, {name}, D{dim} {tokens // K}K / 16 bits", ms["auto"], ms["16"], 1
                )
                break


def variants(machine: Machine) -> Iterator[Result]:
    """Both run the same 128 x 128 map, FlexAttention's default size."""
    qkv, blocks = random_qkv(32 * K), random_map(32 * K, 128, 128, 0.25)
    slopes = torch.exp2(-8 / HEADS * torch.arange(1, HEADS + 1, device=qkv[0].device))

    def capped(score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any) -> Any:
        return CAP * torch.tanh(score / CAP)

    def alibi(score: Any, batch: Any, head: Any, q_idx: Any, kv_idx: Any) -> Any:
        return score - slopes[head] * torch.abs(q_idx - kv_idx)

    plain = partial(sparge.attention, *qkv, blocks)
    for name, ours, function in (
        ("soft cap", partial(plain, softcap=CAP), capped),
        ("ALiBi", partial(plain, score_mod=sparge.ScoreMod(alibi)), alibi),
    ):
        theirs = flex_attention(qkv, blocks, score_mod=function)
        ms = machine.time({"ours": ours, "theirs": theirs, "plain": plain}, 4, LONG_BURST_MS)
        detail = f"{ms['ours']:.3f} against {ms['theirs']:.3f} ms; {ms['plain']:.3f} without it"
        what = f"{name}, 32K, 128x128 at 0.25 / FlexAttention"
        yield Result(what, ms["theirs"] / ms["ours"], 1.2, detail)


def decoding(machine: Machine) -> Iterator[Result]:
    """The copy is as large as K and V together. It reads each byte and writes it."""
    q, k, v = random_qkv(128 * K)
    source = torch.stack([k, v])
    calls: dict[str, Call] = {
        "ours": partial(sparge.attention, q[:, :, :1].contiguous(), k, v),
        "copy": partial(torch.empty_like(source).copy_, source),
    }
    ms = machine.time(calls, ROUNDS)
    ours, copy = source.nbytes / ms["ours"] / 1e6, 2 * source.nbytes / ms["copy"] / 1e6
    detail = f"{ours:.0f} / {copy:.0f} GB/s, {ms['ours']:.3f} ms"
    yield Result("one query, 128K keys / the bandwidth of a copy", ours / copy, 0.8, detail)


def triton(machine: Machine) -> Iterator[Result]:
    """TFLOP/s on kept blocks, at sparge's default block size and at FlexAttention's."""
    tokens = 32 * K
    for dim, blkk, density in product((128, 64), (64, 128), (0.5, 0.125)):
        qkv = random_qkv(tokens, dim)
        blocks = random_map(tokens, 128, blkk, density)
        ours = partial(sparge.attention, *qkv, blocks, backend="triton")
        ms = machine.time({"ours": ours, "flex": flex_attention(qkv, blocks)}, 4, LONG_BURST_MS)
        work = blocks.density * 4 * HEADS * tokens**2 * dim / 1e9
        what = f"Triton, D{dim} 32K, 128x{blkk} at {density} / FlexAttention"
        detail = f"{work / ms['ours']:.0f} / {work / ms['flex']:.0f} TFLOP/s"
        yield Result(what, ms["flex"] / ms["ours"], 1, detail)
