"""Switches a diffusers transformer or pipeline to sparge, and back.

The model keeps its own attention processors, and with them its LoRAs and adapters. A hook on each
block intercepts the calls that they make to torch's SDPA and `flex_attention`.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from sparge._core.extras import from_extra

with from_extra("diffusers"):
    import diffusers  # noqa: F401
    import torch
    from torch import Tensor
    from torch.nn import Module, ModuleDict, ModuleList

from sparge._dropin.call import SdpaCall
from sparge._dropin.flex import FlexCall
from sparge._dropin.intercept import SdpaMode
from sparge._dropin.prompt import NO_PROMPT, Prompt
from sparge._dropin.router import Router
from sparge._dropin.router_impl import RouterImpl
from sparge._dropin.steps import ForwardArgument, forward_parameters, step_hook
from sparge._dropin.torch_ops import RoutedAttention
from sparge.integrations._diffusers_prompts import layout_of, sees_prompt
from sparge.integrations._hooks import MethodHook, after_generation

__all__ = ["disable", "enable"]

_HOOKS = "_sparge_hooks"  # The attribute of a transformer that holds its `_TransformerHooks`
_NO_PICTURE = re.compile("text|txt|audio|siglip")  # In the names of lists of such blocks


def enable(model: Any, blocks: Any, **settings: Any) -> Router:
    """Routes the attention of a transformer, or of a pipeline's transformers, through sparge.

    In joint attention, the prompt's tokens stay dense. A second call replaces the first.

    Args:
        blocks: As for `attention`, or a function `f(layer, step)` that returns such a value.
            Layers are the blocks that attend over the picture, in the order in which they run.
        settings: `min_tokens`, `reuse_steps`, `precision` and `train`, as for `sparge.patch`.
    """
    router, transformers = RouterImpl(blocks, **settings), _transformers(model)
    disable(model)
    for name, transformer in transformers.items():
        setattr(transformer, _HOOKS, _TransformerHooks(router, transformer, name))
    return Router(router)


def disable(model: Any) -> None:
    """Undoes `enable`, if it was called."""
    found = [vars(x).pop(_HOOKS) for x in _transformers(model).values() if _HOOKS in vars(x)]
    for hooks in found:
        hooks.remove()
    for hooks in found:
        hooks.router.end_generation()


def _transformers(model: Any) -> dict[str, Module]:
    components = {"": model} if isinstance(model, Module) else getattr(model, "components", {})
    found = {
        getattr(component, "_orig_mod", component): name  # Inside torch.compile's wrapper
        for name, component in components.items()
        if isinstance(component, Module) and (component is model or "transformer" in name)
    }
    if not found or not all(dict(_blocks(transformer)) for transformer in found):
        raise TypeError(
            f"{type(model).__name__} is neither a diffusers transformer nor a pipeline with one. "
            "For a UNet or any other model, use sparge.patch."
        )
    return {name: transformer for transformer, name in found.items()}


def _blocks(parent: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    for name, child in parent.named_children():
        if isinstance(child, ModuleDict):
            yield from _blocks(child, f"{prefix}{name}.")
        elif isinstance(child, ModuleList) and not _NO_PICTURE.search(name):
            for index, block in enumerate(child):
                if _has_attention(block := getattr(block, "_orig_mod", block)):
                    yield f"{prefix}{name}.{index}", block


def _has_attention(block: Module) -> bool:
    """At any depth, except in a further list, which is how a UNet holds its attention."""
    children = [child for child in block.children() if not isinstance(child, ModuleList)]
    return any(hasattr(child, "processor") or _has_attention(child) for child in children)


class _TransformerHooks:
    """torch's own hooks tell of each pass, because no library's `forward` can displace them."""

    def __init__(self, router: RouterImpl, transformer: Module, name: str) -> None:
        self.router, self.layout = router, layout_of(transformer)
        self.prompt: Prompt | None = None  # That of the current pass
        self._parameters = forward_parameters(transformer)
        self._step_hook = step_hook(router.steps, transformer, name) if router.needs_steps else None
        self._transformer, self._is_first_pass, self._has_begun = transformer, True, False
        self._forward_hook = MethodHook(transformer, "forward", self._forward)

        blocks, self._block_hooks = dict(_blocks(transformer)), []
        for handle, path in zip(router.steps.add_blocks(len(blocks)), blocks, strict=True):
            attention = RoutedAttention(router, handle)
            hook = _BlockHook(self, attention, blocks[path], sees_prompt(transformer, path))
            self._block_hooks.append(MethodHook(blocks[path], "forward", hook.forward))
        self._hooks = [
            self._forward_hook,
            transformer.register_forward_pre_hook(self._before_pass, with_kwargs=True),
            transformer.register_forward_hook(self._after_pass),
            after_generation(transformer, router.end_generation),
        ]

    def remove(self) -> None:
        for hook in (*self._hooks, *self._block_hooks):
            hook.remove()

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Takes the place of torch's hooks when `forward` itself is called, which skips them."""
        if is_direct := not self._has_begun:
            self._before_pass(self._transformer, args, kwargs)
        self._has_begun = False
        result = forward(*args, **kwargs)
        if is_direct:
            self._after_pass()
        return result

    def _before_pass(self, module: Module, args: Any, kwargs: dict[str, Any]) -> None:
        if getattr(module, "_parallel_config", None) is not None:
            raise ValueError(
                "This model has diffusers' own parallelism on, under which sparge cannot find the "
                "prompt. Use sparge.integrations.xdit, or call disable."
            )
        for hook in self._block_hooks:
            hook.restore()
        if not torch.compiler.is_compiling():
            self._forward_hook.restore()
        self._has_begun = True
        if self._step_hook is not None:
            self._step_hook(module, args, kwargs)
        inputs = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        self.prompt = self.layout.prompt(module, inputs)

    def _after_pass(self, *_: Any) -> None:
        self.router.diagnosis.has_run, self._has_begun = True, False
        if not torch.compiler.is_compiling() and self._is_first_pass:  # No cache has skipped any.
            self._is_first_pass = False
            self.router.diagnosis.check_self_attention()


class _BlockHook:
    def __init__(
        self, owner: _TransformerHooks, attention: RoutedAttention, block: Module, is_joint: bool
    ) -> None:
        self._owner, self._attention = owner, attention
        self._is_joint = is_joint and any(owner.layout.ends)
        self._picture = ForwardArgument(block, ["hidden_states"])
        self._text = ForwardArgument(block, ["encoder_hidden_states"])

    def forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._owner.prompt is None and not torch.compiler.is_compiling():
            warnings.warn(
                "sparge follows steps and finds the prompt when the transformer is called, but a "
                "block ran without that. Call model(...).",
                stacklevel=1,
            )
        picture, text = (_length(x.find(args, kwargs)) for x in (self._picture, self._text))

        def attend(call: SdpaCall | FlexCall) -> Any:
            return self._attention.attend(call, self._prompt(call, picture, text))

        return SdpaMode(attend, self._owner.router.trains).around(forward, *args, **kwargs)

    def _prompt(self, call: SdpaCall | FlexCall, picture: int, text: int) -> Prompt:
        """`picture` and `text` are the lengths of the block's inputs, or 0."""
        sq, sk = call.query.shape[-2], call.key.shape[-2]
        if not self._is_joint or sk < sq:
            return NO_PROMPT
        if not (picture and text):
            return self._owner.prompt or NO_PROMPT
        if sk <= picture or sk == text:
            return NO_PROMPT
        return self._owner.layout.of_length(min(text, sk - picture))  # Mochi drops its padding.


def _length(tokens: Any) -> int:
    return tokens.shape[-2] if isinstance(tokens, Tensor) and tokens.ndim >= 2 else 0
