"""What the groups share: inputs, the dense peer, and a figure beside its target."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

import sparge
from sparge._core.arrays import moved
from sparge.bench.inputs import synthetic
from sparge.bench.machine import Machine
from sparge.bench.peers import sdpa
from sparge.bench.timing import Call

HEADS = 16
K = 1024
ROUNDS = 10


class Result(NamedTuple):
    what: str
    value: float
    target: float
    detail: str = ""
    is_limit: bool = False  # Lower is better.

    @property
    def met(self) -> bool:
        return self.value <= self.target if self.is_limit else self.value >= self.target

    def __str__(self) -> str:
        goal = f"{'<=' if self.is_limit else '>='} {self.target:g}"
        verdict = "met" if self.met else "MISSED"
        return f"{self.what:<54}{self.value:6.2f} {goal:<8}{verdict:<7}{self.detail}"


class Figure(Result):
    """A measurement that has no target."""

    @property
    def met(self) -> bool:
        return True

    def __str__(self) -> str:
        return f"{self.what:<54}{self.value:6.2f}{'':16}{self.detail}"


def random_qkv(tokens: int, dim: int = 128, heads: int = HEADS) -> tuple[Any, Any, Any]:
    torch.manual_seed(0)
    return torch.randn(3, 1, heads, tokens, dim, dtype=torch.bfloat16, device="cuda").unbind()


def local_qkv(tokens: int) -> tuple[Any, Any, Any]:
    """One head of `sparge-bench`'s synthetic input, for every head."""
    one_head = synthetic(1, 1, 1, tokens, 128, "bfloat16", "BHSD", seed=0).arrays
    q, k, v = (moved(x, "cuda").repeat(1, HEADS, 1, 1) for x in one_head)
    return q, k, v


def random_map(tokens: int, blkq: int, blkk: int, density: float) -> sparge.BlockMap:
    mask = torch.rand(1, HEADS, tokens // blkq, tokens // blkk, device="cuda") < density
    return sparge.BlockMap.from_mask(mask, blkq=blkq, blkk=blkk)


def cudnn(qkv: Sequence[Any], is_causal: bool = False) -> Call:
    return partial(sdpa, qkv, SDPBackend.CUDNN_ATTENTION, qkv[0].dtype, is_causal, None)


def time_ratio(what: str, ours: float, theirs: float, target: float, limit: bool = False) -> Result:
    """Of two times in ms: our speed-up, or with `limit` our time as a multiple of theirs."""
    ratio = ours / theirs if limit else theirs / ours
    return Result(what, ratio, target, f"{ours:.3f} against {theirs:.3f} ms", limit)


def speedup(machine: Machine, what: str, ours: Call, theirs: Call, target: float) -> Result:
    ms = machine.time({"ours": ours, "theirs": theirs}, ROUNDS)
    return time_ratio(what, ms["ours"], ms["theirs"], target)
