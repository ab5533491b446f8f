"""What a router needs for training: blocks that have a backward pass, and the same ones twice."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from sparge._dropin.checkpointing import Checkpoint, enclosing_checkpoints
from sparge._select.results import KeySelection
from sparge._select.selectors import Budget, Within

T = TypeVar("T")
_MISSING: Any = object()


def has_backward(blocks: Any) -> bool:
    """Whatever the call's lengths."""
    if isinstance(blocks, (Budget, Within)):
        return blocks.granularity == "block"
    return not isinstance(blocks, KeySelection)


def for_training(blocks: Any) -> Any:
    if has_backward(blocks):
        return blocks
    if getattr(blocks, "granularity", "key") == "key":
        raise ValueError(
            'Single keys have no backward pass. With train=True, pass granularity="block" or '
            '"auto", or a selection that was made so.'
        )
    return replace(blocks, granularity="block")


class Replay:
    """Gives a checkpoint's recomputation the decisions of its first run, in their order.

    The recomputation comes in another order of layers, perhaps after more steps, on another
    thread, or after `patch` has ended.
    """

    def __init__(self) -> None:
        self._mode: Any = None
        self._outer: list[Any] = []
        self._local = threading.local()

    @contextmanager
    def intercepting(self, mode: Any) -> Iterator[None]:
        """Enters a function mode. So will the recomputation of a checkpoint that begins in it."""
        self._mode, self._outer = mode, [x.state for x in enclosing_checkpoints()]
        try:
            with mode:
                yield
        finally:
            self._outer = []

    def same(self, decide: Callable[[], T]) -> T:
        """`decide()`, or what it gave at this point of the first run."""
        recorded = getattr(self._local, "decisions", None)
        decision = decide() if recorded is None else next(recorded, _MISSING)
        if decision is _MISSING:
            raise RuntimeError(
                "A checkpoint makes more attention calls in its recomputation than in its first "
                "run. Make it run the same code in both."
            )
        for checkpoint in self._checkpoints():
            if checkpoint.state is not None:
                self._decisions_of(checkpoint).append(decision)
        return decision

    def would_miss_recomputation(self) -> bool:
        return self._mode is not None and any(x.state is None for x in self._checkpoints())

    def _checkpoints(self) -> list[Checkpoint]:
        found = enclosing_checkpoints()
        return [x for x in found if not any(x.state is outer for outer in self._outer)]

    def _decisions_of(self, checkpoint: Checkpoint) -> list[Any]:
        by_replay = vars(checkpoint.state).setdefault("_sparge_decisions", {})
        if self not in by_replay:
            by_replay[self] = []
            checkpoint.recompute_within(partial(self._replaying, by_replay[self]))
        return by_replay[self]

    @contextmanager
    def _replaying(self, decisions: list[Any]) -> Iterator[None]:
        before = getattr(self._local, "decisions", None)
        self._local.decisions = iter(decisions)
        with ExitStack() as stack:
            stack.callback(setattr, self._local, "decisions", before)
            if self._mode not in (None, *torch.overrides._get_current_function_mode_stack()):
                stack.enter_context(self._mode)
            yield
