"""The masks that models pass: lengths, padding, packed sequences and a sliding window."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from host_ref.geometry import NO_WINDOW, Window
from sparge._attention.problem import Problem, check_place, refined
from sparge._core.arrays import Array, check_strided, dtype_name, is_tensor, place_of
from sparge._core.checks import (
    ScalarOrArray,
    as_integer,
    as_integers,
    check_choice,
    check_count,
    check_values_place,
    count_values,
    known_values,
)
from sparge._core.shapes import LAYOUTS, MAX_TOKENS, check_size


class Masks(NamedTuple):
    kv_lens: ScalarOrArray = None
    key_padding_mask: Array | None = None  # bool [B or 1, Sk]
    cu_seqlens_q: ScalarOrArray = None
    cu_seqlens_k: ScalarOrArray = None
    max_seqlen_q: int | None = None  # With cu_seqlens, None only if that is a tensor
    max_seqlen_k: int | None = None
    window: Window = NO_WINDOW

    @property
    def is_ragged(self) -> bool:
        return not (None is self.kv_lens is self.key_padding_mask is self.cu_seqlens_q)


def as_masks(
    kv_lens: Any,
    key_padding_mask: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    window_size: Any,
) -> Masks | None:
    """The checks that need no q and k. `None` if there is no mask."""
    packing = not (None is cu_seqlens_q is cu_seqlens_k is max_seqlen_q is max_seqlen_k)
    if not packing and None is kv_lens is key_padding_mask is window_size:
        return None
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        given, missing = "qk" if cu_seqlens_k is None else "kq"
        raise ValueError(
            f"cu_seqlens_{given} is given without cu_seqlens_{missing}, but packed sequences need "
            "both. For self-attention pass the same one twice."
        )
    if cu_seqlens_q is not None and not (None is kv_lens is key_padding_mask):
        raise ValueError(
            f"{'key_padding_mask' if kv_lens is None else 'kv_lens'} is given with cu_seqlens, but "
            "packed sequences have no padding. Leave it out, and pack only the keys to keep."
        )
    cu_seqlens_q, max_seqlen_q = _as_packing("q", cu_seqlens_q, max_seqlen_q)
    cu_seqlens_k, max_seqlen_k = _as_packing("k", cu_seqlens_k, max_seqlen_k)
    if (count := count_values(cu_seqlens_q)) != (other := count_values(cu_seqlens_k)):
        raise ValueError(
            f"cu_seqlens_q has {count} values and cu_seqlens_k has {other}, but each needs one "
            "more than there are sequences."
        )
    masks = Masks(
        None if kv_lens is None else as_integers("kv_lens", kv_lens),
        None if key_padding_mask is None else _as_padding(key_padding_mask),
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        NO_WINDOW if window_size is None else _as_window(window_size),
    )
    return masks if masks.is_ragged or masks.window != NO_WINDOW else None


def is_flat(q: Array, masks: Masks) -> bool:
    """Whether packed sequences come as `[tokens, heads, dim]`."""
    return masks.cu_seqlens_q is not None and getattr(q, "ndim", 0) == 3


def with_batch_axis(operands: Sequence[Array], layout: str) -> list[Array]:
    """BSHD views of flat operands."""
    check_choice("layout", layout, LAYOUTS)
    for name, x in zip("qkv", operands, strict=False):
        check_strided(name, x)
        if x.ndim != 3:
            raise ValueError(
                f"q is [tokens, heads, dim] and {name} has shape {list(x.shape)}, but they must "
                "all have three axes, or all four."
            )
    return [x[None] for x in operands]


def with_masks(problem: Problem, masks: Masks) -> Problem:
    """The problem under these masks, which must fit it."""
    if masks.cu_seqlens_q is not None:
        return _pack(problem, masks)
    check_count("kv_lens", masks.kv_lens, problem.batch, "sequences", problem.place)
    for length in known_values(masks.kv_lens):
        if not 0 <= length <= problem.sk:
            raise ValueError(
                f"kv_lens holds {length}, but k has {problem.sk} tokens, so each length must lie "
                f"from 0 to {problem.sk}."
            )
    if (mask := masks.key_padding_mask) is not None:
        name = "key_padding_mask"
        check_place(name, name, place_of(name, mask), problem)
        if mask.shape[0] not in (1, problem.batch) or mask.shape[1] != problem.sk:
            raise ValueError(
                f"{name} has shape {list(mask.shape)}, but these keys need "
                f"{[problem.batch, problem.sk]}, where the batch may be 1. Check the layout."
            )
    return refined(problem, ragged=masks.is_ragged, window=masks.window)


def longest(max_seqlen: int | None, tokens: int) -> int:
    """The length of the padded batch whose shape the maps of packed sequences have."""
    return tokens if max_seqlen is None else max(max_seqlen, 1)


def _pack(problem: Problem, masks: Masks) -> Problem:
    if problem.batch != 1:
        raise ValueError(
            f"q has a batch of {problem.batch}, but packed sequences lie in a batch of 1, or in "
            "[tokens, heads, dim]. For a padded batch pass kv_lens instead of cu_seqlens."
        )
    batch = count_values(masks.cu_seqlens_q) - 1
    sq, sk = longest(masks.max_seqlen_q, problem.sq), longest(masks.max_seqlen_k, problem.sk)
    for side, starts, tokens, heads, most in (
        ("q", masks.cu_seqlens_q, problem.sq, problem.q_heads, sq),
        ("k", masks.cu_seqlens_k, problem.sk, problem.kv_heads, sk),
    ):
        check_values_place(f"cu_seqlens_{side}", starts, problem.place)
        if isinstance(starts, tuple) and starts[-1] > tokens:
            raise ValueError(
                f"cu_seqlens_{side} ends at {starts[-1]}, but {side} has only {tokens} tokens. "
                "Check the layout."
            )
        check_size(f"max_seqlen_{side} is {most} for {batch} sequences", batch, heads, most)
    return refined(
        problem,
        batch=batch,
        sq=sq,
        sk=sk,
        strides=tuple(x._replace(batch=0, is_varlen=True) for x in problem.strides),
        packed=(problem.sq, problem.sk),
        ragged=True,
        window=masks.window,
    )


def _as_packing(side: str, cu_seqlens: Any, max_seqlen: Any) -> tuple[ScalarOrArray, int | None]:
    name, limit = f"cu_seqlens_{side}", f"max_seqlen_{side}"
    if max_seqlen is not None and (max_seqlen := as_integer(limit, max_seqlen)) < 0:
        raise ValueError(f"{limit} is {max_seqlen}, but must be the longest sequence's length.")
    if cu_seqlens is None:
        if max_seqlen is not None:
            raise ValueError(f"{limit} describes packed sequences, so it needs {name}.")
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
    most = max([stop - start for start, stop in pairwise(starts)])
    if max_seqlen is not None and max_seqlen < most:
        raise ValueError(
            f"{limit} is {max_seqlen}, but {name} has a sequence of {most} tokens. Raise it, or "
            "leave it out."
        )
    return starts, most if max_seqlen is None else max_seqlen


def _as_padding(mask: Any) -> Array:
    check_strided("key_padding_mask", mask)
    dtype = dtype_name(mask.dtype)
    if dtype != "bool" and "int" not in dtype:
        raise TypeError(
            f"key_padding_mask is {dtype}, but must be bool or integer, with true for the keys to "
            "keep. For an additive mask pass mask == 0."
        )
    if mask.ndim != 2:
        raise ValueError(
            f"key_padding_mask has shape {list(mask.shape)}, but must be [batch, keys]. For a mask "
            "that differs between queries or heads, use score_mod."
        )
    return mask if dtype == "bool" else mask != 0


def _as_window(value: Any) -> Window:
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise TypeError(
            f"window_size is {value!r}, but must be a pair (left, right) of the keys that a query "
            "sees on each side of its own. For the last n keys pass (n - 1, 0)."
        )
    return _as_reach(value[0]), _as_reach(value[1])


def _as_reach(value: Any) -> int | None:
    if value is None or (keys := as_integer("Each side of window_size", value)) == -1:
        return None
    if keys < 0:
        raise ValueError(
            f"window_size holds {keys}, but each side must be 0 or more, or -1 or None for no "
            "bound. To shift the window, pass q_offset."
        )
    return min(keys, MAX_TOKENS)  # No sequence is longer, and kernels add it in 32 bits.
