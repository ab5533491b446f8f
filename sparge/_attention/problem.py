"""`Problem`: the validated shapes and settings of a call, which every back end works from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from host_ref.geometry import NO_WINDOW, Window, count_blocks
from sparge._attention.kv import KvLayout
from sparge._core import shapes
from sparge._core.arrays import Array, Place, dtype_name
from sparge._core.checks import as_real, check_choice
from sparge._core.dtypes import FP8_DTYPES, GPU_DTYPES, HOST_DTYPES, output_dtype
from sparge._core.shapes import LAYOUTS, MAX_STRIDE, Strides, contiguous_strides, to_bhsd
from sparge._masks.spec import MaskSpec
from sparge._masks.tables import MaskLayout
from sparge._runtime.operands import (
    ALIGNMENT,
    BACKENDS,
    Operand,
    asked_loop,
    choose_backend,
    describe_with,
    named,
)

MAX_HIP_TOKEN_STRIDE = 2**24  # Elements; a buffer load reaches 64 tokens with 31 bits of bytes.
MAX_CUDA_TOKEN_STRIDE = 2**31 - 1  # A gather multiplies by 32 bits of bytes.


@dataclass(frozen=True, eq=False)
class Problem:
    """One object serves all calls with the same shapes, so plans are cached by its identity."""

    batch: int
    q_heads: int
    kv_heads: int
    sq: int
    sk: int
    dim: int
    v_dim: int  # 0 without V
    dtype: str
    layout: str
    is_causal: bool
    scale: float
    place: Place
    backend: str  # "host", "hip" or "cuda"
    main_loop: str  # "auto", or one of `MAIN_LOOPS`
    in_place: tuple[bool, ...]  # For q, k and v: whether a GPU kernel can read it as it lies.
    q_strides: Strides  # Its own if so, and otherwise those of a contiguous copy
    kv: KvLayout  # Likewise
    # All varlen queries. `batch` then counts the sequences, and `sq` and `sk` bound the longest.
    total_q: int | None = None
    has_lengths: bool = False  # As in `MaskSpec`, like `window`
    window: Window = NO_WINDOW
    token_mask: MaskLayout | None = None
    # The options that a plan depends on: each one's name, and its value, or True if that is sent
    # with each call. score_mod has its program.
    option_items: tuple[tuple[str, Any], ...] = ()
    table_shapes: tuple[tuple[int, ...], ...] = ()
    out_dtype: str = ""  # Left empty, it follows from `dtype`.
    out_strides: Strides | None = None  # If the output is not a new, contiguous one
    packed_heads: int = 1  # If above 1, the queries of a head are so many of the caller's heads.

    names = "qkv"

    def __post_init__(self) -> None:
        if not self.out_dtype:
            object.__setattr__(self, "out_dtype", output_dtype(self.dtype))

    @cached_property
    def is_fp8(self) -> bool:
        return self.dtype in FP8_DTYPES

    @cached_property
    def options(self) -> dict[str, Any]:
        return dict(self.option_items)

    @cached_property
    def is_quantized(self) -> bool:
        """Whether the main loop multiplies Q and K in 8 bits."""
        return self.is_fp8 or "precision" in self.options

    @cached_property
    def has_fp8_pv(self) -> bool:
        return self.is_fp8 or self.options.get("precision") == "int8_fp8"

    @cached_property
    def is_positional(self) -> bool:
        return MaskSpec(self.is_causal, window=self.window).is_positional or bool(self.token_mask)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether, without a map, each Q block takes the same work."""
        return not (self.is_positional or self.has_lengths or "pvthreshd" in self.options)

    @cached_property
    def strides(self) -> tuple[Strides, Strides, Strides]:
        return self.q_strides, self.kv.k, self.kv.v

    @cached_property
    def token_shapes(self) -> tuple[tuple[int, int, int], ...]:
        """`(batch, heads, tokens)` of q and of k."""
        return (self.batch, self.q_heads, self.sq), (self.batch, self.kv_heads, self.sk)

    @cached_property
    def lse_shape(self) -> tuple[int, int, int]:
        return (1, self.q_heads, self.total_q) if self.total_q else self.token_shapes[0]

    @cached_property
    def tensors(self) -> list[tuple[tuple[int, ...], Strides]]:
        """The BHSD shapes and the strides of q, k and v, as they lie in memory."""
        q = self.lse_shape if self.q_strides.is_varlen else self.token_shapes[0]
        kv = self.kv.batch, self.kv_heads, self.kv.tokens
        return [
            *zip([(*q, self.dim), (*kv, self.dim), (*kv, self.v_dim)], self.strides, strict=True)
        ]

    @cached_property
    def out_shape(self) -> tuple[int, ...]:
        return to_bhsd((*self.lse_shape, self.v_dim), self.layout)

    @cached_property
    def output_strides(self) -> Strides:
        strides = contiguous_strides(self.out_shape, self.layout)
        return self.out_strides or (strides.as_varlen() if self.total_q else strides)

    @property
    def can_pack_heads(self) -> bool:
        """Whether nothing but a sink tells the heads that share K and V apart."""
        by_head = "score_mod" in self.options or "pvthreshd" in self.options
        is_near = self.q_strides.head <= MAX_HIP_TOKEN_STRIDE
        return is_near and not (by_head or self.is_fp8 or self.token_mask)

    def with_packed_heads(self) -> "Problem":
        """For one query: those heads become the queries of one head. The results keep their places.

        The kept keys of each sequence must stand for any causal mask and window.
        """
        group = self.q_heads // self.kv_heads
        return replace(
            self,
            q_heads=self.kv_heads,
            sq=group,
            is_causal=False,
            window=NO_WINDOW,
            q_strides=self.q_strides.with_packed_heads(group),
            out_strides=self.output_strides.with_packed_heads(group),
            packed_heads=group,
        )

    def map_shape(self, blkq: int, blkk: int) -> tuple[int, int, int, int]:
        return self.batch, self.q_heads, count_blocks(self.sq, blkq), count_blocks(self.sk, blkk)


@lru_cache(maxsize=256)
def refined(problem: Problem, **fields: Any) -> Problem:
    """`dataclasses.replace` that gives one object for all equal calls."""
    return replace(problem, **fields)


def describe(
    operands: Sequence[Array],
    layout: str,
    is_causal: bool,
    scale: float | None,
    backend: str,
    has_pages: bool = False,
) -> Problem:
    """Check q, k and perhaps v against each other and the options."""
    try:
        return describe_with(
            _describe, "qkv", operands, layout, is_causal, scale, backend, has_pages
        )
    except TypeError:  # Also from an option that cannot be a key of the cache
        _check_options(layout, scale, backend)
        raise


def _check_options(layout: str, scale: float | None, backend: str) -> None:
    check_choice("layout", layout, LAYOUTS)
    check_choice("backend", backend, BACKENDS)
    if scale is not None and abs(as_real("scale", scale)) > 1e38:
        raise ValueError(f"scale is {scale}, but must be finite in float32.")


@lru_cache(maxsize=256, typed=True)
def _describe(
    layout: str,
    is_causal: bool,
    scale: float | None,
    backend: str,
    has_pages: bool,
    *signatures: tuple[Any, ...],
) -> Problem:
    _check_options(layout, scale, backend)
    operands = [*named("qkv", signatures).values()]
    main_loop, backend = asked_loop(backend), choose_backend(operands, backend)
    bhsd = [shapes.check_shape(x.name, x.shape, layout) for x in operands]
    for x, shape in zip(operands, bhsd, strict=True):
        shapes.check_size(f"{x.name} has shape {list(x.shape)}", *shape[:3])
    shapes.check_shapes_agree(bhsd, layout, has_pages)
    (batch, q_heads, sq, dim), (kv_batch, kv_heads, sk, _) = bhsd[:2]
    dtype, fp8_dtype = _check_dtypes(operands, backend)
    # FP8 inputs are read in half vectors.
    sizes = 2, *[1 if fp8_dtype else 2] * 2
    usable = [_usable_strides(*x, layout, backend) for x in zip(operands, sizes, strict=False)]
    strides = [
        own or contiguous_strides(x.shape, layout) for own, x in zip(usable, operands, strict=True)
    ]
    return Problem(
        batch=batch,
        q_heads=q_heads,
        kv_heads=kv_heads,
        sq=sq,
        sk=sk,
        dim=dim,
        v_dim=bhsd[2][3] if len(bhsd) > 2 else 0,
        dtype=dtype,
        layout=layout,
        is_causal=is_causal,
        scale=dim**-0.5 if scale is None else float(scale),
        place=operands[0].place,
        backend=backend,
        main_loop=main_loop,
        in_place=tuple(x is not None for x in usable),
        q_strides=strides[0],
        kv=KvLayout(strides[1], strides[-1], kv_batch, sk, fp8_dtype=fp8_dtype),
    )


def _check_dtypes(operands: list[Operand], backend: str) -> tuple[str, str | None]:
    """That of q, and that of an FP8 cache."""
    dtype, cache = (dtype_name(x.dtype) for x in operands[:2])
    has_fp8_cache = cache in FP8_DTYPES and dtype not in FP8_DTYPES
    first, *others = operands[has_fp8_cache:]
    for x in others:
        if dtype_name(x.dtype) != dtype_name(first.dtype):
            raise TypeError(
                f"{first.name} is {dtype_name(first.dtype)} and {x.name} is "
                f"{dtype_name(x.dtype)}, but they must have one dtype."
            )
    if has_fp8_cache and backend != "host" and any(x.shape[3] % ALIGNMENT for x in operands):
        raise ValueError(
            f"On a GPU, the head sizes of an FP8 cache must be multiples of {ALIGNMENT}. Pad them "
            "with zeros, and pass the scale of the real size."
        )
    allowed = HOST_DTYPES if backend == "host" else GPU_DTYPES
    if dtype not in allowed + FP8_DTYPES:
        raise TypeError(
            f"q is {dtype}, but the {backend} back end takes {' or '.join(allowed)}, and in "
            f"8 bits {' or '.join(FP8_DTYPES)}. Cast the inputs to one of those."
        )
    return dtype, cache if has_fp8_cache else None


def _usable_strides(x: Operand, size: int, layout: str, backend: str) -> Strides | None:
    if not (strides := x.gpu_strides) or not x.is_aligned or strides[3] != 1:
        return None
    if any(size * step % ALIGNMENT or step >= MAX_STRIDE for step in strides[:3]):
        return None
    usable = shapes.as_strides(strides, layout)
    limit = MAX_HIP_TOKEN_STRIDE if backend == "hip" else MAX_CUDA_TOKEN_STRIDE
    return usable if usable.token <= limit else None
