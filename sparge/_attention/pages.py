"""A paged cache as the caller gives it: pools of pages, and a block table."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparge._core.arrays import Array, check_strided, dtype_name, is_tensor, narrowed, to_numpy
from sparge._core.checks import as_integer, check_choice, read_values
from sparge._core.memory import require_host_memory
from sparge._core.shapes import LAYOUTS, MAX_TOKENS, check_shape
from sparge._core.torch_modes import is_in_graph
from sparge._masks.spec import MaskSpec


def as_pools(pools: Sequence[Array], layout: str, new_layout: str) -> list[Array]:
    """Views of k and v with four axes. `[slots, heads, dim]` has pages of one token."""
    check_choice("layout", layout, LAYOUTS)
    views = []
    for name, x in zip("kv", pools, strict=False):
        check_strided(name, x)
        is_in = "BSHD" if x.ndim == 3 else layout
        view = x[:, None] if x.ndim == 3 else x
        check_shape(name, view.shape, is_in)
        views.append(view if is_in == new_layout else view.swapaxes(1, 2))
    return views


def as_block_table(table: Any) -> Array:
    """In int32. An entry that does not fit stays outside the pool."""
    check_strided("block_table", table)
    dtype = dtype_name(table.dtype)
    if dtype not in ("int32", "int64"):
        raise TypeError(f"block_table is {dtype}, but must be int32 or int64.")
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(
            f"block_table has shape {list(table.shape)}, but must be [sequences, entries], with "
            "neither empty."
        )
    return narrowed(table)


def most_keys(table: Array, k: Array, layout: str, max_seqlen_k: Any) -> int:
    """Of any sequence: all that a row of the table reaches, or fewer if the caller knows."""
    reach = min(table.shape[1] * k.shape[layout.index("S")], MAX_TOKENS)
    if max_seqlen_k is None or (is_tensor(max_seqlen_k) and is_in_graph(max_seqlen_k)):
        return reach
    return min(as_integer("max_seqlen_k", max_seqlen_k), reach)


def read_pages(
    pools: Sequence[NDArray], block_table: Array, mask: MaskSpec, sk: int
) -> tuple[list[NDArray], MaskSpec]:
    """From BHSD pools: a padded batch, and a mask that also hides the pages outside the pools."""
    table, (pages, heads, page_size, _) = to_numpy(block_table), pools[0].shape
    shapes = [(len(table), heads, sk, x.shape[3]) for x in pools]
    require_host_memory(pools[0].itemsize * sum(map(math.prod, shapes)), "Reading the pages")
    entries, in_page = np.divmod(np.arange(sk), page_size)
    kept = ((table >= 0) & (table < pages))[:, entries]
    if mask.kv_lens is not None:
        kept &= np.arange(sk) < read_values(mask.kv_lens).reshape(-1, 1)
    if mask.key_padding_mask is not None:
        kept &= to_numpy(mask.key_padding_mask)
    batches = [np.zeros(shape, x.dtype) for shape, x in zip(shapes, pools, strict=True)]
    sequences, keys = np.nonzero(kept)
    for batch, pool in zip(batches, pools, strict=True):
        batch[sequences, :, keys] = pool[table[sequences, entries[keys]], :, in_page[keys]]
    return batches, mask._replace(key_padding_mask=kept)
