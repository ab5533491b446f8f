"""The indexer's arguments become one validated description, which every back end works from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from sparge._core.arrays import Array, Place, dtype_name
from sparge._core.shapes import MAX_TOKENS
from sparge._runtime.byte_pages import page_stride
from sparge._runtime.jit.source import constant
from sparge._runtime.operands import (
    ALIGNMENT,
    Operand,
    byte_strides,
    check_arrays,
    check_axes,
    choose_backend,
    describe_with,
    named,
)

DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz")
MAX_HEADS, MAX_DIM = 64, constant("INDEXER_DIM")


class Inputs(NamedTuple):
    """Without a block table, all queries are one sequence."""

    q: Array
    keys: Array
    weights: Array
    ends: Array
    starts: Array | None = None
    scales: Array | None = None
    block_table: Array | None = None


class Settings(NamedTuple):
    max_keys: int | None  # That a query sees. Its first is then in column 0 of the logits.
    cleans: bool
    topk: int  # 0 asks for the logits.
    backend: str


_NAMES = "q", "kv[0]", "weights", "cu_seq_len_k_end", "cu_seq_len_k_start", "kv[1]", "block_table"
_PAGED_NAMES = "q", "kv_cache", "weights", "context_lens", *_NAMES[4:]


@dataclass(frozen=True, eq=False)
class IndexerProblem:
    """Its integers and flags are as in `IndexerParams`."""

    batch: int
    sq: int
    heads: int
    dim: int
    tokens: int
    pages: int
    page_size: int
    table_width: int
    width: int
    topk: int
    has_end_for_each: bool
    starts_at_first_key: bool
    cleans: bool
    is_paged: bool
    dtype: str
    place: Place
    backend: str  # Never "auto"
    names: tuple[str, ...]  # Of q and the keys
    in_place: tuple[bool, ...]
    q_strides: tuple[int, ...]
    key_stride: int


def result_kind(inputs: Inputs, settings: Settings) -> tuple[tuple[int, ...], str]:
    """The shape and the dtype."""
    q = inputs.q
    if settings.topk:
        return (*q.shape[:-2], settings.topk), "int32"
    width = inputs.keys.shape[0] if settings.max_keys is None else settings.max_keys
    return (q.shape[0] * (1 if inputs.block_table is None else q.shape[1]), width), "float32"


def describe(inputs: Inputs, settings: Settings) -> IndexerProblem:
    names = _NAMES if inputs.block_table is None else _PAGED_NAMES
    return describe_with(_describe, names, inputs, settings, names, required=4)


@lru_cache(maxsize=256)
def _describe(settings: Settings, names: Sequence[str], *signatures: Any) -> IndexerProblem:
    given = named(names, signatures)
    q, keys, is_paged = given["q"], given[names[1]], "block_table" in given
    backend = choose_backend([*given.values()], settings.backend)
    dtype = _check_dtypes(q, keys, is_paged)
    q_in_place, q_strides = byte_strides(q, 1)
    needs: dict[str, Sequence[Any]]
    if is_paged:
        batch, sq, heads, dim = check_axes(q, "batch", "next_n", "heads", "dim")
        pages, page_size = check_axes(keys, "pages", "page_size", 1, dim + 4)
        has_end_for_each = len(given["context_lens"].shape) != 1
        needs = {"context_lens": ("int32", batch, *[sq] * has_end_for_each)}
        table_width = check_arrays(given, {"block_table": ("int32", batch, "pages")})["block_table"]
        tokens, (keys_in_place, key_stride) = table_width * page_size, page_stride(keys)
        if not pages * page_size:
            raise ValueError(f"kv_cache has shape {list(keys.shape)}, but needs at least one key.")
    else:
        sq, heads, dim = check_axes(q, "sq", "heads", "dim")
        q_strides = (0, *q_strides)
        (tokens,) = check_axes(keys, "sk", dim)
        keys_in_place, (key_stride,) = byte_strides(keys, 1)
        batch, pages, page_size, table_width, has_end_for_each = 1, 0, 1, 0, True
        needs = {name: ("int32", sq) for name in names[3:5]} | {"kv[1]": ("float32", tokens)}
    _check_heads(q, heads, dim)
    check_arrays(given, needs | {"weights": ("float32", batch * sq, heads)})

    width = tokens if settings.max_keys is None else settings.max_keys
    if max(tokens, width, batch * sq, settings.topk) > MAX_TOKENS:
        raise ValueError(
            f"{batch * sq:,} queries with up to {max(tokens, width, settings.topk):,} keys are too "
            f"large. The limit is {MAX_TOKENS:,} for each. Split the call."
        )
    return IndexerProblem(
        batch=batch,
        sq=sq,
        heads=heads,
        dim=dim,
        tokens=tokens,
        pages=pages,
        page_size=page_size,
        table_width=table_width,
        width=width,
        topk=settings.topk,
        has_end_for_each=has_end_for_each,
        starts_at_first_key=settings.max_keys is not None or settings.topk > 0,
        cleans=settings.cleans,
        is_paged=is_paged,
        dtype=dtype,
        place=q.place,
        backend=backend,
        names=(q.name, keys.name),
        in_place=(q_in_place, keys_in_place),
        q_strides=q_strides,
        key_stride=key_stride,
    )


def _check_dtypes(q: Operand, keys: Operand, is_paged: bool) -> str:
    dtype, stored = dtype_name(q.dtype), dtype_name(keys.dtype)
    if dtype not in DTYPES:
        raise TypeError(
            f"q is {dtype}, but must be {' or '.join(DTYPES)}. Divide each head by a scale, cast "
            "it, and multiply its weight by that scale."
        )
    if stored != dtype and not (is_paged and stored == "uint8"):
        needed = f"uint8 or {dtype}" if is_paged else dtype
        raise TypeError(f"{keys.name} is {stored}, but with this q it must be {needed}.")
    return dtype


def _check_heads(q: Operand, heads: int, dim: int) -> None:
    if not 0 < heads <= MAX_HEADS:
        raise ValueError(
            f"q has shape {list(q.shape)}, but may have 1 to {MAX_HEADS} heads. For more, add the "
            "logits of several calls."
        )
    if not 0 < dim <= MAX_DIM or dim % ALIGNMENT:
        raise ValueError(
            f"q has a head size of {dim}, but it must be a multiple of {ALIGNMENT} up to "
            f"{MAX_DIM}. Pad a smaller one with zeros, and the keys too."
        )
