"""ComfyUI's attention override: its calling convention, and sharing its one slot with others."""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from sparge._dropin.call import SdpaCall
from sparge._dropin.prompt import NO_PROMPT
from sparge._dropin.router_impl import RouterImpl
from sparge.integrations._comfyui_tokens import Tokens

Attention = Callable[..., Tensor]  # An override takes ComfyUI's own function, then its arguments.
OVERRIDE, TOKENS, KEY = "optimized_attention_override", "sparge_tokens", "sparge"
# ComfyUI chooses among these by itself. Any other, such as Sage, is the user's choice.
_DEFAULTS = {f"attention_{x}" for x in ("basic", "pytorch", "split", "sub_quad", "xformers")}


class Override:
    """ComfyUI gets the plain `function`, since it would copy an object with each clone."""

    def __init__(self, router: RouterImpl, previous: Attention | None, key: int | None) -> None:
        self._router, self._previous, self._key = router, previous, key
        self._calls = 0
        self._has_seen_long_call = self._goes_first = self._is_falling_back = False
        self.function = torch.compiler.disable(lambda *x, **y: self._attend_or_fall_back(*x, **y))

    def begin_sampling(self) -> None:
        self._has_seen_long_call = self._goes_first = False

    def with_later(self, later: Attention | None) -> Attention:
        """The override for a model on which another node may have set `later` in place of ours."""
        if later is None or later is self.function:
            return self.function
        return torch.compiler.disable(lambda *x, **y: self._share(later, *x, **y))

    def _attend_or_fall_back(self, original: Attention, *args: Any, **kwargs: Any) -> Tensor:
        is_on = (kwargs.get("transformer_options") or {}).get(KEY, self._key) == self._key
        if is_on or self._key is None:
            out = self._attend(self._previous is not None or _is_chosen(original), *args, **kwargs)
            if out is not None:
                return out
        self._is_falling_back = True
        try:
            if self._previous is None:
                return original(*args, **kwargs)
            return self._previous(original, *args, **kwargs)
        finally:
            self._is_falling_back = False

    def _share(self, later: Attention, original: Attention, *args: Any, **kwargs: Any) -> Tensor:
        """The first long call shows which of the two must go first.

        If `later` hands it on, to us or to ComfyUI's function, it may have changed the arguments,
        so it stays first. If it computes the call, as Sage does, we go first and fall back to it.
        """
        if self._goes_first:
            out = self._attend(True, *args, **kwargs)
            return later(original, *args, **kwargs) if out is None else out

        @wraps(original)
        def ours(*args: Any, **kwargs: Any) -> Tensor:
            if self._is_falling_back:
                return original(*args, **kwargs)
            out = self._attend(_is_chosen(original), *args, **kwargs)
            return original(*args, **kwargs) if out is None else out

        calls, theirs = self._calls, later(ours, *args, **kwargs)
        if self._calls > calls or self._has_seen_long_call:
            return theirs
        out = self._attend(True, *args, **kwargs)
        self._goes_first = self._has_seen_long_call
        if self._goes_first:
            logging.info("sparge: a later node's attention gets only the calls that are passed on.")
        return theirs if out is None else out

    def _attend(self, passes_on_dense: bool, /, *args: Any, **kwargs: Any) -> Tensor | None:
        call, options = _as_sdpa(*args, **kwargs), kwargs.get("transformer_options") or {}
        self._calls += 1
        is_short = self._router.is_short(call)
        prompt = NO_PROMPT if is_short else options.get(TOKENS, Tokens()).in_call(call, options)
        if isinstance(prompt, str):
            self._router.pass_on(call, prompt)
            return None
        self._has_seen_long_call |= not is_short
        with _outside_malloc_graph():
            result = self._router.attend(
                call,
                prompt=prompt,
                allows_8_bits=kwargs.get("low_precision_attention") is not False,
                passes_on_dense=passes_on_dense,
            )
        if result is None:
            return None
        keeps_heads = args[7] if len(args) > 7 else kwargs.get("skip_output_reshape")
        return result.out if keeps_heads else result.out.transpose(1, 2).flatten(2)


def _outside_malloc_graph() -> AbstractContextManager[Any]:
    """ComfyUI replays a block's allocations, and leaks a page for each that outlives the block.

    A call's counts and its order do, and what it allocates changes from step to step.
    """
    return getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", nullcontext)()


def _is_chosen(original: Attention) -> bool:
    return getattr(original, "__name__", None) not in _DEFAULTS


def _as_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,  # Asks for float32 logits, which sparge always has.
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    scale: float | None = None,
    **others: Any,
) -> SdpaCall:
    if not skip_reshape:
        dim = q.shape[-1] // heads
        q, k = (x.unflatten(-1, (-1, dim)).transpose(1, 2) for x in (q, k))
        v = v.unflatten(-1, (k.shape[1], -1)).transpose(1, 2)
    if mask is not None and mask.ndim in (2, 3):  # [Sq, Sk] or [B, Sq, Sk]
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
    return SdpaCall(q, k, v, mask, 0.0, others.get("is_causal", False), scale, True)
