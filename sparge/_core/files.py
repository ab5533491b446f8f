"""Atomic writes."""

import os
import sys
import time
import uuid
from pathlib import Path

# Windows replaces no file that a process has open, be it a reader or a virus scanner.
RETRY_SECONDS = 5.0 if sys.platform == "win32" else 0.0


def write_atomically(path: Path, data: bytes) -> None:
    """A reader finds the old file or the whole new one, whatever happens to this process."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        _replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _replace(source: Path, target: Path) -> None:
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if time.monotonic() >= deadline:
                reason = "it is protected, or open in another program"
                raise PermissionError(error.errno, reason, str(target)) from error
        time.sleep(0.01)
