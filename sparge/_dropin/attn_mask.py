"""Finds the padding and the diagonal that an `attn_mask` is made of."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparge._dropin.call import Call, is_recorded

HIDDEN = -9984  # An additive mask hides a key from here down. It is -10000 in bfloat16.
ELEMENTS_AT_ONCE = 2**27
OTHER_PATTERN = "its attn_mask is more than padding and a causal mask. See score_mod and BlockMap"


class Reading(NamedTuple):
    options: dict[str, Any]  # Of `attention`
    queries: Tensor | None = None  # bool [B, Sq], if some see no key


def read_mask(call: Call) -> Reading | str:
    """The call's masks as sparge takes them, or why it cannot.

    A boolean mask that is the same for all heads and queries is not read. Any other is, which
    waits for the device.
    """
    mask, q, sk = call.attn_mask, call.query, call.key.shape[-2]
    if mask is None:
        return Reading({"is_causal": call.is_causal})
    whole = (1,) * (4 - q.ndim) + (*q.shape[:-1], sk)
    is_usual = mask.device == q.device and (mask.dtype == torch.bool or mask.is_floating_point())
    fits = all([n == 1 or n == full for n, full in zip(mask.shape[::-1], whole[::-1])])  # noqa: B905
    if not is_usual or not fits or mask.ndim > q.ndim:
        return "its attn_mask does not fit q and k"
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask[tuple([slice(1) if step == 0 else slice(None) for step in mask.stride()])]
    mask = mask.expand(-1, -1, -1, sk)
    if mask.dtype == torch.bool and mask.shape[1] == mask.shape[2] == 1:
        return Reading({"key_padding_mask": mask[:, 0, 0]})
    if is_recorded(q):
        return "its attn_mask cannot be read in a graph. Pass a boolean [B, 1, 1, Sk] mask"
    return _read_values(mask)


def _read_values(mask: Tensor) -> Reading | str:
    """Guesses the pattern from the first head, and then compares all of the mask with it."""
    batch, heads, sq, sk = mask.shape
    seen = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    queries, (keys, first_query) = seen.any(2), seen.view(torch.uint8).max(1)
    keys, columns = keys.bool(), torch.arange(sk, device=mask.device)
    offset = torch.where(keys, columns - first_query, -sq).max()
    is_causal = (keys & (first_query != queries.byte().argmax(1, keepdim=True))).any()

    checks, step = [], max(ELEMENTS_AT_ONCE // (batch * heads * sk), 1)
    for start in range(0, sq, step):
        part, rows = mask[:, :, start : start + step], queries[:, start : start + step, None]
        last_keys = torch.arange(start, start + part.shape[2], device=mask.device) + offset
        guess = (rows & keys[:, None] & (columns <= last_keys[:, None]))[:, None]
        if mask.dtype == torch.bool:
            checks.append((part == guess).all())
        else:
            checks.append(torch.where(guess, part == 0, part <= HIDDEN).all())
    findings = torch.stack(checks).all(), keys.all(), queries.all(), is_causal, offset
    matches, all_keys, all_queries, is_causal, offset = torch.stack(findings).tolist()
    if not matches:
        return OTHER_PATTERN
    options = {"is_causal": True, "q_offset": offset} if is_causal else {}
    if not all_keys:
        options["key_padding_mask"] = keys
    return Reading(options, None if all_queries else queries)
