"""The options of a call, as the back ends take them."""

from typing import Any, Literal, NamedTuple

from host_ref.geometry import NO_WINDOW
from sparge._attention.variants import Variant
from sparge._core.arrays import Array
from sparge._core.checks import DenseRanges, ScalarOrArray, as_flag, as_q_offset
from sparge._masks.spec import Masks
from sparge._select.order import TokenOrder


class Options(NamedTuple):
    """What `blockmap` and `attention` both take."""

    layout: str
    is_causal: bool
    q_offset: ScalarOrArray
    scale: float | None
    backend: str
    masks: Masks | None = None
    variant: Variant | None = None


def as_options(
    layout: str,
    is_causal: Any,
    q_offset: Any,
    scale: float | None,
    backend: str,
    masks: Masks | None,
    variant: Variant | None,
) -> Options:
    is_causal = as_flag("is_causal", is_causal)
    if type(q_offset) is not int or q_offset:
        q_offset = as_q_offset(q_offset, keeps_order(is_causal, masks))
    return Options(layout, is_causal, q_offset, scale, backend, masks, variant)


def keeps_order(is_causal: bool, masks: Masks | None) -> bool:
    """`Problem.keeps_order`, for where there is no problem yet."""
    return is_causal or (masks is not None and masks.window != NO_WINDOW)


Aim = Literal["density", "rel_l1", "block_map"]


class BudgetRequest(NamedTuple):
    """A `Budget`, a `Within` or a `Selection`, as the back ends take it."""

    aim: Aim
    goal: float = 0.0  # The density or the error
    dense_ranges: DenseRanges = ()
    order: TokenOrder | None = None
    block_map: Array | None = None

    def finds_order(self, keeps_order: bool) -> bool:
        return self.order is None and self.block_map is None and not keeps_order


# The output, the LSE, the map and the order. What is not wanted may be None.
BudgetResults = tuple[Array, Array | None, Array | None, TokenOrder | None]
