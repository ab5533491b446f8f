"""The options of a call, as the back ends take them."""

from typing import Any, NamedTuple

from host_ref.geometry import NO_WINDOW
from sparge._arguments.masks import Masks
from sparge._arguments.variants import Variant
from sparge._base.options import Series, as_flag, as_q_offset


class Options(NamedTuple):
    """What `blockmap` and `attention` both take."""

    layout: str
    is_causal: bool
    q_offset: Series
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
