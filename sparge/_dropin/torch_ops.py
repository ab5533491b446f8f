"""Hands SDPA calls to a router, from eager and from compiled code.

Compiled code calls one custom op, which runs the router's Python on every call. So steps, order
reuse and the report work with no graph break, and all layers and routers share one graph.
That op has no backward pass, so a router that trains has its calls traced instead.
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
from sparge._dropin.router import ALL_DENSE
from sparge._dropin.router_impl import GIVEN, RouterImpl, misfit
from sparge._dropin.work import work_of
from sparge._masks.dense import is_causal_bias

NOT_TRACEABLE = (
    "with train=True, compiled code can neither call a function for blocks nor read the prompt's "
    "places from a tensor. Pass one selector, or do not compile"
)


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
        if reason := op_fallback_reason(call, self._router.trains) or _mask_reason(call):
            return self._pass_on(call, reason)
        if self._router.trains:
            return self._trace(call.after_autocast(), prompt)
        is_bshd = is_transposed_bshd(call.query)
        out = _routed(*call.after_autocast(), self._handle, *prompt, is_bshd)
        return out.transpose(1, 2) if is_bshd else out

    def _pass_on(self, call: SdpaCall, reason: str) -> Tensor:
        warn_of_fallback(reason)
        if not self._router.trains:  # A compiled checkpoint allows no such change.
            self._router.diagnosis.is_quiet = True
        return call.run_torch()

    def _trace(self, call: SdpaCall, prompt: Prompt) -> Tensor:
        router = self._router
        if router.is_short(call):
            return call.run_torch()
        if router.is_scheduled or prompt.is_prompt is not None:
            return self._pass_on(call, NOT_TRACEABLE)
        blocks = router.with_prompt(router.blocks_at(0, 0), prompt)
        parsed = call.fallback_reason(trains=True) or call.parse_mask()
        parsed = (isinstance(blocks, GIVEN) and misfit(blocks, call, parsed)) or parsed
        if isinstance(parsed, str):
            return self._pass_on(call, parsed)
        out = router.compute(call, parsed, blocks, 0).out
        # The output needs the op's result, so no pass drops the op.
        return out * _counted(call.query.detach(), call.key.detach(), self._handle)

    def count_traced(self, call: SdpaCall) -> None:
        """On each run of such a call. A checkpoint around the graph learns of the router too."""
        router = self._router
        router.replay.same(tuple)
        router.diagnosis.see(call, is_short=False)
        if router.blocks_at(0, 0) is None:
            router.stats.add("dense", ALL_DENSE, work_of(call))
        else:
            router.stats.add_sparse(None)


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


def _count(flat: Flat) -> Tensor:
    if (attention := find_attention(flat["handle"])) is not None:
        attention.count_traced(SdpaCall(flat["query"], flat["key"], flat["key"]))
    return _one(flat)


def _one(flat: Flat) -> Tensor:
    return flat["query"].new_ones(())


_counted = define_op(
    "counted_attention", "Tensor query, Tensor key, Tensor handle", 1, _count, _one, **OP_TAGS
)
_PARAMETERS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "float? scale, bool enable_gqa, Tensor handle, SymInt prefix, SymInt suffix, "
    "Tensor? is_prompt, bool is_bshd"
)
_routed = define_op("routed_attention", _PARAMETERS, 1, _run, _fake, **OP_TAGS)
