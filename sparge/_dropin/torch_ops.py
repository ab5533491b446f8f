"""Hands SDPA calls to a router, from eager and from compiled code.

Compiled code calls one custom op, which runs the router's Python on every call. So steps, order
reuse and the report work with no graph break, and all layers and routers share one graph.
"""

from typing import Any

import torch
from torch import Tensor

from sparge._core.torch_ops import Flat, define_op, pick
from sparge._dropin import flex_ops
from sparge._dropin.call import (
    SdpaCall,
    SdpaResult,
    is_transposed_bshd,
    op_fallback_reason,
    warn_of_fallback,
)
from sparge._dropin.flex import FlexCall
from sparge._dropin.handles import OP_TAGS, OUTLIVED, find_attention, new_handle
from sparge._dropin.mask_cache import uncounted_changes
from sparge._dropin.prompt import NO_PROMPT, Prompt
from sparge._dropin.router_impl import RouterImpl
from sparge._masks.dense import is_causal_bias


class RoutedAttention:
    """The attention of one of `StepTracker.add_blocks`' blocks, or with `None` of a model."""

    def __init__(self, router: RouterImpl, block: int | None = None) -> None:
        self._router, self._block = router, block
        self._handle = new_handle(self)
        self._flex_limits = flex_ops.limits_of(router)

    def route(self, call: SdpaCall, prompt: Prompt, want_lse: bool = False) -> SdpaResult | None:
        return self._router.attend(call, self._block, prompt, want_lse)

    def attend(self, call: SdpaCall | FlexCall, prompt: Prompt = NO_PROMPT) -> Any:
        """Returns what torch does for the call."""
        if isinstance(call, FlexCall):
            return flex_ops.defer(call, self._handle, prompt, self._flex_limits)
        if not torch.compiler.is_dynamo_compiling():
            result = self.route(call, prompt)
            return call.run_torch() if result is None else result.out
        if reason := op_fallback_reason(call) or _mask_reason(call):
            warn_of_fallback(reason)
            self._router.diagnosis.is_quiet = True
            return call.run_torch()
        is_bshd = is_transposed_bshd(call.query)
        out = _routed(*call.after_autocast(), self._handle, *prompt, is_bshd)
        return out.transpose(1, 2) if is_bshd else out


def _mask_reason(call: SdpaCall) -> str | None:
    if call.attn_mask is not None and is_causal_bias(call.attn_mask):
        return "its attn_mask is a CausalBias in compiled code. Pass a boolean mask"
    return None


def _run(flat: Flat) -> Tensor:
    call, prompt = pick(SdpaCall, flat), pick(Prompt, flat)
    # With function modes on, a fallback would be intercepted again.
    with torch._C.DisableTorchFunction(), uncounted_changes():
        if (attention := find_attention(flat["handle"])) is not None:
            out = attention.attend(call, prompt)
        else:
            warn_of_fallback(OUTLIVED)
            out = call.run_torch()
    return (out.transpose(1, 2) if flat["is_bshd"] else out).contiguous()


def _fake(flat: Flat) -> Tensor:
    query = flat["query"].transpose(1, 2) if flat["is_bshd"] else flat["query"]
    return query.new_empty((*query.shape[:-1], flat["value"].shape[-1]))


_PARAMETERS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "float? scale, bool enable_gqa, Tensor handle, SymInt prefix, SymInt suffix, "
    "Tensor? is_prompt, bool is_bshd"
)
_routed = define_op("routed_attention", _PARAMETERS, 1, _run, _fake, **OP_TAGS)
