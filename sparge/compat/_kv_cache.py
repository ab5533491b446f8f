"""What `flash_attn_with_kvcache` does before attention. Tensors are BSHD."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparge._core.torch_modes import is_in_graph


def rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The rotary embedding of x's first channels. `cos` and `sin` are `[positions, pairs]`."""
    pairs = cos.shape[1]
    if cos.shape != sin.shape or 2 * pairs > x.shape[3]:
        raise ValueError(
            f"rotary_cos has shape {list(cos.shape)} and rotary_sin {list(sin.shape)}, but both "
            f"must be [positions, up to {x.shape[3] // 2}]."
        )
    first, second = slice(pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    cos, sin = (table[positions, None].float() for table in (cos, sin))
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated


def append(
    caches: Sequence[Tensor], news: Sequence[Tensor], positions: Tensor, table: Tensor | None
) -> None:
    """Without a table, each sequence is one page. Outside a graph, this waits for the device."""
    count, page_size = caches[0].shape[:2]
    if table is None:
        table = torch.arange(count, device=positions.device)[:, None]
    entries = positions // page_size
    in_table = entries.clamp(0, table.shape[1] - 1)
    pages = table.long().gather(1, in_table)
    fits = (entries == in_table) & (pages >= 0) & (pages < count)
    if not is_in_graph(fits) and not fits.all():
        raise RuntimeError(
            "A new key lies outside the cache or its block_table. Check cache_seqlens, and give "
            "the sequence more room."
        )
    pages = pages.where(fits, count)  # In a graph, torch's index check then fails.
    for cache, new in zip(caches, news, strict=True):
        cache[pages, positions % page_size] = new
