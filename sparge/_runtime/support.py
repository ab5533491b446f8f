"""The small kernels of `support.hip` that stand alone."""

import math
from collections.abc import Sequence

import numpy as np

from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program
from sparge._runtime.params import new_params

SUPPORT = Program("support.hip")


def encode_lut(
    device: Device, stream: int, shape: Sequence[int], block_map: int, lut: int, counts: int
) -> None:
    params = new_params("EncodeLutParams")
    params.block_map, params.lut, params.valid_block_num = block_map, lut, counts
    params.nk = shape[-1]
    device.bind(SUPPORT, "encode_lut", params, math.prod(shape[:-1]), device.wave)(stream)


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
