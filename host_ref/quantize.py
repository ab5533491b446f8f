"""Rounding to 8 bits. Rounded values come back in float32, with their scale applied."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

INT8_MAX, E4M3_MAX = np.float32(127), np.float32(448)
SCALED_RUN, SCALES_IN_RUN = 32, 4  # In each run of 32 keys, key j has scale j // 2 % 4.
LEAST_SHARE = 2.0**-18  # Of one column, in the squares of Q or of K
LEAST_VARIANCE = 2.0**-16  # Of a column's mean square. Any less is lost in rounding.
_PAIR = np.array([[1, 1], [1, -1]], np.float32)
ROTATION = np.kron(np.kron(_PAIR, _PAIR), _PAIR) / np.float32(8**0.5)  # Hadamard's
E4M3_MAX_BITS = 126


class Smoothing(NamedTuple):
    """Changes to Q and K that keep their products, and make them lose less in int8.

    K loses its mean. Each column of Q is multiplied by its `balance` and K's divided, so that both
    are equally large there. Then `ROTATION` spreads each column over its group of eight.
    """

    mean_key: NDArray
    balance: NDArray

    @classmethod
    def find(cls, q: NDArray, k: NDArray) -> "Smoothing":
        """From all queries of a KV head and its kept keys. A query has its own scale, so only its
        direction counts. That also keeps one that is huge or NaN from spoiling the others."""
        squares = np.square(q, dtype=np.float32).reshape(-1, q.shape[-1])
        norms = squares.sum(1, keepdims=True)
        of_q = np.where(_is_usable(norms), squares / norms, 0).sum(0, np.float64)
        mean, mean_square = (x.sum(0, np.float64) / max(len(k), 1) for x in (k, k * k))
        variance = np.fmax(mean_square - mean**2, LEAST_VARIANCE * mean_square)
        balance = (_shares(variance) / _shares(of_q)) ** 0.25
        return cls(mean.astype(np.float32), balance.astype(np.float32))

    def of_queries(self, q: NDArray) -> NDArray:
        return _rotate(q * self.balance)

    def of_keys(self, k: NDArray) -> NDArray:
        return _rotate((k - self.mean_key) / self.balance)


def round_e4m3(x: NDArray) -> NDArray:
    """For `|x|` up to 448: four significant bits, and steps of at least `2**-9`."""
    step = np.ldexp(np.float32(1), np.maximum(np.frexp(x)[1] - 4, -9))
    return np.rint(x / step) * step


def integer_exp2(x: NDArray) -> NDArray:
    """About `448 * 2**x`, for `x` up to 0: the e4m3 number whose bits are `126 + 8 * x`."""
    octave, eighths = np.divmod(np.maximum(np.rint(8 * x + E4M3_MAX_BITS), 0), 8)
    return np.where(octave == 0, 2 * eighths, 8 + eighths) * np.exp2(octave - 10)


def round_tokens(x: NDArray) -> NDArray:
    """With one scale for each."""
    return _round_int8(x, axes=(1,))


def round_keys(k: NDArray) -> NDArray:
    """`len(k)` must be a multiple of `SCALED_RUN`."""
    runs = k.reshape(len(k) // SCALED_RUN, -1, SCALES_IN_RUN, 2 * k.shape[1])
    return _round_int8(runs, axes=(1, 3)).reshape(k.shape)


def round_values(v: NDArray, absmax: NDArray) -> NDArray:
    """To e4m3, with one scale for each column, from that column's `absmax`."""
    scale = _scale(absmax, E4M3_MAX)
    return round_e4m3(v / scale) * scale


def head_scales(
    scale: float, scale_q: ArrayLike, scale_k: ArrayLike, q_heads: int, kv_heads: int
) -> NDArray:
    """`scale * scale_q * scale_k` for each query head."""
    of_keys = np.broadcast_to(np.asarray(scale_k, np.float32), kv_heads).repeat(q_heads // kv_heads)
    return np.float32(scale) * np.asarray(scale_q, np.float32) * of_keys


@np.errstate(all="ignore")
def dequantize(x: NDArray, scale: ArrayLike, dtype: np.dtype) -> NDArray:
    """Dequantizes fp8 `[batch, heads, tokens, dim]`, with one scale or one for each head."""
    return (x.astype(np.float32) * np.asarray(scale, np.float32).reshape(-1, 1, 1)).astype(dtype)


def _rotate(x: NDArray) -> NDArray:
    return (x.reshape(-1, len(ROTATION)) @ ROTATION).reshape(x.shape)


def _is_usable(total: NDArray) -> NDArray:
    return (total > 2.0**-120) & (total < 2.0**120)


def _shares(x: NDArray) -> NDArray:
    return np.where(_is_usable(total := x.sum()), np.maximum(x / total, LEAST_SHARE), 1)


def _round_int8(x: NDArray, axes: tuple[int, ...]) -> NDArray:
    scale = _scale(np.abs(x).max(axes, keepdims=True), INT8_MAX)
    return np.rint(x / scale) * scale


def _scale(absmax: NDArray, limit: np.float32) -> NDArray:
    return np.maximum(absmax / limit, np.finfo(np.float32).tiny)
