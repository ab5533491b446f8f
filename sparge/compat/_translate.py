"""From SpargeAttn's arguments to sparge's, and back."""

import warnings
from typing import Any

import torch
from torch import Tensor

from host_ref.geometry import count_blocks
from sparge._core.checks import check_choice
from sparge._core.errors import SlowPathWarning
from sparge._dropin.call import SdpaCall, SdpaResult, run_sparge
from sparge._dropin.devices import lacks
from sparge._masks.dense import ParsedMask
from sparge._select.api import blockmap
from sparge._select.results import BlockMap
from sparge._select.selectors import MeanSim
from sparge._support import lowest_precision

DEFAULT_BLOCKS, HOPPER_BLOCKS = (128, 64), (64, 128)
NO_SKIPPING = 50  # A pvthreshd of 50 or more could skip only what float32 rounds away.
MIN_8_BIT_TOKENS = 24576  # Below this, 16-bit attention is faster at 64 x 128 on Hopper.


def to_16_bits(q: Tensor, *others: Tensor) -> list[Tensor]:
    dtype = torch.float16 if q.dtype in (torch.float16, torch.float32) else torch.bfloat16
    return [x.to(dtype) for x in (q, *others)]


def on_device_of(q: Tensor, threshold: Any) -> Any:
    return threshold.to(q.device) if isinstance(threshold, Tensor) else threshold


def as_rule(
    q: Tensor,
    sizes: tuple[int, int],
    simthreshd1: Any,
    cdfthreshd: Any,
    topk: Any,
    attention_sink: bool,
    smooth_k: bool,
) -> MeanSim:
    if (cdfthreshd is None) == (topk is None):
        raise ValueError("Pass one of cdfthreshd and topk, and None for the other.")
    return MeanSim(
        simthreshd1=on_device_of(q, simthreshd1),
        cdfthreshd=1.0 if cdfthreshd is None else on_device_of(q, cdfthreshd),
        topk=on_device_of(q, topk),
        blkq=sizes[0],
        blkk=sizes[1],
        attention_sink=attention_sink,
        smooth_k=smooth_k,
        as_spargeattn=True,
    )


def map_of(q: Tensor, k: Tensor, rule: MeanSim, **options: Any) -> BlockMap:
    return blockmap(q, k, **vars(rule), **options)


def attend_to_tune(call: SdpaCall, smooth_k: bool, *thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """What a tuned module computes: the HND output, and each head's sparsity."""
    similarity, cdf, pvthreshd = thresholds
    rule = as_rule(call.query, sage2_blocks(call.query), similarity, cdf, None, True, smooth_k)
    out, _, stats = _run(call, rule, True, pvthreshd, True)
    return out, _sparsity(stats.blocks, call.is_causal)


def as_call(
    q: Tensor, k: Tensor, v: Tensor, layout: str, mask: Any, dropout_p: float, *others: Any
) -> SdpaCall:
    check_choice("tensor_layout", layout, ("HND", "NHD"))
    if dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}, but sparge has no dropout. Pass 0.")
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"q, k and v must each have four axes: the batch, and then {layout}.")
    qkv = [x.transpose(1, 2) if layout == "NHD" else x for x in to_16_bits(q, k, v)]
    return SdpaCall(qkv[0], qkv[1], qkv[2], mask, 0.0, *others)


def as_map(call: SdpaCall, mask: Tensor, attention_sink: bool) -> BlockMap:
    sq, sk = call.query.shape[2], call.key.shape[2]
    kept = mask.to(call.query.device) != 0
    if attention_sink:
        kept[..., 0] = True
    for blkq, blkk in (DEFAULT_BLOCKS, HOPPER_BLOCKS):
        if kept.shape[-2:] == (count_blocks(sq, blkq), count_blocks(sk, blkk)):
            return BlockMap.from_mask(kept, blkq=blkq, blkk=blkk)
    raise ValueError(
        f"mask_id has shape {list(mask.shape)}, but {sq} queries and {sk} keys need one that ends "
        f"in {[count_blocks(sq, 128), count_blocks(sk, 64)]}, for blocks of 128 x 64, or in "
        f"{[count_blocks(sq, 64), count_blocks(sk, 128)]}, for 64 x 128."
    )


def attend(
    call: SdpaCall,
    blocks: MeanSim | BlockMap | None,
    allow_fp8: bool,
    pvthreshd: Any,
    layout: str,
    output_dtype: torch.dtype,
    return_sparsity: bool,
) -> Any:
    out, _, stats = _run(call, blocks, allow_fp8, pvthreshd, return_sparsity)
    out = out.transpose(1, 2) if layout == "NHD" else out.contiguous()
    out = out if output_dtype == torch.float16 else out.to(output_dtype)
    if not return_sparsity:
        return out
    return out, 0.0 if blocks is None else _sparsity(stats.blocks, call.is_causal).mean().item()


def _run(
    call: SdpaCall,
    blocks: MeanSim | BlockMap | None,
    allow_fp8: bool,
    pvthreshd: Any,
    want_stats: bool,
) -> SdpaResult:
    q, k = call[:2]
    parsed = _parse_mask(call)
    if isinstance(blocks, MeanSim) and call.scale not in (None, q.shape[3] ** -0.5):
        blocks = map_of(q, k, blocks, **parsed.options)  # SpargeAttn's map ignores the scale.
    options = dict(parsed.options)
    if not isinstance(pvthreshd, (int, float)) or pvthreshd < NO_SKIPPING:
        if lacks(q.device, "pvthreshd"):
            _warn_of_pvthreshd()
        else:
            options["pvthreshd"] = on_device_of(q, pvthreshd)
    is_long = min(q.shape[2], k.shape[2]) >= MIN_8_BIT_TOKENS
    if allow_fp8 and is_long and q.is_cuda:
        options["precision"] = _precision(q.device)
    return run_sparge(call, blocks, parsed._replace(options=options), want_stats=want_stats)


@torch.compiler.assume_constant_result
def _warn_of_pvthreshd() -> None:
    warnings.warn(
        "The Triton back end has no pvthreshd, so it computes every tile of the kept blocks. Pass "
        "pvthreshd=50 to say so.",
        SlowPathWarning,
        stacklevel=1,
    )


def _parse_mask(call: SdpaCall) -> ParsedMask:
    parsed = call.parse_mask()
    if not isinstance(parsed, str) and not parsed.is_padding_or_causal:
        parsed = "its attn_mask is more than padding and a causal mask. Call sparge.attention"
    if isinstance(parsed, str):
        raise ValueError(f"sparge cannot compute this call, and will not ignore a mask: {parsed}.")
    if not call.is_causal:
        return parsed
    if parsed.options.get("q_offset"):
        raise ValueError("is_causal and attn_mask give two diagonals. Pass only the mask.")
    return ParsedMask(parsed.options | {"is_causal": True}, parsed.active_queries)


def _sparsity(blocks: BlockMap, is_causal: bool) -> Tensor:
    """`1 - kept / nk` for each head. If causal, SpargeAttn divides by `nk // 2 + 1` instead."""
    nk = blocks.lut.shape[3]
    return 1 - blocks.valid_block_num.float().mean((0, 2)) / (nk // 2 + 1 if is_causal else nk)


def sage2_blocks(q: Tensor) -> tuple[int, int]:
    return HOPPER_BLOCKS if _is_hopper(q.device) else DEFAULT_BLOCKS


@torch.compiler.assume_constant_result
def _is_hopper(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) == (9, 0)


@torch.compiler.assume_constant_result
def _precision(device: torch.device) -> str | None:
    return lowest_precision(device)
