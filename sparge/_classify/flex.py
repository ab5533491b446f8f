"""Reads FlexAttention's `BlockMask`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from host_ref.geometry import count_blocks
from host_ref.token_mask import BLKK, BLKQ, EMPTY, FULL, PARTIAL
from sparge._core.arrays import Array, with_four_axes


def is_block_mask(x: Any) -> bool:
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return module is not None and isinstance(x, module.BlockMask)


def read_block_mask(mask: Any, shape: Sequence[int]) -> tuple[Callable[..., Any], Array | None]:
    """Its `mask_mod`, and which of our blocks are empty, partial or full.

    If its block size is no multiple of ours, the second is None and the function looks them up.
    As in the compiled FlexAttention, only the partial blocks ask `mask.mask_mod`.
    """
    (batch, heads, sq, sk), (rows, columns) = shape, mask.BLOCK_SIZE
    own = (1,) * (4 - len(mask.shape)) + tuple(mask.shape)
    if own[2:] != (sq, sk) or own[0] not in (1, batch) or own[1] not in (1, heads):
        raise ValueError(
            f"The BlockMask has shape {list(own)}, but these tensors need {list(shape)}, where the "
            "batch and the heads may be 1. Create it for these lengths, and check the layout."
        )
    nk = count_blocks(sk, columns)
    classes = _listed(mask.kv_num_blocks, mask.kv_indices, nk) * PARTIAL
    if mask.full_kv_num_blocks is not None:
        classes.masked_fill_(_listed(mask.full_kv_num_blocks, mask.full_kv_indices, nk) > 0, FULL)
    if (rows % BLKQ == 0 or rows >= sq) and (columns % BLKK == 0 or columns >= sk):
        for axis, size, ours, tokens in (2, rows, BLKQ, sq), (3, columns, BLKK, sk):
            count = count_blocks(tokens, ours)
            classes = classes.repeat_interleave(min(count_blocks(size, ours), count), axis)
            classes = classes.narrow(axis, 0, count)
        return mask.mask_mod, classes

    def mask_mod(b: Any, h: Any, query: Any, key: Any) -> Any:
        entry = classes[
            b if own[0] > 1 else 0, h if own[1] > 1 else 0, query // rows, key // columns
        ]
        return (entry == FULL) | ((entry != EMPTY) & mask.mask_mod(b, h, query, key))

    return mask_mod, None


def _listed(counts: Array, indices: Array, nk: int) -> Array:
    """uint8 `[B, H, nq, nk]`, 1 for the blocks among each row's first `counts` indices."""
    torch = sys.modules["torch"]
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    columns = indices.long().clamp(0, nk).where(is_listed, nk)
    flags = counts.new_zeros((*counts.shape, nk + 1), dtype=torch.uint8).scatter_(-1, columns, 1)
    return with_four_axes(flags)[..., :nk]
