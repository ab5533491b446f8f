"""The proxies that a score_mod gets in place of tensors. Each use is recorded or refused."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from sparge._core.arrays import Array
from sparge._score_mod.functions import ELEMENTWISE_ONLY, FUNCTIONS, Tracer, call, unsupported
from sparge._score_mod.operations import KINDS


class ArrayConversionError(TypeError):
    """NumPy tried to convert a proxy, as it does with an index."""


class Proxy:
    __slots__ = ("trace",)
    trace: Tracer
    device = None  # So that `x.to(score.device)` and `device=score.device` do nothing

    if TYPE_CHECKING:  # They are set below.
        __lt__ = __gt__ = __mul__ = __mod__ = __xor__ = __floordiv__ = __rtruediv__ = call  # type: Any
        __abs__ = __invert__ = call  # type: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple, kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name.startswith("__"):
            name = name.strip("_")
        elif name == "where" and "Tensor" in function.__qualname__:
            name = "Tensor.where"
        trace = find_trace((*args, *kwargs.values()))
        if trace is None:
            raise TypeError(unsupported(name))
        return call(trace, name, *args, **kwargs)

    def __array_ufunc__(self, function: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            raise TypeError(f"score_mod uses {function.__name__}.{method}. {ELEMENTWISE_ONLY}")
        return call(self.trace, function.__name__, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: tuple, kwargs: Any) -> Any:
        return call(self.trace, function.__name__, *args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArrayConversionError

    def __getattr__(self, name: str) -> Callable:
        if name not in FUNCTIONS:
            raise AttributeError(unsupported(name))
        return partial(call, self.trace, "Tensor.where" if name == "where" else name, self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "score_mod needs the truth of a value that differs from score to score, as in `if`, "
            "`and`, `or`, `not`, `a < b < c`, min() or max(). Use where(condition, a, b), "
            "the operators &, | and ~, minimum and maximum, from torch or NumPy."
        )

    def __float__(self) -> NoReturn:
        raise TypeError(
            "score_mod needs a Python number for a value that differs from score to score, as in "
            "math.exp(x), float(x), int(x) or x.item(). Use torch's or NumPy's functions, such as "
            "torch.exp(x), and cast with x.float(), x.int() or x.astype(dtype)."
        )

    __int__ = __floor__ = __ceil__ = __trunc__ = item = __float__

    def __index__(self) -> NoReturn:
        raise TypeError(
            "score_mod uses a value that differs from score to score as a Python index or key, as "
            "in a_list[head], a slice, a dict, a set or range(). Put the numbers into a tensor or "
            "an array beforehand, and look one up, as in table[head]."
        )

    __hash__ = __index__

    def __iter__(self) -> NoReturn:
        raise TypeError(f"score_mod loops over a traced value. {ELEMENTWISE_ONLY}")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("score_mod assigns to an element. Use where(condition, new, old) instead.")

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other


class Value(Proxy):
    """One number. `text` is its text in the program: a name such as `v7`, or a literal."""

    __slots__ = ("kind", "text")
    shape, ndim = (), 0

    def __init__(self, trace: Tracer, kind: str, text: str) -> None:
        self.trace, self.kind, self.text = trace, kind, text

    @property
    def dtype(self) -> Any:
        dtype: np.dtype = np.dtype(KINDS[self.kind])
        return getattr(sys.modules["torch"], dtype.name) if "torch" in sys.modules else dtype

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(f"score_mod indexes a single number. {ELEMENTWISE_ONLY}")

    def __repr__(self) -> str:
        return f"<traced {self.kind}>"


class TableProxy(Proxy):
    """A table that still lacks an index for some of its axes."""

    __slots__ = ("array", "indices")

    def __init__(self, trace: Tracer, array: Array, indices: tuple[Value, ...] = ()) -> None:
        self.trace, self.array, self.indices = trace, array, indices

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[len(self.indices) :])

    def __getitem__(self, index: Any) -> Proxy:
        indices = self.indices + tuple(map(self._index, _as_tuple(index)))
        if len(indices) > self.array.ndim:
            raise TypeError(
                f"score_mod gives {len(indices)} indices to a table of shape "
                f"{tuple(self.array.shape)}. Give one for each axis."
            )
        if len(indices) < self.array.ndim:
            return TableProxy(self.trace, self.array, indices)
        return self.trace.load(self.array, indices)

    def _index(self, x: Any) -> Value:
        if x is None or x is ... or isinstance(x, slice | list):
            raise TypeError(
                "score_mod indexes a table with a slice, a list, None or `...`, but it can look up "
                "only single numbers. Give an integer for each axis, as in table[head, q_idx]."
            )
        value = self.trace.value(x)
        if value.kind != "int":
            raise TypeError(f"score_mod indexes a table with a {value.kind}. Cast it with .int().")
        return value


def find_trace(items: Any) -> Tracer | None:
    for x in _as_tuple(items):
        if isinstance(x, Proxy):
            return x.trace
        if isinstance(x, slice):
            x = x.start, x.stop, x.step
        if isinstance(x, tuple | list) and (trace := find_trace(tuple(x))):
            return trace
    return None


def _as_tuple(x: Any) -> tuple:
    return x if isinstance(x, tuple) else (x,)


def _add_operator(name: str, is_reflected: bool = False) -> None:
    def method(self: Proxy, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        return call(self.trace, name, *operands)

    setattr(Proxy, f"__{'r' * is_reflected}{name}__", method)


for _name in ("neg", "pos", "abs", "invert", "round", "eq", "ne", "lt", "le", "gt", "ge"):
    _add_operator(_name)
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
for _name in (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift"):
    _add_operator(_name)
    _add_operator(_name, is_reflected=True)
