"""Kernel sources, and the programs that are made of them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import hip_kernels

ROOT = Path(hip_kernels.__file__).parent


@cache
def kernel_files() -> dict[str, str]:
    """The text of each source file, under the name by which it is included."""
    paths = sorted(path for path in ROOT.rglob("*") if path.suffix in (".h", ".hip"))
    return {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}


@dataclass(frozen=True)
class Program:
    """One unit of compilation: an entry file, and the constants of its `Config` type."""

    file: str
    element: str | None = None  # "float16" or "bfloat16"
    constants: tuple[tuple[str, int], ...] = ()
    exact: bool = False  # Forbid FMA contraction.
    preamble: str = ""  # Generated source that comes before the entry file

    def text(self) -> str:
        fields = [f"int {name.upper()} = {value:d}" for name, value in self.constants]
        if self.element:
            name = {"float16": "F16", "bfloat16": "BF16"}[self.element]
            fields.append(f"auto ELEMENT = sparge::Element::{name}")
        body = "".join(f"  static constexpr {field};\n" for field in fields)
        config = f"struct Config {{\n{body}}};\n"
        return f'#include "common/platform.h"\n{config}{self.preamble}#include "{self.file}"\n'

    def __str__(self) -> str:
        constants = [f"{name}={value:d}" for name, value in self.constants]
        return " ".join(filter(None, [self.file, self.element, *constants]))
