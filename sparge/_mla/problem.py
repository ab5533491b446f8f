"""MLA's arguments become one validated description, which every back end works from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from host_ref.geometry import count_blocks
from host_ref.mla import SEQUENCE_COST, TILE_KEYS
from host_ref.mla_cache import FP8_FORMATS, PLAIN_FORMATS, V4, V_DIM, CacheFormat
from sparge._core.arrays import Array, Place, dtype_name
from sparge._core.dtypes import GPU_DTYPES, HOST_DTYPES
from sparge._core.shapes import MAX_TOKENS, SMALLEST_SCALE
from sparge._runtime.byte_pages import page_stride
from sparge._runtime.jit.source import constant
from sparge._runtime.operands import (
    Operand,
    byte_strides,
    check_arrays,
    check_axes,
    choose_backend,
    describe_with,
    named,
)

BYTE_DTYPES = ("uint8", "int8", "float8_e4m3fn")
GROUP_ROWS = constant("GROUP_ROWS")


class Inputs(NamedTuple):
    """Prefill is decoding in which each query is a sequence."""

    q: Array
    k_cache: Array
    indices: Array | None = None
    topk_length: Array | None = None
    block_table: Array | None = None  # None where the indices are slots, like the lengths
    cache_seqlens: Array | None = None
    attn_sink: Array | None = None
    extra_k_cache: Array | None = None
    extra_indices_in_kvcache: Array | None = None
    extra_topk_length: Array | None = None
    descale_q: Array | None = None
    descale_k: Array | None = None


class Settings(NamedTuple):
    scale: float
    is_causal: bool
    is_fp8: bool  # In prefill the cache's shape says so.
    is_prefill: bool
    backend: str


class Cache(NamedTuple):
    """As `LatentCache` in params.h."""

    pages: int
    page_size: int
    topk: int  # 0 without indices
    page_stride: int  # In bytes, of the array that a kernel reads
    token_stride: int


@dataclass(frozen=True, eq=False)
class MlaProblem:
    batch: int
    sq: int
    heads: int
    caches: tuple[Cache, ...]  # One, or also the extra cache
    form: CacheFormat
    table_width: int
    dtype: str
    scale: float
    is_causal: bool
    is_prefill: bool
    place: Place
    backend: str  # Never "auto"
    names: tuple[str, ...]  # Of q and the caches
    in_place: tuple[bool, ...]  # Whether a kernel can read each as it lies
    q_strides: tuple[int, ...]  # In bytes, of the sequences, queries and heads that a kernel reads
    out_strides: tuple[int, ...]
    on_gpu: bool  # Whether the arrays are
    writes_out: bool  # Whether a kernel can write to the caller's `out`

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


def describe(inputs: Inputs, settings: Settings, out: Array | None = None) -> MlaProblem:
    return describe_with(_describe, _names(settings), (*inputs, out), settings, required=2)


def _names(settings: Settings) -> Sequence[str]:
    return "q", "kv" if settings.is_prefill else "k_cache", *Inputs._fields[2:], "out"


@lru_cache(maxsize=256)
def _describe(settings: Settings, *signatures: Any) -> MlaProblem:
    names, is_prefill = _names(settings), settings.is_prefill
    given = named(names, signatures)
    q, arrays = given["q"], [given[x] for x in (names[1], "extra_k_cache") if x in given]
    backend = choose_backend([*given.values()], settings.backend)
    if not SMALLEST_SCALE < settings.scale <= 1e38:
        raise ValueError(
            f"The softmax scale is {settings.scale}, but must be positive and finite in float32. "
            "For a negative one, negate q."
        )

    is_fp8 = dtype_name(arrays[0].dtype) in BYTE_DTYPES if is_prefill else settings.is_fp8
    for cache in arrays:
        dtype = _check_dtypes(q, cache, is_fp8, backend)
    if is_prefill:
        sq, (batch, heads, _) = 1, check_axes(q, "sq", "heads", "576 or 512")
    else:
        batch, sq, heads, _ = check_axes(q, "batch", "sq", "heads", "576 or 512")
    form = _find_format(q, arrays[0], is_fp8)
    widths = _check_lists(given, batch, sq, heads)
    topks = widths.get("indices", 0), widths.get("extra_indices_in_kvcache", 0)

    element = 4 if dtype == "float32" else 2
    found = [
        _describe_cache(x, form, topk, 1 if is_fp8 else element, is_prefill)
        for x, topk in zip(arrays, topks, strict=False)
    ]
    caches, table_width = tuple(cache for _, cache in found), widths.get("block_table", 0)
    tokens = max(table_width * caches[0].page_size, *(x.page_size for x in caches))
    _check_sizes(batch, sq * heads, tokens, sum(topks))

    result = Operand("out", (*q.shape[:-1], V_DIM), q.dtype, None, None, True)
    q_in_place, q_strides = byte_strides(q, element)
    writes_out, out_strides = byte_strides(given.get("out", result), element)
    if is_prefill:
        q_strides, out_strides = ((x[0], 0, x[1]) for x in (q_strides, out_strides))
    return MlaProblem(
        batch=batch,
        sq=sq,
        heads=heads,
        caches=caches,
        form=form,
        table_width=table_width,
        dtype=dtype,
        scale=settings.scale,
        is_causal=settings.is_causal,
        is_prefill=is_prefill,
        place=q.place,
        backend=backend,
        names=(q.name, *(x.name for x in arrays)),
        in_place=(q_in_place, *(in_place for in_place, _ in found)),
        q_strides=q_strides,
        out_strides=out_strides,
        on_gpu=q.gpu_strides is not None,
        writes_out=writes_out,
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


def _find_format(q: Operand, cache: Operand, is_fp8: bool) -> CacheFormat:
    formats = FP8_FORMATS if is_fp8 else PLAIN_FORMATS
    for form in formats:
        if (form.qk_dim, form.width) == (q.shape[-1], *cache.shape[-1:]):
            return form
    known = ", ".join(f"{x.qk_dim} and {x.width}" for x in formats)
    raise ValueError(
        f"q has shape {list(q.shape)} and {cache.name} has {list(cache.shape)}, but "
        f"{'with' if is_fp8 else 'without'} FP8 their last axes must be one of: {known}. "
        "Convert a cache in any other format to bfloat16."
    )


def _describe_cache(
    x: Operand, form: CacheFormat, topk: int, element: int, is_prefill: bool
) -> tuple[bool, Cache]:
    """Also whether a kernel can read it in place."""
    if is_prefill and len(x.shape) != 4 and form is not V4:  # All tokens are one page.
        (tokens,) = check_axes(x, "tokens", 1, form.width)
        in_place, strides = byte_strides(x, element)
        return in_place, Cache(1, tokens, topk, 0, strides[0])
    pages, page_size = check_axes(x, "pages", "page_size", 1, form.width)
    if form is not V4:
        in_place, strides = byte_strides(x, element)
        return in_place, Cache(pages, page_size, topk, *strides[:2])
    in_place, stride = page_stride(x)
    return in_place, Cache(pages, page_size, topk, stride, form.value_bytes)


def _check_lists(given: dict[str, Operand], batch: int, sq: int, heads: int) -> dict[str, int]:
    """Returns the widths of the indices and of the block table."""
    for name, needed in (
        ("topk_length", "indices"),
        ("extra_k_cache", "indices"),
        ("extra_k_cache", "extra_indices_in_kvcache"),
        ("extra_indices_in_kvcache", "extra_k_cache"),
        ("extra_topk_length", "extra_k_cache"),
    ):
        if name in given and needed not in given:
            raise ValueError(f"{name} is given, but {needed} is None. Pass both, or neither.")
    needs: dict[str, Sequence[Any]] = {
        "indices": ("int32", batch, sq, "topk"),
        "extra_indices_in_kvcache": ("int32", batch, sq, "extra_topk"),
        "topk_length": ("int32", batch),
        "extra_topk_length": ("int32", batch),
        "block_table": ("int32", batch, "pages"),
        "cache_seqlens": ("int32", batch),
        "attn_sink": ("float32", heads),
        "descale_q": ("float32", 1),
        "descale_k": ("float32", 1),
    }
    widths = check_arrays(given, needs)
    for name, width in widths.items():
        if not width:
            raise ValueError(f"{name} has no columns. For no keys, pass one column of -1.")
    return widths


def _check_sizes(batch: int, rows: int, tokens: int, topk: int) -> None:
    cost = batch * (count_blocks(topk or tokens, TILE_KEYS) + SEQUENCE_COST + 2)
    if max(tokens, topk, cost, batch * rows) > MAX_TOKENS:
        raise ValueError(
            f"{batch:,} sequences with {rows:,} queries times heads and up to "
            f"{max(topk, tokens):,} tokens are too large. The limit is {MAX_TOKENS:,} for a "
            "sequence's tokens, and for all rows or tiles. Split the call."
        )
