"""Hands SDPA calls to an arbiter, from eager and from compiled code.

Compiled code calls one op, which runs the arbiter's Python each time. So steps, reuse and the
report work there, with no graph break, and one graph serves every layer and every arbiter.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from sparge._dropin.arbiter import NO_PROMPT, Arbiter, Prompt
from sparge._dropin.call import Call, form_obstacle, has_tokens_first, warn_of_fallback

_SITES: weakref.WeakValueDictionary[int, "Site"] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
# A replayed CUDA graph would repeat the first step's choices. Before torch 2.8 there is no tag.
_TAGS = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


class Site:
    """One layer of a model, or with no `layer` all of them."""

    def __init__(self, arbiter: Arbiter, layer: int | None = None) -> None:
        self._arbiter, self._layer = arbiter, layer
        _SITES[number := next(_NUMBERS)] = self
        with torch.inference_mode(False):
            self._number = torch.tensor(number, device="cpu")  # An int would be compiled in.

    def attend(self, call: Call, prompt: Prompt = NO_PROMPT) -> Tensor:
        if not torch.compiler.is_compiling():
            served = self._arbiter.attend(call, self._layer, prompt)
            return call.in_torch() if served is None else served.out
        if reason := form_obstacle(call):
            warn_of_fallback(reason)
            return call.in_torch()
        swaps = has_tokens_first(call.query)
        out = _routed(*call.after_autocast(), self._number, *prompt, swaps)
        return out.transpose(1, 2) if swaps else out


@torch.library.custom_op(
    "sparge::routed_attention",
    mutates_args=(),
    schema="(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, "
    "bool is_causal, float? scale, bool enable_gqa, Tensor site, SymInt first, SymInt last, "
    "bool swaps) -> Tensor",
    **_TAGS,
)
def _routed(*flat: Any) -> Tensor:
    *arguments, site, first, last, swaps = flat
    with torch._C.DisableTorchFunction():  # Or a call that is passed on would come back.
        out = _SITES[int(site)].attend(Call(*arguments), (first, last))
    return (out.transpose(1, 2) if swaps else out).contiguous()


@_routed.register_fake
def _routed_shape(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    query = query.transpose(1, 2) if others[-1] else query
    return query.new_empty((*query.shape[:-1], value.shape[-1]))
