"""Models that choose their own keys, like DeepSeek-V3.2 and V4."""

from typing import cast

import torch
from torch import Tensor

from host_ref.mla_cache import V_DIM
from sparge import mla
from sparge._core.arrays import dtype_name
from sparge._core.derivatives import is_differentiated
from sparge._core.dtypes import GPU_DTYPES, HOST_DTYPES
from sparge._core.torch_modes import is_in_graph
from sparge._dropin.call import SdpaCall
from sparge._support import missing_at

BY_MLA = "the model chooses its keys, which sparse MLA computes exactly"
_NEEDS_MLA = f"its head size of {V_DIM} needs sparse MLA"


def keep_indices(mask: Tensor, indices: Tensor, sk: int) -> Tensor:
    """Hides all but these keys, `[B, Sq, topk]` or `[B, H, Sq, topk]`. -1 names none."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    if indices.ndim != 4:
        raise ValueError(
            f"indices has shape {list(indices.shape)}, but needs [batch, queries, topk]. "
            'Load the model with attn_implementation="eager".'
        )
    columns = torch.where((indices >= 0) & (indices < sk), indices.long(), sk)
    chosen = indices.new_zeros((*indices.shape[:3], sk + 1), dtype=torch.bool)
    chosen = chosen.scatter_(3, columns, True)[..., :sk]
    if mask.dtype == torch.bool:
        return mask & chosen
    return torch.where(chosen, mask, torch.finfo(mask.dtype).min)


def has_latents(call: SdpaCall) -> bool:
    """Whether it has MLA's shape: one KV head of 512 values, and one mask for all heads."""
    q, latents, mask = call.query, call.key, call.attn_mask
    return mask is not None and (q.shape[3], latents.shape[1], mask.shape[1]) == (V_DIM, 1, 1)


def _mla_obstacle(call: SdpaCall, sinks: Tensor | None) -> str | None:
    q, latents = call.query, call.key
    dtypes = HOST_DTYPES if q.is_cpu else GPU_DTYPES
    if "MLA" in missing_at(q.device):
        return "this GPU lacks"
    if q.dtype != latents.dtype or dtype_name(q.dtype) not in dtypes:
        return f"takes q and k in one dtype, which must be {' or '.join(dtypes)}"
    if is_differentiated([x for x in (q, latents, sinks) if x is not None]):
        return "has no backward pass"
    if call.dropout_p:
        return "has no dropout"
    if is_in_graph(q):
        return "reads the mask, and so cannot be compiled or captured"
    return None


def attend_to_latents(call: SdpaCall, sinks: Tensor | None) -> Tensor | str:
    """`[B, Sq, H, 512]` by sparse MLA, or the reason why it cannot compute the call."""
    if obstacle := _mla_obstacle(call, sinks):
        return f"{_NEEDS_MLA}, which {obstacle}"
    q, latents, mask = call.query, call.key, cast(Tensor, call.attn_mask)
    (batch, heads, sq, dim), sk = q.shape, latents.shape[2]
    visible = mask if mask.dtype == torch.bool else mask == 0
    if visible is not mask and not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
        return f"{_NEEDS_MLA}, which takes no mask that adds a bias"

    visible = visible[:, 0].expand(batch, sq, sk)
    counts = visible.sum(2)
    keys = visible.to(torch.int8).topk(max(int(counts.max()), 1)).indices
    slots = keys + sk * torch.arange(batch, device=q.device)[:, None, None]
    out, _, _ = mla.flash_mla_sparse_fwd(
        q.transpose(1, 2).reshape(-1, heads, dim),
        latents.reshape(-1, 1, dim),
        slots.view(batch * sq, 1, -1),
        dim**-0.5 if call.scale is None else call.scale,
        attn_sink=None if sinks is None else sinks.detach().float(),
        topk_length=counts.view(-1),
    )
    return out.view(batch, sq, heads, dim)
