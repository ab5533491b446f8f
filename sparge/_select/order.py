"""`TokenOrder`: which tokens share a block."""

from dataclasses import dataclass
from typing import Any

from sparge._core.arrays import Array, dtype_name, moved, place_of
from sparge._core.extras import from_extra
from sparge._core.stored import Stored


@dataclass(frozen=True, eq=False)
class TokenOrder(Stored):
    """The order in which `Budget` and `Within` cut tokens into blocks. `stats.order` gives one.

    Attributes:
        q: int32 `[B, Hq, Sq]`, the query at each position. Each row is a permutation.
        k: int32 `[B, Hk, Sk]`, likewise for keys and values.

    Varlen sequences have those of a padded batch, with the identity beyond the end of each.
    """

    q: Array
    k: Array

    def __post_init__(self) -> None:
        for name, x in (("order.q", self.q), ("order.k", self.k)):
            place_of(name, x)
            if dtype_name(x.dtype) != "int32":
                raise TypeError(f"{name} is {dtype_name(x.dtype)}, but must be int32. Cast it.")

    @from_extra("torch")
    def to(self, device: Any) -> "TokenOrder":
        """This order as tensors on a torch device, or with `None` as NumPy arrays."""
        return TokenOrder(moved(self.q, device), moved(self.k, device))


def check_order(order: Any) -> None:
    if order is not None and not isinstance(order, TokenOrder):
        raise TypeError(
            f"order must be a TokenOrder or None, not {type(order).__name__}. "
            "Pass the stats.order of a call with return_stats=True."
        )
