"""Kernel sources, and the programs that are made of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import hip_kernels

ROOT = Path(hip_kernels.__file__).parent
ELEMENTS = {
    "float16": "F16",
    "bfloat16": "BF16",
    "int8": "INT8",
    "float8_e4m3": "E4M3",
    "float8_e4m3fn": "E4M3",
    "float8_e5m2": "E5M2",
    "float8_e4m3fnuz": "E4M3_FNUZ",
    "float8_e5m2fnuz": "E5M2_FNUZ",
}


@cache
def kernel_files() -> dict[str, str]:
    """The text of each source file, under the name by which it is included."""
    paths = sorted(path for path in ROOT.rglob("*") if path.suffix in (".h", ".hip"))
    return {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in paths}


def included_files(source: str) -> dict[str, str]:
    """The kernel files that `source` includes, directly or not, in any branch of an `#if`."""
    files, found, texts = kernel_files(), {}, [source]
    while texts:
        for name in re.findall(r'#\s*include\s*"(.*?)"', texts.pop()):
            if name in files and name not in found:
                found[name] = files[name]
                texts.append(files[name])
    return found


def constant(name: str) -> int:
    """A number that one header defines, so that plans need not repeat it."""
    texts = (text for text in kernel_files().values() if f"{name} = " in text)
    (value,) = re.findall(rf"constexpr int .*?\b{name} = (\d+)[,;]", "".join(texts))
    return int(value)


@dataclass(frozen=True)
class Program:
    """One unit of compilation: an entry file, and the constants of its `Config` type."""

    file: str
    element: str | None = None  # A dtype
    constants: tuple[tuple[str, int | str], ...] = ()  # Numbers, or more dtypes
    exact: bool = False  # Forbid FMA contraction.
    preamble: str = ""  # Generated source that comes before the entry file

    argument_offsets = (0,)  # Each of its kernels takes the whole struct.

    def text(self) -> str:
        fields = [
            f"auto {name.upper()} = sparge::Element::{ELEMENTS[value]}"
            if isinstance(value, str)
            else f"int {name.upper()} = {value:d}"
            for name, value in (*self.constants, ("element", self.element))
            if value is not None
        ]
        body = "".join(f"  static constexpr {field};\n" for field in fields)
        config = f"struct Config {{\n{body}}};\n"
        return f'#include "arch/platform.h"\n{config}{self.preamble}#include "{self.file}"\n'

    def __str__(self) -> str:
        constants = [f"{name}={value}" for name, value in self.constants if value is not False]
        return " ".join(filter(None, [self.file, self.element, *constants]))


@dataclass(frozen=True)
class Prebuilt:
    """The binary of a kernel from another compiler, which takes a struct's fields one by one."""

    name: str
    image: bytes
    argument_offsets: tuple[int, ...]

    def __str__(self) -> str:
        return self.name


Code = Program | Prebuilt
Launch = Callable[[int], None]  # Launches one of its kernels on a stream.
