"""Finds the range of keys that each query sees under one of transformers' mask functions.

These are closures, joined by `and_masks` and `or_masks`. Each known one has a rule here.
Some rules wait for the device, and torch.compile cannot look into a closure.
"""

from collections.abc import Callable
from inspect import getclosurevars
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from host_ref.geometry import Window

NO_END = 2**30


class Ranges(NamedTuple):
    """Positions in the whole sequence, `[B or 1, Sq]`. Each range holds its own query."""

    first: Tensor
    stop: Tensor
    is_causal: bool = False


def find_window(function: Callable[..., Any]) -> tuple[bool, Window] | None:
    """Whether it is causal, and its window, if it is a sliding window and no more."""
    joined = _captured(function, "and_masks")
    if joined is None or len(joined["mask_functions"]) != 2:
        return None
    overlay, base = joined["mask_functions"]
    if base is masking_utils.causal_mask_function:
        own = _captured(overlay, "sliding_window_overlay", 1)
        return None if own is None else (True, (own["sliding_window"] - 1, None))
    own = _captured(overlay, "sliding_window_bidirectional_overlay", 1)
    if own is None or base is not masking_utils.bidirectional_mask_function:
        return None
    return False, (own["sliding_window"], own["sliding_window"])


def find_ranges(function: Callable[..., Any], queries: Tensor) -> Ranges | None:
    """For the queries at these `[B or 1, Sq]` positions. `None` if the function is not known."""
    everything = Ranges(torch.zeros_like(queries), torch.full_like(queries, NO_END))
    if function is masking_utils.bidirectional_mask_function:
        return everything
    if function is masking_utils.causal_mask_function:
        return Ranges(everything.first, queries + 1, is_causal=True)
    if own := _captured(function, "sliding_window_overlay", 1):
        return Ranges(queries - own["sliding_window"] + 1, everything.stop)
    if own := _captured(function, "sliding_window_bidirectional_overlay", 1):
        return Ranges(queries - own["sliding_window"], queries + own["sliding_window"] + 1)
    if own := _captured(function, "chunked_overlay", 1, None):
        first = queries - (queries - own["left_padding"][:, None]) % own["chunk_size"]
        return Ranges(first, first + own["chunk_size"])
    if own := _captured(function, "and_masks"):
        return _of_all(own["mask_functions"], queries)
    if own := _captured(function, "or_masks"):
        return _of_any(own["mask_functions"], queries)
    return None


def _of_all(functions: tuple[Any, ...], queries: Tensor) -> Ranges | None:
    documents = [_captured(x, "packed_sequence_mask_function", None) for x in functions]
    is_packed, parts = any([x is not None for x in documents]), []
    for function, own in zip(functions, documents, strict=True):
        moved = _captured(function, "remap_positions_for_packed_sequence", None, None)
        if own is not None:
            parts.append(_of_documents(own["packed_sequence_mask"], queries))
        elif is_packed and moved is not None:
            parts.append(_within_document(moved["mask_function"], moved["position_ids"], queries))
        else:
            parts.append(find_ranges(function, queries))
    return _join(parts, torch.maximum, torch.minimum, any)


def _of_any(functions: tuple[Any, ...], queries: Tensor) -> Ranges | None:
    """The ranges share their query, so their union is a range."""
    parts, has_base = [], False  # Without one, a token of no block would not see itself.
    for function in functions:
        if own := _captured(function, "blockwise_overlay", None):
            parts.append(_of_blocks(own["block_sequence_ids"], queries))
        else:
            parts.append(find_ranges(function, queries))
            has_base = True
    return _join(parts, torch.minimum, torch.maximum, all) if has_base else None


def _join(parts: list[Any], of_first: Any, of_stop: Any, of_causal: Any) -> Ranges | None:
    if not parts or any([x is None for x in parts]):
        return None
    first, stop, _ = parts[0]
    for part in parts[1:]:
        first, stop = of_first(first, part.first), of_stop(stop, part.stop)
    return Ranges(first, stop, of_causal([x.is_causal for x in parts]))


def _within_document(function: Any, positions: Tensor, queries: Tensor) -> Ranges | None:
    """`function` gets `positions`, which rise by 1 with each token of a document."""
    own = positions.gather(1, queries.expand(positions.shape[0], -1))
    if (found := find_ranges(function, own)) is None:
        return None
    return Ranges(found.first + queries - own, found.stop + queries - own, found.is_causal)


def _of_documents(ids: Tensor, queries: Tensor) -> Ranges | None:
    """The tokens with a query's id."""
    return _of_sorted(ids, queries) if (ids.diff(dim=1) >= 0).all() else None


def _of_blocks(ids: Tensor, queries: Tensor) -> Ranges | None:
    """The tokens with a query's id, or the query alone if that is negative."""
    starts = ids.diff(dim=1) != 0
    may_recur = starts & (ids[:, 1:] >= 0) & (ids[:, 1:] <= ids.cummax(1).values[:, :-1])
    runs = torch.nn.functional.pad((starts | (ids[:, 1:] < 0)).cumsum(1), (1, 0))
    return None if may_recur.any() else _of_sorted(runs, queries)


def _of_sorted(ids: Tensor, queries: Tensor) -> Ranges:
    ids, own = ids.contiguous(), ids.gather(1, queries.expand(ids.shape[0], -1))
    return Ranges(torch.searchsorted(ids, own), torch.searchsorted(ids, own, right=True))


def _captured(function: Any, factory: str, *examples: Any) -> dict[str, Any] | None:
    """Its captured values by name, if it comes from that function of `masking_utils`."""
    if not hasattr(masking_utils, factory):
        return None
    model = getattr(masking_utils, factory)(*examples)
    if getattr(function, "__code__", None) is not model.__code__:
        return None
    return dict(getclosurevars(function).nonlocals)
