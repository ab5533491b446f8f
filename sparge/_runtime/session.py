"""One GPU call's device, stream and memory."""

import math
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from sparge._core.arrays import (
    Array,
    Place,
    current_stream,
    dtype_name,
    from_numpy,
    is_gpu,
    numpy_dtype,
    to_numpy,
)
from sparge._core.errors import SlowPathWarning
from sparge._core.memory import require_host_memory
from sparge._runtime.device import open_device

Buffer = Any  # Device memory with a `data_ptr()`


class Operands(Protocol):
    """A problem's operands: their names, and whether a kernel can read each in place."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def in_place(self) -> Sequence[bool]: ...


class Session(ABC):
    """Memory taken through a session lasts until the work that it launched is done."""

    def __init__(self, backend: str, place: Place, index: int, stream: int) -> None:
        self.device, self.stream, self._place = open_device(backend, index), stream, place
        self._held: list[Buffer] = []

    def __enter__(self) -> "Session":
        self._switched = self.device.enter()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._switched:
            self.device.leave()

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str) -> Buffer: ...

    @abstractmethod
    def address_of(self, x: Array) -> int:
        """The device address of a contiguous form of `x`."""

    @abstractmethod
    def operands(self, problem: Operands, arrays: Sequence[Array]) -> list[int]:
        """The device addresses of the operands, laid out as the problem says."""

    @abstractmethod
    def deliver(self, buffer: Buffer) -> Array:
        """A result of `empty`, as the caller's kind of array."""

    def written(self, out: Array) -> Buffer:
        """The caller's tensor on a GPU, which a kernel writes. Autograd is told of that."""
        sys.modules["torch"].autograd.graph.increment_version(out)
        return out

    def aligned_address_of(self, x: Array) -> int:
        """The same, at a multiple of 16 bytes."""
        return self.address_of(x)

    def scratch(self, size: int) -> int:
        return self.empty((size,), "uint8").data_ptr()


class TorchSession(Session):
    """For tensors on a GPU: torch's allocator and current stream, and no waiting."""

    def empty(self, shape: Sequence[int], dtype: str) -> Buffer:
        torch = sys.modules["torch"]
        buffer = torch.empty(*shape, dtype=getattr(torch, dtype), device=self._place)
        self._held.append(buffer)
        return buffer

    def scratch(self, size: int) -> int:
        """A bare storage takes half the time of a tensor."""
        self._held.append(storage := sys.modules["torch"].UntypedStorage(size, device=self._place))
        return storage.data_ptr()

    def address_of(self, x: Array) -> int:
        self._held.append(x := x.contiguous())
        return x.data_ptr()

    def aligned_address_of(self, x: Array) -> int:
        return self.empty(x.shape, dtype_name(x.dtype)).copy_(x.detach()).data_ptr()

    def operands(self, problem: Operands, arrays: Sequence[Array]) -> list[int]:
        if all(problem.in_place):
            return [x.data_ptr() for x in arrays]
        return [
            x.data_ptr() if in_place else self._copy(name, x)
            for name, x, in_place in zip(problem.names, arrays, problem.in_place, strict=False)
        ]

    def deliver(self, buffer: Buffer) -> Array:
        return buffer

    def _copy(self, name: str, x: Array) -> int:
        warnings.warn(
            f"{name} is copied on each call. To be read in place, it needs a contiguous last "
            "axis, and an address and strides that are multiples of 16 bytes. On AMD GPUs, "
            "sparge.attention also needs tokens that lie at most 32 MiB apart.",
            SlowPathWarning,
            stacklevel=1,
        )
        return self.aligned_address_of(x)


@dataclass(frozen=True)
class _Allocation:
    address: int
    shape: Sequence[int]
    dtype: np.dtype

    def data_ptr(self) -> int:
        return self.address


class StagedSession(Session):
    """For host arrays: buffers of our own on the GPU, and copies there and back."""

    def __exit__(self, *exception: object) -> None:
        try:
            for buffer in self._held:
                self.device.free(buffer.address)
        finally:
            super().__exit__(*exception)

    def empty(self, shape: Sequence[int], dtype: str) -> Buffer:
        kind = numpy_dtype(dtype)
        buffer = _Allocation(self.device.allocate(math.prod(shape) * kind.itemsize), shape, kind)
        self._held.append(buffer)
        return buffer

    def address_of(self, x: Array) -> int:
        x = to_numpy(x)
        buffer = self.empty(x.shape, x.dtype.name)
        require_host_memory(x.nbytes, "Sending an array to the GPU")
        x = np.ascontiguousarray(x, buffer.dtype)
        self.device.upload(buffer.address, x.ctypes.data, x.nbytes, self.stream)
        return buffer.address

    def operands(self, problem: Operands, arrays: Sequence[Array]) -> list[int]:
        return [self.address_of(x) for x in arrays]

    def deliver(self, buffer: Buffer) -> Array:
        require_host_memory(math.prod(buffer.shape) * buffer.dtype.itemsize, "The result")
        x = np.empty(buffer.shape, buffer.dtype)
        self.device.download(x.ctypes.data, buffer.address, x.nbytes, self.stream)
        return from_numpy(x, self._place)


def open_session(backend: str, place: Place) -> Session:
    if is_gpu(place):
        return TorchSession(backend, place, place.index, current_stream(place))
    return StagedSession(backend, place, index=0, stream=0)


@contextmanager
def side_session(backend: str, place: Place) -> Iterator[Session]:
    """For NumPy arrays, within the session of a call on `place`: on its GPU, but off its stream."""
    index = getattr(place, "index", None) or 0
    with (
        open_device(backend, index).side_stream() as stream,
        StagedSession(backend, None, index, stream) as session,
    ):
        yield session
