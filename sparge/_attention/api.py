"""`attention` and `AttentionStats`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from host_ref.geometry import Window
from sparge._attention import forward, masked
from sparge._attention.args import AttentionArgs, as_args
from sparge._attention.blocks import Blocks
from sparge._attention.given import DENSE
from sparge._attention.pages import as_block_table, as_pools, most_keys
from sparge._attention.precision import choose_precision
from sparge._core.arrays import Array, check_strided, is_tensor, refuse_proxy
from sparge._core.checks import ScalarOrArray, as_flag, as_real
from sparge._core.out import copy_to
from sparge._core.stored import Stored
from sparge._core.torch_modes import autocast, needs_dispatcher
from sparge._masks.spec import as_mask
from sparge._masks.varlen import with_batch_axis
from sparge._masks.visibility import remember_mask
from sparge._score_mod import ScoreMod


@dataclass(frozen=True, eq=False)
class AttentionStats(Stored):
    """What a call to `attention` computed.

    Attributes:
        blocks: The `BlockMap`, `Selection` or `None` to pass as `blocks` for the same choice again.
    """

    blocks: Any = field(repr=False)

    @property
    def density(self) -> float:
        """Computed blocks over visible blocks. Reading it waits for the device."""
        return 1.0 if self.blocks is None else self.blocks.density

    @property
    def order(self) -> Any:
        """The `TokenOrder` for a later `Budget` or `Within`, or `None` if tokens kept theirs."""
        return getattr(self.blocks, "order", None)


def attention(
    q: Array,
    k: Array,
    v: Array,
    blocks: Any = None,
    *,
    is_causal: bool = False,
    q_offset: ScalarOrArray = 0,
    scale: float | None = None,
    layout: str = "BHSD",
    return_lse: bool = False,
    return_stats: bool = False,
    backend: str = "auto",
    kv_lens: ScalarOrArray = None,
    key_padding_mask: Array | None = None,
    cu_seqlens_q: ScalarOrArray = None,
    cu_seqlens_k: ScalarOrArray = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | ScoreMod | None = None,
    precision: str | None = None,
    pvthreshd: ScalarOrArray = None,
    scale_q: ScalarOrArray = None,
    scale_k: ScalarOrArray = None,
    scale_v: ScalarOrArray = None,
    out_dtype: Any = None,
    mask_mod: Callable[..., Any] | None = None,
    attn_mask: Any = None,
    key_ranges: Array | None = None,
    block_table: Array | None = None,
    sinks: ScalarOrArray = None,
    out: Array | None = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` over the chosen blocks.

    The output and the LSE are differentiable in q, k, v and `sinks`. For that, `Budget` and
    `Within` need `granularity="block"`. FP8, `block_table` and `pvthreshd` have no backward pass.

    Args:
        q: `[B, Hq, Sq, D]`, a torch tensor or a NumPy array: float16 or bfloat16, and on the host
            also float32; or fp8 (e4m3 or e5m2, OCP or FNUZ).
            Head sizes are multiples of 8 up to 256.
        k: `[B, Hk, Sk, D]`, where `Hq` is a multiple of `Hk`. k and v may be fp8 where q is not.
        v: `[B, Hk, Sk, Dv]`.
        blocks: `None` for exact attention, a `BlockMap` for exactly its blocks, `Budget`,
            `Within` or `MeanSim` to choose them in this call, or an earlier call's `stats.blocks`.
            A `TokenMask` or FlexAttention's `BlockMask` here is taken as `attn_mask`.
        is_causal: Query `i` sees keys up to `i + q_offset`.
        q_offset: An integer, or a sequence or tensor with one for each of the `B` sequences.
            `Sk - Sq` serves a KV cache.
        scale: By default `1 / sqrt(D)`.
        layout: `"BHSD"`, or `"BSHD"` where the tokens come before the heads.
        backend: `"auto"` computes where the data lives; or `"host"`, `"hip"` or `"cuda"`.
            `"triton"` and `"cuda-mma"` choose a GPU's main loop.
        kv_lens: Each sequence keeps this many of its first keys: integers, given as for `q_offset`.
            Hidden keys and values may hold anything.
        key_padding_mask: bool `[B, Sk]`, where `B` may be 1. True keeps a key.
        cu_seqlens_q, cu_seqlens_k: The `n + 1` bounds of `n` varlen sequences, each computed as if
            called alone. q, k and v then have a batch of 1, or are `[tokens, heads, dim]`.
        max_seqlen_q, max_seqlen_k: At least the longest varlen sequence. Pass them where
            `cu_seqlens` is on a GPU: it is not read, so the default is all the tokens.
        block_table: Integers `[B, entries]`: the pages of each sequence. k and v are then pools,
            with pages in place of the batch and a page's tokens in place of `Sk`; or
            `[slots, Hk, D]` for pages of one token. `kv_lens` gives the lengths, also for varlen
            queries, and `max_seqlen_k` may bound them. A page outside the pool is masked.
        window_size: `(left, right)`: query `i` sees the keys from `i + q_offset - left` to
            `i + q_offset + right`. -1 or `None` is no bound, and `is_causal` makes `right` 0.
        mask_mod: `f(batch, head, q_idx, kv_idx)` as in FlexAttention, true where the query sees
            the key. It is traced as `score_mod` is, and `q_idx` lacks `q_offset`.
        attn_mask: An array that broadcasts to `[B, Hq, Sq, Sk]`: bool, where true keeps a key, or
            float, which is added to the logits. Or a `TokenMask`, or a `BlockMask`.
        key_ranges: Integers `[Sq, 2]` or `[B, Sq, 2]`: each query's first key, and the one after
            its last. A query sees the keys that all the masks allow.
        softcap: Turns a logit `x` into `softcap * tanh(x / softcap)`. `None` or 0 is off.
        score_mod: `f(score, batch, head, q_idx, kv_idx)` as in FlexAttention, or a `ScoreMod`.
            It comes after the cap and before the masks, and `q_idx` lacks `q_offset`. A sixth
            parameter gets the KV head. `blocks` must be `None` or a `BlockMap`.
        sinks: One logit for each query head, which joins the softmax and the LSE with a value of 0.
        precision: `"int8"` rounds Q and K to int8. `"int8_fp8"` also rounds P and V to fp8.
            `"auto"` takes 8 bits where they are expected to be quicker, and otherwise 16.
        pvthreshd: Drop a tile whose logits all lie this far, in base 2, below the largest so far.
            One number, or one for each query head.
        scale_q, scale_k, scale_v: For fp8 inputs, whose real values are the stored ones times
            these. One number, or one for each of that tensor's heads.
        out_dtype: For fp8 inputs: bfloat16, the default, or float16.
        out: An array to write the output to, with any strides. It must not overlap an input.

    Returns:
        The output, `[B, Hq, Sq, Dv]` or its BSHD form, of q's kind and dtype. `return_lse` adds
        the float32 `[B, Hq, Sq]` natural log-sum-exp, and `return_stats` then adds an
        `AttentionStats`. A query with no key gives zeros and an LSE of minus infinity.
        `[tokens, heads, dim]` inputs give `[tokens, Hq, Dv]` and an LSE of `[Hq, tokens]`.
    """
    if is_flat := cu_seqlens_q is not None:
        refuse_proxy("q", q)
        is_flat = getattr(q, "ndim", 0) == 3
    if is_paged := block_table is not None:
        block_table = as_block_table(block_table)
        k, v = as_pools((k, v), layout, "BSHD" if is_flat else layout)
        q, layout = (q[None], "BSHD") if is_flat else (q, layout)
        max_seqlen_k = most_keys(block_table, k, layout, max_seqlen_k)
    elif is_flat:
        (q, k, v), layout = with_batch_axis((q, k, v), layout), "BSHD"
    varlen = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    mask = as_mask(
        is_causal, q_offset, window_size, kv_lens, key_padding_mask, *varlen, is_paged=is_paged
    )
    is_auto = type(precision) is str and precision == "auto"
    args = as_args(
        layout,
        None if scale is None else as_real("scale", scale),
        backend,
        mask,
        score_mod=score_mod,
        softcap=softcap,
        precision=None if is_auto else precision,
        pvthreshd=pvthreshd,
        scale_q=scale_q,
        scale_k=scale_k,
        scale_v=scale_v,
        out_dtype=out_dtype,
        sinks=sinks,
    )
    args.block_table = block_table
    return_lse = return_lse is not False and as_flag("return_lse", return_lse)
    return_stats = return_stats is not False and as_flag("return_stats", return_stats)
    if blocks is not None and not isinstance(blocks, Blocks):
        blocks, attn_mask = None, masked.blocks_as_mask(blocks, attn_mask)
    operands, order = autocast((q, k, v)), None
    if has_token_mask := not (None is mask_mod is attn_mask is key_ranges):
        order = masked.add_token_mask(q, k, args, mask_mod, attn_mask, key_ranges)
        operands = operands if order is None else masked.in_order(operands, order, layout)
    if is_auto and (precision := choose_precision(operands, blocks, args)):
        args.precision, args.given = precision, (*args.given, "precision")
    operations: Any = forward
    selector = DENSE if blocks is None else blocks._selector(q, args)
    others = args.tables
    if has_token_mask or not (None is sinks is out):
        others = _may_need_gradients(args, out)
    if needs_dispatcher(operands, others):
        from sparge._attention import torch_ops

        operations = torch_ops if blocks is None else blocks._torch_ops()
    elif out is not None and order is None:
        check_strided("out", out)
        args.out = out[None] if is_flat else out
    result, lse, chosen = operations.attention(operands, selector, args, return_lse, return_stats)

    is_written = result is args.out
    if has_token_mask:
        result, lse = masked.restore(result, lse, args, order)
    if is_flat:
        result, lse = result[0], None if lse is None else lse[0]
    if out is None:
        out = result
    elif not is_written:
        copy_to(out, result)
    if not return_stats:
        return (out, lse) if return_lse else out
    used = None
    if blocks is not None:
        used = blocks._for_reuse(chosen, remember_mask(q, k, layout, args.mask))
    return (out, lse, AttentionStats(used)) if return_lse else (out, AttentionStats(used))


def _may_need_gradients(args: AttentionArgs, out: Array | None) -> tuple[Array, ...]:
    """The arrays beside q, k and v."""
    bias = None if args.mask.token_mask is None else args.mask.token_mask.bias
    return *args.tables, *[x for x in (bias, args.sinks, out) if is_tensor(x)]
