"""`Sources`: what a token mask is made from, checked against its shape and device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sparge._classify import flex
from sparge._core.arrays import (
    Array,
    Place,
    check_strided,
    contiguous,
    describe_place,
    dtype_name,
    place_of,
    with_four_axes,
    without_repeats,
)
from sparge._core.checks import lie_together
from sparge._core.shapes import broadcasts
from sparge._core.torch_modes import is_traced
from sparge._masks.tables import BIAS_DTYPES
from sparge._score_mod import ScoreMod, trace_mask_mod

MaskMod = Callable[..., Any]


class Sources(NamedTuple):
    """A query sees the keys that all of them allow."""

    shape: tuple[int, int, int, int]  # Its batch and heads are 1 unless a source depends on them.
    place: Place
    function: ScoreMod | None = None  # It gives 0 for a hidden key.
    attn_mask: Array | None = None  # Contiguous, with four axes that each are whole or 1
    key_ranges: Array | None = None  # As in `MaskTables`
    known: Array | None = None  # uint8 [B, H, nq, nk], for `host_ref.token_mask.classify_row`

    @property
    def has_bias(self) -> bool:
        return self.attn_mask is not None and dtype_name(self.attn_mask.dtype) != "bool"

    @property
    def has_bits(self) -> bool:
        return self.function is not None or self.attn_mask is not None


def as_sources(
    shape: Sequence[int],
    place: Place,
    mask_mod: MaskMod | None,
    attn_mask: Any,
    key_ranges: Any,
    order: Array | None = None,
) -> Sources:
    block_mask = attn_mask if flex.is_block_mask(attn_mask) else None
    function = known = None
    if mask_mod is not None or block_mask is not None:
        _check_can_trace("a BlockMask" if mask_mod is None else "a bare mask_mod")
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError("A BlockMask has a mask_mod of its own. Leave mask_mod out.")
        attn_mask, (mask_mod, known) = None, flex.read_block_mask(block_mask, shape)
        _check_place("The BlockMask", block_mask.kv_indices, place)
    if mask_mod is not None:
        function = trace_mask_mod(mask_mod, order)
        for table in function._tables:
            _check_place("A table of mask_mod", table, place)
    attn_mask = None if attn_mask is None else _as_attn_mask(attn_mask, shape, place)
    key_ranges = None if key_ranges is None else _as_key_ranges(key_ranges, shape, place)

    axes = [x.shape[:2] for x in (attn_mask, known) if x is not None]
    axes += [] if key_ranges is None else [(key_ranges.shape[0], 1)]
    reads = read_axes(function)
    batch, heads = [shape[i] if reads[i] or any([x[i] > 1 for x in axes]) else 1 for i in (0, 1)]
    known = None if known is None else known.expand(batch, heads, -1, -1)
    sources = Sources(
        (batch, heads, shape[2], shape[3]), place, function, attn_mask, key_ranges, known
    )
    if sources.has_bias and function is not None:
        raise ValueError(
            "mask_mod and an additive attn_mask cannot be combined. Fill attn_mask with minus "
            "infinity where mask_mod is false, and leave mask_mod out."
        )
    return sources


def read_axes(function: ScoreMod | None) -> list[bool]:
    """Whether it depends on the batch, and on the head."""
    return [function is not None and function._program.reads(x) for x in ("batch", "head")]


def _check_can_trace(what: str) -> None:
    if is_traced():
        raise TypeError(
            f"torch cannot trace or transform {what}. Classify it once, outside that code, with "
            "sparge.token_mask, and pass the result as attn_mask."
        )


def _check_place(what: str, x: Array, place: Place) -> None:
    if not lie_together(own := place_of(what, x), place):
        raise ValueError(
            f"{what} is {describe_place(own)}, but the mask is for {describe_place(place)}. "
            "Move it there."
        )


def _as_attn_mask(mask: Any, shape: Sequence[int], place: Place) -> Array:
    check_strided("attn_mask", mask)
    _check_place("attn_mask", mask, place)
    if (dtype := dtype_name(mask.dtype)) not in ("bool", *BIAS_DTYPES, "float64"):
        raise TypeError(
            f"attn_mask is {dtype}, but must be bool, with true for the keys to keep, or a float "
            "of 16 bits or more that is added to the logits. For integers pass attn_mask != 0."
        )
    if not broadcasts(mask.shape, shape):
        raise ValueError(
            f"attn_mask has shape {list(mask.shape)}, but must broadcast to {list(shape)}, which "
            "is [batch, heads, queries, keys] in either layout. Give it the axes that it lacks."
        )
    mask = without_repeats(with_four_axes(mask))
    return contiguous(mask, "float32" if dtype == "float64" else dtype)


def _as_key_ranges(ranges: Any, shape: Sequence[int], place: Place) -> Array:
    check_strided("key_ranges", ranges)
    _check_place("key_ranges", ranges, place)
    if "int" not in (dtype := dtype_name(ranges.dtype)):
        raise TypeError(f"key_ranges is {dtype}, but must hold integers. Cast it.")
    batch, _, sq, sk = shape
    given = ranges[None] if ranges.ndim == 2 else ranges
    if given.ndim != 3 or given.shape[1:] != (sq, 2) or given.shape[0] not in (1, batch):
        raise ValueError(
            f"key_ranges has shape {list(ranges.shape)}, but needs {[sq, 2]} or {[batch, sq, 2]}: "
            "for each query, its first key and the one after its last."
        )
    return contiguous(contiguous(given, "int64").clip(0, sk), "int32")
