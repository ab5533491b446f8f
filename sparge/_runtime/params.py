"""The structs of each `params.h` as ctypes, so that their layout has one source."""

import ctypes
import re
import struct
from collections.abc import Callable, Sequence
from functools import cache
from graphlib import TopologicalSorter
from operator import itemgetter
from typing import Any

from host_ref.geometry import count_blocks
from sparge._runtime.jit.source import kernel_files

_SCALARS = {
    "int": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}
_STRUCT = re.compile(r"struct (?:alignas\(\d+\) )?(\w+) \{(.*?)\};", re.DOTALL)
_FIELD = re.compile(r"(?:const )?(\w+)(\*?) (\w+)(?:\[(\d+)\])?")
_ALIGNMENT = 128  # The most that any struct asks for. A launch reads a struct padded to it.


def _params_source() -> str:
    """Each `params.h`, after those that it includes."""
    files = {name: text for name, text in kernel_files().items() if name.endswith("params.h")}
    includes = {name: re.findall(r'#include "(.*params.h)"', text) for name, text in files.items()}
    return "".join(files[name] for name in TopologicalSorter(includes).static_order())


@cache
def struct_types() -> dict[str, Any]:
    text = re.sub("//.*", "", _params_source())
    structs: dict[str, Any] = {}
    for name, body in _STRUCT.findall(text):
        fields, pointees = [], dict[str, str]()
        for declaration in body.split(";")[:-1]:
            match = _FIELD.fullmatch(declaration.strip())
            if not match:
                raise RuntimeError(f"params.h: cannot read the field {declaration.strip()!r}")
            kind, pointer, field, length = match.groups()
            item: Any = ctypes.c_uint64 if pointer else (_SCALARS | structs)[kind]
            fields.append((field, item * int(length) if length else item))
            pointees |= {field: kind} if pointer else {}
        # Empty slots make a misspelt field an error.
        members = {"_fields_": fields, "pointees": pointees, "__slots__": ()}
        structs[name] = type(name, (ctypes.Structure,), members)
    return structs


def new_params(name: str) -> Any:
    """A zeroed struct, with more zeros behind it. Pointers are integers."""
    kind = struct_types()[name]
    memory = (ctypes.c_char * (ctypes.sizeof(kind) + 2 * _ALIGNMENT))()
    return kind.from_buffer(memory, -ctypes.addressof(memory) % _ALIGNMENT)


def set_divisor(divisor: Any, value: int) -> None:
    divisor.value, divisor.shift = value, 31 + (value - 1).bit_length()
    divisor.multiplier = count_blocks(1 << divisor.shift, value)


def argument_list(params: Any, offsets: Sequence[int]) -> Any:
    """A launch's pointers to its arguments, which lie at these offsets. It keeps `params` alive."""
    pointers: Any = (ctypes.c_void_p * len(offsets))(
        *map(ctypes.addressof(params).__add__, offsets)
    )
    pointers.params = params
    return pointers


def field_writer(params: Any, *paths: str) -> Callable[..., None]:
    """A function that sets the pointers and doubles at these dotted paths, from its arguments.

    A number in a path is an index into an array.
    It rewrites the whole struct in one step, many times quicker than ctypes sets fields. So set
    all other fields before making it.
    """
    code_at = {}
    for path in paths:
        kind, offset = type(params), 0
        for name in path.split("."):
            if name.isdecimal():
                kind = kind._type_
                offset += int(name) * ctypes.sizeof(kind)
            else:
                offset += getattr(kind, name).offset
                kind = dict(kind._fields_)[name]
        code_at[offset] = {ctypes.c_uint64: "Q", ctypes.c_double: "d"}[kind]
    offsets = range(0, ctypes.sizeof(params), 8)
    layout = struct.Struct("".join(code_at.get(offset, "Q") for offset in offsets))
    fixed = layout.unpack_from(params)
    given = {offset: len(fixed) + i for i, offset in enumerate(code_at)}
    arrange = itemgetter(*(given.get(offset, i) for i, offset in enumerate(offsets)))

    def write(*values: float) -> None:
        layout.pack_into(params, 0, *arrange(fixed + values))

    return write
