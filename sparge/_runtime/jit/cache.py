"""Compiled kernels on disk.

An entry is the SHA-256 of a binary followed by the binary. Its name hashes all that went into it.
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
from sparge._runtime.jit.source import Program, kernel_files
from sparge._runtime.log import logger

FORMAT_VERSION = 1
DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    if chosen := os.environ.get("SPARGE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "sparge"


def cached_binary(program: Program, toolchain: str, build: Callable[[], bytes]) -> bytes:
    """The binary of `program`, from the cache or else from `build`.

    `toolchain` names the compiler, its flags and the target. Processes may race: each writes a
    whole entry.
    """
    key = hashlib.sha256(repr((toolchain, program.text(), kernel_files())).encode()).hexdigest()
    path = cache_directory() / f"v{FORMAT_VERSION}-{key}.bin"
    with suppress(OSError):
        entry = path.read_bytes()
        digest, binary = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
        if hashlib.sha256(binary).digest() == digest:
            return binary
        logger.info(f"{path} is damaged")

    start = time.perf_counter()
    binary = build()
    logger.info(f"compiled {program} in {time.perf_counter() - start:.1f} s")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(binary).digest() + binary)
    except OSError as error:
        warnings.warn(
            f"Cannot write the kernel cache in {path.parent} ({error.strerror}), so each process "
            "compiles its kernels again. Set SPARGE_CACHE_DIR to a writable directory.",
            SlowPathWarning,
            stacklevel=1,
        )
    return binary
