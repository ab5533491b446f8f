"""The functions that a score_mod may call, under the names that Python, torch and NumPy give it."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from sparge._core.arrays import dtype_name
from sparge._score_mod.operations import OPERATIONS, TABLE_TYPES

Value = Any  # A traced value: see proxies.py

ELEMENTWISE_ONLY = (
    "A score_mod sees one score at a time, so reductions, slices and matrix products have no place "
    "in it. Compute such things beforehand, and look the result up, as in table[head, q_idx]."
)
_ND_OPS = {"sum", "mean", "prod", "all", "any", "amax", "amin", "argmax", "argmin", "cumsum"}
_ND_OPS |= {"std", "var", "norm", "softmax", "log_softmax", "logsumexp", "stack", "cat", "gather"}
_ND_OPS |= {"matmul", "dot", "mm", "einsum", "linear", "view", "reshape", "unsqueeze", "expand"}

# Each takes the trace, and then the arguments of torch's function of that name.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Tracer(Protocol):
    def value(self, x: Any) -> Value: ...
    def cast(self, x: Any, kind: str) -> Value: ...
    def apply(self, name: str, *operands: Any) -> Value: ...
    def load(self, array: Any, indices: tuple[Value, ...]) -> Value: ...
    def table(self, array: Any) -> Any: ...


def call(trace: Tracer, name: str, *args: Any, **kwargs: Any) -> Any:
    if name not in FUNCTIONS:
        raise TypeError(unsupported(name))
    try:
        return FUNCTIONS[name](trace, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(FUNCTIONS[name]).bind(trace, *args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"score_mod calls {name} in a way that sparge cannot trace ({error}). "
                "Give it just its operands, and use the result."
            ) from None
        raise


def unsupported(name: str) -> str:
    if name in _ND_OPS:
        advice = ELEMENTWISE_ONLY
    elif name.removesuffix("_") in FUNCTIONS:
        advice = f"Nothing changes in place there: use the result of {name[:-1]}."
    else:
        advice = (
            "Build it from operators, where, clamp, minimum, maximum, abs, sign, floor, ceil, "
            "round, exp, log, sqrt, pow, tanh, sigmoid, sin and cos, or look it up in a tensor."
        )
    return f"score_mod uses {name}, which sparge cannot trace. {advice}"


def _kind_of(dtype: Any) -> str:
    name = dtype_name(np.dtype(dtype) if isinstance(dtype, type) else dtype)
    name = {"float": "float32", "int": "int32"}.get(name, name)
    if name not in TABLE_TYPES:
        raise TypeError(f"score_mod casts to {name}. Cast to a float, an integer or bool instead.")
    return TABLE_TYPES[name][0]


def _to(t: Tracer, x: Any, *targets: Any, dtype: Any = None, **placement: Any) -> Value:
    """`Tensor.to`. Devices among the targets are ignored."""
    for target in targets:
        if isinstance(target, type | np.dtype) or type(target).__name__ == "dtype":
            dtype = target
        elif hasattr(target, "dtype"):
            dtype = target.dtype
    return t.value(x) if dtype is None else t.cast(x, _kind_of(dtype))


def _full_like(t: Tracer, x: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Value:
    return t.cast(fill_value, t.value(x).kind if dtype is None else _kind_of(dtype))


def _new_full(t: Tracer, x: Any, size: Any, fill_value: Any, **options: Any) -> Value:
    if size not in ((), []):
        raise TypeError(f"score_mod makes a tensor of size {size}. {ELEMENTWISE_ONLY}")
    return _full_like(t, x, fill_value, **options)


def _clamp(t: Tracer, input: Any, min: Any = None, max: Any = None) -> Value:
    x = t.value(input) if min is None else t.apply("maximum", input, min)
    return x if max is None else t.apply("minimum", x, max)


def _sign(t: Tracer, input: Any) -> Value:
    x = t.value(input)
    return t.cast(t.apply("sub", x > 0, x < 0), x.kind)


def _power(t: Tracer, input: Any, exponent: Any) -> Value:
    """Common constant exponents avoid `exp2(y * log2(x))`, which is slower and less exact."""
    if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):
        x = result = t.cast(input, "float") if isinstance(exponent, float) else t.value(input) * 1
        for _ in range(int(exponent) - 1):
            result = result * x
        return result
    if isinstance(exponent, float) and exponent == 0.5:
        return t.apply("sqrt", input)
    if isinstance(input, int | float) and input == 2 and t.value(exponent).kind == "float":
        return t.apply("exp2", exponent)
    return t.apply("pow", input, exponent)


def _divide(t: Tracer, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "trunc":
        a, b = t.value(input), t.value(other)
        if "float" in (a.kind, b.kind):
            return t.apply("div", a, b).trunc()
        return t.apply("where", (a < 0) ^ (b < 0), -1, 1) * (abs(a) // abs(b))
    if rounding_mode not in (None, "floor"):
        raise ValueError(f'rounding_mode is {rounding_mode!r}, not None, "trunc" or "floor".')
    return t.apply("floor_divide" if rounding_mode else "div", input, other)


def _rounding(name: str) -> Callable:
    def rounded(t: Tracer, input: Any) -> Value:
        x = t.value(input)
        if x.kind != "float":
            return x
        return t.apply("where", x < 0, x.ceil(), x.floor()) if name == "trunc" else t.apply(name, x)

    return rounded


def _min_or_max(name: str) -> Callable:
    def of_two(t: Tracer, input: Any, other: Any = 0, **options: Any) -> Value:
        if isinstance(other, int) or options:  # An integer is an axis.
            raise TypeError(
                f"score_mod uses {name[:3]} as a reduction, but it sees one score at a time. "
                f"Use {name}(a, b) for two values, or clamp for a value and a number."
            )
        return t.apply(name, input, other)

    return of_two


def _plain(name: str) -> Callable:
    if len(next(iter(OPERATIONS[name].values())).operands) == 1:
        return lambda t, input: t.apply(name, input)
    return lambda t, input, other: t.apply(name, input, other)


def _logical(name: str) -> Callable:
    return lambda t, input, other: t.apply(name, t.cast(input, "bool"), t.cast(other, "bool"))


FUNCTIONS |= {name: _plain(name) for name in OPERATIONS}
FUNCTIONS |= {name: _rounding(name) for name in ("floor", "ceil", "round", "trunc")}
FUNCTIONS |= {f"logical_{name}": _logical(f"bitwise_{name}") for name in ("and", "or", "xor")}
FUNCTIONS |= {
    "logical_not": lambda t, input: ~t.cast(input, "bool"),
    "gt": lambda t, input, other: t.apply("lt", other, input),
    "ge": lambda t, input, other: t.apply("le", other, input),
    "div": _divide,
    "fmod": lambda t, input, other: _sign(t, input) * (abs(t.value(input)) % abs(t.value(other))),
    "pow": _power,
    "square": lambda t, input: _power(t, input, 2),
    "reciprocal": lambda t, input: 1 / t.value(input),
    "rsqrt": lambda t, input: 1 / t.apply("sqrt", input),
    "sign": _sign,
    "min": _min_or_max("minimum"),
    "max": _min_or_max("maximum"),
    "clamp": _clamp,
    "clip": lambda t, x, a_min=None, a_max=None, min=None, max=None: _clamp(
        t, x, min if a_min is None else a_min, max if a_max is None else a_max
    ),
    "clamp_min": lambda t, input, min: _clamp(t, input, min),
    "clamp_max": lambda t, input, max: _clamp(t, input, None, max),
    "relu": lambda t, input, inplace=False: _clamp(t, input, 0),
    "where": lambda t, condition, input, other: t.apply("where", condition, input, other),
    "Tensor.where": lambda t, input, condition, other: t.apply("where", condition, input, other),
    "masked_fill": lambda t, input, mask, value: t.apply(
        "where", mask, t.cast(value, t.value(input).kind), input
    ),
    "full_like": _full_like,
    "zeros_like": lambda t, x, dtype=None, device=None: _full_like(t, x, 0, dtype),
    "ones_like": lambda t, x, dtype=None, device=None: _full_like(t, x, 1, dtype),
    "new_full": _new_full,
    "new_zeros": lambda t, x, size, **options: _new_full(t, x, size, 0, **options),
    "new_ones": lambda t, x, size, **options: _new_full(t, x, size, 1, **options),
    "to": _to,
    "astype": lambda t, x, dtype, copy=True: t.cast(x, _kind_of(dtype)),
    "clone": lambda t, input: t.value(input),
    "getitem": lambda t, table, index: t.table(table)[index],
    "embedding": lambda t, input, weight, **training: t.table(weight)[input],
}
_SYNONYMS = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide true_divide truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "pow": "power",
    "neg": "negative",
    "abs": "absolute fabs",
    "round": "rint around",
    "sigmoid": "expit special_expit",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "invert",
    "left_shift": "lshift bitwise_left_shift",
    "right_shift": "rshift bitwise_right_shift",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "float": "double half bfloat16",
    "int": "long",
    "to": "type type_as",
    "clone": "detach pos positive",
}
FUNCTIONS |= {x: FUNCTIONS[name] for name, others in _SYNONYMS.items() for x in others.split()}
