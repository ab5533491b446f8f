"""What the groups share: inputs, the dense peer, and a figure beside its target."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sparge
from sparge._core.arrays import moved
from sparge.bench.inputs import synthetic
from sparge.bench.machine import Machine
from sparge.bench.timing import Call

HEADS = 16
K = 1024
ROUNDS = 10
# As long as one dense call at 128K. In a shorter turn, a call's time depends on the call before it.
RATE_TURN_MS = 220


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


def random_qkv(tokens: int, dim: int = 128) -> tuple[Any, Any, Any]:
    import torch

    torch.manual_seed(0)
    return torch.randn(3, 1, HEADS, tokens, dim, dtype=torch.bfloat16, device="cuda").unbind()


def local_qkv(tokens: int) -> tuple[Any, Any, Any]:
    """One head of `sparge-bench`'s synthetic input, for every head."""
    one_head = synthetic(1, 1, 1, tokens, 128, "bfloat16", "BHSD", seed=0).arrays
    q, k, v = (moved(x, "cuda").repeat(1, HEADS, 1, 1) for x in one_head)
    return q, k, v


def random_map(tokens: int, blkq: int, blkk: int, density: float) -> sparge.BlockMap:
    import torch

    mask = torch.rand(1, HEADS, tokens // blkq, tokens // blkk, device="cuda") < density
    return sparge.BlockMap.from_mask(mask, blkq=blkq, blkk=blkk)


def cudnn(qkv: Sequence[Any], is_causal: bool = False) -> Call:
    from sparge.bench import peers

    return peers.dense_peers(qkv, is_causal, None, only=peers.CUDNN)[peers.CUDNN]


def speedup(machine: Machine, what: str, ours: Call, theirs: Call, target: float) -> Result:
    ms = machine.time({"ours": ours, "theirs": theirs}, ROUNDS)
    detail = f"{ms['ours']:.3f} against {ms['theirs']:.3f} ms"
    return Result(what, ms["theirs"] / ms["ours"], target, detail)
