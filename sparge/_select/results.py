"""`BlockMap`, `Selection` and `KeySelection`: choices, in the form in which users keep them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from host_ref.budget.blocks import BLKK, BLKQ
from sparge._attention.args import AttentionArgs
from sparge._attention.blocks import Blocks, Selector
from sparge._attention.given import GivenMap
from sparge._core.arrays import (
    Array,
    dtype_name,
    is_compiling,
    is_tensor,
    moved,
    place_of,
    to_numpy,
)
from sparge._core.checks import DenseRanges, as_block_size
from sparge._core.extras import from_extra
from sparge._core.memory import require_host_memory
from sparge._core.stored import Stored
from sparge._core.torch_modes import is_in_graph, needs_dispatcher
from sparge._masks.visibility import Visibility
from sparge._select import forward
from sparge._select.budget.selector import BudgetSelector
from sparge._select.checks import check_options
from sparge._select.chosen import Chosen
from sparge._select.granularity import KeysOrBlocks
from sparge._select.order import TokenOrder, check_order

_MEAN_COUNTS: "WeakKeyDictionary[BlockMap, float]" = WeakKeyDictionary()


def operations_for(arrays: Sequence[Array]) -> Any:
    """The functions that run at once, or the ops that torch can trace."""
    return StoredBlocks._torch_ops() if needs_dispatcher(arrays) else forward


class StoredBlocks(Blocks, Stored):
    """Every public selector and result."""

    @staticmethod
    def _torch_ops() -> Any:
        from sparge._select import torch_ops

        return torch_ops


class MakesSelection(StoredBlocks):
    """`Budget`, `Within` and `Selection`."""

    order: TokenOrder | None

    def _for_reuse(self, chosen: Sequence[Array], visibility: Visibility | None) -> Any:
        if not chosen:  # The call was dense.
            return None
        made = Chosen(*chosen)
        order = order_of_call(made, self.order)
        if made.counts is None:
            return Selection(made.block_map, order, visibility)
        return self._with_keys(made, order)

    def _with_keys(self, made: Chosen, order: TokenOrder | None) -> "KeySelection":
        chances = {"scores": made.scores, "value_scores": made.value_scores, "draws": made.draws}
        ranges = tuple(getattr(self, "dense_ranges", ()))
        return KeySelection(
            made.block_map, order, _counts=made.counts, _chances=chances, _dense_ranges=ranges
        )


def order_of_call(made: Chosen, given: TokenOrder | None) -> TokenOrder | None:
    if made.k_order is None:
        return given
    return TokenOrder(made.q_order if given is None else given.q, made.k_order)


class _RemembersMask(Stored):
    """A map that remembers the masks of its call, for its density."""

    _MIGRATIONS = (dict,)  # Format 2 may have a token mask.

    def __getstate__(self) -> dict[str, Any]:
        """In format 1 where that holds it, so that every release reads it."""
        state = super().__getstate__()
        has_token_mask = state["visibility"] and "mask_blocks" in state["visibility"]["masks"]
        return state if has_token_mask else state | {"format_version": 1}

    def _state(self) -> dict[str, Any]:
        state = dict(vars(self))
        visibility = state.pop("_visibility")
        return state | {"visibility": visibility and visibility.as_dict()}

    def _restore(self, visibility: dict[str, Any] | None, **fields: Any) -> None:
        known = None if visibility is None else Visibility.from_dict(**visibility)
        super()._restore(**fields, _visibility=known)


@dataclass(frozen=True, eq=False)
class BlockMap(_RemembersMask, StoredBlocks):
    """The blocks of the attention matrix to compute. Make one with `blockmap` or `from_mask`.

    Attention reads the LUT and the counts, so to change a map, pass a new mask to `from_mask`.

    Attributes:
        block_map: uint8 `[B, Hq, nq, nk]`, 1 for a kept block.
        lut: int32 `[B, Hq, nq, nk]`. A row lists its kept blocks as differences, then zeros.
        valid_block_num: int32 `[B, Hq, nq]`, the kept blocks in each row.
        blkq, blkk: The rows in a block of Q and of K.
    """

    block_map: Array
    lut: Array
    valid_block_num: Array
    blkq: int
    blkk: int
    _visibility: Visibility | None = field(default=None, repr=False)

    @property
    def density(self) -> float:
        """Kept blocks over visible blocks. Reading it waits for the device."""
        return _density(self.block_map, self.blkq, self.blkk, self._visibility)

    @classmethod
    def from_mask(cls, mask: Array, *, blkq: int, blkk: int) -> "BlockMap":
        """A map that keeps the blocks where `mask` is not zero, on the mask's device.

        Args:
            mask: bool or integer `[nq, nk]`, `[Hq, nq, nk]` or `[B, Hq, nq, nk]`. A batch or head
                axis of 1 broadcasts.
        """
        blkq, blkk = as_block_size("blkq", blkq), as_block_size("blkk", blkk)
        place_of("mask", mask)
        dtype = dtype_name(mask.dtype)
        if dtype != "bool" and "int" not in dtype:
            raise TypeError(
                f"mask is {dtype}, but must be bool or integer, with true for the blocks to keep. "
                "For an additive mask pass mask == 0, and for weights mask > 0."
            )
        if not 2 <= mask.ndim <= 4 or 0 in mask.shape:
            raise ValueError(
                f"mask has shape {list(mask.shape)}, but must be [nq, nk], [heads, nq, nk] or "
                "[batch, heads, nq, nk], with no empty axis."
            )
        mask = mask[(None,) * (4 - mask.ndim)]
        if is_tensor(mask):
            block_map = (mask != 0).to(sys.modules["torch"].uint8).contiguous()
        else:
            require_host_memory(6 * mask.size, "The block map")
            block_map = np.ascontiguousarray(mask != 0, np.uint8)
        lut, counts = operations_for([block_map]).encode_lut(block_map)
        return cls(block_map, lut, counts, blkq, blkk)

    @from_extra("torch")
    def to(self, device: Any) -> "BlockMap":
        """This map as tensors on a torch device, or with `None` as NumPy arrays."""
        names = "block_map", "lut", "valid_block_num"
        arrays = {x: moved(getattr(self, x), device) for x in names}
        return replace(self, **arrays, _visibility=_moved(self._visibility, device))

    def _selector(self, q: Array, args: AttentionArgs) -> Selector:
        return GivenMap(self.lut, self.valid_block_num, self.blkq, self.blkk)

    def _keys_in_blocks(self, visible: float) -> float:
        """The first time, this waits for the device. In a graph it cannot."""
        counts = self.valid_block_num
        if is_compiling() or (
            self not in _MEAN_COUNTS and is_tensor(counts) and is_in_graph(counts)
        ):
            return super()._keys_in_blocks(visible)
        if self not in _MEAN_COUNTS:
            _MEAN_COUNTS[self] = float(to_numpy(counts).mean())
        return min(visible, _MEAN_COUNTS[self] * self.blkk)

    def _for_reuse(self, chosen: Sequence[Array], visibility: Visibility | None) -> "BlockMap":
        arrays = self.block_map, self.lut, self.valid_block_num
        return BlockMap(*arrays, self.blkq, self.blkk, visibility)


@dataclass(frozen=True, eq=False)
class Selection(_RemembersMask, MakesSelection):
    """What `Budget` or `Within` chose, from `stats.blocks`. Pass it as `blocks` to use it again.

    Attributes:
        block_map: uint8 `[B, Hq, nq, nk]`, 1 for a kept block of the ordered tokens.
        order: Their order, or `None` for the caller's own.
    """

    block_map: Array
    order: TokenOrder | None = None
    _visibility: Visibility | None = field(default=None, repr=False)
    blkq: ClassVar[int] = BLKQ
    blkk: ClassVar[int] = BLKK

    def __post_init__(self) -> None:
        place_of("block_map", self.block_map)
        if (dtype := dtype_name(self.block_map.dtype)) != "uint8":
            raise TypeError(f"block_map is {dtype}, but must be uint8. Cast it.")
        check_order(self.order)

    @property
    def density(self) -> float:
        """Kept blocks over visible blocks. Reading it waits for the device."""
        return _density(self.block_map, self.blkq, self.blkk, self._visibility, self.order)

    @from_extra("torch")
    def to(self, device: Any) -> "Selection":
        """This selection as tensors on a torch device, or with `None` as NumPy arrays."""
        order = self.order and self.order.to(device)
        return Selection(moved(self.block_map, device), order, _moved(self._visibility, device))

    def _selector(self, q: Array, args: AttentionArgs) -> Selector:
        check_options(self, args)
        blocks = BudgetSelector("block_map", 0.0, (), 0, self.order, self.block_map)
        return KeysOrBlocks(blocks, "block", {})


@dataclass(frozen=True, eq=False, kw_only=True)
class KeySelection(Selection):
    """A `Selection` of single keys. It holds a byte for each Q block and key.

    Attributes:
        block_map: uint8 `[B, Hq, nq, nk]`, 1 for a block that holds a kept key.
        order: The queries' order and the identity for the keys, or `None` for the caller's own.
    """

    _counts: Array = field(repr=False)  # These two are as in `Chosen`.
    _chances: dict[str, Array] = field(repr=False)
    _dense_ranges: DenseRanges = field(repr=False)

    @property
    def density(self) -> float:
        """Kept keys over visible keys. Reading it waits for the device."""
        return key_density(self._counts)

    @from_extra("torch")
    def to(self, device: Any) -> "KeySelection":
        """This selection as tensors on a torch device, or with `None` as NumPy arrays."""
        arrays = {x: moved(getattr(self, x), device) for x in ("block_map", "_counts")}
        chances = {name: moved(x, device) for name, x in self._chances.items()}
        return replace(self, **arrays, order=self.order and self.order.to(device), _chances=chances)

    def _selector(self, q: Array, args: AttentionArgs) -> Selector:
        check_options(self, args)
        blocks = BudgetSelector("block_map", 0.0, self._dense_ranges, 0, self.order, self.block_map)
        return KeysOrBlocks(blocks, "key", self._chances)

    def _keys_in_blocks(self, visible: float) -> float:
        return 0

    def _with_keys(self, made: Chosen, order: TokenOrder | None) -> "KeySelection":
        return replace(self, block_map=made.block_map, _counts=made.counts)


def key_density(counts: Array) -> float:
    computed, visible = to_numpy(counts).sum((0, 1, 2), np.int64)
    return int(computed) / max(int(visible), 1)


def _density(
    block_map: Array,
    blkq: int,
    blkk: int,
    visibility: Visibility | None,
    order: TokenOrder | None = None,
) -> float:
    """Waits for the device. With no visible block at all, the density is 0."""
    maps = to_numpy(block_map)
    if visibility is None:
        return int(np.count_nonzero(maps)) / maps.size
    k_order = None if order is None else to_numpy(order.k)
    kept = total = 0
    for b, mask in enumerate(mask for x in visibility.sub_batches() for mask in x.masks):
        flags = mask.kept[None]
        if k_order is not None:  # They follow their keys, so each KV head has its own.
            flags = mask.kept.take(k_order[b, :, : len(mask.kept)], mode="clip")
        masks = [mask._replace(kept=row) for row in flags]
        if mask.differs_by_head:
            masks = [mask.of_head(h) for h in range(len(mask.token_masks))]
        of_sequence = maps[b % len(maps)]
        of_sequence = of_sequence.repeat(max(len(masks) // len(of_sequence), 1), 0)
        for heads, own in zip(np.split(of_sequence, len(masks)), masks, strict=True):
            visible = own.visible(blkq, blkk)
            nq, nk = visible.shape
            kept += int(np.count_nonzero(heads[:, :nq, :nk] * visible))
            total += int(np.count_nonzero(visible)) * len(heads)
    return kept / max(total, 1)


def _moved(visibility: Visibility | None, device: Any) -> Visibility | None:
    return visibility and visibility.map_arrays(lambda x: moved(x, device))
