"""`TokenMask`: a classified mask, in the form in which users keep it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from host_ref.token_mask import BLKQ, EMPTY
from sparge._core.arrays import Array, dtype_name, from_numpy, moved, place_of, to_numpy
from sparge._core.extras import from_extra
from sparge._core.memory import require_host_memory
from sparge._core.stored import State, Stored
from sparge._masks.tables import MaskTables


@dataclass(frozen=True, eq=False)
class TokenMask(Stored):
    """Any mask, classified once. Make one with `token_mask` or `sparge.patterns`.

    Pass it to `attention` as `blocks`, or beside a selector as `attn_mask`.

    Attributes:
        shape: `(B, H, Sq, Sk)`. A batch or head axis of 1 broadcasts.
        order: int32 `[S]`, the caller's token at each position of the blocks; or `None`.
    """

    shape: tuple[int, int, int, int]
    order: Array | None
    _tables: MaskTables = field(repr=False)

    @property
    def blocks(self) -> Array:
        """int32 `[B, H, nq, nk]`, for 128 queries and 64 keys: 0 is empty, 1 full, more partial."""
        return self._tables.blocks

    @property
    def density(self) -> float:
        """The share of the blocks that are not empty. Reading it waits for the device."""
        return float(np.mean(to_numpy(self.blocks) != EMPTY))

    def without_order(self) -> "TokenMask":
        """This mask for tokens that are already in its order, which spares the gathering."""
        return replace(self, order=None)

    def to_dense(self) -> Array:
        """The bool mask of this `shape`, in the caller's order: true where a query sees a key."""
        batch, _, sq, sk = self.shape
        require_host_memory(2 * int(np.prod(self.shape)), "The dense mask")
        logits, dense = np.empty((BLKQ, sk), np.float32), np.empty(self.shape, bool)
        for of_sequence, masks in zip(dense, self._tables.head_masks(batch, sq, sk), strict=True):
            for of_head, mask in zip(of_sequence, masks, strict=True):
                for first in range(0, sq, BLKQ):
                    queries = np.arange(first, min(first + BLKQ, sq))
                    logits[:] = 0
                    mask.apply(logits[: len(queries)], queries, np.arange(sk))
                    of_head[queries] = logits[: len(queries)] != -np.inf
        if self.order is not None:
            positions = to_numpy(self.order).argsort()
            dense = dense.take(positions, 2).take(positions, 3)
        return from_numpy(dense, place_of("blocks", self.blocks))

    @from_extra("torch")
    def to(self, device: Any) -> "TokenMask":
        """This mask as tensors on a torch device, or with `None` as NumPy arrays."""
        order = None if self.order is None else moved(self.order, device)
        return TokenMask(self.shape, order, self._tables.map_arrays(lambda x: moved(x, device)))

    def _state(self) -> State:
        return {"shape": self.shape, "order": self.order, "tables": self._tables._asdict()}

    def _restore(self, shape: Any, order: Array | None, tables: dict[str, Array]) -> None:
        super()._restore(tuple(shape), order, MaskTables(**tables))
        self._tables.check(*self.shape[2:])
        if order is not None:
            check_order(order, *self.shape[2:])


def check_order(order: Array, sq: int, sk: int) -> None:
    """It waits for the device."""
    place_of("order", order)
    if "int" not in (dtype := dtype_name(order.dtype)):
        raise TypeError(f"order is {dtype}, but must hold integers: the token at each position.")
    if sq != sk:
        raise ValueError(
            f"order moves queries and keys alike, but there are {sq} and {sk}. Leave it out."
        )
    if order.ndim != 1 or not np.array_equal(np.sort(to_numpy(order)), np.arange(sq)):
        raise ValueError(f"order must list each token from 0 to {sq - 1} once, but does not.")
