"""Keeps what was found by reading a mask, since a model gives one mask to all of its layers."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparge._core.arrays import current_stream

T = TypeVar("T")
_IS_UNCOUNTED = ContextVar("is_uncounted", default=False)


@contextmanager
def uncounted_changes() -> Iterator[None]:
    """For the arguments of an op: compiled code refills its buffers, and counts no change."""
    token = _IS_UNCOUNTED.set(True)
    try:
        yield
    finally:
        _IS_UNCOUNTED.reset(token)


def counts_changes(mask: Tensor) -> bool:
    """Whether torch counts its changes in place. An inference tensor has no such counter."""
    return not (mask.is_inference() or _IS_UNCOUNTED.get())


class MaskCache:
    """One result for each mask, for as long as the mask lives. Equal views of it share that."""

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()

    def get(self, mask: Tensor, key: Hashable, read: Callable[[Tensor], T]) -> T:
        """`read(mask)`, or what it last gave for these values, this `key` and this stream.

        `read` gets an alias, so that a result which holds it does not keep its own entry alive.
        """
        if not counts_changes(mask):
            return read(mask)
        owner = mask if mask._base is None else mask._base
        view = mask.data_ptr(), mask.shape, mask.stride(), mask.dtype
        state = key, view, mask._version, mask.is_cuda and current_stream(mask.device)
        entry: Any = self._entries.get(owner)
        if entry is None or entry[0] != state:
            entry = self._entries[owner] = state, read(mask.detach())
        return entry[1]
