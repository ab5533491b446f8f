"""The record of what a hook did with its proxies."""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparge._core.arrays import Array, check_strided, dtype_name, is_tensor
from sparge._score_mod.operations import KINDS, OPERATIONS, TABLE_TYPES
from sparge._score_mod.program import MAX_AXES, MAX_TABLES, PARAMETERS
from sparge._score_mod.proxies import Lookup, Value
from sparge._score_mod.watching import unwatched

_RANKS = {kind: rank for rank, kind in enumerate(KINDS)}
_PYTHON_TYPES: dict[str, Callable] = {"bool": bool, "int": int, "float": float}
_DTYPES: dict[Any, str] = {}  # Names, which NumPy is slow to give


class Load(NamedTuple):
    step: int
    array: Callable[[], Array]  # Gives None for a scalar that the hook made and dropped
    dtype: str
    indices: tuple[Value, ...]


class Trace:
    def __init__(self) -> None:
        self._steps: list[str] = []
        self._loads: list[Load] = []

    def parameters(self) -> list[Value]:
        return [Value(self, kind, f"v{i}") for i, kind in enumerate(PARAMETERS.values())]

    def value(self, x: Any) -> Value:
        """Of a proxy, a number, or an array with no axes."""
        if type(x) is Value:
            if x.trace is not self:
                raise TypeError("score_mod uses a value from an earlier call. Compute it afresh.")
            return x
        if isinstance(x, np.generic):
            x = x.item()
        for kind, python_type in ("float", float), ("bool", bool), ("int", int):
            if isinstance(x, python_type):
                return Value(self, kind, repr(python_type(x)))
        if not isinstance(x, Lookup | np.ndarray) and not is_tensor(x):
            raise TypeError(
                f"score_mod computes with a {type(x).__name__}. Use numbers, its own parameters, "
                "and elements of tensors or arrays."
            )
        if x.shape:
            raise TypeError(
                f"score_mod uses a tensor of shape {tuple(x.shape)} where one number is needed. "
                "Give it an index for each axis, as in table[head, q_idx]."
            )
        return self.load(self.table(x).array, ())

    def cast(self, x: Any, kind: str) -> Value:
        x = self.value(x)
        if x.kind == kind:
            return x
        word = self._word(x, kind if x.word[0] != "v" and kind == "float" else x.kind)
        return self._record(kind, f"{kind} {word}")

    def apply(self, name: str, *operands: Any) -> Value:
        """Promotes the operands to the first kind that holds them all and has the operation."""
        values = [self.value(x) for x in operands]
        rank = max([_RANKS[x.kind] for x in values[name == "where" :]])
        forms = OPERATIONS[name]
        for kind in tuple(KINDS)[rank:]:
            if form := forms.get(kind):
                pairs = zip(values, form.operands, strict=True)
                words = " ".join([self._word(x, wanted) for x, wanted in pairs])
                return self._record(form.result, f"{name} {words}")
        raise TypeError(
            f"score_mod applies {name} to a float, but it needs integers or bools. Cast with "
            ".int(), or put comparisons in brackets, as in (a < b) & (c < d)."
        )

    def table(self, array: Array) -> Lookup:
        array = unwatched(array)
        check_table(array)
        return Lookup(self, array)

    def load(self, array: Array, indices: tuple[Value, ...]) -> Value:
        dtype = table_dtype(array)
        kind = TABLE_TYPES[dtype][0]
        if indices or not _is_lone_host_array(array):
            self._loads.append(Load(len(self._steps), lambda: array, dtype, indices))
            return self._record(kind, "")
        # If nobody keeps it, as with torch.tensor(0.0), it is a constant, and fit for any device.
        self._loads.append(Load(len(self._steps), weakref.ref(array), dtype, ()))
        return self._record(kind, f"{kind} {_PYTHON_TYPES[kind](array.item())!r}")

    def finish(self, result: Value) -> tuple[str, tuple[Array, ...]]:
        """The program's text, and its tables."""
        if result.kind != "float" or not self._steps or result.word != self._last_word():
            self._record("float", f"float {self._word(result, 'float')}")
        tables: dict[int, Array] = {}
        for step, find_array, dtype, indices in self._loads:
            if (array := find_array()) is not None:
                tables.setdefault(id(array), array)
                words = [str(list(tables).index(id(array))), dtype]
                words += [self._word(x, "int") for x in indices]
                self._steps[step] = f"load {' '.join(words)}"
        self._loads.clear()  # They refer to this trace, and a cycle would keep the tables alive.
        if len(tables) > MAX_TABLES:
            raise ValueError(
                f"score_mod looks values up in {len(tables)} tensors, and {MAX_TABLES} is the "
                "most. Stack some of them into one."
            )
        return ";".join(self._steps), tuple(tables.values())

    def _word(self, x: Value, kind: str) -> str:
        """For `x` as an operand of this kind."""
        if x.word[0] == "v":
            return x.word if x.kind == kind else self._record(kind, f"{kind} {x.word}").word
        number = float(x.word == "True") if x.kind == "bool" else float(x.word)
        if kind == "int" and not -(2**31) <= number < 2**31:
            raise ValueError(
                f"score_mod uses the integer {x.word}, but its integers have 32 bits. "
                "Use a smaller one, or a float."
            )
        return repr(_PYTHON_TYPES[kind](number))

    def _record(self, kind: str, step: str) -> Value:
        self._steps.append(step)
        return Value(self, kind, self._last_word())

    def _last_word(self) -> str:
        return f"v{len(PARAMETERS) + len(self._steps) - 1}"


def table_dtype(array: Array) -> str:
    if array.dtype not in _DTYPES:
        _DTYPES[array.dtype] = dtype_name(array.dtype)
    return _DTYPES[array.dtype]


def check_table(array: Array) -> None:
    check_strided("A table of score_mod", array)
    if table_dtype(array) not in TABLE_TYPES:
        raise TypeError(
            f"score_mod looks a value up in a tensor of {table_dtype(array)}. "
            f"Convert it to one of {', '.join(TABLE_TYPES)}."
        )
    if array.ndim > MAX_AXES or not 0 < math.prod(array.shape) < 2**31:
        raise ValueError(
            f"score_mod looks a value up in a tensor of shape {tuple(array.shape)}, but a table "
            f"has at most {MAX_AXES} axes, and from 1 to 2**31 - 1 elements. Merge or drop axes."
        )


def _is_lone_host_array(x: Array) -> bool:
    return x.base is None if isinstance(x, np.ndarray) else x.is_cpu and x._base is None
