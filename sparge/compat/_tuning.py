"""The search for each head's thresholds. All heads are searched at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SIMILARITIES = (-1.0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875)
MOST_PV = 50.0
HALVINGS = 10
# From simthreshd1, cdfthreshd and pvthreshd: the output, and each head's share of skipped blocks
Trial = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
Judge = Callable[[Tensor], Tensor]  # From an output: which heads are good enough


class Findings(NamedTuple):
    """Each is `[similarities, heads]`."""

    cdfthreshd: Tensor
    pvthreshd: Tensor
    sparsity: Tensor

    def joined(self, other: "Findings") -> "Findings":
        """What serves the inputs of both."""
        return Findings(
            self.cdfthreshd.maximum(other.cdfthreshd),
            self.pvthreshd.maximum(other.pvthreshd),
            self.sparsity.minimum(other.sparsity),
        )

    def best(self) -> list[Tensor]:
        """For each head, the similarity that skips most, and then its three findings."""
        rows = self.sparsity.argmax(0, keepdim=True)
        return [
            self.sparsity.new_tensor(SIMILARITIES)[rows[0]],
            *(x.gather(0, rows)[0] for x in self),
        ]


def search(trial: Trial, judge: Judge, pv_judge: Judge | None, ones: Tensor) -> Findings:
    """`ones` has a 1 for each head. Without `pv_judge`, nothing is left to pvthreshd."""

    def with_similarity(similarity: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pv = MOST_PV * ones
        cdf = _least(lambda x: judge(trial(similarity, x, pv)[0]), ones)
        if pv_judge is not None:
            pv = _least(lambda x: pv_judge(trial(similarity, cdf, x)[0]), pv)
        return cdf, pv, trial(similarity, cdf, pv)[1]

    rows = [with_similarity(similarity * ones) for similarity in SIMILARITIES]
    return Findings(*map(torch.stack, zip(*rows, strict=True)))


def _least(suffices: Callable[[Tensor], Tensor], most: Tensor) -> Tensor:
    """Each result was seen to suffice, or is `most`."""
    low, high = torch.zeros_like(most), most
    for _ in range(HALVINGS):
        good = suffices(middle := (low + high) / 2)
        low, high = torch.where(good, low, middle), torch.where(good, middle, high)
    return high
