"""The shared libraries in this process."""

import os
from pathlib import Path


def loaded_copies(name: str) -> list[Path]:
    """The files of `lib{name}.so`, of any version, that this process has mapped."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return []
    lines = [line.removesuffix(" (deleted)") for line in lines if f"/lib{name}.so" in line]
    files = {Path(line[line.index("/") :]) for line in lines}
    return sorted(file for file in files if file.name.startswith(f"lib{name}.so"))
