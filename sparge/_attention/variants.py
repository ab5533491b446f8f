"""What changes the arithmetic: the soft cap, the hook, 8-bit work and `pvthreshd`."""

import math
from typing import Any, NamedTuple

from sparge._attention.problem import Problem, refined
from sparge._core.arrays import Array, is_compiling
from sparge._core.checks import (
    ScalarOrArray,
    as_real,
    as_scalar_or_array,
    check_choice,
    check_count,
)
from sparge._core.dtypes import FP8_DTYPES, GPU_DTYPES, as_out_dtype
from sparge._score_mod import ScoreMod
from sparge._select.selectors import LEAST_8_BIT_ERROR, Within

PRECISIONS = ("int8_fp8",)
LEAST, MOST = 1e-37, 1e38  # These and their inverses are finite in float32.


class Variant(NamedTuple):
    softcap: float | None = None
    score_mod: ScoreMod | None = None
    precision: str | None = None
    pvthreshd: ScalarOrArray = None  # Infinity for a head that skips nothing
    scale_q: ScalarOrArray = None
    scale_k: ScalarOrArray = None
    scale_v: ScalarOrArray = None
    out_dtype: str | None = None

    @property
    def tables(self) -> tuple[Array, ...]:
        return () if self.score_mod is None else self.score_mod._tables


def as_variant(
    softcap: Any,
    score_mod: Any,
    precision: Any,
    pvthreshd: Any,
    scale_q: Any,
    scale_k: Any,
    scale_v: Any,
    out_dtype: Any,
) -> Variant | None:
    """The checks that need no q and k. `None` if all is off."""
    scaled = not (None is scale_q is scale_k is scale_v is out_dtype)
    if not scaled and None is softcap is score_mod is precision is pvthreshd:
        return None
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)
    threshold = as_scalar_or_array("pvthreshd", pvthreshd, _check_threshold)
    variant = Variant(
        None if softcap is None else _as_softcap(softcap),
        None if score_mod is None else _as_score_mod(score_mod),
        precision,
        None if isinstance(threshold, float) and threshold == math.inf else threshold,
        _as_scale("scale_q", scale_q),
        _as_scale("scale_k", scale_k),
        _as_scale("scale_v", scale_v),
        as_out_dtype(out_dtype),
    )
    return None if all([x is None for x in variant]) else variant


def check_selector(selector: Any, variant: Variant) -> None:
    """Refuses a `MeanSim`, `Budget`, `Within` or `Selection` whose estimates would be wrong."""
    if variant.score_mod is not None:
        raise ValueError(
            f"blocks is a {type(selector).__name__}, whose estimates know nothing of score_mod. To "
            "choose by the plain scores anyway, pass blocks=sparge.blockmap(q, k, ...); or give "
            "your own blocks with BlockMap.from_mask."
        )
    if isinstance(selector, Within) and variant.pvthreshd is not None:
        raise ValueError(
            "Within cannot tell what error pvthreshd adds. Leave pvthreshd out, or use Budget."
        )
    if isinstance(selector, Within) and variant.precision and selector.rel_l1 < LEAST_8_BIT_ERROR:
        raise ValueError(
            f'rel_l1 is {selector.rel_l1}, but with precision="{variant.precision}" it must be at '
            f"least {LEAST_8_BIT_ERROR}, since the rounding alone costs up to 0.04. Raise it, or "
            "leave precision out."
        )


def with_variant(problem: Problem, variant: Variant) -> Problem:
    """The problem with this variant, which must fit it."""
    place, dtype = problem.place, problem.dtype
    check_count("pvthreshd", variant.pvthreshd, problem.q_heads, "query heads", place)
    for name, series, heads, unit in (
        ("scale_q", variant.scale_q, problem.q_heads, "query heads"),
        ("scale_k", variant.scale_k, problem.kv_heads, "KV heads"),
        ("scale_v", variant.scale_v, problem.kv_heads, "KV heads"),
    ):
        if series is not None and not problem.is_fp8:
            raise TypeError(
                f"{name} is for fp8 inputs, but q is {dtype}. Multiply by it first instead."
            )
        check_count(name, series, heads, unit, place)
    if variant.precision and problem.is_fp8:
        raise TypeError(
            f'precision="{variant.precision}" rounds 16-bit inputs to 8 bits, but q is {dtype} '
            "already. Leave precision out."
        )
    return refined(
        problem,
        softcap=variant.softcap or 0.0,
        hook=None if variant.score_mod is None else variant.score_mod._program,
        table_shapes=tuple(tuple(x.shape) for x in variant.tables),
        precision=variant.precision,
        skips=variant.pvthreshd is not None,
        out_dtype=_check_out_dtype(variant.out_dtype or problem.out_dtype, dtype),
    )


def _check_out_dtype(out_dtype: str, dtype: str) -> str:
    if dtype in FP8_DTYPES and out_dtype not in GPU_DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}, but fp8 inputs give {' or '.join(GPU_DTYPES)}.")
    if dtype not in FP8_DTYPES and out_dtype != dtype:
        raise TypeError(
            f"out_dtype is {out_dtype}, but q is {dtype}, and only fp8 inputs give an output of "
            "another dtype. Leave it out, and cast the output."
        )
    return out_dtype


def _as_softcap(value: Any) -> float | None:
    if (cap := as_real("softcap", value)) == 0:
        return None
    if not LEAST <= cap <= MOST:
        raise ValueError(
            f"softcap is {cap}, but must be positive and finite in float32, such as 50. Pass None "
            "for no cap."
        )
    return cap


def _as_score_mod(value: Any) -> ScoreMod:
    if isinstance(value, ScoreMod):
        return value
    if is_compiling():
        raise TypeError(
            "torch.compile cannot trace a bare score_mod. Wrap it once, outside the compiled code, "
            "with sparge.ScoreMod(f), and pass that."
        )
    return ScoreMod(value)


def _as_scale(name: str, value: Any) -> ScalarOrArray:
    def check(item: Any) -> float:
        if not LEAST <= (scale := as_real(name, item)) <= MOST:
            raise ValueError(
                f"{name} holds {scale}, but must be positive and finite in float32: a real value "
                "is the stored one times its scale."
            )
        return scale

    return None if value is None else as_scalar_or_array(name, value, check)


def _check_threshold(value: Any) -> float:
    threshold = math.inf if value is None else as_real("pvthreshd", value)
    if threshold <= 0:
        raise ValueError(
            f"pvthreshd is {threshold}, but must be positive: how far, in base 2, a tile's logits "
            "must lie below the largest so far. Pass None to skip nothing."
        )
    return threshold
