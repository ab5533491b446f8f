"""Switches a diffusers transformer or pipeline to sparge, and back.

The model keeps its own attention processors, and with them its LoRAs and adapters. A hook on each
block intercepts the calls that they make to torch's SDPA.
"""

import warnings
from typing import Any

from sparge._core.extras import from_extra

with from_extra("diffusers"):
    import torch
    from diffusers.hooks import HookRegistry, ModelHook
    from torch import Tensor
    from torch.nn import Module, ModuleList

from sparge._core.errors import SlowPathWarning
from sparge._dropin.call import SdpaCall
from sparge._dropin.intercept import SdpaMode
from sparge._dropin.router import Router
from sparge._dropin.router_impl import NO_PROMPT, RouterImpl
from sparge._dropin.steps import ForwardArgument, step_hook
from sparge._dropin.torch_ops import RoutedAttention

__all__ = ["disable", "enable"]

_HOOK = "sparge"
# Whether joint attention has the prompt at the start and at the end. Other models get both.
_PROMPT_ENDS = {"CogVideoX": (1, 0), "Flux": (1, 0), "HunyuanVideo": (0, 1)}


def enable(model: Any, blocks: Any, **settings: Any) -> Router:
    """Routes the attention of a transformer, or of a pipeline's transformers, through sparge.

    In joint attention, the prompt's tokens stay dense. A second call replaces the first.

    Args:
        blocks: As for `attention`, or a function `f(layer, step)` that returns such a value.
            A layer is the number of a transformer block.
        settings: `min_tokens`, `reuse_steps` and `precision`, as for `sparge.patch`.
    """
    router, transformers = RouterImpl(blocks, **settings), _transformers(model)
    disable(model)
    for name, transformer in transformers.items():
        hook = _TransformerHook(router, transformer, name)
        HookRegistry.check_if_exists_or_initialize(transformer).register_hook(hook, _HOOK)
        for layer, block in enumerate(_blocks(transformer)):
            block_hook = _BlockHook(hook, RoutedAttention(router, layer), block)
            HookRegistry.check_if_exists_or_initialize(block).register_hook(block_hook, _HOOK)
    return Router(router)


def disable(model: Any) -> None:
    """Undoes `enable`, if it was called."""
    for transformer in _transformers(model).values():
        HookRegistry.check_if_exists_or_initialize(transformer).remove_hook(_HOOK, recurse=True)


def _transformers(model: Any) -> dict[str, Module]:
    components = {"": model} if isinstance(model, Module) else getattr(model, "components", {})
    found = {
        name: getattr(component, "_orig_mod", component)  # Inside torch.compile's wrapper
        for name, component in components.items()
        if isinstance(component, Module) and (component is model or "transformer" in name)
    }
    if not found or not all(map(_blocks, found.values())):
        raise TypeError(
            f"{type(model).__name__} is neither a diffusers transformer nor a pipeline with one. "
            "For a UNet or any other model, use sparge.patch."
        )
    return found


def _blocks(transformer: Module) -> list[Module]:
    lists = [child for child in transformer.children() if isinstance(child, ModuleList)]
    return [
        block
        for blocks in lists
        for block in blocks
        if any(hasattr(child, "processor") for child in block.children())
    ]


def _length(tokens: Any) -> int:
    return tokens.shape[-2] if isinstance(tokens, Tensor) and tokens.ndim >= 2 else 0


class _TransformerHook(ModelHook):
    _is_stateful = True  # So a pipeline calls `reset_state` at the end of a generation.

    def __init__(self, router: RouterImpl, transformer: Module, name: str) -> None:
        super().__init__()
        names = [kind.__name__ for kind in type(transformer).__mro__]
        known = (ends for x, ends in _PROMPT_ENDS.items() if any(y.startswith(x) for y in names))
        self.ends, self.prompt_length, self.is_on = next(known, (1, 1)), 0, True
        self._router, steps = router, router.steps
        self._prompt = ForwardArgument(transformer, ["encoder_hidden_states"])
        self._step_hook = step_hook(steps, transformer, name) if router.needs_steps else None

    def pre_forward(self, module: Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self.is_on and getattr(module, "_parallel_config", None) is not None:
            raise ValueError(
                "This model has diffusers' own parallelism on, under which sparge cannot find the "
                "prompt. Use sparge.integrations.xdit, or call disable."
            )
        if self.is_on and self._step_hook is not None:
            self._step_hook(module, args, kwargs)
        self.prompt_length = _length(self._prompt.find(args, kwargs))
        return args, kwargs

    def post_forward(self, module: Module, output: Any) -> Any:
        if not torch.compiler.is_compiling() and self.is_on and self._router.stats.is_empty:
            warnings.warn(
                f"sparge saw no attention call in {type(module).__name__}, which must use torch's "
                'SDPA. Call its set_attention_backend("native").',
                SlowPathWarning,
                stacklevel=1,
            )
        return output

    def reset_state(self, module: Module) -> Module:
        self._router.reset()
        return module

    def deinitalize_hook(self, module: Module) -> Module:  # diffusers spells it so.
        self.is_on = False  # A hook that was added later may go on calling ours.
        return self.reset_state(module)


class _BlockHook(ModelHook):
    def __init__(self, owner: _TransformerHook, attention: RoutedAttention, block: Module) -> None:
        super().__init__()
        self._owner, self._attention = owner, attention
        self._tokens = ForwardArgument(block, ["hidden_states"])
        self._prompt = ForwardArgument(block, ["encoder_hidden_states"])

    def new_forward(self, module: Module, *args: Any, **kwargs: Any) -> Any:
        owner = self._owner
        if not owner.is_on:
            return self.fn_ref.original_forward(*args, **kwargs)
        # A block with no `encoder_hidden_states` has the prompt inside `hidden_states`.
        given = _length(self._prompt.find(args, kwargs))
        without_prompt = _length(self._tokens.find(args, kwargs)) if given else 0
        length = given or owner.prompt_length

        def attend(call: SdpaCall) -> Tensor:
            is_joint = without_prompt < call.query.shape[-2] == call.key.shape[-2]
            prompt = length * owner.ends[0], length * owner.ends[1]
            return self._attention.attend(call, prompt if is_joint else NO_PROMPT)

        with SdpaMode(attend):
            return self.fn_ref.original_forward(*args, **kwargs)
