"""Selectors: rules that choose the blocks within a call to `attention`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import lru_cache
from typing import Any

from sparge._core.arrays import is_compiling
from sparge._core.checks import (
    ScalarOrArray,
    as_block_size,
    as_dense_ranges,
    as_flag,
    as_real,
    as_scalar_or_array,
)
from sparge._core.stored import Stored
from sparge._select.order import TokenOrder

LEAST_8_BIT_ERROR = 0.06  # For `Within`. The rounding alone costs up to 0.04.
THRESHOLDS = ("simthreshd1", "cdfthreshd", "topk")


@dataclass(frozen=True, kw_only=True)
class MeanSim(Stored):
    """Choose blocks by their mean-pooled scores, as `blockmap` does.

    Each threshold is one number, or a sequence or tensor with one for each query head.

    Attributes:
        simthreshd1: A block whose rows' mean cosine is not above this is always kept. `None`
            means 0.6 with a CDF, and no such test with `topk`.
        cdfthreshd: Keep the fewest K blocks that hold this share of a row's predicted attention.
        topk: Keep this share of a row's visible K blocks instead. `None` or negative is off.
        blkq, blkk: The rows in a block of Q and of K, each 64 or 128.
        attention_sink: Always keep the K block of the first key that is not padding.
        smooth_k: Subtract each head's mean key before pooling K.
        as_spargeattn: Read the thresholds as SpargeAttn does: leave out the block that crosses the
            CDF, take `topk` of all K blocks, visible or not, and keep a short last block.
        dense_ranges: `(start, stop)` pairs, read as slices of the queries and of the keys. These
            queries see every key, and every query sees these keys. In packed sequences they count
            from the start of each.
    """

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
        store = object.__setattr__
        store(
            self,
            "simthreshd1",
            as_scalar_or_array("simthreshd1", self.simthreshd1, _check_similarity),
        )
        store(self, "cdfthreshd", as_scalar_or_array("cdfthreshd", self.cdfthreshd, _check_cdf))
        store(self, "topk", as_scalar_or_array("topk", self.topk, _check_topk))
        store(self, "blkq", as_block_size("blkq", self.blkq))
        store(self, "blkk", as_block_size("blkk", self.blkk))
        store(self, "attention_sink", as_flag("attention_sink", self.attention_sink))
        store(self, "smooth_k", as_flag("smooth_k", self.smooth_k))
        store(self, "as_spargeattn", as_flag("as_spargeattn", self.as_spargeattn))
        store(self, "dense_ranges", as_dense_ranges(self.dense_ranges))


@dataclass(frozen=True)
class Budget(Stored):
    """The least error for a share of the blocks. A skipped block's means stand in for it.

    Attributes:
        density: Above 0 and up to 1: the share of each head's visible blocks to compute. Blocks
            that must be kept count toward it, and are kept even beyond it.
        dense_ranges: As for `MeanSim`.
        order: An earlier call's `stats.order`, which spares finding one.
    """

    density: float = 0.25
    _: KW_ONLY
    dense_ranges: Sequence[Any] = ()
    order: TokenOrder | None = None

    def __post_init__(self) -> None:
        _check_fields(self, "density", "a share above 0 and up to 1, such as 0.25")


@dataclass(frozen=True)
class Within(Stored):
    """As `Budget`, with the least density for about this error. An estimate, not a guarantee.

    Attributes:
        rel_l1: Above 0 and up to 1: `sum |out - exact| / sum |exact|` over each sequence. With
            `precision="int8_fp8"`, at least 0.06.
        dense_ranges: As for `MeanSim`.
        order: An earlier call's `stats.order`, which spares finding one.
    """

    rel_l1: float = 0.05
    _: KW_ONLY
    dense_ranges: Sequence[Any] = ()
    order: TokenOrder | None = None

    def __post_init__(self) -> None:
        cure = "an error above 0 and up to 1, such as 0.05. For exact attention pass blocks=None"
        _check_fields(self, "rel_l1", cure)


def _check_fields(selector: Budget | Within, name: str, needed: str) -> None:
    goal = as_real(name, getattr(selector, name))
    if not 0 < goal <= 1:
        raise ValueError(f"{name} is {goal}, but must be {needed}.")
    check_order(selector.order)
    object.__setattr__(selector, name, goal)
    object.__setattr__(selector, "dense_ranges", as_dense_ranges(selector.dense_ranges))


def check_order(order: Any) -> None:
    if order is not None and not isinstance(order, TokenOrder):
        raise TypeError(
            f"order must be a TokenOrder or None, not {type(order).__name__}. "
            "Pass the stats.order of a call with return_stats=True."
        )


_FIELDS = [field.name for field in fields(MeanSim)]
NO_RANGES = ()
_PLAIN = {type(None), bool, int, float}


def mean_sim(*values: Any) -> MeanSim:
    """The `MeanSim` with these fields in order. Plain numbers are checked only the first time."""
    *others, dense_ranges = values
    if is_compiling() or not _PLAIN.issuperset(map(type, others)) or dense_ranges is not NO_RANGES:
        return _build(*values)
    return _build_once(*values)


def _build(*values: Any) -> MeanSim:
    return MeanSim(**dict(zip(_FIELDS, values, strict=True)))


_build_once = lru_cache(maxsize=256, typed=True)(_build)


def _check_similarity(value: Any) -> float | None:
    return None if value is None else as_real("simthreshd1", value)


def _check_cdf(value: Any) -> float:
    share = as_real("cdfthreshd", value)
    if not 0 <= share <= 1:
        raise ValueError(
            f"cdfthreshd is {value}, but must be a share from 0 to 1. Pass 1 to keep every block."
        )
    return share


def _check_topk(value: Any) -> float | None:
    if value is None:
        return None
    share = as_real("topk", value)
    if share == 0 or share > 1:
        raise ValueError(
            f"topk is {value}, but must be a share above 0 and up to 1, such as 0.25. "
            "Pass None to choose by cdfthreshd instead."
        )
    return share
