"""Counts calls for a `Report`, with no wait for the device until that is read."""

import threading
from collections import Counter, defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from host_ref.geometry import NO_WINDOW, Window
from host_ref.sight import Sight
from sparge._attention.block_map import BlockMap, Selection
from sparge._dropin.report import Report

MOST_WAITING_MAPS, MOST_WAITING_BYTES = 32, 2**23
_LOCK = threading.Lock()


class Share(NamedTuple):
    """A density: the sum of `kept`, over `whole`."""

    kept: Tensor
    whole: int


class _Sum:
    """Of one stream's densities. Small maps wait, so that one sum's launches serve many calls."""

    def __init__(self) -> None:
        self._done: Tensor | float = 0.0
        self._waiting: list[Tensor] = []
        self._kind: tuple[int, Any, Any] = 1, None, None

    def add(self, share: Share) -> None:
        kind = share.whole, share.kept.shape, share.kept.dtype
        room = min(MOST_WAITING_MAPS, MOST_WAITING_BYTES // share.kept.nbytes)
        if kind != self._kind or len(self._waiting) >= room:
            self._done, self._waiting, self._kind = self.total(), [], kind
        self._waiting.append(share.kept)

    def total(self) -> Tensor | float:
        if not self._waiting:
            return self._done
        return self._done + torch.stack(self._waiting).sum(dtype=torch.float64) / self._kind[0]


class Tally:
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

    def add_sparse(self, share: Share | None) -> None:
        with _LOCK:
            self._sparse += 1
            if share is not None:
                device = share.kept.device
                stream = share.kept.is_cuda and torch.cuda.current_stream(device).cuda_stream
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


def share_of(
    blocks: BlockMap | Selection | None, sq: int, sk: int, options: dict[str, Any], is_chosen: bool
) -> Share:
    """`blocks.density` with no wait for the device, for the masks that models pass.

    `is_chosen` says that a selector chose them under these masks, and so kept only visible ones.
    """
    if blocks is None:
        return Share(torch.ones((), device="cpu"), 1)
    kept = blocks.block_map
    keys, (left, right) = options.get("key_padding_mask"), options.get("window_size", NO_WINDOW)
    offset, right = options.get("q_offset", 0), 0 if options.get("is_causal") else right
    if keys is None and isinstance(offset, int) and (is_chosen or (left, right) == NO_WINDOW):
        count = _count_visible(sq, sk, offset, (left, right), blocks.blkq, blocks.blkk)
        return Share(kept, max(count * kept.shape[0] * kept.shape[1], 1))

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
    return Share((kept * visible).sum().double() / visible.sum().clamp(min=1), 1)


@lru_cache(64)
def _count_visible(sq: int, sk: int, offset: int, window: Window, blkq: int, blkk: int) -> int:
    return int(Sight(sq, np.ones(sk, bool), False, offset, window).visible(blkq, blkk).sum())
