"""Compiled kernels on disk.

An entry is the SHA-256 of the rest, the compiler's log, a zero byte and the binary. Its name hashes
the toolchain, the source and the included files. Processes may race: each writes a whole entry.
"""

import hashlib
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sparge._core.errors import SlowPathWarning
from sparge._core.files import write_atomically
from sparge._runtime.jit.source import included_files
from sparge._runtime.log import logger

FORMAT_VERSION = 2
DIGEST_BYTES = hashlib.sha256().digest_size
Built = tuple[bytes, str]  # A binary, and the compiler's log


def cache_directory() -> Path:
    if chosen := os.environ.get("SPARGE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "sparge"


def cached_build(name: str, source: str, toolchain: str, build: Callable[[], Built]) -> Built:
    """From the cache, or else from `build`. `toolchain` names the compiler, flags and target."""
    key = hashlib.sha256(repr((toolchain, source, included_files(source))).encode()).hexdigest()
    path = cache_directory() / f"v{FORMAT_VERSION}-{key}.bin"
    with suppress(OSError):
        entry = path.read_bytes()
        digest, body = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
        if hashlib.sha256(body).digest() == digest:
            text, _, binary = body.partition(b"\0")
            return binary, text.decode()
        logger.info(f"{path} is damaged")

    start = time.perf_counter()
    binary, log = build()
    body = log.encode() + b"\0" + binary
    logger.info(f"compiled {name} in {time.perf_counter() - start:.1f} s")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(body).digest() + body)
    except OSError as error:
        warnings.warn(
            f"Cannot write the kernel cache in {path.parent} ({error.strerror}), so each process "
            "compiles its kernels again. Set SPARGE_CACHE_DIR to a writable directory.",
            SlowPathWarning,
            stacklevel=1,
        )
    return binary, log
