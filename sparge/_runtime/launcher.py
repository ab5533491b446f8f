"""What every plan does on a call: point its parameters at this call's memory, and launch."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sparge._runtime.device import Device
from sparge._runtime.jit.source import Launch, Program
from sparge._runtime.params import field_writer

ALIGNMENT = 256


def bind_all(
    device: Device, program: Program, params: Any, steps: Iterable[tuple[Any, ...]]
) -> list[Launch]:
    """Each step is a kernel's name, its workgroups, their threads and any shared bytes."""
    return [device.bind(program, kernel, params, *grid) for kernel, *grid in steps]


class Workspace:
    """Lays several arrays out in one allocation. `sizes` has the bytes for each pointer field."""

    def __init__(self, sizes: Mapping[str, int] | None = None) -> None:
        self.size = 0
        self.offsets = {path: self.reserve(size) for path, size in (sizes or {}).items()}

    def reserve(self, size: int) -> int:
        """The offset of one more array."""
        offset = self.size
        self.size += -(-size // ALIGNMENT) * ALIGNMENT
        return offset

    def addresses(self, start: int, paths: Iterable[str]) -> list[int]:
        return [start + self.offsets[path] for path in paths]


class Launcher:
    """Launches kernels that share one struct, from any thread. Fill in its fixed fields first.

    Each call passes the fields at the paths in `given`, and the workspace's address. `point_at`
    takes the addresses that are no plain fields, such as those in a tensor map.
    """

    def __init__(
        self,
        params: Any,
        given: Iterable[str],
        space: Workspace | None = None,
        point_at: Callable[[Sequence[int]], None] | None = None,
    ) -> None:
        offsets = space.offsets if space else {}
        self._offsets = tuple(offsets.values())
        self._write = field_writer(params, *given, *offsets)
        self._point_at = point_at
        self._written: object = None
        self._lock = threading.Lock()  # Held from writing the struct until all have copied it.

    def run(
        self,
        launches: Iterable[Launch],
        stream: int,
        values: tuple[float, ...],
        workspace: int = 0,
        operands: Sequence[int] = (),
    ) -> None:
        call = values, workspace, operands
        with self._lock:
            if call != self._written:  # An allocator often hands out the same addresses again.
                self._written = None
                self._write(*values, *map(workspace.__add__, self._offsets))
                if self._point_at:
                    self._point_at(operands)
                self._written = call
            for launch in launches:
                launch(stream)
