"""Whether activation checkpointing runs the current code twice.

The second run may come after `patch` has ended, on another thread, or with a gradient that the
first did not need. Unless a router trains, torch therefore computes such a call in both runs.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch.autograd.function import Function, FunctionCtx

_APPLY = Function.apply.__func__.__code__


class Checkpoint(NamedTuple):
    state: Any  # What torch keeps until the recomputation. None if it cannot be found.
    is_reentrant: bool

    def recompute_within(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        """A `ctx` that held itself would keep its tensors until the next garbage collection."""
        name, state = "apply" if self.is_reentrant else "recompute_fn", weakref.ref(self.state)
        own, of_class = vars(self.state).get(name), getattr(type(self.state), name, None)

        def recompute(*args: Any, **kwargs: Any) -> Any:
            with context():
                return own(*args, **kwargs) if own else of_class(state(), *args, **kwargs)  # type: ignore[misc]

        setattr(self.state, name, recompute)


def is_checkpointed() -> bool:
    """In either run. It is false under a `torch.no_grad()` around the checkpoint."""
    return is_in_backward() or _has_saved_tensors_hooks() or is_in_reentrant_checkpoint()


def is_in_reentrant_checkpoint() -> bool:
    """In its first run, which has both modes of autograd off."""
    return not torch._C._is_fwd_grad_enabled() and any(
        x.is_reentrant for x in enclosing_checkpoints()
    )


def enclosing_checkpoints() -> Iterator[Checkpoint]:
    """Those that are in their first run. Nothing but the call stack leads to them."""
    frame = sys._getframe()
    while caller := frame.f_back:
        if caller.f_code is _APPLY:
            yield from _recorded_function(frame, caller)
        elif caller.f_globals is vars(torch.utils.checkpoint):
            for steps in filter(inspect.isgenerator, caller.f_locals.values()):
                values = inspect.getgeneratorlocals(steps).values()
                yield from (Checkpoint(x, False) for x in values if _is_frame(x))
        frame = caller


@torch.compiler.assume_constant_result
def refuse_reentrant_recomputation() -> bool:
    """Compiled code cannot ask on each call, so it learns of a checkpoint in the second run."""
    if is_in_backward() and not _has_saved_tensors_hooks():
        raise RuntimeError(
            "A reentrant checkpoint recomputes compiled attention in torch, but sparge computed "
            "it in the forward pass. Pass use_reentrant=False, or compile the checkpoint too."
        )
    return True


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _has_saved_tensors_hooks() -> bool:
    """A non-reentrant checkpoint sets them. torch refuses to disable hooks that are set."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("They are set."):
            return False
    except RuntimeError:
        return True


def _is_frame(x: Any) -> bool:
    return type(x).__module__ == torch.utils.checkpoint.__name__ and hasattr(x, "recompute_fn")


def _recorded_function(forward: FrameType, apply: FrameType) -> list[Checkpoint]:
    """A reentrant checkpoint, torch's or a library's own, is an `autograd.Function`.

    Only its `ctx` tells whether a backward pass can follow.
    """
    for value in forward.f_locals.values():
        ctx = value[0] if type(value) is tuple and value else value  # A decorator has it in *args.
        if isinstance(ctx, FunctionCtx):
            return [Checkpoint(ctx, True)] * bool(ctx.next_functions)
    # With `setup_context`, `forward` gets no ctx.
    inputs = apply.f_locals["args"]
    return [Checkpoint(None, True)] * any(
        isinstance(x, torch.Tensor) and x.requires_grad for x in inputs
    )
