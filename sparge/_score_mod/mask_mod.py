"""A `mask_mod`, traced as a `score_mod` that gives 1 for a visible key and 0 for a hidden one."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from sparge._core.arrays import Array, is_tensor
from sparge._score_mod.score_mod import ScoreMod

_SIGNATURE = "(batch, head, q_idx, kv_idx)"


def trace_mask_mod(function: Callable[..., Any], order: Array | None = None) -> ScoreMod:
    """With `order`, it gets the tokens at the positions, in place of those."""
    if not callable(function):
        raise TypeError(
            f"mask_mod must be a function of {_SIGNATURE}, not a {type(function).__name__}. "
            "Pass a tensor or a BlockMask as attn_mask."
        )
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*range(4))
    except TypeError:
        raise TypeError(f"mask_mod must take {_SIGNATURE}. Give any others defaults.") from None

    def score_mod(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        if order is not None:
            query, key = order[query], order[key]
        result = function(batch, head, query, key)
        is_value = hasattr(result, "trace") or is_tensor(result) or np.isscalar(result)
        seen = score.trace.value(result) if is_value else None
        if seen is None or seen.kind != "bool":
            kind = type(result).__name__ if seen is None else seen.kind
            raise TypeError(
                f"mask_mod returned a value of type {kind}, but must return a bool: true where the "
                "query sees the key. Compare it with 0."
            )
        return score.trace.cast(seen, "float")

    try:
        return ScoreMod(score_mod)
    except (AttributeError, TypeError, ValueError) as error:
        # The tracer's messages say score_mod, whichever function it traces.
        error.args = tuple(str(x).replace("score_mod", "mask_mod") for x in error.args)
        raise
