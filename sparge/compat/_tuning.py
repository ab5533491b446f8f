"""The search for each head's thresholds. All heads are searched at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SIMILARITIES = (-1.0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875)
MAX_PVTHRESHD = 50.0
BISECTIONS = 10
# From simthreshd1, cdfthreshd and pvthreshd: the output, and each head's sparsity
Trial = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
Check = Callable[[Tensor], Tensor]  # From an output: whether each head is accurate enough


class SearchResult(NamedTuple):
    """Each is `[similarities, heads]`."""

    cdfthreshd: Tensor
    pvthreshd: Tensor
    sparsity: Tensor

    def merged(self, other: "SearchResult") -> "SearchResult":
        """Thresholds that are accurate enough for the inputs of both."""
        return SearchResult(
            self.cdfthreshd.maximum(other.cdfthreshd),
            self.pvthreshd.maximum(other.pvthreshd),
            self.sparsity.minimum(other.sparsity),
        )

    def best(self) -> list[Tensor]:
        """For each head, the simthreshd1 with the highest sparsity, then the three fields at it."""
        rows = self.sparsity.argmax(0, keepdim=True)
        similarity = self.sparsity.new_tensor(SIMILARITIES)[rows[0]]
        return [similarity, *(x.gather(0, rows)[0] for x in self)]


def search(trial: Trial, check: Check, pv_check: Check | None, ones: Tensor) -> SearchResult:
    """`ones` has a 1 for each head. Without `pv_check`, pvthreshd stays at `MAX_PVTHRESHD`."""

    def with_similarity(similarity: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pv = MAX_PVTHRESHD * ones
        cdf = _bisect(lambda x: check(trial(similarity, x, pv)[0]), ones)
        if pv_check is not None:
            pv = _bisect(lambda x: pv_check(trial(similarity, cdf, x)[0]), pv)
        return cdf, pv, trial(similarity, cdf, pv)[1]

    rows = [with_similarity(similarity * ones) for similarity in SIMILARITIES]
    return SearchResult(*map(torch.stack, zip(*rows, strict=True)))


def _bisect(suffices: Callable[[Tensor], Tensor], limit: Tensor) -> Tensor:
    """The smallest value up to `limit` that suffices. Each result was tested, or is `limit`."""
    low, high = torch.zeros_like(limit), limit
    for _ in range(BISECTIONS):
        good = suffices(middle := (low + high) / 2)
        low, high = torch.where(good, low, middle), torch.where(good, middle, high)
    return high
