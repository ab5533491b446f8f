"""A ComfyUI node. To install it, put one line into a file such as `custom_nodes/sparge_node.py`:

from sparge.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
"""

import logging
from collections.abc import Callable
from typing import Any, ClassVar

from sparge._core.extras import from_extra

with from_extra("torch"):
    import torch
    from torch import Tensor

from sparge._core.checks import check_choice
from sparge._dropin.call import SdpaCall
from sparge._dropin.router import MIN_TOKENS, Router
from sparge._dropin.router_impl import NO_PROMPT, RouterImpl
from sparge._select.selectors import Budget, MeanSim, Within

__all__ = [
    "NODE_CLASS_MAPPINGS",
    "NODE_DISPLAY_NAME_MAPPINGS",
    "SpargeAttention",
    "attention_override",
    "enable",
]

_OVERRIDE, _PROMPT, _KEY = "optimized_attention_override", "sparge_prompt", "sparge"
# For each model package: whether the prompt's tokens are at (the start, the end) of the sequence.
# Other models get both.
_PROMPT_ENDS = {
    **dict.fromkeys(["cosmos", "lightricks", "wan"], (0, 0)),
    "modules.diffusionmodules.openaimodel": (0, 0),
    **dict.fromkeys(["chroma", "flux", "modules.diffusionmodules.mmdit", "qwen_image"], (1, 0)),
    "hunyuan_video": (0, 1),
}
_METHODS: dict[str, Callable[[float], Any]] = {
    "Budget": Budget,
    "Within": Within,
    "MeanSim top-k": lambda topk: MeanSim(topk=topk),
    "dense": lambda _: None,
}


def enable(model: Any, blocks: Any, **settings: Any) -> tuple[Any, Router]:
    """A clone of a ComfyUI model whose attention sparge computes, and the router.

    A second call replaces the first.

    Args:
        blocks: As for `attention`, or a function `f(layer, step)` that returns such a value.
        settings: `min_tokens`, `reuse_steps` and `precision`, as for `sparge.patch`.
    """
    router, model = RouterImpl(blocks, **settings), model.clone()
    options = model.model_options.setdefault("transformer_options", {})
    options[_KEY] = id(router)  # Disables the override of any earlier `enable`
    options[_OVERRIDE] = _override(router, options.get(_OVERRIDE), id(router))

    def generate(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        finally:
            router.reset()
            logging.info("%s", router.stats.report())

    def apply_model(run: Any, *args: Any, **kwargs: Any) -> Any:
        x, sigma, concat, prompt, control, options = args
        if router.needs_steps:
            router.steps.begin(_step(sigma, options), tuple(options.get("cond_or_uncond", ())))
        length = sum(y.shape[1] for y in (prompt, kwargs.get("txt_byt5")) if y is not None)
        first, last = _prompt_ends(run.class_obj.diffusion_model)
        options = {**options, _PROMPT: (first * length, last * length)}
        return run(x, sigma, concat, prompt, control, options, **kwargs)

    for kind, wrapper in (("outer_sample", generate), ("apply_model", apply_model)):
        model.remove_wrappers_with_key(kind, _KEY)
        model.add_wrapper_with_key(kind, _KEY, wrapper)
    return model, Router(router)


def attention_override(
    blocks: Any, previous: Callable[..., Tensor] | None = None, **settings: Any
) -> tuple[Callable[..., Tensor], Router]:
    """Only the override, for nodes of your own. It knows neither the step nor the prompt."""
    router = RouterImpl(blocks, **settings)
    if router.needs_steps:
        raise ValueError("A function for blocks, and reuse_steps, need the steps. Call enable.")
    return _override(router, previous), Router(router)


def _override(
    router: RouterImpl, previous: Callable[..., Tensor] | None, key: int | None = None
) -> Callable[..., Tensor]:
    """A plain function, since ComfyUI makes a deep copy of anything else with each clone."""

    @torch.compiler.disable
    def override(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        is_on = key is None or (kwargs.get("transformer_options") or {}).get(_KEY, key) == key
        if is_on and (out := _attend(router, *args, **kwargs)) is not None:
            return out
        return previous(original, *args, **kwargs) if previous else original(*args, **kwargs)

    return override


def _attend(
    router: RouterImpl,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,  # Asks for float32 logits, which sparge always has.
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    scale: float | None = None,
    transformer_options: dict[str, Any] | None = None,
    **others: Any,
) -> Tensor | None:
    if not skip_reshape:
        dim = q.shape[-1] // heads
        q, k = (x.unflatten(-1, (-1, dim)).transpose(1, 2) for x in (q, k))
        v = v.unflatten(-1, (k.shape[1], -1)).transpose(1, 2)
    if mask is not None and mask.ndim in (2, 3):  # [Sq, Sk] or [B, Sq, Sk]
        mask = mask[None, None] if mask.ndim == 2 else mask[:, None]
    is_causal, is_joint = others.get("is_causal", False), q.shape[-2] == k.shape[-2]
    prompt = (transformer_options or {}).get(_PROMPT, NO_PROMPT) if is_joint else NO_PROMPT
    result = router.attend(SdpaCall(q, k, v, mask, 0.0, is_causal, scale, True), prompt=prompt)
    if result is None:
        return None
    return result.out if skip_output_reshape else result.out.transpose(1, 2).flatten(2)


def _step(sigma: Tensor, options: dict[str, Any]) -> int:
    """The index of the last scheduled sigma that is >= `sigma`, which may lie between two."""
    if (schedule := options.get("sample_sigmas")) is None:
        return 0
    return max(int((schedule >= 0.9999 * sigma.max().item()).sum()) - 1, 0)


def _prompt_ends(network: Any) -> tuple[int, int]:
    classes = type(getattr(network, "_orig_mod", network)).__mro__
    for package, ends in _PROMPT_ENDS.items():
        if any(f"{x.__module__}.".startswith(f"comfy.ldm.{package}.") for x in classes):
            return ends
    return 1, 1


def _count(default: int, least: int, tip: str) -> tuple[str, dict[str, Any]]:
    return "INT", {"default": default, "min": least, "max": 2**20, "tooltip": tip}


class SpargeAttention:
    """The node. Saved workflows hold its name, its inputs in order, and a method's name."""

    CATEGORY = "model_patches"
    DESCRIPTION = "Computes only the blocks of the attention matrix that matter."
    FUNCTION = "patch"
    RETURN_TYPES: ClassVar = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        amount = {"default": 0.25, "min": 0.01, "max": 1.0, "step": 0.01}
        tip = "The share of the blocks to compute. For Within, the error to aim for."
        return {
            "required": {
                "model": ("MODEL",),
                "method": (list(_METHODS),),
                "amount": ("FLOAT", {**amount, "tooltip": tip}),
                "dense_steps": _count(1, 0, "This many first steps stay dense."),
                "dense_layers": _count(1, 0, "This many first layers stay dense."),
                "reuse_steps": _count(1, 1, "A token order is reused for this many steps."),
                "min_tokens": _count(MIN_TOKENS, 0, "Shorter attention is left as it was."),
                "eight_bit": ("BOOLEAN", {"default": False, "tooltip": "Round to int8 and fp8."}),
            }
        }

    def patch(
        self,
        model: Any,
        method: str = "Budget",
        amount: float = 0.25,
        dense_steps: int = 1,
        dense_layers: int = 1,
        reuse_steps: int = 1,
        min_tokens: int = MIN_TOKENS,
        eight_bit: bool = False,
    ) -> tuple[Any]:
        check_choice("method", method, list(_METHODS))
        selector = _METHODS[method](amount)
        patched, _ = enable(
            model,
            lambda layer, step: None if layer < dense_layers or step < dense_steps else selector,
            min_tokens=min_tokens,
            reuse_steps=reuse_steps,
            precision="int8_fp8" if eight_bit else None,
        )
        return (patched,)


NODE_CLASS_MAPPINGS = {"SpargeAttention": SpargeAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"SpargeAttention": "Sparse attention (sparge)"}
