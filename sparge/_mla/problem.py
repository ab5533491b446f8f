"""MLA's arguments become one validated description, which every back end works from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from host_ref.geometry import count_blocks
from host_ref.mla import FP8_TOKEN_BYTES, QK_DIM, SEQUENCE_COST, TILE_KEYS, V_DIM
from sparge._core.arrays import Array, Place, dtype_name
from sparge._core.dtypes import GPU_DTYPES, HOST_DTYPES
from sparge._core.shapes import MAX_TOKENS, SMALLEST_SCALE
from sparge._runtime.jit.source import constant
from sparge._runtime.operands import ALIGNMENT, Operand, choose_backend, describe_with, named

BYTE_DTYPES = ("uint8", "int8", "float8_e4m3fn")
GROUP_ROWS = constant("GROUP_ROWS")
MAX_ROWS = 2**14  # Queries times heads of one sequence. Beyond that, it is no decoding.


class Inputs(NamedTuple):
    """Prefill is decoding in which each query is a sequence, and all tokens are one page."""

    q: Array
    k_cache: Array
    indices: Array | None
    topk_length: Array | None
    block_table: Array | None  # None where the indices are slots, like the lengths
    cache_seqlens: Array | None
    attn_sink: Array | None


class Settings(NamedTuple):
    scale: float
    is_causal: bool
    is_fp8: bool  # In prefill the cache's shape says so.
    is_prefill: bool
    backend: str


@dataclass(frozen=True, eq=False)
class MlaProblem:
    batch: int
    sq: int
    heads: int
    pages: int
    page_size: int
    table_width: int
    topk: int  # 0 without indices
    dtype: str
    scale: float
    is_causal: bool
    is_fp8: bool
    is_prefill: bool
    place: Place
    backend: str  # Never "auto"
    names: tuple[str, ...]  # Of q and the cache
    in_place: tuple[bool, ...]  # Whether a kernel can read each as it lies
    q_strides: tuple[int, ...]  # In bytes, of the sequences, queries and heads that a kernel reads
    cache_strides: tuple[int, ...]  # Likewise, of pages and tokens

    @property
    def is_empty(self) -> bool:
        return not self.batch * self.sq * self.heads


def result_shapes(q_shape: Sequence[int], is_prefill: bool) -> tuple[tuple[int, ...], ...]:
    """Of the output, the LSE and the largest logits, which decoding leaves empty."""
    out = (*q_shape[:-1], V_DIM)
    return (out, out[:2], out[:2]) if is_prefill else (out, (out[0], out[2], out[1]), (0,))


def count_row_groups(sq: int, heads: int, has_indices: bool) -> int:
    """The workgroups that one sequence takes. Only rows with the same keys can share one."""
    if has_indices:
        return sq * count_blocks(heads, GROUP_ROWS)
    return count_blocks(sq * heads, GROUP_ROWS)


def describe(inputs: Inputs, settings: Settings) -> MlaProblem:
    return describe_with(_describe, _names(settings), inputs, settings, required=2)


def _names(settings: Settings) -> Sequence[str]:
    return ("q", "kv", *Inputs._fields[2:]) if settings.is_prefill else Inputs._fields


@lru_cache(maxsize=256)
def _describe(settings: Settings, *signatures: Any) -> MlaProblem:
    names, is_prefill = _names(settings), settings.is_prefill
    given = named(names, signatures)
    q, cache = given[names[0]], given[names[1]]
    backend = choose_backend([*given.values()], settings.backend)
    if not SMALLEST_SCALE < settings.scale <= 1e38:
        raise ValueError(
            f"The softmax scale is {settings.scale}, but must be positive and finite in float32. "
            "For a negative one, negate q."
        )

    is_fp8 = dtype_name(cache.dtype) in BYTE_DTYPES if is_prefill else settings.is_fp8
    dtype = _check_dtypes(q, cache, is_fp8, backend)
    width = FP8_TOKEN_BYTES if is_fp8 else QK_DIM
    if is_prefill:
        batch, heads = _check_shape(q, "sq", "heads", QK_DIM)
        sq, pages, (page_size,) = 1, 1, _check_shape(cache, "tokens", 1, width)
    else:
        batch, sq, heads = _check_shape(q, "batch", "sq", "heads", QK_DIM)
        pages, page_size = _check_shape(cache, "pages", "page_size", 1, width)
    sizes = _check_lists(given, batch, sq, heads)
    topk, table_width = sizes.get("indices", 0), sizes.get("block_table", 0)
    _check_sizes(batch, sq * heads, max(page_size, table_width * page_size), topk)

    element = 4 if dtype == "float32" else 2
    steps = [_byte_strides(q, element), _byte_strides(cache, 1 if is_fp8 else element)]
    (q_in_place, q_strides), (cache_in_place, cache_strides) = steps
    return MlaProblem(
        batch=batch,
        sq=sq,
        heads=heads,
        pages=pages,
        page_size=page_size,
        table_width=table_width,
        topk=topk,
        dtype=dtype,
        scale=settings.scale,
        is_causal=settings.is_causal,
        is_fp8=is_fp8,
        is_prefill=is_prefill,
        place=q.place,
        backend=backend,
        names=(q.name, cache.name),
        in_place=(q_in_place, cache_in_place),
        q_strides=(q_strides[0], 0, q_strides[1]) if is_prefill else q_strides,
        cache_strides=(0, cache_strides[0]) if is_prefill else cache_strides[:2],
    )


def _check_dtypes(q: Operand, cache: Operand, is_fp8: bool, backend: str) -> str:
    dtype, stored = dtype_name(q.dtype), dtype_name(cache.dtype)
    allowed = ("bfloat16",) if is_fp8 else HOST_DTYPES if backend == "host" else GPU_DTYPES
    if is_fp8 and stored not in BYTE_DTYPES:
        raise TypeError(
            f"is_fp8_kvcache is set, but {cache.name} is {stored} and not one of "
            f"{', '.join(BYTE_DTYPES)}. The format holds OCP values on every GPU. Make it with "
            "sparge.mla.pack_fp8_cache."
        )
    if dtype not in allowed:
        where = "with an FP8 cache it" if is_fp8 else f"on the {backend} back end it"
        raise TypeError(f"q is {dtype}, but {where} must be {' or '.join(allowed)}. Cast it.")
    if not is_fp8 and stored != dtype:
        cure = "Pass is_fp8_kvcache=True." if stored in BYTE_DTYPES else "Cast q."
        raise TypeError(f"q is {dtype} and {cache.name} is {stored}, but they must agree. {cure}")
    return dtype


def _check_shape(x: Operand, *axes: int | str) -> list[int]:
    """Returns the sizes of the axes that have a name."""
    pairs = list(zip(x.shape, axes, strict=False))
    if len(x.shape) != len(axes) or any(n != axis for n, axis in pairs if type(axis) is int):
        needed = ", ".join(map(str, axes))
        raise ValueError(f"{x.name} has shape {list(x.shape)}, but needs [{needed}].")
    return [n for n, axis in pairs if type(axis) is str]


def _check_lists(given: dict[str, Operand], batch: int, sq: int, heads: int) -> dict[str, int]:
    """Returns the widths of the indices and of the block table."""
    if "topk_length" in given and "indices" not in given:
        raise ValueError("topk_length shortens the indices, but there are none. Leave it out.")
    needs: dict[str, tuple[Any, ...]] = {
        "indices": ("int32", batch, sq, "topk"),
        "topk_length": ("int32", batch),
        "block_table": ("int32", batch, "pages"),
        "cache_seqlens": ("int32", batch),
        "attn_sink": ("float32", heads),
    }
    widths = {}
    for name, (dtype, *axes) in needs.items():
        if name not in given:
            continue
        if (found := dtype_name(given[name].dtype)) != dtype:
            raise TypeError(f"{name} is {found}, but must be {dtype}. Cast it.")
        for width in _check_shape(given[name], *axes):
            if not width:
                raise ValueError(f"{name} has no columns. For no keys, pass one column of -1.")
            widths[name] = width
    return widths


def _check_sizes(batch: int, rows: int, tokens: int, topk: int) -> None:
    cost = batch * (count_blocks(topk or tokens, TILE_KEYS) + SEQUENCE_COST + 1)
    if rows > MAX_ROWS or max(tokens, topk, cost, batch * rows) > MAX_TOKENS:
        raise ValueError(
            f"{batch:,} sequences with {rows:,} queries times heads and up to "
            f"{max(topk, tokens):,} tokens are too large. The limits are {MAX_ROWS:,} queries "
            f"times heads in a sequence, and {MAX_TOKENS:,} for its tokens and for all rows or "
            "tiles. Split the call."
        )


def _byte_strides(x: Operand, element: int) -> tuple[bool, tuple[int, ...]]:
    """Whether it can be read in place, and its outer strides if so, or else those of a copy."""
    if (steps := x.gpu_strides) and x.is_aligned and steps[-1] == 1:
        outer = tuple(step * element for step in steps[:-1])
        if not any(step % ALIGNMENT for step in outer):
            return True, outer
    return False, tuple(element * math.prod(x.shape[i:]) for i in range(1, len(x.shape)))
