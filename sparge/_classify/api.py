"""`token_mask`, and the same for the masks that one call to `attention` is given."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from host_ref.token_mask import BLKQ
from sparge._classify import flex, forward
from sparge._classify.sources import MaskMod, Sources, as_sources, read_axes
from sparge._classify.token_mask import TokenMask, check_order
from sparge._core.arrays import (
    Array,
    Place,
    contiguous,
    current_stream,
    is_gpu,
    is_tensor,
    moved,
    place_of,
)
from sparge._core.checks import as_integer, check_choice
from sparge._core.extras import from_extra
from sparge._core.shapes import check_size
from sparge._core.torch_modes import is_capturing, needs_dispatcher
from sparge._masks.tables import MaskTables
from sparge._runtime.operands import BACKENDS
from sparge._score_mod import rebuild

# Up to this many bytes, a call makes room for every block's bits, and so waits for nothing.
MAX_UNCOUNTED_BYTES = 2**28
# A function that reads no table is classified once, if it has no more blocks than this.
CACHED_MASKS, MAX_CACHED_BLOCKS = 4, 2**22


def token_mask(
    shape: Sequence[int],
    *,
    mask_mod: MaskMod | None = None,
    attn_mask: Any = None,
    key_ranges: Array | None = None,
    order: Array | None = None,
    device: Any = None,
    backend: str = "auto",
) -> TokenMask:
    """Classify a mask once, for many calls to `attention`. It waits for the device.

    Args:
        shape: `(B, Hq, Sq, Sk)`, or `(Sq, Sk)` for a mask that all sequences and heads share.
        mask_mod, attn_mask, key_ranges, backend: As for `attention`. Their values are read now,
            except that an additive `attn_mask` is kept, and must not change.
        order: For `mask_mod` alone: a permutation `[S]`, the token to put at each position, so that
            more blocks are empty or full. `mask_mod` and the results keep the caller's order.
        device: A torch device. By default that of `attn_mask` or `key_ranges`, or else NumPy.
    """
    whole = _as_shape(shape)
    if None is mask_mod is attn_mask is key_ranges:
        raise TypeError("token_mask needs a mask: pass mask_mod, attn_mask or key_ranges.")
    if isinstance(attn_mask, TokenMask):
        raise TypeError("attn_mask is a TokenMask already. Pass it to attention.")
    place = _choose_place(device, attn_mask, key_ranges)
    if order is not None:
        if not (None is attn_mask is key_ranges):
            raise ValueError("order needs mask_mod, and no other mask. Look those up in mask_mod.")
        check_order(order, *whole[2:])
        order = contiguous(moved(order, place), "int32")
    sources = as_sources(whole, place, mask_mod, attn_mask, key_ranges, order)
    if len(shape) == 2 and any(read_axes(sources.function)):
        raise ValueError(
            f"mask_mod depends on the batch or the head, but shape is {tuple(shape)}. "
            "Pass (B, Hq, Sq, Sk)."
        )
    return TokenMask(sources.shape, order, _classify(sources, backend, waits=True))


def tables_of_call(
    shape: Sequence[int],
    place: Place,
    backend: str,
    mask_mod: MaskMod | None,
    attn_mask: Any,
    key_ranges: Array | None,
) -> MaskTables:
    sources = as_sources(shape, place, mask_mod, attn_mask, key_ranges)
    function, blocks = sources.function, forward.most_stored(sources)
    is_pure = function is not None and not function._tables and None is attn_mask is key_ranges
    if function is not None and is_pure and blocks <= MAX_CACHED_BLOCKS and not is_capturing(place):
        check_choice("backend", backend, BACKENDS)
        stream = current_stream(place) if is_gpu(place) else 0
        return _classify_pure(function._program.text, sources.shape, place, stream, backend)
    return _classify(sources, backend, not is_gpu(place) or 8 * BLKQ * blocks > MAX_UNCOUNTED_BYTES)


@lru_cache(maxsize=CACHED_MASKS)
def _classify_pure(text: str, shape: Any, place: Place, stream: int, backend: str) -> MaskTables:
    """Each stream has its own, since torch reuses freed memory in the order of one stream."""
    return _classify(Sources(shape, place, rebuild(text, ())), backend, waits=True)


def _classify(sources: Sources, backend: str, waits: bool) -> MaskTables:
    check_choice("backend", backend, BACKENDS)
    mask, ranges = sources.attn_mask, sources.key_ranges
    arrays = [x.detach() if is_tensor(x) else x for x in (mask, ranges) if x is not None]
    if sources.function is None and needs_dispatcher(arrays):
        from sparge._classify import torch_ops

        tables = torch_ops.classify(sources, backend)
    else:
        waits = waits and sources.has_bits and not is_capturing(sources.place)
        tables = forward.classify(sources, backend, None if waits else forward.most_stored(sources))
    return MaskTables(*[*tables[:6], ranges, mask if sources.has_bias else None])


def _as_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, (tuple, list)) or len(shape) not in (2, 4):
        raise TypeError(f"shape is {shape!r}, but must be (Sq, Sk) or (B, Hq, Sq, Sk).")
    sizes = (1,) * (4 - len(shape)) + tuple([as_integer("Each size in shape", n) for n in shape])
    if any([n < 1 for n in sizes]):
        raise ValueError(f"shape is {tuple(shape)}, but each size must be at least 1.")
    for tokens in sizes[2:]:
        check_size("The mask has a length or a count of blocks", sizes[0], sizes[1], tokens)
    return sizes


def _choose_place(device: Any, attn_mask: Any, key_ranges: Any) -> Place:
    if device is not None:
        with from_extra("torch"):
            import torch
        return torch.empty(0, device=device).device  # With its index
    if attn_mask is not None:
        is_flex = flex.is_block_mask(attn_mask)
        return place_of("attn_mask", attn_mask.kv_indices if is_flex else attn_mask)
    return None if key_ranges is None else place_of("key_ranges", key_ranges)
