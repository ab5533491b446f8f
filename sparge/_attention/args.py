"""`AttentionArgs`: the options of a call. Each is declared here once, with its check."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

from sparge._core.arrays import Array, is_compiling, is_tensor
from sparge._core.checks import ScalarOrArray, as_real, as_scalar_or_array, check_choice
from sparge._core.dtypes import as_out_dtype
from sparge._masks.spec import MaskSpec
from sparge._score_mod import ScoreMod

PRECISIONS = ("int8", "int8_fp8")
PRECISION_CHOICES = (*PRECISIONS, "auto")  # `attention` turns "auto" into one of those, or None.
SMALLEST, LARGEST = 1e-37, 1e38  # These and their inverses are finite in float32.


class Option(NamedTuple):
    """How an option that is given reaches the torch ops, the kernels and `host_ref.attention`."""

    check: Callable[[str, Any], Any]  # From its name and value to its value, or None for off
    schema: str = "float"  # Its type in the schema of a torch op
    per: str = ""  # "q_heads" or "kv_heads", if it may have a value for each
    is_compiled: bool = False  # Whether main loops get a flag for it, as `Config::HAS_SOFTCAP`
    is_param: bool = False  # Whether `AttentionParams` has a field of its name
    allows_selectors: bool = True  # False if it changes the logits unseen by their estimates


def _as_softcap(name: str, value: Any) -> float | None:
    if (cap := as_real(name, value)) == 0:
        return None
    if not SMALLEST <= cap <= LARGEST:
        raise ValueError(
            f"softcap is {cap}, but must be positive and finite in float32, such as 50. Pass None "
            "for no cap."
        )
    return cap


def _as_score_mod(name: str, value: Any) -> ScoreMod:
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
        if not SMALLEST <= (scale := as_real(name, item)) <= LARGEST:
            raise ValueError(
                f"{name} holds {scale}, but must be positive and finite in float32: a real value "
                "is the stored one times its scale."
            )
        return scale

    return as_scalar_or_array(name, value, check)


def _as_sinks(name: str, value: Any) -> ScalarOrArray:
    def check(item: Any) -> float:
        if (sink := as_real(name, item)) > LARGEST:
            raise ValueError(f"sinks holds {sink}, but a logit must be finite, or minus infinity.")
        return sink

    is_learned = is_tensor(value) and value.requires_grad and value.ndim == 1
    return value if is_learned else as_scalar_or_array(name, value, check)


def _as_precision(name: str, value: Any) -> str:
    check_choice(name, value, PRECISION_CHOICES)
    return value


def _as_pvthreshd(name: str, value: Any) -> ScalarOrArray:
    """Infinity stands for a head that skips nothing."""
    threshold = as_scalar_or_array(name, value, _check_threshold)
    return None if isinstance(threshold, float) and threshold == math.inf else threshold


def _check_threshold(value: Any) -> float:
    threshold = math.inf if value is None else as_real("pvthreshd", value)
    if threshold <= 0:
        raise ValueError(
            f"pvthreshd is {threshold}, but must be positive: how far, in base 2, a tile's logits "
            "must lie below the largest so far. Pass None to skip nothing."
        )
    return threshold


class AttentionArgs:
    """An option that is off is None. `as_args` turns on those that are given."""

    score_mod: Annotated[
        ScoreMod | None, Option(_as_score_mod, "str", is_compiled=True, allows_selectors=False)
    ] = None
    softcap: Annotated[float | None, Option(_as_softcap, is_compiled=True, is_param=True)] = None
    precision: Annotated[str | None, Option(_as_precision, "str", is_compiled=True)] = None
    pvthreshd: Annotated[
        ScalarOrArray, Option(_as_pvthreshd, per="q_heads", is_compiled=True, is_param=True)
    ] = None
    sinks: Annotated[
        ScalarOrArray, Option(_as_sinks, per="q_heads", is_compiled=True, is_param=True)
    ] = None
    scale_q: Annotated[ScalarOrArray, Option(_as_scale, per="q_heads")] = None
    scale_k: Annotated[ScalarOrArray, Option(_as_scale, per="kv_heads")] = None
    scale_v: Annotated[ScalarOrArray, Option(_as_scale, per="kv_heads")] = None
    out_dtype: Annotated[str | None, Option(lambda _, x: as_out_dtype(x), "str")] = None

    given: tuple[str, ...] = ()  # The names of those that are on
    tables: tuple[Array, ...] = ()  # The arrays that `score_mod` indexes
    block_table: Array | None = None  # int32
    out: Array | None = None  # The caller's, which the forward pass writes to if it can

    def __init__(self, layout: str, scale: float | None, backend: str, mask: MaskSpec) -> None:
        self.layout, self.scale, self.backend, self.mask = layout, scale, backend, mask

    def without(self, name: str) -> "AttentionArgs":
        """A copy with this option off, for the backward pass."""
        others = {x: getattr(self, x) for x in self.given if x != name}
        return as_args(self.layout, self.scale, self.backend, self.mask, **others)


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(AttentionArgs, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
FP8_SCALES = ("scale_q", "scale_k", "scale_v")


def as_args(
    layout: str, scale: float | None, backend: str, mask: MaskSpec, **options: Any
) -> AttentionArgs:
    """The checks that need no q and k."""
    args = AttentionArgs(layout, scale, backend, mask)
    for name, value in options.items():
        if value is not None and (value := OPTIONS[name].check(name, value)) is not None:
            setattr(args, name, value)
            args.given += (name,)
    if args.score_mod is not None:
        args.tables = args.score_mod._tables
    return args
