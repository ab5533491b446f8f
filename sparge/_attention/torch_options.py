"""`Options` as the flat arguments of a torch custom op, and back.

An op takes no None inside a list and no union, so a series crosses as a list of numbers, with
None as NaN, beside an optional tensor.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from sparge._arguments.masks import Masks, as_masks
from sparge._arguments.operands import BACKENDS
from sparge._arguments.problem import LAYOUTS
from sparge._arguments.request import Options, as_options
from sparge._arguments.variants import Variant, as_variant
from sparge._base.options import Series, as_real, check_choice
from sparge._base.shapes import to_bhsd
from sparge._hooks import MAX_TABLES, rebuild


def series_schema(kind: str, *names: str) -> str:
    return ", ".join(f"{kind}[]? {name}, Tensor? {name}_tensor" for name in names)


# The tables are single arguments, since a list of tensors changes how autograd sees all the others.
OPTIONS_SCHEMA = (
    "str layout, bool is_causal, float? scale, str backend, Tensor? key_padding_mask, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, SymInt? left, SymInt? right, "
    "float? softcap, str? hook, str? precision, str? out_dtype, "
    f"{series_schema('SymInt', 'q_offset', 'kv_lens', 'cu_seqlens_q', 'cu_seqlens_k')}, "
    f"{series_schema('float', 'pvthreshd', 'scale_q', 'scale_k', 'scale_v')}, "
    + ", ".join(f"Tensor? table{i}" for i in range(MAX_TABLES))
)


def flatten(options: Options, q: Tensor, k: Tensor) -> tuple[Any, ...]:
    check_choice("layout", options.layout, LAYOUTS)
    check_choice("backend", options.backend, BACKENDS)
    masks = Masks() if options.masks is None else options.masks
    variant = Variant() if options.variant is None else options.variant
    return (
        options.layout,
        options.is_causal,
        None if options.scale is None else as_real("scale", options.scale),
        options.backend,
        as_tensor(masks.key_padding_mask),
        _max_seqlen(masks.max_seqlen_q, masks.cu_seqlens_q, q, options.layout),
        _max_seqlen(masks.max_seqlen_k, masks.cu_seqlens_k, k, options.layout),
        *masks.window,
        variant.softcap,
        None if variant.score_mod is None else variant.score_mod._hook.text,
        variant.precision,
        variant.out_dtype,
        *split(options.q_offset, masks.kv_lens, masks.cu_seqlens_q, masks.cu_seqlens_k),
        *split(variant.pvthreshd, variant.scale_q, variant.scale_k, variant.scale_v),
        *[as_tensor(x) for x in variant.tables],
        *[None] * (MAX_TABLES - len(variant.tables)),
    )


def unflatten(flat: Sequence[Any]) -> Options:
    """Reads no tensor, so it also serves while torch traces. `checked` completes it."""
    rest = iter(flat)
    layout, is_causal, scale, backend, padding, most_q, most_k, left, right = islice(rest, 9)
    softcap, hook, precision, out_dtype = islice(rest, 4)
    q_offset, kv_lens, cu_seqlens_q, cu_seqlens_k = join(rest, 4)
    pvthreshd, scale_q, scale_k, scale_v = join(rest, 4)
    tables = tuple(x for x in rest if x is not None)
    score_mod = None if hook is None else rebuild(hook, tables)
    masks = Masks(kv_lens, padding, cu_seqlens_q, cu_seqlens_k, most_q, most_k, (left, right))
    variant = Variant(
        softcap, score_mod, precision, pvthreshd, scale_q, scale_k, scale_v, out_dtype
    )
    return Options(layout, is_causal, q_offset, scale, backend, masks, variant)


def checked(flat: Sequence[Any]) -> Options:
    """The values of CPU tensors are unknown until the op runs, so the checks run again."""
    layout, is_causal, q_offset, scale, backend, masks, variant = unflatten(flat)
    masks, variant = masks and as_masks(*masks), variant and as_variant(*variant)
    return as_options(layout, is_causal, q_offset, scale, backend, masks, variant)


def split(*all_series: Series) -> list[Any]:
    flat: list[Any] = []
    for series in all_series:
        if series is None or isinstance(series, Tensor):
            flat += [None, series]
        else:
            values = series if isinstance(series, tuple) else (series,)
            flat += [[math.nan if value is None else value for value in values], None]
    return flat


def join(flat: Iterator[Any], count: int) -> list[Series]:
    return [_join(next(flat), next(flat)) for _ in range(count)]


def as_tensor(x: Any) -> Tensor | None:
    return None if x is None else torch.as_tensor(x)


def _join(values: list[Any] | None, tensor: Tensor | None) -> Series:
    if values is None:
        return tensor
    series = tuple(None if isinstance(x, float) and math.isnan(x) else x for x in values)
    return series[0] if len(series) == 1 else series


def _max_seqlen(given: int | None, cu_seqlens: Series, x: Tensor, layout: str) -> int | None:
    """A traced map's shape cannot follow from a CPU tensor's values: it is as for a GPU tensor."""
    if given is None and cu_seqlens is not None and cu_seqlens.is_cpu:
        return to_bhsd(x.shape, layout)[2]
    return given
