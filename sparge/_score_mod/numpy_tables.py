"""Traces NumPy tables. `ndarray[proxy]` cannot be overridden, so arrays are swapped for views."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from sparge._core.arrays import Array
from sparge._score_mod.proxies import find_trace


class TracedArray(np.ndarray):
    original: np.ndarray | None = None  # None in an array that the score_mod computes from one

    def __getitem__(self, index: Any) -> Any:
        trace = find_trace(index)
        return trace.table(self)[index] if trace else super().__getitem__(index)


def original_array(x: Array) -> Array:
    if not isinstance(x, TracedArray):
        return x
    if x.original is None:
        x.original = x.view(np.ndarray)
    return x.original


def with_traced_arrays(x: Any, copies: dict[int, Any]) -> Any:
    """A copy of a function, in which the arrays that it or its helpers name are `TracedArray`."""
    if id(x) in copies:
        return copies[id(x)]
    if isinstance(x, np.ndarray) and x.ndim:
        view = x.view(TracedArray)
        view.original = x
        return view
    if isinstance(x, partial):
        args = [with_traced_arrays(item, copies) for item in x.args]
        return partial(with_traced_arrays(x.func, copies), *args, **_each(x.keywords, copies))
    if isinstance(x, MethodType):
        return MethodType(with_traced_arrays(x.__func__, copies), x.__self__)
    if isinstance(x, FunctionType) and str(x.__module__).split(".")[0] not in ("numpy", "torch"):
        return _copy_function(x, copies)
    return x


def _copy_function(f: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """The copy is registered before it is filled in, since a function may be recursive."""
    scope, cells = dict(f.__globals__), tuple(CellType() for _ in f.__closure__ or ())
    copy = copies[id(f)] = FunctionType(f.__code__, scope, f.__name__, None, cells)
    scope |= _each({name: scope[name] for name in _names(f.__code__) if name in scope}, copies)
    for cell, source in zip(cells, f.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable that has no value yet
            cell.cell_contents = with_traced_arrays(source.cell_contents, copies)
    copy.__defaults__ = tuple(with_traced_arrays(x, copies) for x in f.__defaults__ or ())
    copy.__kwdefaults__ = _each(f.__kwdefaults__ or {}, copies)
    copy.__dict__.update(f.__dict__)
    return copy


def _each(items: dict[str, Any], copies: dict[int, Any]) -> dict[str, Any]:
    return {name: with_traced_arrays(x, copies) for name, x in items.items()}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
