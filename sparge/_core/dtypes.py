"""The dtypes of inputs and outputs, by name."""

from typing import Any

import numpy as np

from sparge._core.arrays import dtype_name

GPU_DTYPES = ("float16", "bfloat16")
HOST_DTYPES = (*GPU_DTYPES, "float32")
FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")


def output_dtype(dtype: str) -> str:
    return "bfloat16" if dtype in FP8_DTYPES else dtype


def as_out_dtype(value: Any) -> str | None:
    if value is None:
        return None
    name = dtype_name(np.dtype(value) if isinstance(value, type) else value)
    if name not in HOST_DTYPES:
        raise TypeError(f"out_dtype is {value!r}, but must be {' or '.join(GPU_DTYPES)}.")
    return name
