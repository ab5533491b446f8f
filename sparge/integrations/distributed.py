"""Ulysses sequence parallelism on `torch.distributed`.

Each rank holds a slice of the tokens, with all heads. One all-to-all gives it all tokens of some
heads, so that it selects their blocks over the whole sequence. A second one returns the output.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from sparge._core.extras import from_extra

with from_extra("torch"):
    import torch
    import torch.distributed as dist
    from torch import Tensor

from sparge._attention.api import attention
from sparge._classify.flex import is_block_mask
from sparge._classify.sources import read_axes
from sparge._classify.token_mask import TokenMask
from sparge._core.checks import (
    ScalarOrArray,
    as_scalar_or_array,
    check_choice,
    check_count,
    count_values,
)
from sparge._core.shapes import LAYOUTS, as_bhsd, check_shape, check_shapes_agree
from sparge._core.torch_modes import autocast
from sparge._score_mod import trace_mask_mod
from sparge._select.meansim.rule import THRESHOLDS
from sparge._select.results import BlockMap
from sparge._select.selectors import MeanSim
from sparge.integrations._all_to_all import all_to_all

__all__ = ["ulysses_attention"]

# The other options of `attention` index heads, or are for varlen input, which is not sharded.
_OPTIONS = (
    *("is_causal", "q_offset", "scale", "kv_lens", "key_padding_mask", "window_size"),
    *("mask_mod", "attn_mask", "key_ranges", "softcap", "precision", "pvthreshd", "backend"),
)


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Any = None,
    *,
    group: Any = None,
    q_lengths: Sequence[int] | None = None,
    k_lengths: Sequence[int] | None = None,
    layout: str = "BHSD",
    return_lse: bool = False,
    return_stats: bool = False,
    **options: Any,
) -> Any:
    """`attention` of a sequence whose tokens are sharded over the ranks of `group`, in rank order.

    Every rank calls it with its own tokens, and gets their output and LSE. Masks, maps, ranges and
    thresholds refer to the whole sequence. The stats, and any order or `Selection` that is passed
    back in, cover only this rank's heads. It is differentiable as `attention` is, and every rank
    must then run the backward pass.

    Args:
        q_lengths, k_lengths: The tokens on each rank. If both are left out, they are
            all-gathered, which synchronizes. `k_lengths` defaults to `q_lengths`.
    """
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(f"ulysses_attention takes no {unknown[0]}, only {', '.join(_OPTIONS)}.")
    if not dist.is_initialized():
        raise RuntimeError("There is no process group. Call torch.distributed.init_process_group.")
    check_choice("layout", layout, LAYOUTS)
    shapes = [check_shape(name, x.shape, layout) for name, x in zip("qkv", (q, k, v), strict=True)]
    check_shapes_agree(shapes, layout)
    q, k, v = (as_bhsd(x, layout) for x in autocast((q, k, v)))
    ranks, rank, heads = dist.get_world_size(group), dist.get_rank(group), q.shape[1]
    q_heads, kv_heads, copies = _shard_heads(heads, k.shape[1], ranks)
    q_lengths, k_lengths = _lengths(q, k, q_lengths, k_lengths, group)

    own = slice(sum(q_heads[:rank]), sum(q_heads[: rank + 1]))
    blocks = _own_blocks(blocks, own, q)
    options["pvthreshd"] = _own_values("pvthreshd", options.get("pvthreshd"), own, q)
    if isinstance(blocks, TokenMask) or is_block_mask(blocks):
        _check_shared_by_heads("blocks", blocks)
    options["attn_mask"] = _own_mask(options.get("attn_mask"), own, heads)
    if options.get("mask_mod") is not None:
        options["mask_mod"] = _with_first_head(options["mask_mod"], own.start)
    if copies > 1:
        k, v = (x.repeat_interleave(copies, 1) for x in (k, v))
    q = all_to_all(q, 1, q_heads, 2, q_lengths, group)
    k, v = (all_to_all(x, 1, kv_heads, 2, k_lengths, group) for x in (k, v))
    out, lse, *stats = attention(
        q, k, v, blocks, return_lse=True, return_stats=return_stats, **options
    )
    results = [as_bhsd(all_to_all(out, 2, q_lengths, 1, q_heads, group), layout).contiguous()]
    if return_lse:
        results.append(all_to_all(lse[..., None], 2, q_lengths, 1, q_heads, group)[..., 0])
    return (*results, *stats) if return_lse or return_stats else results[0]


def _shard_heads(q_heads: int, kv_heads: int, ranks: int) -> tuple[list[int], list[int], int]:
    """Returns each rank's number of query heads and of KV heads, and the copies of each KV head."""
    if q_heads < ranks:
        raise ValueError(
            f"q has {q_heads} heads, but each of {ranks} ranks needs one. Use a smaller group."
        )
    group = q_heads // kv_heads
    even = (n for n in range(1, group) if group % n == 0 and kv_heads * n % ranks == 0)
    copies = next(even, group)
    bounds = [kv_heads * copies * rank // ranks for rank in range(ranks + 1)]
    counts = [stop - start for start, stop in pairwise(bounds)]
    return [count * group // copies for count in counts], counts, copies


def _lengths(
    q: Tensor, k: Tensor, q_lengths: Any, k_lengths: Any, group: Any
) -> tuple[list[int], list[int]]:
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if q_lengths is None and k_lengths is None:
        sizes = torch.empty(2 * ranks, dtype=torch.int64, device=q.device)
        dist.all_gather(list(sizes.split(2)), sizes.new_tensor([q.shape[2], k.shape[2]]), group)
        q_lengths, k_lengths = sizes.view(ranks, 2).T.tolist()
    k_lengths = q_lengths if k_lengths is None else k_lengths
    for name, lengths, x in (("q", q_lengths, q), ("k", k_lengths, k)):
        if lengths is None or len(lengths) != ranks or lengths[rank] != x.shape[2]:
            raise ValueError(
                f"{name}_lengths is {lengths}, but needs the tokens on each of {ranks} ranks, and "
                f"rank {rank} has {x.shape[2]}."
            )
    return list(q_lengths), list(k_lengths)


def _own_blocks(blocks: Any, own: slice, q: Tensor) -> Any:
    if isinstance(blocks, MeanSim):
        return replace(
            blocks, **{x: _own_values(x, getattr(blocks, x), own, q) for x in THRESHOLDS}
        )
    if not isinstance(blocks, BlockMap) or blocks.lut.shape[1] != q.shape[1]:
        return blocks  # It broadcasts over the heads, or is from this rank's stats.
    names = "block_map", "lut", "valid_block_num"
    return replace(blocks, **{name: getattr(blocks, name)[:, own] for name in names})


def _own_mask(mask: Any, own: slice, heads: int) -> Any:
    if isinstance(mask, TokenMask) or is_block_mask(mask):
        _check_shared_by_heads("attn_mask", mask)
    elif getattr(mask, "ndim", 0) >= 3 and mask.shape[-3] != 1:
        if mask.shape[-3] != heads:
            raise ValueError(
                f"attn_mask has {mask.shape[-3]} heads, but needs 1 or all {heads}. Pass the mask "
                "of the whole call on every rank."
            )
        return mask[..., own, :, :]
    return mask


def _check_shared_by_heads(name: str, mask: Any) -> None:
    has_heads = len(mask.shape) >= 3 and mask.shape[-3] > 1
    if has_heads or (is_block_mask(mask) and read_axes(trace_mask_mod(mask.mask_mod))[1]):
        raise ValueError(
            f"{name} is a {type(mask).__name__} that depends on the head, which ulysses_attention "
            "cannot shard. Pass its function as mask_mod, or a tensor as attn_mask."
        )


def _with_first_head(mask_mod: Any, first: int) -> Any:
    """It gets the heads of the whole call. One that ignores them stays shared by all heads."""
    if not read_axes(trace_mask_mod(mask_mod))[1]:
        return mask_mod
    return lambda batch, head, q_idx, kv_idx: mask_mod(batch, head + first, q_idx, kv_idx)


def _own_values(name: str, value: Any, own: slice, q: Tensor) -> ScalarOrArray:
    values = as_scalar_or_array(name, value, lambda item: item)
    check_count(name, values, q.shape[1], "query heads", q.device)
    return values[own] if count_values(values) > 1 else values
