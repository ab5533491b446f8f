"""Counts calls for a `Report`, without synchronizing with the device until the report is read."""

import operator
import threading
from collections import Counter, defaultdict
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sparge._core.arrays import current_stream
from sparge._dropin.checkpointing import is_in_backward
from sparge._dropin.density import Density, sum_of
from sparge._dropin.router import Report

MAX_PENDING_MAPS, MAX_PENDING_BYTES = 32, 2**23
_LOCK = threading.Lock()


class _DensitySum:
    """The sum of one stream's densities. Small maps are batched, to save kernel launches."""

    def __init__(self) -> None:
        self._done: tuple[Tensor | float, Tensor | float] = 0.0, 0.0
        self._pending: list[Tensor] = []
        self._signature: tuple[int | None, int, Any, Any] = 1, 0, None, None

    def add(self, density: Density, work: int) -> None:
        signature = density.whole, work, density.kept.shape, density.kept.dtype
        capacity = min(MAX_PENDING_MAPS, MAX_PENDING_BYTES // density.kept.nbytes)
        if signature != self._signature or len(self._pending) >= capacity:
            self._done, self._pending, self._signature = self.totals(), [], signature
        self._pending.append(density.kept)

    def totals(self) -> tuple[Tensor | float, Tensor | float]:
        """The plain sum, and the one that is weighted by the calls' work."""
        if not self._pending:
            return self._done
        whole, work = self._signature[:2]
        total = sum_of(torch.stack(self._pending), whole)
        return self._done[0] + total, self._done[1] + total * float(work)


class Snapshot(NamedTuple):
    sparse: int
    dense: Counter[str]
    passed_on: Counter[str]
    measured: int = 0  # The sparse calls whose densities are in the sum
    density_sum: float = 0.0
    work: int = 0  # Of all calls whose densities are known
    computed_work: float = 0.0

    def since(self, earlier: "Snapshot") -> "Snapshot":
        return Snapshot(*map(operator.sub, self, earlier))

    def report(self) -> Report:
        density = self.density_sum / self.measured if self.measured else None
        is_known = self.work and (self.measured or not self.sparse)
        overall = self.computed_work / self.work if is_known else None
        return Report(self.sparse, density, dict(self.dense), dict(self.passed_on), overall)


class Stats:
    """`work` is a call's `work_of`. A router that trains does not count its recomputations."""

    def __init__(self, trains: bool = False) -> None:
        self._trains = trains
        self._reasons: dict[str, Counter[str]] = {"dense": Counter(), "passed_on": Counter()}
        self._sparse = self._measured = self._dense_work = self._sparse_work = 0
        self._densities: dict[tuple[torch.device, int], _DensitySum] = defaultdict(_DensitySum)

    @property
    def is_empty(self) -> bool:
        return not (self._sparse or any(self._reasons.values()))

    def add(self, route: Literal["dense", "passed_on"], reason: str, work: int) -> None:
        if self._trains and is_in_backward():
            return
        with _LOCK:
            self._reasons[route][reason] += 1
            self._dense_work += work

    def add_sparse(self, density: Density | None, work: int = 0) -> None:
        if self._trains and is_in_backward():
            return
        with _LOCK:
            self._sparse += 1
            if density is not None:
                device = density.kept.device
                stream = density.kept.is_cuda and current_stream(device)
                self._densities[device, stream].add(density, work)
                self._measured += 1
                self._sparse_work += work

    def snapshot(self, with_density: bool = False) -> Snapshot:
        """The counts so far. Only the density synchronizes with the device."""
        with _LOCK:
            counts = self._sparse, self._reasons["dense"].copy(), self._reasons["passed_on"].copy()
            if not with_density:
                return Snapshot(*counts)
            for device, _ in self._densities:
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
            totals = [x.totals() for x in self._densities.values()]
            plain, weighted = (sum(float(x[i]) for x in totals) for i in (0, 1))
            work = self._dense_work + self._sparse_work
            return Snapshot(*counts, self._measured, plain, work, self._dense_work + weighted)

    def report(self) -> Report:
        return self.snapshot(with_density=True).report()
