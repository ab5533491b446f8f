"""Varlen sequences, which lie one after another between the bounds in `cu_seqlens`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from sparge._core.arrays import Array, check_strided, is_tensor
from sparge._core.checks import ScalarOrArray, as_integer, as_integers, check_choice, count_values
from sparge._core.shapes import LAYOUTS
from sparge._core.torch_modes import is_in_graph


def as_varlen(
    cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any, max_seqlen_k: Any
) -> tuple[ScalarOrArray, ScalarOrArray, int | None, int | None]:
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        given, missing = "qk" if cu_seqlens_k is None else "kq"
        raise ValueError(
            f"cu_seqlens_{given} is given without cu_seqlens_{missing}, but varlen sequences need "
            "both. For self-attention pass the same one twice."
        )
    cu_seqlens_q, max_seqlen_q = _as_bounds("q", cu_seqlens_q, max_seqlen_q)
    cu_seqlens_k, max_seqlen_k = _as_bounds("k", cu_seqlens_k, max_seqlen_k)
    if (count := count_values(cu_seqlens_q)) != (other := count_values(cu_seqlens_k)):
        raise ValueError(
            f"cu_seqlens_q has {count} values and cu_seqlens_k has {other}, but each needs one "
            "more than there are sequences."
        )
    return cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k


def as_paged(
    cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any, max_seqlen_k: Any
) -> tuple[ScalarOrArray, None, int | None, int]:
    """The same for a paged cache, where only the queries may be varlen."""
    if cu_seqlens_k is not None:
        raise ValueError(
            "cu_seqlens_k is given with block_table, but each sequence has pages of its own. Pass "
            "their lengths as kv_lens."
        )
    if max_seqlen_k < 0:
        raise ValueError(
            f"max_seqlen_k is {max_seqlen_k}, but must be the longest sequence's length."
        )
    cu_seqlens_q, max_seqlen_q = _as_bounds("q", cu_seqlens_q, max_seqlen_q)
    return cu_seqlens_q, None, max_seqlen_q, max(max_seqlen_k, 1)


def with_batch_axis(operands: Sequence[Array], layout: str) -> list[Array]:
    """BSHD views of operands that are `[tokens, heads, dim]`."""
    check_choice("layout", layout, LAYOUTS)
    for name, x in zip("qkv", operands, strict=False):
        check_strided(name, x)
        if x.ndim != 3:
            raise ValueError(
                f"q is [tokens, heads, dim] and {name} has shape {list(x.shape)}, but they must "
                "all have three axes, or all four."
            )
    return [x[None] for x in operands]


def padded_length(max_seqlen: int | None, tokens: int) -> int:
    """The length of the padded batch whose shape the maps of varlen sequences have."""
    return tokens if max_seqlen is None else max(max_seqlen, 1)


def _as_bounds(side: str, cu_seqlens: Any, max_seqlen: Any) -> tuple[ScalarOrArray, int | None]:
    name, limit = f"cu_seqlens_{side}", f"max_seqlen_{side}"
    if is_tensor(max_seqlen) and cu_seqlens is not None and is_in_graph(max_seqlen):
        max_seqlen = None  # It cannot be read, and the default bounds every sequence too.
    if max_seqlen is not None and (max_seqlen := as_integer(limit, max_seqlen)) < 0:
        raise ValueError(f"{limit} is {max_seqlen}, but must be the longest sequence's length.")
    if cu_seqlens is None:
        if max_seqlen is not None:
            raise ValueError(f"{limit} describes varlen sequences, so it needs {name}.")
        return None, None
    starts = as_integers(name, cu_seqlens)
    if count_values(starts) < 2:
        raise ValueError(
            f"{name} has {count_values(starts)} values, but needs the start of each sequence and "
            "the end of the last. Sequences of 3 and 5 tokens are [0, 3, 8]."
        )
    if is_tensor(starts):
        return starts, max_seqlen
    for before, start in pairwise((0, *starts)):
        if start < before:
            raise ValueError(
                f"{name} falls from {before} to {start}, but must rise from 0 on. It holds running "
                "sums: sequences of 5 and 3 tokens are [0, 5, 8]."
            )
    longest = max([stop - start for start, stop in pairwise(starts)])
    if max_seqlen is not None and max_seqlen < longest:
        raise ValueError(
            f"{limit} is {max_seqlen}, but {name} has a sequence of {longest} tokens. Raise it, or "
            "leave it out."
        )
    return starts, longest if max_seqlen is None else max_seqlen
