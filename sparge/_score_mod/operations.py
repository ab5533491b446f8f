"""The operations of a score_mod's program, each in NumPy and in C++ (see attention/score_mod.h)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# The kinds of values, under their C++ names, in the order of promotion.
KINDS: dict[str, type] = {"bool": np.bool_, "int": np.int32, "float": np.float32}
# For each dtype of a table: the kind of its values, and its type in C++.
TABLE_TYPES = {
    "bool": ("bool", "u8"),
    "int8": ("int", "signed char"),
    "uint8": ("int", "u8"),
    "int16": ("int", "short"),
    "uint16": ("int", "u16"),
    "int32": ("int", "int"),
    "uint32": ("int", "u32"),
    "int64": ("int", "i64"),
    "uint64": ("int", "i64"),
    "float16": ("float", "Half"),
    "bfloat16": ("float", "BrainFloat"),
    "float32": ("float", "float"),
    "float64": ("float", "double"),
}


class Overload(NamedTuple):
    """An operation for one kind of operand: its signature, NumPy function and C++ template."""

    operands: tuple[str, ...]
    result: str
    compute: Callable
    code: str


OPERATIONS: dict[str, dict[str, Overload]] = {}


def _define(name: str, kinds: str, compute: Callable, code: str, result: str = "") -> None:
    for kind in kinds.split():
        overload = Overload((kind,) * code.count("{}"), result or kind, compute, code)
        OPERATIONS.setdefault(name, {})[kind] = overload


def _in_float64(function: Callable) -> Callable:
    """Computes in float64: NumPy's float32 results vary by CPU, which could change an index."""
    return lambda *xs: function(*(x.astype(np.float64) for x in xs)).astype(np.float32)


def _to_int(x: NDArray) -> NDArray:
    return np.clip(np.nan_to_num(x), -(2.0**31), 2.0**31 - 128).astype(np.int32)


def _integer_power(base: NDArray, exponent: NDArray) -> NDArray:
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent).astype(np.int32))
    return np.where((exponent < 0) & (base != 1) & (base != -1), np.int32(0), power)


_ALL, _NUMBERS = "bool int float", "int float"
_define("bool", _ALL, lambda x: x != 0, "{} != 0", "bool")
_define("int", "bool int", lambda x: x.astype(np.int32), "int({})", "int")
_define("int", "float", _to_int, "to_int({})", "int")
_define("float", _ALL, lambda x: x.astype(np.float32), "float({})", "float")

for _name, _function, _sign in (("add", np.add, "+"), ("sub", np.subtract, "-")):
    _define(_name, "int", _function, f"int(u32({{}}) {_sign} u32({{}}))")  # Unsigned, to wrap
    _define(_name, "float", _function, f"{{}} {_sign} {{}}")
_define("add", "bool", np.logical_or, "{} || {}")
_define("mul", "bool", np.logical_and, "{} && {}")
_define("mul", "int", np.multiply, "int(u32({}) * u32({}))")
_define("mul", "float", np.multiply, "{} * {}")
_define("div", "float", np.divide, "{} / {}")
_define("floor_divide", _NUMBERS, np.floor_divide, "floor_divide({}, {})")
_define("remainder", _NUMBERS, np.remainder, "modulo({}, {})")
_define("pow", "int", _integer_power, "power({}, {})")
_define("pow", "float", _in_float64(np.power), "power({}, {})")
_define("neg", "int", np.negative, "int(0u - u32({}))")
_define("neg", "float", np.negative, "-{}")
_define("abs", _NUMBERS, np.abs, "absolute({})")
_define("minimum", _ALL, np.minimum, "minimum({}, {})")
_define("maximum", _ALL, np.maximum, "maximum({}, {})")

_define("bitwise_and", "bool int", np.bitwise_and, "{} & {}")
_define("bitwise_or", "bool int", np.bitwise_or, "{} | {}")
_define("bitwise_xor", "bool int", np.bitwise_xor, "{} ^ {}")
_define("bitwise_not", "bool", np.invert, "!{}")
_define("bitwise_not", "int", np.invert, "~{}")
_define("left_shift", "int", np.left_shift, "shift_left({}, {})")
_define("right_shift", "int", np.right_shift, "shift_right({}, {})")

_define("eq", _NUMBERS, np.equal, "equal({}, {})", "bool")
_define("ne", _NUMBERS, np.not_equal, "!equal({}, {})", "bool")
_define("lt", _NUMBERS, np.less, "less({}, {})", "bool")
_define("le", _NUMBERS, np.less_equal, "at_most({}, {})", "bool")
OPERATIONS["where"] = {x: Overload(("bool", x, x), x, np.where, "{} ? {} : {}") for x in KINDS}

_define("floor", "float", np.floor, "floor({})")
_define("ceil", "float", np.ceil, "-floor(-{})")
_define("round", "float", np.rint, "rint({})")
_define("sqrt", "float", np.sqrt, "sqrt({})")
_define("exp", "float", _in_float64(np.exp), "fast_exp2({} * LOG2_E)")
_define("exp2", "float", _in_float64(np.exp2), "fast_exp2({})")
_define("log", "float", _in_float64(np.log), "fast_log2({}) * LN_2")
_define("log2", "float", _in_float64(np.log2), "fast_log2({})")
_define("log1p", "float", _in_float64(np.log1p), "log_one_plus({})")
_define("tanh", "float", _in_float64(np.tanh), "fast_tanh({})")
_define("sigmoid", "float", _in_float64(lambda x: 1 / (1 + np.exp(-x))), "sigmoid({})")
_define("sin", "float", _in_float64(np.sin), "sine({})")
_define("cos", "float", _in_float64(np.cos), "cosine({})")
