"""The settings of `MeanSim` and `blockmap`, and their checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sparge._core import checks
from sparge._core.arrays import is_compiling
from sparge._core.checks import ScalarOrArray, as_real, as_scalar_or_array

THRESHOLDS = ("simthreshd1", "cdfthreshd", "topk")


@dataclass(frozen=True, kw_only=True)
class MeanSimRule:
    simthreshd1: ScalarOrArray = None
    cdfthreshd: ScalarOrArray = 0.98
    topk: ScalarOrArray = None
    blkq: int = 128
    blkk: int = 64
    attention_sink: bool = False
    smooth_k: bool = False
    as_spargeattn: bool = False
    dense_ranges: Sequence[Any] = ()

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))


NO_RANGES = ()
_PLAIN = {type(None), bool, int, float}


def as_rule(*values: Any) -> MeanSimRule:
    """The rule with these fields in order. Plain numbers are checked only the first time."""
    *others, dense_ranges = values
    if is_compiling() or not _PLAIN.issuperset(map(type, others)) or dense_ranges is not NO_RANGES:
        return _build(*values)
    return _build_once(*values)


def _build(*values: Any) -> MeanSimRule:
    return MeanSimRule(**dict(zip(_CHECKS, values, strict=True)))


_build_once = lru_cache(maxsize=256, typed=True)(_build)


def _check_similarity(value: Any) -> float | None:
    return None if value is None else as_real("simthreshd1", value)


def _check_cdf(value: Any) -> float:
    fraction = as_real("cdfthreshd", value)
    if not 0 <= fraction <= 1:
        raise ValueError(
            f"cdfthreshd is {value}, but must be a share from 0 to 1. Pass 1 to keep every block."
        )
    return fraction


def _check_topk(value: Any) -> float | None:
    if value is None:
        return None
    fraction = as_real("topk", value)
    if fraction == 0 or fraction > 1:
        raise ValueError(
            f"topk is {value}, but must be a share above 0 and up to 1, such as 0.25. "
            "Pass None to choose by cdfthreshd instead."
        )
    return fraction


# In the order of the fields
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "simthreshd1": lambda name, x: as_scalar_or_array(name, x, _check_similarity),
    "cdfthreshd": lambda name, x: as_scalar_or_array(name, x, _check_cdf),
    "topk": lambda name, x: as_scalar_or_array(name, x, _check_topk),
    **dict.fromkeys(("blkq", "blkk"), checks.as_block_size),
    **dict.fromkeys(("attention_sink", "smooth_k", "as_spargeattn"), checks.as_flag),
    "dense_ranges": lambda _, x: checks.as_dense_ranges(x),
}
