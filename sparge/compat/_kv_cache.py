"""What `flash_attn_with_kvcache` does before attention. Tensors are BSHD."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
    """Without a table, each sequence is one page. torch's indexing refuses a place past the end."""
    count, page_size = caches[0].shape[:2]
    if table is None:
        table = torch.arange(count, device=positions.device)[:, None]
    pages = table.long().gather(1, positions // page_size)
    pages = pages.where(pages >= 0, count)  # Or it would count from the end.
    for cache, new in zip(caches, news, strict=True):
        cache[pages, positions % page_size] = new
