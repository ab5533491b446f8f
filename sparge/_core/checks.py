"""Checks of single options."""

import sys
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from host_ref.geometry import SIDES, Range
from sparge._core.arrays import (
    Place,
    describe_place,
    dtype_name,
    has_values,
    is_array,
    is_gpu,
    is_tensor,
    native_backend,
    refuse_proxy,
    to_numpy,
)
from sparge._core.derivatives import is_differentiated, refuse_derivatives
from sparge._core.torch_modes import is_in_graph, is_traced

# One number, or one for each head or sequence: a tuple, or a GPU tensor that is read there.
ScalarOrArray = Any
BLOCK_SIZES = (64, 128)
DenseRanges = tuple[Range, ...]
MAX_RANGES = 32  # As in params.h


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}."
        )


def as_flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, (np.bool_, Integral)) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}.")


def _item(name: str, value: Any) -> Any:
    """The number in an array with no axes, which may wait for a device. Other values stay."""
    refuse_proxy(name, value)
    if not is_array(value) or value.ndim != 0:
        return value
    if is_tensor(value) and is_in_graph(value):
        raise TypeError(
            f"{name} is a tensor, whose value cannot be read while torch traces, transforms or "
            "captures this call. Pass a Python number."
        )
    if is_tensor(value) and is_differentiated([value]):
        raise TypeError(f"{name} needs a gradient, but sparge takes it for a constant. Detach it.")
    return value.item()


def _is_symbolic(value: Any, kind: str) -> bool:
    """Whether it is a `SymInt` or a `SymFloat`: what a tracer makes of a dynamic length."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, kind))


def as_block_size(name: str, value: Any) -> int:
    value = value if type(value) is int else _item(name, value)
    if not isinstance(value, (int, np.integer)) or value not in BLOCK_SIZES:
        raise ValueError(f"{name} is {value!r}, but a block has 64 or 128 rows.")
    return int(value)


def as_real(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        value = float(value) if _is_symbolic(value, "SymFloat") else _item(name, value)
        if type(value) not in (int, float):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    if value != value:
        raise ValueError(f"{name} is NaN, but must be a number.")
    return float(value)


def as_scalar_or_array(name: str, value: Any, check: Callable[[Any], Any]) -> ScalarOrArray:
    """Passes each number through `check`, except in a tensor that is traced or on a GPU."""
    if value is None or isinstance(value, (int, float)):
        return check(value)
    if is_tensor(value) and (is_gpu(value.device) or is_traced() or not has_values(value)):
        if value.ndim > 1:
            raise ValueError(
                f"{name} has shape {list(value.shape)}, but may have one axis at most."
            )
        return value
    if is_tensor(value):
        refuse_derivatives([value])  # No op will see it.
    refuse_proxy(name, value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return tuple(check(item) for item in value)
    return check(value)


def count_values(values: ScalarOrArray) -> int:
    return values.numel() if is_tensor(values) else len(known_values(values))


def check_values_place(name: str, values: ScalarOrArray, place: Place) -> None:
    if not isinstance(values, tuple) and values.device != place:
        raise ValueError(
            f"{name} is a tensor on {values.device}, but q is {describe_place(place)}. "
            f"Move {name} there, or pass a list."
        )


def read_values(values: ScalarOrArray) -> NDArray:
    """As float64, with NaN for None. Waits for the device."""
    return np.asarray(to_numpy(values) if is_tensor(values) else values, np.float64)


def check_count(name: str, values: ScalarOrArray, count: int, unit: str, place: Place) -> None:
    if values is None or isinstance(values, (int, float)):
        return
    check_values_place(name, values, place)
    if (length := count_values(values)) not in (1, count):
        raise ValueError(
            f"{name} has {length} values, but needs one, or one for each of {count} {unit}."
        )


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        if _is_symbolic(value, "SymInt"):
            return value
        if type(value := _item(name, value)) is not int:
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    return value if type(value) is int else int(value)


def as_count(name: str, value: Any, least: int = 0) -> int:
    if (count := as_integer(name, value)) < least:
        raise ValueError(f"{name} is {count}, but must be at least {least}.")
    return count


def as_integers(name: str, value: Any) -> ScalarOrArray:
    values = as_scalar_or_array(name, value, lambda item: as_integer(name, item))
    if is_tensor(values) and "int" not in dtype_name(values.dtype):
        raise TypeError(f"{name} must hold integers, not {dtype_name(values.dtype)}.")
    return values


def known_values(values: ScalarOrArray) -> tuple[Any, ...]:
    """Those that can be checked: none of a tensor."""
    if isinstance(values, tuple):
        return values
    return () if values is None or is_tensor(values) else (values,)


def lie_together(place: Place, other: Place) -> bool:
    """On one device, or on the host, where arrays may be of either kind."""
    return place == other or {*map(native_backend, (place, other))} == {"host"}


def check_place(what: str, name: str, place: Place, q_place: Place) -> None:
    if not lie_together(place, q_place):
        raise ValueError(
            f"{what} is {describe_place(place)}, but q is {describe_place(q_place)}. "
            f"Move it there once with {name}.to(device)."
        )


def as_dense_ranges(value: Any) -> DenseRanges:
    """From pairs, slices or ranges, or from triples that end in a side."""
    if not isinstance(value, (list, tuple)):
        raise TypeError(
            f"dense_ranges must be a list of (start, stop) pairs, not {type(value).__name__}. "
            "The last 226 tokens are [(-226, None)]."
        )
    if len(value) > MAX_RANGES:
        raise ValueError(
            f"dense_ranges has {len(value)} ranges, but the limit is {MAX_RANGES}. Join some."
        )
    return tuple(_as_range(item) for item in value)


def _as_range(item: Any) -> Range:
    if isinstance(item, (list, tuple)) and len(item) == 3 and isinstance(item[2], str):
        check_choice("The side of a range in dense_ranges", item[2], SIDES)
        return *_as_bounds(item[:2]), item[2]
    return _as_bounds(item)


def _as_bounds(item: Any) -> tuple[int, int | None]:
    bounds = item
    if isinstance(item, (slice, range)) and item.step in (None, 1):
        bounds = item.start, item.stop
    if isinstance(bounds, (list, tuple)):
        bounds = [_item("A bound in dense_ranges", x) for x in bounds]
    if (
        not isinstance(bounds, (list, tuple))
        or len(bounds) != 2
        or not all(x is None or (isinstance(x, Integral) and type(x) is not bool) for x in bounds)
    ):
        raise TypeError(
            f"dense_ranges holds {item!r}, but each item must be a (start, stop) pair of integers "
            "or None, with no step. The last 226 tokens are [(-226, None)]."
        )
    start, stop = int(bounds[0] or 0), None if bounds[1] is None else int(bounds[1])
    if stop is not None and (stop == 0 or ((start < 0) == (stop < 0) and stop <= start)):
        raise ValueError(
            f"dense_ranges holds {item!r}, which is empty. A stop of None means the end."
        )
    return start, stop
