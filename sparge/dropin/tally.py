"""Counts calls for a `Report`, with no wait for the device until that is read."""

import threading
from collections import Counter
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from host_ref.geometry import NO_WINDOW, Window
from host_ref.sight import Sight
from sparge.block_map import BlockMap, Selection
from sparge.report import Report

_LOCK = threading.Lock()


class Tally:
    def __init__(self) -> None:
        self.calls = 0
        self._dense: Counter[str] = Counter()
        self._passed_on: Counter[str] = Counter()
        self._sparse = self._measured = 0
        self._densities: dict[tuple[torch.device, int], Tensor] = {}  # A sum for each stream

    def add_passed_on(self, reason: str) -> None:
        with _LOCK:
            self.calls += 1
            self._passed_on[reason] += 1

    def add_dense(self, reason: str) -> None:
        with _LOCK:
            self.calls += 1
            self._dense[reason] += 1

    def add_sparse(self, density: Tensor | None) -> None:
        with _LOCK:
            self.calls += 1
            self._sparse += 1
            if density is not None:
                device = density.device
                key = device, density.is_cuda and torch.cuda.current_stream(device).cuda_stream
                self._densities[key] = self._densities.get(key, 0) + density
                self._measured += 1

    def report(self) -> Report:
        with _LOCK:
            for device, _ in self._densities:
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
            total = sum(x.item() for x in self._densities.values())
            density = total / self._measured if self._measured else None
            return Report(self._sparse, density, dict(self._dense), dict(self._passed_on))


def density_on_device(
    blocks: BlockMap | Selection | None, sq: int, sk: int, options: dict[str, Any], is_chosen: bool
) -> Tensor:
    """`blocks.density` as a float64 tensor, for the masks that models pass.

    `is_chosen` says that a selector chose them under these masks, and so kept only visible ones.
    """
    if blocks is None:
        return torch.ones((), dtype=torch.float64, device="cpu")
    kept = blocks.block_map
    keys, (left, right) = options.get("key_padding_mask"), options.get("window_size", NO_WINDOW)
    offset, right = options.get("q_offset", 0), 0 if options.get("is_causal") else right
    if keys is None and isinstance(offset, int) and (is_chosen or (left, right) == NO_WINDOW):
        count = _count_visible(sq, sk, offset, (left, right), blocks.blkq, blocks.blkk)
        return kept.sum(dtype=torch.float64) / max(count * kept.shape[0] * kept.shape[1], 1)

    tokens = torch.arange(sk + 1, device=kept.device)
    keys_before = tokens[None] if keys is None else torch.nn.functional.pad(keys.cumsum(1), (1, 0))
    if getattr(blocks, "order", None) is not None:  # Hidden keys went last.
        keys_before = tokens.minimum(keys_before[:, -1:])
    start = tokens[: sk : blocks.blkk][None]
    stop = (start + blocks.blkk).clamp(max=sk)
    queries = torch.arange(0, sq, blocks.blkq, device=kept.device)[:, None]
    if left is not None:
        start = start.maximum(queries + (offset - left)).clamp(max=sk)
    if right is not None:
        stop = stop.minimum((queries + blocks.blkq).clamp(max=sq) + (offset + right)).clamp(min=0)
    visible = (keys_before[:, stop] > keys_before[:, start])[:, None]
    kept, visible = torch.broadcast_tensors(kept, visible)
    return (kept * visible).sum().double() / visible.sum().clamp(min=1)


@lru_cache(64)
def _count_visible(sq: int, sk: int, offset: int, window: Window, blkq: int, blkk: int) -> int:
    return int(Sight(sq, np.ones(sk, bool), False, offset, window).visible(blkq, blkk).sum())
