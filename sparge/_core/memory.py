"""Refuses a call that host memory cannot hold, before any work.

Linux grants most allocations and kills the process once they are touched, so a successful
allocation proves nothing.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from sparge._core.errors import OutOfMemoryError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def host_memory() -> float:
    """The bytes that this process could use at most."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_host_memory(size: int, purpose: str) -> None:
    if size > host_memory():
        raise OutOfMemoryError(
            f"{purpose} needs {size / 2**30:,.1f} GiB of host memory, and there are "
            f"{host_memory() / 2**30:,.1f} GiB. Use fewer tokens, heads or sequences at a time."
        )
