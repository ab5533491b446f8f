"""Layouts and strides, and checks of the shapes of q, k and v."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from host_ref.geometry import count_blocks
from sparge._core.arrays import Array

MAX_DIM = 256
LAYOUTS = ("BHSD", "BSHD")
MAX_TOKENS = 2**29  # Kernels add token indices and offsets in 32 bits.
MAX_BLOCKS = 2**29  # Of Q or of K over all heads; they number workgroups in 32 bits.
SMALLEST_SCALE = 1e-30  # Below this a scale may round to zero in the exponent.
MAX_SCALE = 1e38  # Finite in float32
MAX_STRIDE = 2**39  # Elements; TMA's limit.


class Strides(NamedTuple):
    """In elements. The last axis is contiguous."""

    batch: int
    head: int
    token: int
    is_varlen: bool = False  # Whether a sequence starts at its entry of cu_seqlens
    start: int | None = None  # The step of that entry, if it is not `token`

    def as_varlen(self) -> "Strides":
        return Strides(0, self.head, self.token, True)

    def with_packed_heads(self, group: int) -> "Strides":
        """For one token: so many heads become the tokens of one head."""
        return Strides(self.batch, self.head * group, self.head, self.is_varlen, self.token)


def to_bhsd(axes: Sequence[int], layout: str) -> tuple[int, ...]:
    """Reorders a shape or strides from `layout` to BHSD, and equally back."""
    return tuple(axes) if layout == "BHSD" else (axes[0], axes[2], axes[1], axes[3])


def contiguous_strides(shape: Sequence[int], layout: str) -> Strides:
    """Those of a contiguous array whose shape, in `layout`, is given."""
    return as_strides([math.prod(shape[axis + 1 :]) for axis in range(4)], layout)


def as_strides(steps: Sequence[int], layout: str) -> Strides:
    batch, head, token, _ = to_bhsd(steps, layout)
    return Strides(batch, head, token)


def as_bhsd(x: Array, layout: str) -> Array:
    """A BHSD view of an array in `layout`, and equally back."""
    return x if layout == "BHSD" else x.swapaxes(1, 2)


def broadcasts(shape: Sequence[int], whole: Sequence[int]) -> bool:
    sizes = zip(shape[::-1], whole[::-1])  # noqa: B905
    return len(shape) <= len(whole) and all([n == 1 or n == full for n, full in sizes])


def check_size(what: str, batch: int, heads: int, tokens: int) -> None:
    if tokens > MAX_TOKENS or batch * heads * count_blocks(tokens, 64) > MAX_BLOCKS:
        raise ValueError(
            f"{what}, which is too large: the limits are {MAX_TOKENS:,} tokens in a head and "
            f"{MAX_BLOCKS:,} blocks in all. Split the call."
        )


def check_shape(name: str, shape: Sequence[int], layout: str) -> tuple[int, ...]:
    """Returns it in BHSD."""
    if len(shape) != 4 or 0 in shape:
        raise ValueError(
            f"{name} has shape {list(shape)}, but needs four axes ({layout}), none empty."
            + (" Three serve only with cu_seqlens_q and cu_seqlens_k." if len(shape) == 3 else "")
        )
    if (dim := shape[3]) % 8 or dim > MAX_DIM:
        raise ValueError(
            f"{name} has a head size of {dim}, but it must be a multiple of 8 up to {MAX_DIM}."
            + (" Pad it with zeros, and pass the scale of the real size." if dim < MAX_DIM else "")
        )
    return to_bhsd(shape, layout)


def check_shapes_agree(shapes: list[tuple[int, ...]], layout: str, has_pages: bool = False) -> None:
    q, k, v = shapes[0], shapes[1], shapes[-1]
    if q[0] != k[0] and not has_pages:
        raise ValueError(f"q has a batch of {q[0]} and k of {k[0]}, but they must be equal.")
    if q[3] != k[3]:
        raise ValueError(f"q has a head size of {q[3]} and k of {k[3]}, but they must be equal.")
    if q[1] % k[1]:
        axes, other = ("seq, heads", "BSHD") if layout == "BHSD" else ("heads, seq", "BHSD")
        raise ValueError(
            f"q has {q[1]} heads and k has {k[1]}, but q's count must be a multiple of k's. "
            f'If the tensors are [batch, {axes}, dim], pass layout="{other}".'
        )
    if v[:3] != k[:3]:
        raise ValueError(
            f"k has shape {list(to_bhsd(k, layout))} and v has {list(to_bhsd(v, layout))}, "
            "but they may differ only in the head size."
        )
