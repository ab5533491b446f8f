"""Hands SDPA calls to an arbiter, from eager and from compiled code.

Compiled code calls one op, which runs the arbiter's Python each time. So steps, reuse and the
report work there, with no graph break, and one graph serves every layer and every arbiter.
"""

import itertools
import weakref

import torch
from torch import Tensor

from sparge._core.torch_ops import Flat, define_op, pick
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


def _run(flat: Flat) -> Tensor:
    with torch._C.DisableTorchFunction():  # Or a call that is passed on would come back.
        out = _SITES[int(flat["site"])].attend(pick(Call, flat), (flat["first"], flat["last"]))
    return (out.transpose(1, 2) if flat["swaps"] else out).contiguous()


def _fake(flat: Flat) -> Tensor:
    query = flat["query"].transpose(1, 2) if flat["swaps"] else flat["query"]
    return query.new_empty((*query.shape[:-1], flat["value"].shape[-1]))


_PARAMETERS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "float? scale, bool enable_gqa, Tensor site, SymInt first, SymInt last, bool swaps"
)
_routed = define_op("routed_attention", _PARAMETERS, 1, _run, _fake, **_TAGS)
