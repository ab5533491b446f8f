"""Whether a call runs at once, or as an op that torch can trace."""

from collections.abc import Sequence
from typing import Any

from sparge._attention import calls
from sparge._core.arrays import Array
from sparge._core.torch_modes import needs_dispatcher


def operations_for(arrays: Sequence[Array], tables: Sequence[Array] = ()) -> Any:
    if not needs_dispatcher(arrays, tables):
        return calls
    from sparge._attention import torch_ops

    return torch_ops
