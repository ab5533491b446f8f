"""The targets of the backward pass. Rates count it as 2.5 forward passes over the kept blocks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import sparge
from benchmarks.targets.captures import find_captures
from benchmarks.targets.compare import Figure, K, Result, cudnn, random_map, random_qkv
from sparge.bench.backward import FLOPS
from sparge.bench.machine import Machine
from sparge.bench.peers import backward_of, flex_attention, sdpa
from sparge.bench.timing import Call

TOKENS, DIMS, DENSITIES, BLOCK = 32 * K, (128, 64), (0.25, 1 / 16), 128
ROUNDS, BURST_MS = 4, 120


def _leaves(qkv: Sequence[Any]) -> list[Any]:
    return [x.detach().requires_grad_() for x in qkv]


def _ours(qkv: Sequence[Any], blocks: Any, **options: Any) -> Call:
    return backward_of(partial(sparge.attention, qkv[0], qkv[1], qkv[2], blocks, **options), qkv)


def _rates(machine: Machine, q: Any, calls: dict[str, tuple[Call, float]]) -> dict[str, float]:
    """TFLOP/s, from each call and its density."""
    ms = machine.time({name: x[0] for name, x in calls.items()}, ROUNDS, BURST_MS)
    work = FLOPS * 4 * q.numel() * q.shape[2] / 1e9
    return {name: density * work / ms[name] for name, (_, density) in calls.items()}


def _ratio(
    kind: Callable[..., Result], what: str, ours: float, theirs: float, goal: float
) -> Result:
    return kind(what, ours / theirs, goal, f"{ours:.0f} / {theirs:.0f} TFLOP/s")


def backward(machine: Machine) -> Iterator[Result]:
    for dim, density in product(DIMS, DENSITIES):
        qkv, blocks = _leaves(random_qkv(TOKENS, dim)), random_map(TOKENS, BLOCK, BLOCK, density)
        calls = {"ours": _ours(qkv, blocks), "flex": backward_of(flex_attention(qkv, blocks), qkv)}
        rates = _rates(machine, qkv[0], {name: (x, blocks.density) for name, x in calls.items()})
        what = f"backward, D{dim} 32K at {density:g} / FlexAttention"
        yield _ratio(Result, what, rates["ours"], rates["flex"], 1.1)


def backward_kinds(machine: Machine) -> Iterator[Result]:
    """Of the other kinds of blocks, beside cuDNN's dense backward pass."""
    for dim in DIMS:
        qkv, narrow = _leaves(random_qkv(TOKENS, dim)), random_map(TOKENS, 128, 64, 0.25)
        calls = {
            "cuDNN": (backward_of(cudnn(qkv), qkv), 1.0),
            "dense": (_ours(qkv, None), 1.0),
            "causal": (_ours(qkv, None, is_causal=True), 0.5),
            "128 x 64 at 0.25": (_ours(qkv, narrow), narrow.density),
            "Budget(0.25)": (_ours(qkv, sparge.Budget(0.25, granularity="block")), 0.25),
        }
        (_, theirs), *others = _rates(machine, qkv[0], calls).items()
        for name, rate in others:
            yield _ratio(Figure, f"backward, D{dim} 32K, {name} / dense cuDNN", rate, theirs, 0)


def backward_uneven(machine: Machine) -> Iterator[Result]:
    """Top-k maps of real video, beside random ones. Both run on the same random data."""
    for capture in find_captures("video", machine.place):
        q, k, _ = capture.widened
        for dim, density in product(DIMS, DENSITIES):
            real = sparge.blockmap(q, k, topk=density, blkq=BLOCK, blkk=BLOCK)
            qkv = _leaves(random_qkv(q.shape[2], dim, q.shape[1]))
            mask = torch.rand(real.block_map.shape, device=q.device) < real.density
            maps = {"real": real, "random": sparge.BlockMap.from_mask(mask, blkq=BLOCK, blkk=BLOCK)}
            rates = _rates(
                machine, qkv[0], {x: (_ours(qkv, y), y.density) for x, y in maps.items()}
            )
            what = f"backward, D{dim}, {capture.name} at {density:g} / random"
            yield _ratio(Result, what, rates["real"], rates["random"], 0.85)


def backward_mma(machine: Machine) -> Iterator[Result]:
    for dim in DIMS:
        qkv, blocks = _leaves(random_qkv(TOKENS, dim)), random_map(TOKENS, BLOCK, BLOCK, 0.25)
        flash = partial(sdpa, qkv, SDPBackend.FLASH_ATTENTION, qkv[0].dtype, False, None)
        ours = _ours(qkv, blocks, backend="cuda-mma"), blocks.density
        rates = _rates(machine, qkv[0], {"ours": ours, "flash": (backward_of(flash, qkv), 1)})
        what = f"backward, cuda-mma, D{dim} 32K at 0.25 / flash SDPA"
        yield _ratio(Result, what, rates["ours"], rates["flash"], 0.65)
