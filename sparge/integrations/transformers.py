"""`attn_implementation="sparge"` for transformers."""

from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

from sparge._core.extras import from_extra

with from_extra("transformers"):
    import torch
    from torch import Tensor
    from torch.nn import Module
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sparge._core.checks import as_flag
from sparge._core.torch_modes import is_in_graph
from sparge._dropin.call import SdpaCall, if_supported
from sparge._dropin.router import MIN_TOKENS, TOO_SHORT, Router
from sparge._dropin.router_impl import RouterImpl
from sparge._masks.dense import ParsedMask, with_diagonal
from sparge.integrations._transformers_masks import LazyMask, describe_mask, follows_sdpa
from sparge.integrations._transformers_sparse import (
    BY_MLA,
    attend_to_latents,
    has_latents,
    keep_indices,
)

__all__ = ["register"]

# Arguments that change the result, and that neither sparge nor SDPA could honour.
_REFUSED = {
    "block_indices": "chooses its own blocks",
    "cache": "has a paged cache",
    "sinks": "has a sink for each token",
}


def register(
    blocks: Any = None,
    *,
    name: str = "sparge",
    min_tokens: int = MIN_TOKENS,
    precision: str | None = None,
    sparse_decoding: bool = False,
    train: bool = False,
) -> Router:
    """Makes `name` an `attn_implementation`. A second call also affects models that use it.

    Args:
        blocks: As for `attention`, or a function `f(layer, step)` that returns such a value.
            The step is the number of tokens that were cached before the call.
        min_tokens, precision, train: As for `sparge.patch`. sparge computes the short calls too,
            exactly.
        sparse_decoding: Use `blocks` also for a single query, from `min_tokens` keys on.
    """
    if not isinstance(name, str) or any(x in name for x in ("eager", "sdpa", "flash", "flex", "/")):
        raise ValueError(
            f"name is {name!r}, but transformers reads a meaning into names with eager, sdpa, "
            'flash, flex or a slash. Choose one like "sparge-2".'
        )
    router = RouterImpl(blocks, min_tokens=min_tokens, precision=precision, train=train)
    attention = _Attention(router, as_flag("sparse_decoding", sparse_decoding))
    AttentionInterface.register(name, attention.forward)
    AttentionMaskInterface.register(name, describe_mask)
    return Router(router)


class _Attention:
    def __init__(self, router: RouterImpl, sparse_decoding: bool) -> None:
        self._router, self._sparse_decoding = router, sparse_decoding
        self._unnumbered: dict[Any, WeakKeyDictionary[Module, int]] = defaultdict(WeakKeyDictionary)

    def forward(
        self,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: LazyMask | Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        _refuse(module, others)
        if is_causal is None:
            has_causal_flag = follows_sdpa(type(getattr(module, "config", None)))
            is_causal = has_causal_flag and getattr(module, "is_causal", True)
        mask = attention_mask
        if mask is None:
            mask = LazyMask.unmasked(query, key, is_causal)
        call = SdpaCall(query, key, value, None, dropout, False, scaling, True).after_autocast()
        if (indices := others.pop("indices", None)) is not None:
            mask = mask.build(query.device) if isinstance(mask, LazyMask) else mask
            attention_mask = mask = keep_indices(mask, indices, key.shape[2])
        call, parsed = _with_mask(call, mask, is_causal, self._router.trains)
        if others.get("position_bias") is not None:
            parsed = "it has a position bias"
        elif key is value and not softcap and has_latents(call):
            result = attend_to_latents(call, s_aux)
            if not isinstance(result, str):
                self._router.record_dense(call, BY_MLA)
                return result, None
            parsed = result
        if not isinstance(parsed, str):
            parsed = ParsedMask({**parsed.options, "softcap": softcap}, parsed.active_queries)
            out = self._compute(module, call, parsed, mask, s_aux)
            return out.transpose(1, 2).contiguous(), None

        if softcap or s_aux is not None:
            raise ValueError(
                f"sparge cannot compute {type(module).__name__}: {parsed}. SDPA lacks its soft "
                'cap or its sinks, so use attn_implementation="eager".'
            )
        self._router.record_fallback(call, parsed)
        if isinstance(attention_mask, LazyMask):
            attention_mask = attention_mask.build(query.device)
        options = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, **options, **others
        )

    def _compute(
        self, module: Module, call: SdpaCall, parsed: ParsedMask, mask: Any, sinks: Tensor | None
    ) -> Tensor:
        router, want_lse = self._router, sinks is not None
        decodes = call.query.shape[2] == 1
        has_few_keys = call.key.shape[2] < router.min_tokens
        is_short = has_few_keys if decodes else router.is_short(call, parsed)
        if (self._sparse_decoding or not decodes) and not torch.compiler.is_compiling():
            router.diagnosis.see(call, is_short)
        if decodes and not self._sparse_decoding:
            result = router.run_dense(call, parsed, "it decodes. See sparse_decoding", want_lse)
        elif is_short:
            result = router.run_dense(call, parsed, TOO_SHORT, want_lse)
        else:
            is_lazy = isinstance(mask, LazyMask)
            if decodes and is_lazy:  # So that the sink and the newest keys are always kept
                causal = {"is_causal": True, "q_offset": mask.q_offset}
                parsed = ParsedMask(parsed.options | causal if mask.is_causal else parsed.options)
            layer = self._layer(module) if router.is_scheduled else 0
            step = mask.cached if is_lazy else max(call.key.shape[2] - call.query.shape[2], 0)
            result = router.compute(call, parsed, router.blocks_at(layer, step), layer, want_lse)
        if sinks is None:
            return result.out
        # A sink is one more logit, with no value: out *= exp(lse) / (exp(lse) + exp(sink)).
        out, share = result.out, torch.sigmoid(result.lse - sinks.float().reshape(-1, 1))[..., None]
        return (out * share).to(out.dtype) if share.requires_grad else out.mul_(share)

    def _layer(self, module: Module) -> int:
        """Encoders often have no `layer_idx`. Their layers count in the order of first use."""
        if (layer := getattr(module, "layer_idx", None)) is not None:
            return layer
        layers = self._unnumbered[type(module), id(getattr(module, "config", None))]
        return layers.setdefault(module, len(layers))


def _with_mask(
    call: SdpaCall, mask: LazyMask | Tensor, is_decoder: bool, trains: bool
) -> tuple[SdpaCall, ParsedMask | str]:
    if isinstance(mask, Tensor):
        call = SdpaCall(call.query, call.key, call.value, mask, *call[4:])
        parsed = call.fallback_reason(trains=trains) or call.parse_mask()
        if isinstance(parsed, str) or not parsed.has_token_mask:
            return call, parsed
        return call, with_diagonal(parsed) if is_decoder and is_in_graph(mask) else parsed
    if mask.shape[2:] != (call.query.shape[2], call.key.shape[2]):
        raise ValueError(
            f"The model's mask has shape {list(mask.shape)}, but its attention has "
            f"{call.query.shape[2]} queries and {call.key.shape[2]} keys. "
            'Load it with attn_implementation="sdpa", and use sparge.patch.'
        )
    k, v = call.key[:, :, : mask.used], call.value[:, :, : mask.used]
    call = SdpaCall(call.query, k, v, *call[3:])
    return call, call.fallback_reason(trains=trains) or if_supported(mask.parse(), k.device)


def _refuse(module: Module, others: dict[str, Any]) -> None:
    causes = [cause for name, cause in _REFUSED.items() if others.get(name) is not None]
    if others.get("output_attentions"):
        causes.append("is asked for its attention weights")
    if causes:
        raise ValueError(
            f"{type(module).__name__} {causes[0]}, which sparge does not support. "
            'Load the model with attn_implementation="eager".'
        )
