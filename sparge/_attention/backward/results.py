"""`Results`: what the backward pass takes beside the arguments of the forward pass."""

from typing import NamedTuple

from sparge._core.arrays import Array


class Results(NamedTuple):
    """Those of the forward pass, and their gradients."""

    out: Array
    lse: Array
    d_out: Array
    d_lse: Array | None
