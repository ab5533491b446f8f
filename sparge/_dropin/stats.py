"""Counts calls for a `Report`, with no wait for the device until that is read."""

import threading
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor

from sparge._core.arrays import current_stream
from sparge._dropin.density import Density
from sparge._dropin.report import Report

MOST_WAITING_MAPS, MOST_WAITING_BYTES = 32, 2**23
_LOCK = threading.Lock()


class _Sum:
    """Of one stream's densities. Small maps wait, so that one sum's launches serve many calls."""

    def __init__(self) -> None:
        self._done: Tensor | float = 0.0
        self._waiting: list[Tensor] = []
        self._kind: tuple[int, Any, Any] = 1, None, None

    def add(self, share: Density) -> None:
        kind = share.whole, share.kept.shape, share.kept.dtype
        room = min(MOST_WAITING_MAPS, MOST_WAITING_BYTES // share.kept.nbytes)
        if kind != self._kind or len(self._waiting) >= room:
            self._done, self._waiting, self._kind = self.total(), [], kind
        self._waiting.append(share.kept)

    def total(self) -> Tensor | float:
        if not self._waiting:
            return self._done
        return self._done + torch.stack(self._waiting).sum(dtype=torch.float64) / self._kind[0]


class Stats:
    def __init__(self) -> None:
        self._dense: Counter[str] = Counter()
        self._passed_on: Counter[str] = Counter()
        self._sparse = self._measured = 0
        self._densities: dict[tuple[torch.device, int], _Sum] = defaultdict(_Sum)

    @property
    def is_empty(self) -> bool:
        return not (self._sparse or self._dense or self._passed_on)

    def add_passed_on(self, reason: str) -> None:
        with _LOCK:
            self._passed_on[reason] += 1

    def add_dense(self, reason: str) -> None:
        with _LOCK:
            self._dense[reason] += 1

    def add_sparse(self, share: Density | None) -> None:
        with _LOCK:
            self._sparse += 1
            if share is not None:
                device = share.kept.device
                stream = share.kept.is_cuda and current_stream(device)
                self._densities[device, stream].add(share)
                self._measured += 1

    def report(self) -> Report:
        with _LOCK:
            for device, _ in self._densities:
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
            total = sum(float(x.total()) for x in self._densities.values())
            density = total / self._measured if self._measured else None
            return Report(self._sparse, density, dict(self._dense), dict(self._passed_on))
