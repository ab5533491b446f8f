"""Brings a `ScalarOrArray` to the device, with no wait for it."""

import math

from sparge._core.checks import ScalarOrArray
from sparge._runtime.session import Session
from sparge._runtime.support import store_values

# The kernels' `ScalarOrArray`: the address of float64 values, or 0 and the one value for all.
DeviceValues = tuple[int, float]


def value_fields(*paths: str) -> list[str]:
    """The fields that `DeviceValues` fill, for the `ScalarOrArray` at each path."""
    return [f"{path}.{field}" for path in paths for field in ("each", "all")]


def send(
    session: Session, values: ScalarOrArray, count: int, none: float = math.nan
) -> DeviceValues:
    """For `count` heads or sequences. `none` takes the place of None."""
    if values is None:
        return 0, none
    if isinstance(values, (float, int)):
        return 0, values
    if not isinstance(values, tuple):
        return session.address_of(values.detach().double().expand(count)), 0
    if len(values) == 1:
        return send(session, values[0], count, none)
    address = session.scratch(8 * count)
    numbers = [none if x is None else x for x in values]
    store_values(session.device, session.stream, numbers, address)
    return address, 0


def send_integers(session: Session, values: ScalarOrArray) -> tuple[int, int]:
    """The kernels' `Integers`: the address, or 0, and the bytes of one."""
    if values is None or not len(values):
        return 0, 8
    if not isinstance(values, tuple):
        return session.address_of(values), values.element_size()
    address = session.scratch(8 * len(values))
    store_values(session.device, session.stream, values, address, "int64")
    return address, 8
