"""Selectors: rules that choose the blocks within a call to `attention`."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from host_ref.budget.estimate import SAMPLES
from sparge._attention.args import AttentionArgs
from sparge._attention.blocks import Selector
from sparge._attention.given import DENSE
from sparge._core.arrays import Array, dtype_name
from sparge._core.checks import as_dense_ranges, as_integer, as_real, check_choice
from sparge._core.dtypes import FP8_DTYPES
from sparge._core.shapes import MAX_TOKENS
from sparge._core.stored import State
from sparge._masks.visibility import Visibility
from sparge._select.budget.plan import Aim
from sparge._select.budget.selector import BudgetSelector
from sparge._select.checks import check_options
from sparge._select.granularity import KeysOrBlocks
from sparge._select.meansim.rule import MeanSimRule
from sparge._select.meansim.selector import MeanSimSelector
from sparge._select.order import TokenOrder, check_order
from sparge._select.results import BlockMap, MakesSelection, StoredBlocks

LEAST_ERRORS = {"int8": 0.04, "int8_fp8": 0.06}  # For `Within`, by `precision`
ROUNDING_ERRORS = {"int8": 0.02, "int8_fp8": 0.04}  # What `Within` sets aside for it
DENSITY_EXPONENT = 1.3  # On real attention, the density grows about as error**-1.3.
LAST_QUERIES = 64


def _add_granularity(state: State) -> State:
    return {"granularity": "auto", "dense_last_queries": LAST_QUERIES} | state


@dataclass(frozen=True, kw_only=True)
class MeanSim(MeanSimRule, StoredBlocks):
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
            queries see every key, and every query sees these keys. `(start, stop, "keys")` or
            `(start, stop, "queries")` names one side alone. In varlen sequences they count from the
            start of each.
    """

    def _selector(self, q: Array, args: AttentionArgs) -> Selector:
        check_options(self, args)
        return MeanSimSelector(self)

    def _keys_in_blocks(self, visible: float) -> float:
        is_topk = isinstance(self.topk, float) and self.topk > 0
        return visible * min(self.topk, 1) if is_topk else super()._keys_in_blocks(visible)

    def _for_reuse(self, chosen: Sequence[Array], visibility: Visibility | None) -> BlockMap:
        return BlockMap(chosen[0], chosen[1], chosen[2], self.blkq, self.blkk, visibility)


@dataclass(frozen=True)
class Budget(MakesSelection):
    """The least error for a share of the work.

    Attributes:
        density: Above 0 and up to 1: the share of each head's visible keys or blocks to compute.
            Those that must be kept count toward it, and are kept even beyond it.
        dense_ranges: As for `MeanSim`.
        order: An earlier call's `stats.order`, which spares finding one.
        dense_last_queries: Under a causal mask, so many of each sequence's last queries see every
            key. If they would take more than half of the budget, they come on top of it.
        granularity: `"key"` gives each Q block a weighted sample of single keys. `"block"` gives
            it whole K blocks, and the means of the others. `"auto"` takes keys where they pay.
    """

    density: float = 0.25
    _: KW_ONLY
    dense_ranges: Sequence[Any] = ()
    order: TokenOrder | None = None
    dense_last_queries: int = LAST_QUERIES
    granularity: str = "auto"
    _MIGRATIONS = (_add_granularity,)

    def __post_init__(self) -> None:
        _check_fields(self, "density", "a share above 0 and up to 1, such as 0.25")

    def _selector(self, q: Array, args: AttentionArgs) -> Selector:
        check_options(self, args)
        return _selector_for(self, "density", self.density)

    def _keys_in_blocks(self, visible: float) -> float:
        return visible * self.density if self.granularity == "block" else 0


@dataclass(frozen=True)
class Within(MakesSelection):
    """As `Budget`, with the least density for about this error. An estimate, not a guarantee.

    Attributes:
        rel_l1: Above 0 and up to 1: `sum |out - exact| / sum |exact|` over each sequence. It
            includes the error of `precision`, so with `"int8"` it is at least 0.04, and with
            `"int8_fp8"` 0.06.
        dense_ranges, order, dense_last_queries, granularity: As for `Budget`.
    """

    rel_l1: float = 0.05
    _: KW_ONLY
    dense_ranges: Sequence[Any] = ()
    order: TokenOrder | None = None
    dense_last_queries: int = LAST_QUERIES
    granularity: str = "auto"
    _MIGRATIONS = (_add_granularity,)

    def __post_init__(self) -> None:
        cure = "an error above 0 and up to 1, such as 0.05. For exact attention pass blocks=None"
        _check_fields(self, "rel_l1", cure)

    def _selector(self, q: Array, args: AttentionArgs) -> Selector:
        check_options(self, args)
        if args.pvthreshd is not None:
            raise ValueError(
                "Within cannot tell what error pvthreshd adds. Leave pvthreshd out, or use Budget."
            )
        if args.precision and self.rel_l1 < (least := LEAST_ERRORS[args.precision]):
            raise ValueError(
                f'rel_l1 is {self.rel_l1}, but with precision="{args.precision}" it must be at '
                f"least {least}, since the rounding alone costs up to two thirds of that. "
                "Raise it, or leave precision out."
            )
        if _samples_every_query(q, args):
            return DENSE
        return _selector_for(self, "rel_l1", self._left_by(args.precision))

    def _left_by(self, precision: str | None) -> float:
        """The error that skipping may add. Independent errors add in squares."""
        return (
            math.sqrt(self.rel_l1**2 - ROUNDING_ERRORS[precision] ** 2)
            if precision
            else self.rel_l1
        )

    def _keys_in_blocks(self, visible: float) -> float:
        return super()._keys_in_blocks(visible) if self.granularity == "block" else 0

    def _growth_under(self, precision: str) -> float:
        if self.rel_l1 < LEAST_ERRORS[precision]:
            return math.inf
        return (self.rel_l1 / self._left_by(precision)) ** DENSITY_EXPONENT


def _selector_for(x: Budget | Within, aim: Aim, goal: float) -> Selector:
    blocks = BudgetSelector(aim, goal, tuple(x.dense_ranges), x.dense_last_queries, x.order)
    return KeysOrBlocks(blocks, x.granularity, {})


def _samples_every_query(q: Array, args: AttentionArgs) -> bool:
    """Then dense attention costs no more. It cannot serve FP8 inputs, since it would round P."""
    if getattr(q, "ndim", 0) != 4 or dtype_name(q.dtype) in FP8_DTYPES:
        return False
    longest = args.mask.max_seqlen_q
    return (q.shape[1 if args.layout == "BSHD" else 2] if longest is None else longest) <= SAMPLES


def _check_fields(selector: Budget | Within, name: str, needed: str) -> None:
    goal = as_real(name, getattr(selector, name))
    if not 0 < goal <= 1:
        raise ValueError(f"{name} is {goal}, but must be {needed}.")
    check_order(selector.order)
    check_choice("granularity", selector.granularity, ("auto", "key", "block"))
    if (last := as_integer("dense_last_queries", selector.dense_last_queries)) < 0:
        raise ValueError(f"dense_last_queries is {last}, but must be a count of queries, or 0.")
    object.__setattr__(selector, "dense_last_queries", min(last, MAX_TOKENS))
    object.__setattr__(selector, name, goal)
    object.__setattr__(selector, "dense_ranges", as_dense_ranges(selector.dense_ranges))
