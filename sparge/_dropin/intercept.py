"""Intercepts the calls that a model makes to torch's SDPA and `flex_attention`."""

from collections.abc import Callable
from inspect import getfullargspec, unwrap
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sparge._dropin.call import SdpaCall
from sparge._dropin.flex import FlexCall, flex_operator

_CHECKPOINT_OPTIONS = (*getfullargspec(unwrap(checkpoint)).kwonlyargs, "preserve_rng_state")


class SdpaMode(torch.overrides.TorchFunctionMode):
    """Within this context, and in this thread, each such call becomes `handle(call)`.

    A `FlexCall` comes only while torch.compile traces it. Even an eager `flex_attention` is traced.
    """

    def __init__(self, handle: Callable[[Any], Any], trains: bool = False) -> None:
        super().__init__()
        self._handle, self._trains = handle, trains

    def around(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls it in this mode. In training, that works in a compiled checkpoint too.

        torch.compile takes entering a mode for a side effect, but leaving it undoes that.
        """
        if self._trains and torch.compiler.is_dynamo_compiling():
            allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
            return allow(_call_within, self, function, *args, **kwargs)
        return _call_within(self, function, *args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._nn.scaled_dot_product_attention:
            # torch.fx records torch's function, which comes here again when the graph runs.
            is_symbolic = not all([issubclass(kind, Tensor) for kind in types])
            return (func if is_symbolic else self._attend)(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            # torch.compile knows methods such as `unflatten` by name, but cannot trace their code.
            name = func.__name__ if isinstance(func, FunctionType) else ""
            if name and func is getattr(Tensor, name, None):
                func, args = getattr(args[0], name), args[1:]
            elif func is torch._higher_order_ops.wrap.tag_activation_checkpoint:
                if not torch.is_grad_enabled():
                    func = self._without_checkpoint
                elif self._trains:
                    args = self._within_copy(args[0]), *args[1:]
            elif func is flex_operator:
                return self._handle(FlexCall(*args, **(kwargs or {})))
        elif func is torch.nn.functional.multi_head_attention_forward:
            func = self._with_our_attention(func)
        return func(*args, **(kwargs or {}))

    def _attend(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._handle(SdpaCall(*args, **kwargs))

    def _without_checkpoint(
        self, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """torch.compile allows no mode inside a checkpoint, and inference needs no checkpoint."""
        own = {name: x for name, x in kwargs.items() if name not in _CHECKPOINT_OPTIONS}
        with SdpaMode(self._handle):
            return function(*args, **own)

    def _within_copy(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: SdpaMode(self._handle, True).around(
            function, *args, **kwargs
        )

    def _with_our_attention(self, function: Any) -> FunctionType:
        """A copy that calls us in place of SDPA, since a mode is off inside what it intercepts."""
        names = function.__globals__ | {"scaled_dot_product_attention": self._attend}
        return FunctionType(function.__code__, names, argdefs=function.__defaults__)


def _call_within(mode: SdpaMode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return function(*args, **kwargs)
