"""The targets of plain 16-bit attention and of its selectors."""

import statistics
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

import sparge
from benchmarks.targets import compare
from benchmarks.targets.compare import HEADS, ROUNDS, K, Result, cudnn, random_map, random_qkv
from sparge._core.arrays import numpy_dtype
from sparge.bench.machine import Machine, find_machine
from sparge.bench.peers import flex_attention
from sparge.bench.timing import LONG_BURST_MS, Call, wall_ms

DENSITIES = (0.5, 0.25, 0.125)
BLOCK_SIZES = ((128, 64), (128, 128), (64, 128), (64, 64))


def rates(machine: Machine) -> Iterator[Result]:
    """TFLOP/s on kept blocks. FlexAttention runs the 128 x 128 map, its default size."""
    for dim, tokens in ((128, 32 * K), (128, 128 * K), (64, 32 * K), (64, 128 * K)):
        qkv = random_qkv(tokens, dim)
        sizes = BLOCK_SIZES if dim == 128 else BLOCK_SIZES[:2]
        calls: dict[Any, Call] = {"cuDNN": cudnn(qkv)}
        densities: dict[Any, float] = {"cuDNN": 1}
        for density in DENSITIES:
            for size in sizes:
                blocks = random_map(tokens, *size, density)
                calls[size, density] = partial(sparge.attention, *qkv, blocks)
                densities[size, density] = densities["flex", density, size] = blocks.density
                if size == (128, 128) and dim == 128:
                    calls["flex", density, size] = flex_attention(qkv, blocks)
        flops = 4 * HEADS * tokens**2 * dim
        ms = machine.time(calls, 4, LONG_BURST_MS)
        rate = {key: densities[key] * flops / ms[key] / 1e9 for key in ms}
        for size, density in product(sizes, DENSITIES):
            what = f"rate, D{dim} {tokens // K}K, {size[0]}x{size[1]} at {density}"
            ours = rate[size, density]
            target = 0.7 if size[0] == 64 else 0.9 if dim == 128 else 0.85
            against = {"cuDNN": (rate["cuDNN"], target)}
            if dim == 128 and size[0] == 128:
                against["FlexAttention"] = rate["flex", density, (128, 128)], 1.25
            for name, (theirs, goal) in against.items():
                detail = f"{ours:.0f} / {theirs:.0f} TFLOP/s"
                yield Result(f"{what} / {name}", ours / theirs, goal, detail)


def dense(machine: Machine) -> Iterator[Result]:
    for tokens in (8 * K, 32 * K):
        qkv = random_qkv(tokens)
        for is_causal in (False, True):
            what = f"dense{', causal' * is_causal}, {tokens // K}K / cuDNN"
            ours = partial(sparge.attention, *qkv, is_causal=is_causal)
            yield compare.speedup(machine, what, ours, cudnn(qkv, is_causal), 0.95)


def whole(machine: Machine) -> Iterator[Result]:
    for tokens, target in ((4608, 1.0), (8 * K, 2.6), (32 * K, 3.4)):
        qkv = random_qkv(tokens)
        ours = partial(sparge.attention, *qkv, sparge.MeanSim(topk=0.25))
        what = f"whole call, top-k 0.25, {tokens} / cuDNN"
        yield compare.speedup(machine, what, ours, cudnn(qkv), target)


def budget(machine: Machine) -> Iterator[Result]:
    """On random input `Within` runs dense, its worst case. Its overhead is measured on local
    input, against a `Budget` of the density that it finds."""
    blocks = sparge.Budget(0.25, granularity="block")
    for tokens, target, limit in ((16 * K, None, 5), (32 * K, 2.6, 3.5), (128 * K, 3.0, 3.5)):
        qkv, local = random_qkv(tokens), compare.local_qkv(tokens)
        _, stats = sparge.attention(*local, sparge.Within(0.05), return_stats=True)
        calls: dict[str, Call] = {
            "cuDNN": cudnn(qkv),
            "Budget(0.25)": partial(sparge.attention, *qkv, sparge.Budget(0.25)),
            "Budget(0.25) by blocks": partial(sparge.attention, *qkv, blocks),
            "Within": partial(sparge.attention, *qkv, sparge.Within(0.05)),
            "local Budget": partial(sparge.attention, *local, sparge.Budget(stats.density)),
            "local Within": partial(sparge.attention, *local, sparge.Within(0.05)),
        }
        ms = machine.time(calls, 6, LONG_BURST_MS)
        size, theirs = f"{tokens // K}K", ms["cuDNN"]
        if target:
            for name in ("Budget(0.25)", "Budget(0.25) by blocks"):
                what = f"whole call, {name}, {size} / cuDNN"
                yield compare.time_ratio(what, ms[name], theirs, target)
        added = ms["local Within"] - ms["local Budget"]
        detail = f"{ms['local Within']:.3f} against {ms['local Budget']:.3f} ms"
        what = f"Within over Budget({stats.density:.2f}), {size}, % of cuDNN"
        yield Result(what, 100 * added / theirs, limit, detail, is_limit=True)
        what = f"time of Within where it runs dense, {size} / cuDNN"
        yield compare.time_ratio(what, ms["Within"], theirs, 1.2, limit=True)


def blockmap(machine: Machine) -> Iterator[Result]:
    """Random blocks are not self-similar, so the CDF case turns that test off to force a search."""
    for tokens, limit in ((8 * K, 2), (32 * K, 2), (128 * K, 2.5)):
        q, k, _ = random_qkv(tokens)
        calls: dict[str, Call] = {
            "top-k": partial(sparge.blockmap, q, k, topk=0.25),
            "CDF": partial(sparge.blockmap, q, k, simthreshd1=-1.0, cdfthreshd=0.9),
            "read": partial(lambda q, k: (q.sum(), k.sum()), q, k),
        }
        ms = machine.time(calls, ROUNDS)
        for rule in ("top-k", "CDF"):
            what = f"block map time, {rule}, {tokens // K}K / q.sum(), k.sum()"
            yield compare.time_ratio(what, ms[rule], ms["read"], limit, limit=True)


def python(machine: Machine) -> Iterator[Result]:
    """Bursts that are short enough never to fill the launch queue."""
    q, k, v = random_qkv(2 * K)
    calls: dict[str, Call] = {
        "SDPA": partial(torch.nn.functional.scaled_dot_product_attention, q, k, v),
        "dense": partial(sparge.attention, q, k, v),
        "with a map": partial(sparge.attention, q, k, v, random_map(2 * K, 128, 64, 0.5)),
        "with top-k": partial(sparge.attention, q, k, v, sparge.MeanSim(topk=0.25)),
        "with a CDF": partial(sparge.attention, q, k, v, sparge.MeanSim()),
        "blockmap": partial(sparge.blockmap, q, k, topk=0.25),
    }
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(50):
        for name, call in calls.items():
            torch.cuda.synchronize()
            bursts[name].append(1e3 * wall_ms(call, 50))
    times = {name: statistics.median(samples) for name, samples in bursts.items()}
    detail = f"torch's SDPA takes {times.pop('SDPA'):.0f}"
    for name, time in times.items():
        yield Result(f"Python microseconds, {name}", time, 50, detail, is_limit=True)


def host(machine: Machine) -> Iterator[Result]:
    qkv = np.random.default_rng(0).standard_normal((3, 1, HEADS, 8 * K, 128), np.float32)
    q, k, v = qkv.astype(numpy_dtype("bfloat16"))
    calls: dict[str, Call] = {
        "sparse": partial(sparge.attention, q, k, v, sparge.MeanSim(topk=0.25)),
        "dense": partial(sparge.attention, q, k, v),
    }
    cpu = find_machine("host")
    ms = cpu.time(calls, 3)
    detail = f"{ms['sparse']:.0f} against {ms['dense']:.0f} ms on {cpu.name}"
    yield Result("host, top-k 0.25, 8K / its dense run", ms["dense"] / ms["sparse"], 2.5, detail)
