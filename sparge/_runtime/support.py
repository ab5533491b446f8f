"""The program of the kernels that depend on no dtype, and the one that stores host values."""

from collections.abc import Sequence

import numpy as np

from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program
from sparge._runtime.params import new_params

SUPPORT = Program("support.hip")


def store_values(
    device: Device, stream: int, values: Sequence[float], address: int, dtype: str = "float64"
) -> None:
    """Write values of eight bytes to the device, in stream order and without waiting."""
    params = new_params("StoreParams")
    launch = device.bind(SUPPORT, "store_values", params, 1, device.wave)
    for first in range(0, len(values), len(params.values)):
        words = np.array(values[first : first + len(params.values)], dtype).view(np.uint64).tolist()
        params.to, params.count = address + 8 * first, len(words)
        params.values[: len(words)] = words
        launch(stream)
