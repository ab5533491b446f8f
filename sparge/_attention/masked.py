"""The steps of `attention` that a token mask adds before and after the forward pass."""

import sys
from collections.abc import Sequence
from typing import Any

from sparge._attention.args import AttentionArgs
from sparge._classify.api import tables_of_call
from sparge._classify.flex import is_block_mask
from sparge._classify.token_mask import TokenMask
from sparge._core.arrays import (
    Array,
    check_strided,
    dtype_name,
    is_tensor,
    like,
    place_of,
    without_repeats,
)
from sparge._core.checks import check_choice, check_place, count_values
from sparge._core.shapes import LAYOUTS, check_shape
from sparge._core.torch_modes import needs_dispatcher
from sparge._masks.spec import MaskSpec
from sparge._masks.varlen import padded_length


def blocks_as_mask(blocks: Any, attn_mask: Any) -> Any:
    """For `blocks` that are neither a selector nor a map."""
    if not isinstance(blocks, TokenMask) and not is_block_mask(blocks):
        raise TypeError(
            "blocks must be None, a BlockMap, a Selection, a MeanSim, a Budget, a Within, a "
            f"TokenMask or a BlockMask, not {type(blocks).__name__}. BlockMap.from_mask takes a "
            "mask of blocks; for masks of single tokens there are attn_mask, mask_mod and kv_lens."
        )
    if attn_mask is not None:
        raise ValueError(
            f"blocks is a {type(blocks).__name__}, which takes the place of attn_mask. Join the "
            "two into one mask, or pass padding as key_padding_mask."
        )
    return blocks


def add_token_mask(
    q: Array, k: Array, args: AttentionArgs, mask_mod: Any, attn_mask: Any, key_ranges: Any
) -> Array | None:
    """Puts these masks into `args.mask`. Returns the order that the tokens must take, if any."""
    mask, shape, place = args.mask, _mask_shape(q, k, args), place_of("q", q)
    keys = _as_padding(attn_mask, shape, place, mask) if None is mask_mod is key_ranges else None
    if keys is not None:  # Then tokens may still be reordered.
        args.mask = mask._replace(key_padding_mask=keys)
        return None
    if isinstance(attn_mask, TokenMask):
        _check_fits(attn_mask, shape, place, mask_mod, key_ranges)
        tables, order = attn_mask._tables, attn_mask.order
    else:
        tables = tables_of_call(shape, place, args.backend, mask_mod, attn_mask, key_ranges)
        order = None
    if tables.bias is not None and mask.cu_seqlens_q is not None:
        raise ValueError(
            "An additive attn_mask does not work with cu_seqlens. Pass a bool one or a score_mod."
        )
    args.mask = mask._replace(token_mask=tables)
    if order is not None:
        _check_can_reorder(args)
        if (keys := mask.key_padding_mask) is not None and keys.shape[1] == shape[3]:
            args.mask = args.mask._replace(key_padding_mask=take(keys, order, 1))
    return order


def take(x: Array, order: Array, axis: int) -> Array:
    order = like(order, x)
    return x.index_select(axis, order) if is_tensor(x) else x.take(order, axis)


def _take_tokens(x: Array, order: Array, layout: str) -> Array:
    """torch gathers the tokens of a head element by element, so it gets elements of 8 bytes."""
    axis = layout.index("S")
    if not is_tensor(x) or needs_dispatcher([x]) or not x.is_contiguous() or x.storage_offset() % 8:
        return take(x, order, axis)
    words = x.view(-1).view(sys.modules["torch"].int64).view(*x.shape[:3], -1)
    return take(words, order, axis).view(-1).view(x.dtype).view(x.shape)


def in_order(operands: Sequence[Array], order: Array, layout: str) -> list[Array]:
    for name, x in zip("qkv", operands, strict=False):
        check_strided(name, x)
        if check_shape(name, x.shape, layout)[2] != len(order):
            raise ValueError(f"{name} must have the {len(order)} tokens of the mask, but does not.")
    return [_take_tokens(x, order, layout) for x in operands]


def restore(
    out: Array, lse: Array | None, args: AttentionArgs, order: Array | None
) -> tuple[Array, Array | None]:
    """Puts back the row offsets that the forward pass left out, and the caller's order."""
    tables = args.mask.token_mask
    if lse is not None and tables is not None and tables.row_offsets is not None:
        lse = lse + like(tables.row_offsets, lse)
    if order is None:
        return out, lse
    positions = order.argsort()
    lse = None if lse is None else take(lse, positions, 2)
    return _take_tokens(out, positions, args.layout), lse


def _mask_shape(q: Array, k: Array, args: AttentionArgs) -> tuple[int, int, int, int]:
    """For varlen sequences, that of a padded batch."""
    check_choice("layout", args.layout, LAYOUTS)
    check_strided("q", q)
    check_strided("k", k)
    batch, heads, sq, _ = check_shape("q", q.shape, args.layout)
    sk, mask = check_shape("k", k.shape, args.layout)[2], args.mask
    batch = batch if mask.cu_seqlens_q is None else count_values(mask.cu_seqlens_q) - 1
    return batch, heads, padded_length(mask.max_seqlen_q, sq), padded_length(mask.max_seqlen_k, sk)


def _as_padding(x: Any, shape: Sequence[int], place: Any, mask: MaskSpec) -> Array | None:
    """A boolean mask of the keys alone, as a `key_padding_mask`."""
    is_classified = isinstance(x, TokenMask) or is_block_mask(x)
    if is_classified or not (None is mask.cu_seqlens_q is mask.key_padding_mask):
        return None
    check_strided("attn_mask", x)
    if dtype_name(x.dtype) != "bool" or x.ndim > 4 or place_of("attn_mask", x) != place:
        return None
    whole = x[(None,) * (4 - x.ndim)]
    if not all([n == 1 or n == full for n, full in zip(whole.shape, shape, strict=True)]):
        return None
    keys = without_repeats(whole)
    return keys[:, 0, 0] if keys.shape[1:] == (1, 1, shape[3]) else None


def _check_fits(mask: TokenMask, shape: Sequence[int], place: Any, *others: Any) -> None:
    if any([x is not None for x in others]):
        raise ValueError(
            "A TokenMask cannot be combined with mask_mod or key_ranges. Give them all to "
            "sparge.token_mask."
        )
    check_place("The TokenMask", "mask", place_of("blocks", mask.blocks), place)
    own = mask.shape
    if (
        own[2] != shape[2]
        or own[3] != shape[3]
        or own[0] not in (1, shape[0])
        or own[1] not in (1, shape[1])
    ):
        raise ValueError(
            f"The TokenMask has shape {list(own)}, but these tensors need {list(shape)}, where the "
            "batch and the heads may be 1. Make it for these lengths, and check the layout."
        )


def _check_can_reorder(args: AttentionArgs) -> None:
    mask = args.mask._replace(token_mask=None)
    has_lengths = mask._replace(key_padding_mask=None).has_lengths
    if mask.is_positional or args.score_mod or has_lengths:
        raise ValueError(
            "This TokenMask moves the tokens, so it does not work with is_causal, window_size, "
            "kv_lens, cu_seqlens, block_table or score_mod. Use key_padding_mask, or put the "
            "tokens in mask.order yourself and pass mask.without_order()."
        )
