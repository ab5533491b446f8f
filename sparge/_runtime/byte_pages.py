"""Caches `[pages, page_size, 1, bytes]` in which a page has its tokens and then their scales.

The rows of such an array are no tokens. So a kernel needs each page contiguous and aligned.
"""

import math
import sys

from sparge._core.arrays import Array, is_tensor
from sparge._runtime.operands import ALIGNMENT, Operand


def page_stride(x: Operand) -> tuple[bool, int]:
    """Whether it can be read in place, and its stride if so, or else that of `aligned_pages`."""
    _, page_size, _, width = x.shape
    steps = x.gpu_strides
    is_contiguous = steps is not None and steps[1::2] == [width * (page_size > 1), 1]
    if steps and is_contiguous and x.is_aligned and not steps[0] % ALIGNMENT:
        return True, steps[0]
    return False, (page_size + _spare_rows(page_size, width)) * width


def aligned_pages(cache: Array) -> Array:
    """With as many more rows in each page as make its bytes a multiple of 16."""
    if not (spare := _spare_rows(cache.shape[1], cache.shape[3])):
        return cache
    library = sys.modules["torch" if is_tensor(cache) else "numpy"]
    cache = cache.view(library.uint8)
    return library.concatenate([cache, *[cache[:, :1]] * spare], 1)


def _spare_rows(page_size: int, width: int) -> int:
    return -page_size % (ALIGNMENT // math.gcd(width, ALIGNMENT))
