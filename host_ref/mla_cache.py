"""The formats of MLA's cache. All of a token's values are its key, and the first 512 its value."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host_ref.quantize import E4M3_MAX

V_DIM = 512
SMALLEST_SCALE = 2.0**-100


class Scales(IntEnum):
    """As in mla/format.h."""

    NONE = 0
    FLOAT = 1  # A float32 for each 128 FP8 values, behind them
    E8M0 = 2  # An exponent for each 64. A page has all its tokens, and then 8 such bytes for each.


class CacheFormat(NamedTuple):
    """A token is `fp8_columns` of OCP e4m3, and then the rest of its `qk_dim` values in 16 bits."""

    qk_dim: int
    fp8_columns: int = 0
    scales: Scales = Scales.NONE

    @property
    def scale_columns(self) -> int:
        return 64 if self.scales == Scales.E8M0 else 128

    @property
    def scale_bytes(self) -> int:
        return {Scales.NONE: 0, Scales.FLOAT: 16, Scales.E8M0: 8}[self.scales]

    @property
    def value_bytes(self) -> int:
        return 2 * self.qk_dim - self.fp8_columns

    @property
    def width(self) -> int:
        """The last axis of a cache: bytes with FP8, and otherwise values."""
        return self.value_bytes + self.scale_bytes if self.fp8_columns else self.qk_dim


V32, V4 = CacheFormat(576, 512, Scales.FLOAT), CacheFormat(512, 448, Scales.E8M0)
FP8_FORMATS = V32, V4, CacheFormat(576, 576)
PLAIN_FORMATS = CacheFormat(576), CacheFormat(512)


@np.errstate(all="ignore")
def pack_fp8(tokens: NDArray, form: CacheFormat) -> NDArray:
    """Floats as `V32` or `V4`. `scale = 2**ceil(log2(absmax / 448))`."""
    import ml_dtypes

    outer, columns = tokens.shape[:-1], form.fp8_columns
    run_shape = columns // form.scale_columns, form.scale_columns
    runs = tokens[..., :columns].astype(np.float32).reshape(*outer, *run_shape)
    needed = np.maximum(np.abs(runs).max(-1).astype(np.float64) / E4M3_MAX, SMALLEST_SCALE)
    scales = np.where(np.isfinite(needed), 2 ** np.ceil(np.log2(needed)), np.nan).astype(np.float32)
    fp8 = (runs / scales[..., None]).astype(ml_dtypes.float8_e4m3fn).reshape(*outer, columns)
    fp8, rope = _bytes(fp8), _bytes(tokens[..., columns:].astype(ml_dtypes.bfloat16))
    if form.scales == Scales.FLOAT:
        return np.concatenate([fp8, _bytes(scales), rope], -1)
    exponents = np.zeros((*outer, form.scale_bytes), np.uint8)
    exponents[..., :-1] = _bytes(scales.astype(ml_dtypes.float8_e8m0fnu))
    fields = np.concatenate([fp8, rope], -1), exponents
    return np.concatenate([*map(_whole_pages, fields)], 1).reshape(*outer, form.width)


@np.errstate(all="ignore")
def read_tokens(cache: NDArray, form: CacheFormat, page: NDArray, index: NDArray) -> NDArray:
    """These tokens of `[pages, page_size, width]`, as `[n, qk_dim]`. FP8 gives bfloat16."""
    import ml_dtypes

    if not (columns := form.fp8_columns):
        return cache[page, index]
    scales: NDArray = np.ones((1, 1), np.float32)
    if form.scales == Scales.E8M0:
        tokens = _read_in_page(cache, page, index * form.value_bytes, form.value_bytes)
        start = cache.shape[1] * form.value_bytes + index * form.scale_bytes
        scales = _read_in_page(cache, page, start, form.scale_bytes - 1)
        scales = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    else:
        tokens = _bytes(cache[page, index])
    if form.scales == Scales.FLOAT:
        scales = tokens[:, columns : columns + form.scale_bytes].view(np.float32)
    values = tokens[:, :columns].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    values *= scales.repeat(columns // scales.shape[1], 1)
    rope = tokens[:, tokens.shape[1] - 2 * (form.qk_dim - columns) :].view(ml_dtypes.bfloat16)
    return np.concatenate([values.astype(rope.dtype), rope], 1)


def _bytes(x: NDArray) -> NDArray:
    return np.ascontiguousarray(x).view(np.uint8)


def _whole_pages(x: NDArray) -> NDArray:
    return x.reshape(len(x), np.prod(x.shape[1:]))


def _read_in_page(cache: NDArray, page: NDArray, start: NDArray, count: int) -> NDArray:
    """`count` bytes of each page, as if its rows were one."""
    row, column = np.divmod(start[:, None] + np.arange(count), cache.shape[2])
    return _bytes(cache[page[:, None], row, column])
