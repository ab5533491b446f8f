"""`AttentionArgs` as the flat arguments of a torch custom op, and back."""

from typing import Any

import torch
from torch import Tensor

from sparge._attention.args import OPTIONS, AttentionArgs, as_args
from sparge._attention.gains import find_gain
from sparge._core.checks import ScalarOrArray, check_choice
from sparge._core.shapes import LAYOUTS, check_shape, to_bhsd
from sparge._core.torch_ops import Flat, flatten_values, read_flat_values, value_parameters
from sparge._masks.spec import MaskSpec, as_mask
from sparge._masks.tables import MaskTables
from sparge._runtime.operands import BACKENDS
from sparge._score_mod import MAX_TABLES, rebuild

traced_find_gain = torch.compiler.assume_constant_result(find_gain)

_MASK_VALUES = ("q_offset", "kv_lens", "cu_seqlens_q", "cu_seqlens_k")
_PER_HEAD = tuple(name for name, option in OPTIONS.items() if option.per)
_SINGLE = tuple(name for name, option in OPTIONS.items() if not option.per)
# These are single arguments, since a list of tensors changes how autograd sees all the others.
_TABLES = tuple(f"table{i}" for i in range(MAX_TABLES))
_MASK_TABLES = tuple(f"mask_{name}" for name in MaskTables._fields)

ARGS_SCHEMA = ", ".join(
    [
        "str layout, float? scale, str backend, bool is_causal, SymInt? left, SymInt? right",
        "Tensor? key_padding_mask, Tensor? block_table, SymInt? max_seqlen_q, SymInt? max_seqlen_k",
        value_parameters("SymInt", *_MASK_VALUES),
        *(value_parameters(OPTIONS[name].schema, name) for name in _PER_HEAD),
        *(f"{OPTIONS[name].schema}? {name}" for name in _SINGLE),
        *(f"Tensor? {name}" for name in _TABLES + _MASK_TABLES),
    ]
)


def flatten_args(args: AttentionArgs, q: Tensor, k: Tensor) -> Flat:
    check_choice("layout", args.layout, LAYOUTS)
    check_choice("backend", args.backend, BACKENDS)
    for name, x in (("q", q), ("k", k)):
        if x.ndim != 4:  # On fake tensors, no other check runs.
            check_shape(name, x.shape, args.layout)
    mask = args.mask
    tables = [as_tensor(x) for x in args.tables] + [None] * (MAX_TABLES - len(args.tables))
    mask_tables = [None] * len(_MASK_TABLES) if mask.token_mask is None else mask.token_mask
    return {
        "layout": args.layout,
        "scale": args.scale,
        "backend": args.backend,
        "is_causal": mask.is_causal,
        "left": mask.window[0],
        "right": mask.window[1],
        "key_padding_mask": as_tensor(mask.key_padding_mask),
        "block_table": as_tensor(args.block_table),
        "max_seqlen_q": _max_seqlen(mask.max_seqlen_q, mask.cu_seqlens_q, q, args.layout),
        "max_seqlen_k": _max_seqlen(mask.max_seqlen_k, mask.cu_seqlens_k, k, args.layout),
        **flatten_values(**fields_of(mask, _MASK_VALUES), **fields_of(args, _PER_HEAD)),
        **fields_of(args, _SINGLE),
        "score_mod": None if args.score_mod is None else args.score_mod._program.text,
        **dict(zip(_TABLES, tables, strict=True)),
        **{name: as_tensor(x) for name, x in zip(_MASK_TABLES, mask_tables, strict=True)},
    }


def read_mask(flat: Flat) -> MaskSpec:
    """It reads no tensor, so it also serves while torch traces."""
    named = {name: flat.get(name) for name in MaskSpec._fields}
    named |= {name: read_scalar_or_array(flat, name) for name in _MASK_VALUES}
    if flat["mask_blocks"] is not None:
        named["token_mask"] = MaskTables(*[flat[name] for name in _MASK_TABLES])
    return MaskSpec._make((named | {"window": (flat["left"], flat["right"])}).values())


def read_args(flat: Flat) -> AttentionArgs:
    """The values of CPU tensors are unknown until the op runs, so the checks run again."""
    options = {name: flat[name] for name in _SINGLE}
    options |= {name: read_scalar_or_array(flat, name) for name in _PER_HEAD}
    if flat["score_mod"] is not None:
        tables = [flat[name] for name in _TABLES if flat[name] is not None]
        options["score_mod"] = rebuild(flat["score_mod"], tables)
    *unchecked, token_mask = read_mask(flat)
    mask = as_mask(*unchecked, is_paged=flat["block_table"] is not None)
    mask = mask if token_mask is None else mask._replace(token_mask=token_mask)
    args = as_args(flat["layout"], flat["scale"], flat["backend"], mask, **options)
    args.block_table = flat["block_table"]
    return args


def as_tensor(x: Any) -> Tensor | None:
    return x if x is None or isinstance(x, Tensor) else torch.as_tensor(x)


def fields_of(x: Any, names: tuple[str, ...]) -> Flat:
    return {name: getattr(x, name) for name in names}


def read_scalar_or_array(flat: Flat, name: str) -> ScalarOrArray:
    values = read_flat_values(flat, name)
    return values[0] if isinstance(values, tuple) and len(values) == 1 else values


def _max_seqlen(given: int | None, cu_seqlens: ScalarOrArray, x: Tensor, layout: str) -> int | None:
    """A traced map's shape cannot follow from a CPU tensor's values: it is as for a GPU tensor."""
    if given is None and cu_seqlens is not None and cu_seqlens.is_cpu:
        return to_bhsd(x.shape, layout)[2]
    return given
