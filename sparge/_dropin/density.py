"""A call's density, left on the device so that nothing waits for it.

`BlockMap.density` takes every mask and needs no torch, but waits. This takes the masks that models
pass: padding, a token mask, and a causal mask or a window with one offset.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from host_ref.geometry import Window, count_blocks
from host_ref.mask import Mask
from host_ref.token_mask import BLKK, BLKQ, EMPTY
from sparge._select.results import BlockMap, KeySelection, Selection
from sparge._select.summary import KeySummary


class Density(NamedTuple):
    """`kept.sum() / whole`. With no `whole`, `kept` is a call's `Chosen.counts`."""

    kept: Tensor
    whole: int | None


def sum_of(kept: Tensor, whole: int | None) -> Tensor:
    """Of densities that have one `whole`, and whose `kept` are stacked."""
    if whole is not None:
        return kept.sum(dtype=torch.float64) / whole
    computed, visible = kept.sum((1, 2, 3), dtype=torch.float64).unbind(1)
    return (computed / visible.clamp(min=1)).sum()


def density_of(blocks: BlockMap | Selection | KeySummary | None, is_chosen: bool) -> Density:
    """Of a call's `stats.blocks`. `is_chosen`: by a selector, which keeps only visible blocks."""
    if blocks is None:
        return Density(torch.ones((), device="cpu"), 1)
    if isinstance(blocks, (KeySelection, KeySummary)):
        return Density(blocks.counts if isinstance(blocks, KeySummary) else blocks._counts, None)
    kept = blocks.block_map
    if blocks._visibility is None:
        return Density(kept, kept.numel())
    _, sq, sk, spec = blocks._visibility
    offset = spec.q_offset[0] if isinstance(spec.q_offset, tuple) else spec.q_offset
    keys, band = spec.key_padding_mask, (spec.is_causal, offset, spec.window)
    if keys is None and spec.token_mask is None and isinstance(offset, int) and is_chosen:
        count = _count_visible(sq, sk, band, blocks.blkq, blocks.blkk)
        return Density(kept, max(count * kept.shape[0] * kept.shape[1], 1))

    tokens = torch.arange(sk + 1, device=kept.device)
    keys_before = tokens[None] if keys is None else torch.nn.functional.pad(keys.cumsum(1), (1, 0))
    if getattr(blocks, "order", None) is not None:  # Hidden keys went last.
        keys_before = tokens.minimum(keys_before[:, -1:])
    start = tokens[: sk : blocks.blkk][None]
    stop = (start + blocks.blkk).clamp(max=sk)
    queries = torch.arange(0, sq, blocks.blkq, device=kept.device)[:, None]
    mask = Mask(sq, tokens[:sk], *band)  # For its band, which needs only the number of keys
    if mask.window[0] is not None:
        start = start.maximum(mask.first_key(queries)).clamp(max=sk)
    if mask.right is not None:
        stop = stop.minimum(mask.last_key((queries + (blocks.blkq - 1)).clamp(max=sq - 1)) + 1)
    visible = (keys_before[:, stop] > keys_before[:, start])[:, None]
    if spec.token_mask is not None:
        visible = visible & _not_empty(spec.token_mask.blocks, queries[:, 0], sk, blocks.blkk)
    kept, visible = torch.broadcast_tensors(kept, visible)
    return Density((kept * visible).sum().double() / visible.sum().clamp(min=1), 1)


def _not_empty(classes: Tensor, first_queries: Tensor, sk: int, blkk: int) -> Tensor:
    """A token mask's classes, as flags for the blocks of a map."""
    flags, merged = (classes != EMPTY).index_select(2, first_queries // BLKQ), blkk // BLKK
    missing = count_blocks(sk, blkk) * merged - flags.shape[3]
    return torch.nn.functional.pad(flags, (0, missing)).unflatten(3, (-1, merged)).any(4)


@lru_cache(64)
def _count_visible(sq: int, sk: int, band: tuple[bool, int, Window], blkq: int, blkk: int) -> int:
    return int(Mask(sq, np.ones(sk, bool), *band).visible(blkq, blkk).sum())
