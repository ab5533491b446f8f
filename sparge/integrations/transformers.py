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
from sparge._dropin.arbiter import Arbiter
from sparge._dropin.attn_mask import Reading, read_mask
from sparge._dropin.call import Call, obstacle
from sparge._dropin.router import MIN_TOKENS, TOO_SHORT, Router
from sparge.integrations._transformers_masks import MaskRecipe, describe_mask, follows_sdpa

__all__ = ["register"]

# Arguments that change the result, and that neither sparge nor SDPA could honour.
_REFUSED = {
    "block_indices": "chooses its own blocks",
    "cache": "has a paged cache",
    "indices": "chooses its own keys",
    "sinks": "has a sink for each token",
}


def register(
    blocks: Any = None,
    *,
    name: str = "sparge",
    min_tokens: int = MIN_TOKENS,
    precision: str | None = None,
    sparse_decoding: bool = False,
) -> Router:
    """Makes `name` an `attn_implementation`. A second call also changes the models that have it.

    Args:
        blocks: As for `attention`, or a function of the layer and the step that returns such.
            The step is the number of tokens that were cached before the call.
        min_tokens, precision: As for `sparge.patch`. sparge computes the short calls too, exactly.
        sparse_decoding: Use `blocks` also for a single query, from `min_tokens` keys on.
    """
    if not isinstance(name, str) or any(x in name for x in ("eager", "sdpa", "flash", "flex", "/")):
        raise ValueError(
            f"name is {name!r}, but transformers reads a meaning into names with eager, sdpa, "
            'flash, flex or a slash. Choose one like "sparge-2".'
        )
    arbiter = Arbiter(blocks, min_tokens=min_tokens, precision=precision)
    attention = _Attention(arbiter, as_flag("sparse_decoding", sparse_decoding))
    AttentionInterface.register(name, attention.forward)
    AttentionMaskInterface.register(name, describe_mask)
    return Router(arbiter)


class _Attention:
    def __init__(self, arbiter: Arbiter, sparse_decoding: bool) -> None:
        self._arbiter, self._sparse_decoding = arbiter, sparse_decoding
        self._unnumbered: dict[Any, WeakKeyDictionary[Module, int]] = defaultdict(WeakKeyDictionary)

    def forward(
        self,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: MaskRecipe | Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        _refuse(module, others)
        if is_causal is None:
            is_flag_kept = follows_sdpa(getattr(module, "config", None))
            is_causal = is_flag_kept and getattr(module, "is_causal", True)
        mask = attention_mask
        if mask is None:
            mask = MaskRecipe.unmasked(query, key, is_causal)
        call = Call(query, key, value, None, dropout, False, scaling, True).after_autocast()
        call, reading = _with_mask(call, mask)
        if others.get("position_bias") is not None:
            reading = "it has a position bias"
        if not isinstance(reading, str):
            reading = Reading({**reading.options, "softcap": softcap}, reading.queries)
            out = self._compute(module, call, reading, mask, s_aux)
            return out.transpose(1, 2).contiguous(), None

        if softcap or s_aux is not None:
            raise ValueError(
                f"sparge cannot serve {type(module).__name__}: {reading}. And SDPA lacks its soft "
                'cap or its sinks, so the other way is attn_implementation="eager".'
            )
        self._arbiter.pass_on(reading)
        if isinstance(attention_mask, MaskRecipe):
            attention_mask = attention_mask.build(query.device)
        options = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, **options, **others
        )

    def _compute(
        self, module: Module, call: Call, reading: Reading, mask: Any, sinks: Tensor | None
    ) -> Tensor:
        arbiter, want_lse = self._arbiter, sinks is not None
        decodes = call.query.shape[2] == 1
        if decodes and not self._sparse_decoding:
            served = arbiter.exactly(call, reading, "it decodes. See sparse_decoding", want_lse)
        elif call.key.shape[2] < arbiter.min_tokens if decodes else arbiter.is_short(call):
            served = arbiter.exactly(call, reading, TOO_SHORT, want_lse)
        else:
            is_recipe = isinstance(mask, MaskRecipe)
            if decodes and is_recipe:  # So that the sink and the newest keys are always kept
                causal = {"is_causal": True, "q_offset": mask.q_offset}
                reading = Reading(reading.options | causal if mask.is_causal else reading.options)
            layer = self._layer(module) if arbiter.is_scheduled else 0
            step = mask.cached if is_recipe else max(call.key.shape[2] - call.query.shape[2], 0)
            served = arbiter.compute(call, reading, arbiter.blocks_at(layer, step), layer, want_lse)
        if sinks is None:
            return served.out
        # A sink is one more logit in the softmax, with no value.
        share = torch.sigmoid(served.lse - sinks.float().reshape(-1, 1))
        return served.out.mul_(share[..., None])

    def _layer(self, module: Module) -> int:
        """Encoders often have no `layer_idx`. Their layers count in the order of first use."""
        if (layer := getattr(module, "layer_idx", None)) is not None:
            return layer
        layers = self._unnumbered[type(module), id(getattr(module, "config", None))]
        return layers.setdefault(module, len(layers))


def _with_mask(call: Call, mask: MaskRecipe | Tensor) -> tuple[Call, Reading | str]:
    if isinstance(mask, Tensor):
        call = Call(call.query, call.key, call.value, mask, *call[4:])
        return call, obstacle(call) or read_mask(call)
    if mask.shape[2:] != (call.query.shape[2], call.key.shape[2]):
        raise ValueError(
            f"The model's mask has shape {list(mask.shape)}, but its attention has "
            f"{call.query.shape[2]} queries and {call.key.shape[2]} keys. "
            'Load it with attn_implementation="sdpa", and use sparge.patch.'
        )
    call = Call(call.query, call.key[:, :, : mask.used], call.value[:, :, : mask.used], *call[3:])
    return call, obstacle(call) or Reading(mask.options())


def _refuse(module: Module, others: dict[str, Any]) -> None:
    causes = [cause for name, cause in _REFUSED.items() if others.get(name) is not None]
    if others.get("output_attentions"):
        causes.append("is asked for its attention weights")
    if causes:
        raise ValueError(
            f"{type(module).__name__} {causes[0]}, which sparge does not serve. "
            'Load the model with attn_implementation="eager".'
        )
