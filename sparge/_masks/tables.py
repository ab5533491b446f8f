"""`MaskTables`: the arrays of a token mask. `host_ref.token_mask` says what they mean."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from host_ref.geometry import count_blocks
from host_ref.token_mask import BLKK, BLKQ, Bias, HeadMask
from sparge._core.arrays import Array, dtype_name, to_numpy

BIAS_DTYPES = "float16", "bfloat16", "float32"
MASK_DTYPES = None, "bool", *BIAS_DTYPES  # In the order of the kernels' `MaskDtype`


class MaskLayout(NamedTuple):
    """What a plan must know of the tables. Along an axis of 1 they broadcast."""

    batch: int
    heads: int
    range_batch: int = 0  # 0 without key ranges
    bias_shape: tuple[int, ...] = ()
    bias_dtype: str | None = None


class MaskTables(NamedTuple):
    """A map that remembers its mask keeps only `blocks`. The names are part of stored formats."""

    blocks: Array  # int32 [B, H, nq, nk]
    extents: Array = None  # int32 [B, H, nq, 2]
    lut: Array = None  # These two are as in a `BlockMap` of the blocks that are not empty.
    counts: Array = None
    bits: Array = None  # int64 [at least 1, BLKQ]
    row_offsets: Array = None  # float32, with the first three axes of `bias`; or None
    key_ranges: Array = None  # int32 [B, Sq, 2], or None
    bias: Array = None  # [B, H, Sq, Sk], where any axis may be 1; or None

    @property
    def layout(self) -> MaskLayout:
        ranges, bias = self.key_ranges, self.bias
        of_bias = ((), None) if bias is None else (tuple(bias.shape), dtype_name(bias.dtype))
        batch, heads = self.blocks.shape[:2]
        return MaskLayout(batch, heads, 0 if ranges is None else ranges.shape[0], *of_bias)

    def map_arrays(self, change: Callable[[Array], Array]) -> "MaskTables":
        return MaskTables(*[x if x is None else change(x) for x in self])

    def check(self, sq: int, sk: int) -> None:
        """That they belong together, so that no kernel reads outside one."""
        rows = *self.blocks.shape[:2], count_blocks(sq, BLKQ)
        whole = *rows, count_blocks(sk, BLKK)
        needed = [
            (self.blocks, whole, "int32"),
            (self.extents, (*rows, 2), "int32"),
            (self.lut, whole, "int32"),
            (self.counts, rows, "int32"),
            (self.bits, (max(len(self.bits), 1), BLKQ), "int64"),
        ]
        if (ranges := self.key_ranges) is not None:
            needed.append((ranges, (rows[0] if len(ranges) > 1 else 1, sq, 2), "int32"))
        if (bias := self.bias) is not None:
            sizes = zip(bias.shape, (*rows[:2], sq, sk), strict=True)
            shape, dtype = tuple(full if n > 1 else 1 for n, full in sizes), dtype_name(bias.dtype)
            needed.append((bias, shape, dtype if dtype in BIAS_DTYPES else "float32"))
            needed.append((self.row_offsets, shape[:3], "float32"))
        if any((tuple(x.shape), dtype_name(x.dtype)) != (*kind,) for x, *kind in needed):
            raise ValueError("The arrays of this TokenMask do not fit together. Make it again.")

    def head_masks(self, batch: int, sq: int, sk: int) -> list[list[HeadMask]]:
        """For each sequence: one for each head, or one for all. It waits for the device."""
        x = self.map_arrays(to_numpy)
        bits = None if x.bits is None else x.bits.view(np.uint64)

        def of_head(b: int, h: int) -> HeadMask:
            ranges = None if x.key_ranges is None else x.key_ranges[b % len(x.key_ranges)]
            bias = None if x.bias is None else bias_of_head(x.bias, x.row_offsets, (b, h), sq, sk)
            return HeadMask(x.blocks[b % len(x.blocks), h], bits, ranges, bias)

        return [[of_head(b, h) for h in range(x.blocks.shape[1])] for b in range(batch)]


def bias_of_head(bias: Array, row_offsets: Array, head: tuple[int, int], sq: int, sk: int) -> Bias:
    at = head[0] % bias.shape[0], head[1] % bias.shape[1]
    return Bias(np.broadcast_to(bias[at], (sq, sk)), np.broadcast_to(row_offsets[at], sq))


def element_strides(shape: Sequence[int]) -> list[int]:
    """Of a contiguous array, with 0 along the axes that broadcast."""
    return [math.prod(shape[axis + 1 :]) * (n > 1) for axis, n in enumerate(shape)]
