"""`Options` and the selectors as the flat arguments of a torch custom op, and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparge._attention.args import BudgetRequest, Options, as_options
from sparge._attention.variants import Variant, as_variant
from sparge._core.checks import DenseRanges, ScalarOrArray, as_real, check_choice
from sparge._core.shapes import LAYOUTS, MAX_TOKENS, to_bhsd
from sparge._core.torch_ops import Flat, join, split, value_parameters
from sparge._masks.spec import Masks, as_masks
from sparge._runtime.operands import BACKENDS
from sparge._score_mod import MAX_TABLES, rebuild
from sparge._select.order import TokenOrder
from sparge._select.selectors import THRESHOLDS, MeanSim, mean_sim

_MASK_SERIES = ("kv_lens", "cu_seqlens_q", "cu_seqlens_k")
_VARIANT_SERIES = ("pvthreshd", "scale_q", "scale_k", "scale_v")
# These are single arguments, since a list of tensors changes how autograd sees all the others.
_TABLES = tuple(f"table{i}" for i in range(MAX_TABLES))
_RULE_SETTINGS = ("blkq", "blkk", "attention_sink", "smooth_k", "as_spargeattn")

OPTIONS = (
    "str layout, bool is_causal, float? scale, str backend, Tensor? key_padding_mask, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, SymInt? left, SymInt? right, "
    "float? softcap, str? hook, str? precision, str? out_dtype, "
    f"{value_parameters('SymInt', 'q_offset', *_MASK_SERIES)}, "
    f"{value_parameters('float', *_VARIANT_SERIES)}, "
    + ", ".join(f"Tensor? {name}" for name in _TABLES)
)
RULE = (
    f"{value_parameters('float', *THRESHOLDS)}, int blkq, int blkk, bool attention_sink, "
    "bool smooth_k, bool as_spargeattn, int[] dense_ranges"
)
REQUEST = (
    "Tensor? q_order, Tensor? k_order, Tensor? block_map, str aim, float goal, int[] dense_ranges"
)


def flatten_options(options: Options, q: Tensor, k: Tensor) -> Flat:
    check_choice("layout", options.layout, LAYOUTS)
    check_choice("backend", options.backend, BACKENDS)
    masks = Masks() if options.masks is None else options.masks
    variant = Variant() if options.variant is None else options.variant
    tables = [as_tensor(x) for x in variant.tables] + [None] * (MAX_TABLES - len(variant.tables))
    return {
        "layout": options.layout,
        "is_causal": options.is_causal,
        "scale": None if options.scale is None else as_real("scale", options.scale),
        "backend": options.backend,
        "key_padding_mask": as_tensor(masks.key_padding_mask),
        "max_seqlen_q": _max_seqlen(masks.max_seqlen_q, masks.cu_seqlens_q, q, options.layout),
        "max_seqlen_k": _max_seqlen(masks.max_seqlen_k, masks.cu_seqlens_k, k, options.layout),
        "left": masks.window[0],
        "right": masks.window[1],
        "softcap": variant.softcap,
        "hook": None if variant.score_mod is None else variant.score_mod._program.text,
        "precision": variant.precision,
        "out_dtype": variant.out_dtype,
        **split(q_offset=options.q_offset),
        **split(**_fields(masks, _MASK_SERIES), **_fields(variant, _VARIANT_SERIES)),
        **dict(zip(_TABLES, tables, strict=True)),
    }


def read_options(flat: Flat) -> Options:
    """Reads no tensor, so it also serves while torch traces. `checked_options` completes it."""
    masks = Masks(
        key_padding_mask=flat["key_padding_mask"],
        max_seqlen_q=flat["max_seqlen_q"],
        max_seqlen_k=flat["max_seqlen_k"],
        window=(flat["left"], flat["right"]),
        **{name: _read_series(flat, name) for name in _MASK_SERIES},
    )
    tables = [flat[name] for name in _TABLES if flat[name] is not None]
    variant = Variant(
        softcap=flat["softcap"],
        score_mod=None if flat["hook"] is None else rebuild(flat["hook"], tables),
        precision=flat["precision"],
        out_dtype=flat["out_dtype"],
        **{name: _read_series(flat, name) for name in _VARIANT_SERIES},
    )
    q_offset = _read_series(flat, "q_offset")
    return Options(
        flat["layout"], flat["is_causal"], q_offset, flat["scale"], flat["backend"], masks, variant
    )


def checked_options(flat: Flat) -> Options:
    """The values of CPU tensors are unknown until the op runs, so the checks run again."""
    layout, is_causal, q_offset, scale, backend, masks, variant = read_options(flat)
    masks, variant = masks and as_masks(*masks), variant and as_variant(*variant)
    return as_options(layout, is_causal, q_offset, scale, backend, masks, variant)


def flatten_rule(rule: MeanSim) -> Flat:
    return {
        **split(**_fields(rule, THRESHOLDS)),
        **_fields(rule, _RULE_SETTINGS),
        "dense_ranges": _flatten_ranges(rule.dense_ranges),
    }


def read_rule(flat: Flat) -> MeanSim:
    thresholds = [_read_series(flat, name) for name in THRESHOLDS]
    return mean_sim(*thresholds, *[flat[name] for name in _RULE_SETTINGS], _read_ranges(flat))


def flatten_request(request: BudgetRequest) -> Flat:
    order = request.order
    return {
        "q_order": None if order is None else as_tensor(order.q),
        "k_order": None if order is None else as_tensor(order.k),
        "block_map": as_tensor(request.block_map),
        "aim": request.aim,
        "goal": request.goal,
        "dense_ranges": _flatten_ranges(request.dense_ranges),
    }


def read_request(flat: Flat) -> BudgetRequest:
    order = None if flat["q_order"] is None else TokenOrder(flat["q_order"], flat["k_order"])
    return BudgetRequest(flat["aim"], flat["goal"], _read_ranges(flat), order, flat["block_map"])


def as_tensor(x: Any) -> Tensor | None:
    return None if x is None else torch.as_tensor(x)


def _fields(x: Any, names: Sequence[str]) -> Flat:
    return {name: getattr(x, name) for name in names}


def _read_series(flat: Flat, name: str) -> ScalarOrArray:
    series = join(flat, name)
    return series[0] if isinstance(series, tuple) and len(series) == 1 else series


def _flatten_ranges(ranges: Sequence[Any]) -> list[int]:
    bounds = [MAX_TOKENS if x is None else x for pair in ranges for x in pair]
    return [max(-MAX_TOKENS, min(x, MAX_TOKENS)) for x in bounds]


def _read_ranges(flat: Flat) -> DenseRanges:
    bounds = flat["dense_ranges"]
    return tuple(zip(bounds[::2], bounds[1::2], strict=True))


def _max_seqlen(given: int | None, cu_seqlens: ScalarOrArray, x: Tensor, layout: str) -> int | None:
    """A traced map's shape cannot follow from a CPU tensor's values: it is as for a GPU tensor."""
    if given is None and cu_seqlens is not None and cu_seqlens.is_cpu:
        return to_bhsd(x.shape, layout)[2]
    return given
