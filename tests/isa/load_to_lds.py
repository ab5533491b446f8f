"""Loads from memory straight into LDS, where each lane's bytes follow those of the lane before."""

import re

import numpy as np

from tests.isa.addressing import buffer_addressing, flat_addressing
from tests.isa.code_object import M0, Fault
from tests.isa.transfers import DATA, kind_and_size
from tests.isa.wave import LANE

_NAME = re.compile(r"(buffer_load|global_load_lds)_(dword|dwordx4)")


def is_load_to_lds(instruction):
    return "lds" in instruction.modifiers or "_load_lds_" in instruction.name


def decode_load_to_lds(name, operands, modifiers):
    """The instruction's offset counts in memory and in LDS. Lanes past a buffer's end write 0."""
    if not (match := _NAME.fullmatch(name)):
        raise Fault("unknown opcode")
    size, offset = kind_and_size(DATA[match[2]])[1], int(modifiers.get("offset", 0))
    addressing = buffer_addressing if modifiers.pop("lds", None) is not None else flat_addressing
    locate = addressing(operands, modifiers, size)

    def execute(w):
        memory, lanes, addresses = locate(w)
        values = np.zeros((size // 4, w.size), np.uint32)
        if len(addresses):
            words, index = memory.locate(addresses, size)
            values[:, lanes] = words[index]
        places = w.s[M0] + offset + size * LANE[: w.size][w.lanes]
        w.start("memory", lds_words=w.lds.start_filling(places, values[:, w.lanes]))

    return execute
