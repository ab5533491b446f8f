"""The checks that a call's mask and options fit its q, k and v. They complete the `Problem`."""

import math
import warnings
from collections.abc import Sequence

from host_ref.geometry import NO_WINDOW
from sparge._attention.args import FP8_SCALES, OPTIONS, AttentionArgs
from sparge._attention.problem import Problem, describe, refined
from sparge._core.arrays import Array, describe_place, native_backend, place_of
from sparge._core.checks import (
    check_count,
    check_place,
    check_values_place,
    count_values,
    known_values,
)
from sparge._core.dtypes import GPU_DTYPES
from sparge._core.errors import SlowPathWarning
from sparge._core.shapes import check_size
from sparge._masks.spec import CAUSAL, NO_MASK, MaskSpec
from sparge._masks.varlen import padded_length

UNITS = {"q_heads": "query heads", "kv_heads": "KV heads"}
# Beyond these, the Q blocks and map entries that lie outside every varlen sequence cost real time.
MAX_PADDED_Q_BLOCKS, MAX_PADDED_ENTRIES = 2**16, 2**26


def describe_call(operands: Sequence[Array], args: AttentionArgs) -> Problem:
    mask = args.mask
    problem = describe(
        operands,
        args.layout,
        mask.is_causal,
        args.scale,
        args.backend,
        args.block_table is not None,
    )
    if mask is not NO_MASK and mask is not CAUSAL:
        if mask.cu_seqlens_q is not None:
            problem = _varlen(problem, mask)
        if args.block_table is not None:
            problem = _paged(problem, args.block_table, padded_length(mask.max_seqlen_k, 0))
        problem = _with_mask(problem, mask)
        check_count("q_offset", mask.q_offset, problem.batch, "sequences", problem.place)
        if mask.token_mask is not None:
            problem = refined(problem, token_mask=mask.token_mask.layout)
    return _with_options(problem, args) if args.given else problem


def warn_of_padding(mask: MaskSpec, map_shape: Sequence[int], selects: bool) -> None:
    """For varlen sequences. A selector goes through its whole map, and attention its Q blocks."""
    is_unbounded = mask.max_seqlen_q is None or mask.max_seqlen_k is None
    is_tall = mask.max_seqlen_q is None and math.prod(map_shape[:3]) > MAX_PADDED_Q_BLOCKS
    if is_tall or (is_unbounded and selects and math.prod(map_shape) > MAX_PADDED_ENTRIES):
        warnings.warn(
            f"cu_seqlens is on the GPU and is not read, so each of {map_shape[0]} sequences is "
            "planned as if it could hold all the tokens. Pass max_seqlen_q and max_seqlen_k.",
            SlowPathWarning,
            stacklevel=1,
        )


def _with_mask(problem: Problem, mask: MaskSpec) -> Problem:
    if not mask.has_lengths and mask.window == NO_WINDOW:
        return problem
    check_count("kv_lens", mask.kv_lens, problem.batch, "sequences", problem.place)
    for length in known_values(mask.kv_lens):
        if not 0 <= length <= problem.sk:
            holder = "block_table and max_seqlen_k allow" if mask.is_paged else "k has"
            raise ValueError(
                f"kv_lens holds {length}, but {holder} {problem.sk} tokens, so each length must "
                f"lie from 0 to {problem.sk}."
            )
    if (kept := mask.key_padding_mask) is not None:
        name = "key_padding_mask"
        check_place(name, name, place_of(name, kept), problem.place)
        if kept.shape[0] not in (1, problem.batch) or kept.shape[1] != problem.sk:
            raise ValueError(
                f"{name} has shape {list(kept.shape)}, but these keys need "
                f"{[problem.batch, problem.sk]}, where the batch may be 1. Check the layout."
            )
    return refined(problem, has_lengths=mask.has_lengths, window=mask.window)


def _varlen(problem: Problem, mask: MaskSpec) -> Problem:
    if problem.batch != 1:
        raise ValueError(
            f"q has a batch of {problem.batch}, but varlen sequences lie in a batch of 1, or in "
            "[tokens, heads, dim]. For a padded batch pass kv_lens instead of cu_seqlens."
        )
    batch = count_values(mask.cu_seqlens_q) - 1
    sq = padded_length(mask.max_seqlen_q, problem.sq)
    sk = padded_length(mask.max_seqlen_k, problem.sk)
    sides = (
        ("q", mask.cu_seqlens_q, problem.sq, problem.q_heads, sq),
        ("k", mask.cu_seqlens_k, problem.sk, problem.kv_heads, sk),
    )
    for side, starts, tokens, heads, longest in sides[: 1 if mask.is_paged else 2]:
        check_values_place(f"cu_seqlens_{side}", starts, problem.place)
        if isinstance(starts, tuple) and starts[-1] > tokens:
            raise ValueError(
                f"cu_seqlens_{side} ends at {starts[-1]}, but {side} has only {tokens} tokens. "
                "Check the layout."
            )
        check_size(f"max_seqlen_{side} is {longest} for {batch} sequences", batch, heads, longest)
    return refined(
        problem,
        batch=batch,
        sq=sq,
        sk=sk,
        q_strides=problem.q_strides.as_varlen(),
        kv=problem.kv if mask.is_paged else problem.kv.as_varlen(),
        total_q=problem.sq,
    )


def _paged(problem: Problem, table: Array, sk: int) -> Problem:
    check_place("block_table", "block_table", place_of("block_table", table), problem.place)
    if table.shape[0] != problem.batch:
        raise ValueError(
            f"block_table has {table.shape[0]} rows, but needs one for each of {problem.batch} "
            "sequences."
        )
    if problem.is_fp8:
        raise TypeError(
            f"q is {problem.dtype}, but a paged cache takes 16-bit queries, even if it is FP8 "
            "itself. Cast q, and multiply it by scale_q."
        )
    check_size(f"block_table reaches {sk} keys", problem.batch, problem.kv_heads, sk)
    return refined(problem, sk=sk, kv=problem.kv._replace(table_entries=table.shape[1]))


def _with_options(problem: Problem, args: AttentionArgs) -> Problem:
    _check_dtypes(problem, args)
    if args.sinks is not None and problem.token_mask and problem.token_mask.bias_dtype:
        raise ValueError("sinks do not work with an additive attn_mask. Pass it as a score_mod.")
    options = {}
    for name in args.given:
        option, value = OPTIONS[name], getattr(args, name)
        if option.per:
            check_count(name, value, getattr(problem, option.per), UNITS[option.per], problem.place)
        if option.is_compiled or option.is_param:
            options[name] = True if option.per else value
    if args.score_mod is not None:
        options["score_mod"] = args.score_mod._program
        _check_tables(args.tables, problem)
    return refined(
        problem,
        option_items=tuple(options.items()),
        table_shapes=tuple(tuple(x.shape) for x in args.tables),
        out_dtype=args.out_dtype or problem.out_dtype,
    )


def _check_dtypes(problem: Problem, args: AttentionArgs) -> None:
    dtype, out_dtype = problem.dtype, args.out_dtype or problem.out_dtype
    if problem.is_fp8 and args.precision:
        raise TypeError(
            f'precision="{args.precision}" rounds 16-bit inputs to 8 bits, but q is {dtype} '
            "already. Leave precision out."
        )
    if problem.is_fp8 and out_dtype not in GPU_DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}, but fp8 inputs give {' or '.join(GPU_DTYPES)}.")
    for name in args.given:
        is_of_cache = problem.kv.fp8_dtype and name != "scale_q"
        if name in FP8_SCALES and not (problem.is_fp8 or is_of_cache):
            raise TypeError(
                f"{name} is for fp8 inputs, but {name[-1]} is {dtype}. Multiply by it instead."
            )
    if not problem.is_fp8 and out_dtype != dtype:
        raise TypeError(
            f"out_dtype is {out_dtype}, but q is {dtype}, and only fp8 inputs give an output of "
            "another dtype. Leave it out, and cast the output."
        )


def _check_tables(tables: Sequence[Array], problem: Problem) -> None:
    """Kernels on GPU tensors read them where they lie. Every other path copies them."""
    if "host" in (problem.backend, native_backend(problem.place)):
        return
    for table in tables:
        if (place := place_of("A table", table)) != problem.place:
            raise ValueError(
                f"score_mod looks up {describe_place(place)}, but q is "
                f"{describe_place(problem.place)}. Make it a tensor there before it is traced."
            )
