"""Two ComfyUI nodes, and functions for nodes of your own. `sparge-comfyui` installs the nodes."""

import logging
from collections.abc import Callable
from typing import Any, ClassVar

from sparge._core.extras import from_extra

with from_extra("torch"):
    from torch import Tensor

from sparge._core.checks import as_integer, check_choice
from sparge._dropin.router import MIN_TOKENS, Router
from sparge._dropin.router_impl import RouterImpl
from sparge._select.selectors import LEAST_ERRORS, Budget, MeanSim, Within
from sparge._support import lowest_precision
from sparge.integrations._comfyui_override import Override
from sparge.integrations._comfyui_sampling import Sampling
from sparge.integrations._comfyui_schedule import Schedule

__all__ = [
    "NODE_CLASS_MAPPINGS",
    "NODE_DISPLAY_NAME_MAPPINGS",
    "SpargeAttention",
    "SpargeSparseAttention",
    "attention_override",
    "enable",
]

_METHODS: dict[str, Callable[[float], Any]] = {
    "Budget": Budget,
    "Within": Within,
    "MeanSim top-k": lambda topk: MeanSim(topk=topk),
    "dense": lambda _: None,
}


class _NoAmount(float):
    """The default of `amount`. It reads as a budget's default, and stands for each method's."""


_NO_AMOUNT = _NoAmount(Budget.density)


def enable(model: Any, blocks: Any, **settings: Any) -> tuple[Any, Router]:
    """A clone of a ComfyUI model whose attention sparge computes, and the router.

    A second call replaces the first.

    Args:
        blocks: As for `attention`, or a function `f(layer, step)` that returns such a value.
        settings: `min_tokens`, `reuse_steps` and `precision`, as for `sparge.patch`.
    """
    router, model = RouterImpl(blocks, **settings), model.clone()
    Sampling(model, router, Within() if router.is_scheduled else blocks)
    return model, Router(router)


def attention_override(
    blocks: Any, previous: Callable[..., Tensor] | None = None, **settings: Any
) -> tuple[Callable[..., Tensor], Router]:
    """Only the override, for nodes of your own. It knows neither the step nor the prompt."""
    router = RouterImpl(blocks, **settings)
    if router.needs_steps:
        raise ValueError("A function for blocks, and reuse_steps, need the steps. Call enable.")
    return Override(router, previous, None).function, Router(router)


def _selector(method: str, amount: float, precision: str | None) -> Any:
    check_choice("method", method, list(_METHODS))
    if amount is _NO_AMOUNT or not amount:
        least_error = max(LEAST_ERRORS.get(precision or "", 0), Within.rel_l1)
        amount = least_error if method == "Within" else Budget.density
    selector = _METHODS[method](amount)
    if method == "Within" and amount >= Budget.density:
        logging.warning(
            "sparge: with Within, an amount of %s aims for an error of %.0f%%. "
            "Set it to 0 for the default.",
            amount,
            100 * amount,
        )
    return selector


def _share(default: float, tip: str) -> tuple[str, dict[str, Any]]:
    return "FLOAT", {"default": default, "min": 0.0, "max": 1.0, "step": 0.01, "tooltip": tip}


def _count(default: int, least: int, tip: str) -> tuple[str, dict[str, Any]]:
    return "INT", {"default": default, "min": least, "max": 2**20, "tooltip": tip}


class SpargeAttention:
    """Counts the first steps and layers, which stay dense."""

    CATEGORY = "model_patches"
    DESCRIPTION = "Computes only the blocks of the attention matrix that matter."
    FUNCTION = "patch"
    RETURN_TYPES: ClassVar = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tip = (
            "The share of the blocks to compute, or for Within the error to aim for. "
            "0 means the method's default: a share of 0.25, or an error of 0.05."
        )
        bits = "Round to int8, and also to FP8 if the GPU has it."
        return {
            "required": {
                "model": ("MODEL",),
                "method": (list(_METHODS),),
                "amount": _share(0.0, tip),
                "dense_steps": _count(1, 0, "This many first steps stay dense."),
                "dense_layers": _count(1, 0, "This many first layers stay dense."),
                "reuse_steps": _count(1, 1, "A token order is reused for this many steps."),
                "min_tokens": _count(MIN_TOKENS, 0, "Shorter attention is left as it was."),
                "eight_bit": ("BOOLEAN", {"default": False, "tooltip": bits}),
            }
        }

    def patch(
        self,
        model: Any,
        method: str = "Budget",
        amount: float = _NO_AMOUNT,
        dense_steps: int = 1,
        dense_layers: int = 1,
        reuse_steps: int = 1,
        min_tokens: int = MIN_TOKENS,
        eight_bit: bool = False,
    ) -> tuple[Any]:
        precision = None
        if eight_bit:  # On a GPU with no 8 bits, the first call raises.
            precision = lowest_precision(getattr(model, "load_device", None)) or "int8"
        selector = _selector(method, amount, precision)

        def schedule(layer: int, step: int) -> Any:
            return None if layer < dense_layers or step < dense_steps else selector

        router = RouterImpl(
            selector and schedule,
            min_tokens=min_tokens,
            reuse_steps=reuse_steps,
            precision=precision,
        )
        Sampling(model := model.clone(), router, selector)
        return (model,)


class SpargeSparseAttention:
    """Takes a start and an end percentage, and a list of dense layers."""

    CATEGORY = "model_patches"
    DESCRIPTION = (
        "Computes only as much attention as an error of your choice needs. Text and audio tokens "
        "stay dense. After each sampler, it shows what was sparse."
    )
    FUNCTION = "patch"
    RETURN_TYPES: ClassVar = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        shared = SpargeAttention.INPUT_TYPES()["required"]
        method = "Within aims for an error, in each layer. The others compute a fixed share."
        bits = "Round to 8 bits in the calls that this makes quicker."
        layers = "These layers stay dense, such as 0, 1, 27-29. They count from 0."
        reuse = (
            "A token order is reused for this many steps, and by all guidance branches. "
            "1 reuses nothing. With Within, 0 means a tenth of the sampler's steps, up to 4."
        )
        return {
            "required": {
                "model": shared["model"],
                "method": (["Within", "Budget", "MeanSim top-k"], {"tooltip": method}),
                "amount": shared["amount"],
                "start_percent": _share(0.2, "Attention is dense before this point."),
                "end_percent": _share(1.0, "Attention is dense after this point."),
                "dense_layers": ("STRING", {"default": "", "tooltip": layers}),
                "reuse_steps": _count(0, 0, reuse),
                "min_tokens": shared["min_tokens"],
                "eight_bit": ("BOOLEAN", {"default": False, "tooltip": bits}),
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def patch(
        self,
        model: Any,
        method: str = "Within",
        amount: float = 0.0,
        start_percent: float = 0.2,
        end_percent: float = 1.0,
        dense_layers: str = "",
        reuse_steps: int = 0,
        min_tokens: int = MIN_TOKENS,
        eight_bit: bool = False,
        unique_id: str | None = None,
    ) -> tuple[Any]:
        check_choice("method", method, self.INPUT_TYPES()["required"]["method"][0])
        precision = "auto" if eight_bit else None
        selector = _selector(method, amount, precision)
        schedule = Schedule(selector, start_percent, end_percent, dense_layers)
        # An old order adds to the density of Within, but to the error of a Budget.
        chooses_reuse = as_integer("reuse_steps", reuse_steps) == 0 and method == "Within"
        router = RouterImpl(
            schedule, min_tokens=min_tokens, reuse_steps=reuse_steps or 1, precision=precision
        )
        Sampling(
            model := model.clone(),
            router,
            selector,
            schedule,
            shares_orders=True,
            chooses_reuse=chooses_reuse,
            node_id=unique_id,
        )
        return (model,)


# Saved workflows hold a node's name, its inputs in order, and a method's name.
NODE_CLASS_MAPPINGS = {
    "SpargeAttention": SpargeAttention,
    "SpargeSparseAttention": SpargeSparseAttention,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "SpargeAttention": "Sparse attention (sparge)",
    "SpargeSparseAttention": "Sparse attention within an error (sparge)",
}
