"""The indexer: `logit = scale of the key * sum_h weight_h * relu(q_h . k)`, and its top-k."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray


def read_pages(cache: NDArray, pages: NDArray, dtype: np.dtype) -> tuple[NDArray, NDArray, NDArray]:
    """A sequence's keys, their scales, and whether each exists.

    `cache` is `[pages, page_size, dim + 4]` bytes. A page has its keys, and then their scales.
    """
    count, page_size, width = cache.shape
    exists = (pages >= 0) & (pages < count)
    found = np.zeros((len(pages), page_size * width), np.uint8)
    found[exists] = cache[pages[exists]].view(np.uint8).reshape(-1, page_size * width)
    keys, scales = np.split(found, [page_size * (width - 4)], 1)
    keys, scales = keys.reshape(-1, width - 4).view(dtype), scales.reshape(-1).view(np.float32)
    return keys, scales, exists.repeat(page_size)


def logits(
    q: NDArray, weights: NDArray, keys: NDArray, scales: NDArray, starts: NDArray, ends: NDArray
) -> Iterator[NDArray]:
    """For each of `[sq, heads, dim]`, those of the keys from its start to its end."""
    keys = keys.astype(np.float32)
    for heads, head_weights, start, end in zip(q, weights, starts, ends, strict=True):
        with np.errstate(all="ignore"):
            scores = heads.astype(np.float32) @ keys[start:end].T
            row = head_weights @ np.maximum(scores, 0) * scales[start:end]
        yield row


def top_keys(row: NDArray, topk: int) -> NDArray:
    """In ascending order. A NaN is the largest logit, and the earlier of two equal ones wins."""
    best_first = np.lexsort((-row, ~np.isnan(row)))
    return np.sort(best_first[:topk])
