"""Arguments become one validated description, which every back end works from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from host_ref.geometry import NO_WINDOW, Window, count_blocks
from sparge._core.arrays import (
    Array,
    Place,
    describe_place,
    dtype_name,
    native_backend,
)
from sparge._core.checks import as_real, check_choice
from sparge._core.dtypes import FP8_DTYPES, GPU_DTYPES, HOST_DTYPES, output_dtype
from sparge._core.shapes import (
    LAYOUTS,
    MAX_STRIDE,
    Strides,
    as_strides,
    check_shape,
    check_shapes_agree,
    check_size,
    contiguous_strides,
    to_bhsd,
)
from sparge._runtime.operands import (
    ALIGNMENT,
    BACKENDS,
    Operand,
    asks_for_triton,
    choose_backend,
    describe_with,
    named,
)
from sparge._score_mod import ScoreModProgram

SMALLEST_SCALE = 1e-30  # Below this a scale may round to zero in the exponent.
MAX_HIP_TOKEN_STRIDE = 2**24  # Elements; a buffer load reaches 64 tokens with 31 bits of bytes.


MapArrays = tuple[Array, Array, Array]  # The block map, the LUT and the counts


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
    asks_for_triton: bool
    in_place: tuple[bool, ...]  # For q, k and v: whether a GPU kernel can read it as it lies.
    strides: tuple[Strides, ...]  # Theirs if so, and otherwise those of a packed copy.
    block_means: bool = False  # Whether the blocks of K and V are followed by their means
    # All the tokens of q and of k. `batch` then counts sequences; `sq` and `sk` bound the longest.
    packed: tuple[int, int] | None = None
    ragged: bool = False  # Whether kv_lens, key_padding_mask or cu_seqlens is given
    window: Window = NO_WINDOW  # As given, whatever `is_causal` says
    softcap: float = 0.0  # 0 is off.
    hook: ScoreModProgram | None = None
    table_shapes: tuple[tuple[int, ...], ...] = ()
    precision: str | None = None
    skips: bool = False  # Whether pvthreshd is given
    out_dtype: str = ""  # Left empty, it follows from `dtype`.

    names = "qkv"

    def __post_init__(self) -> None:
        if not self.out_dtype:
            object.__setattr__(self, "out_dtype", output_dtype(self.dtype))

    @cached_property
    def is_fp8(self) -> bool:
        return self.dtype in FP8_DTYPES

    @cached_property
    def keeps_order(self) -> bool:
        """Whether the position of a token decides what it sees."""
        return self.is_causal or self.window != NO_WINDOW

    @cached_property
    def rows_are_alike(self) -> bool:
        """Whether each block of Q has the same keys to go through."""
        return not (self.keeps_order or self.ragged or self.skips)

    @cached_property
    def order_shapes(self) -> tuple[tuple[int, int, int], ...]:
        return (self.batch, self.q_heads, self.sq), (self.batch, self.kv_heads, self.sk)

    @cached_property
    def lse_shape(self) -> tuple[int, int, int]:
        return (1, self.q_heads, self.packed[0]) if self.packed else self.order_shapes[0]

    @cached_property
    def out_shape(self) -> tuple[int, ...]:
        return to_bhsd((*self.lse_shape, self.v_dim), self.layout)

    def map_shape(self, blkq: int, blkk: int) -> tuple[int, int, int, int]:
        return self.batch, self.q_heads, count_blocks(self.sq, blkq), count_blocks(self.sk, blkk)


@dataclass(frozen=True, eq=False)
class Blocks:
    """The blocks to compute, as the back ends exchange them. `BlockMap` is the public form."""

    block_map: Array
    lut: Array
    valid_block_num: Array
    blkq: int
    blkk: int


@lru_cache(maxsize=256)
def refined(problem: Problem, **fields: Any) -> Problem:
    """`dataclasses.replace` that gives one object for all equal calls."""
    return replace(problem, **fields)


def describe(
    operands: Sequence[Array], layout: str, is_causal: bool, scale: float | None, backend: str
) -> Problem:
    """Check q, k and perhaps v against each other and the options."""
    try:
        return describe_with(_describe, "qkv", operands, layout, is_causal, scale, backend)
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
    layout: str, is_causal: bool, scale: float | None, backend: str, *signatures: tuple[Any, ...]
) -> Problem:
    _check_options(layout, scale, backend)
    operands = [*named("qkv", signatures).values()]
    triton, backend = asks_for_triton(backend), choose_backend(operands, backend)
    shapes = [check_shape(x.name, x.shape, layout) for x in operands]
    for x, shape in zip(operands, shapes, strict=True):
        check_size(f"{x.name} has shape {list(x.shape)}", *shape[:3])
    check_shapes_agree(shapes, layout)
    (batch, q_heads, sq, dim), (_, kv_heads, sk, _) = shapes[:2]
    strides = [_usable_strides(operand, layout, backend) for operand in operands]
    return Problem(
        batch=batch,
        q_heads=q_heads,
        kv_heads=kv_heads,
        sq=sq,
        sk=sk,
        dim=dim,
        v_dim=shapes[2][3] if len(shapes) > 2 else 0,
        dtype=_check_dtype(operands, backend),
        layout=layout,
        is_causal=is_causal,
        scale=dim**-0.5 if scale is None else float(scale),
        place=operands[0].place,
        backend=backend,
        asks_for_triton=triton,
        in_place=tuple(usable is not None for usable in strides),
        strides=tuple(
            usable or contiguous_strides(operand.shape, layout)
            for usable, operand in zip(strides, operands, strict=True)
        ),
    )


def _check_dtype(operands: list[Operand], backend: str) -> str:
    dtype = dtype_name(operands[0].dtype)
    for x in operands:
        if dtype_name(x.dtype) != dtype:
            raise TypeError(
                f"q is {dtype} and {x.name} is {dtype_name(x.dtype)}, but they must have one dtype."
            )
    allowed = HOST_DTYPES if backend == "host" else GPU_DTYPES
    if dtype not in allowed + FP8_DTYPES:
        raise TypeError(
            f"q is {dtype}, but the {backend} back end takes {' or '.join(allowed)}, and in "
            f"8 bits {' or '.join(FP8_DTYPES)}. Cast the inputs to one of those."
        )
    return dtype


def check_place(what: str, name: str, place: Place, problem: Problem) -> None:
    """On the host, arrays may be of either kind."""
    if place != problem.place and {*map(native_backend, (place, problem.place))} != {"host"}:
        raise ValueError(
            f"{what} is {describe_place(place)}, but q is {describe_place(problem.place)}. "
            f"Move it there once with {name}.to(device)."
        )


def _usable_strides(x: Operand, layout: str, backend: str) -> Strides | None:
    if not (strides := x.gpu_strides) or not x.is_aligned or strides[3] != 1:
        return None
    if any(2 * step % ALIGNMENT or step >= MAX_STRIDE for step in strides[:3]):
        return None
    usable = as_strides(strides, layout)
    return None if backend == "hip" and usable.token > MAX_HIP_TOKEN_STRIDE else usable
