"""Functions that read or write an instruction's operands in a wave, made when it is decoded."""

from dataclasses import replace

import numpy as np

from tests.isa.code_object import Fault, Operand
from tests.isa.wave import lanes_of, mask_of

TYPES = {f"{letter}{8 * n}": np.dtype(f"{letter}{n}").type for letter in "uif" for n in (2, 4, 8)}
SELECTIONS = {"WORD_0": (0, 0xFFFF), "WORD_1": (16, 0xFFFF)}
SELECTIONS |= {f"BYTE_{i}": (8 * i, 0xFF) for i in range(4)}


def signed(x, width):
    return (x + (1 << width - 1)) % (1 << width) - (1 << width - 1)


def scalar_reader(operand, kind):
    """`kind` is such as "u32" or "i64". The short constants of `s_*k` are "i16" or "u16"."""
    width = int(kind[1:])
    extend = (lambda x: signed(x, width)) if kind[0] == "i" else (lambda x: x)
    if not operand.count:
        value = extend(operand.bits(width))
        return lambda w: value
    first, count = operand.first, operand.count
    if kind[0] == "u" and count == 1:
        return lambda w: w.s[first]
    return lambda w: extend(w.get(first, count))


def reader(operand, kind, selection="DWORD"):
    """`kind` is such as "f32", or "mask" for a bit of a scalar operand in each lane."""
    if kind == "mask":
        read_mask = scalar_reader(operand, "u64")
        return lambda w: lanes_of(read_mask(w), w.size)
    if operand.half is not None:
        selection = f"WORD_{operand.half}"
    width, row, dtype = int(kind[1:]), operand.row, TYPES[kind]
    plain = selection == "DWORD" and not operand.absolute and not operand.negated
    if plain and operand.is_vector and width == 32:
        return lambda w: w.views[dtype][row]
    if plain and operand.count == 1 and kind == "u32":
        return lambda w: np.uint32(w.s[operand.first])

    unsigned, sign = TYPES[f"u{width}"], 1 << width - 1
    whole = width if selection == "DWORD" or isinstance(operand.constant, float) else 32
    read_scalar = None if operand.is_vector else scalar_reader(operand, f"u{whole}")

    def read(w):
        if read_scalar:
            bits = np.uint64(read_scalar(w))
        else:
            bits = w.v[row] if width < 64 else w.v[row] | w.v[row + 1].astype(np.uint64) << 32
        if selection != "DWORD":
            shift, ones = SELECTIONS[selection]
            bits = bits >> shift & ones
            if operand.extended:
                bits = signed(bits.astype(np.int64), ones.bit_length())
        bits = bits.astype(unsigned, copy=False)
        bits = bits & sign - 1 if operand.absolute else bits
        return (bits ^ sign if operand.negated else bits).view(dtype)

    if operand.count:
        return read
    if kind == "f64" and isinstance(operand.constant, int) and operand.constant > 64:
        constant = np.uint64(operand.constant << 32).view(dtype)  # A literal is the upper half.
    else:
        constant = read(None)
    return lambda w: constant


def writer(operand, kind):
    row, dtype = operand.row, TYPES.get(kind)

    def write_mask(w, lanes):
        w.set(operand.first, operand.count, mask_of(lanes & w.lanes))

    def write_word(w, values):
        w.write(w.views[dtype][row], values)

    def write_bits(w, values):
        bits = np.asarray(values).astype(dtype, copy=False).view(TYPES["u" + kind[1:]])
        if operand.half is not None:
            return w.write(w.halves[row, :, operand.half], bits)
        if bits.itemsize == 2 and w.target.is_rdna:
            raise Fault("unknown operand: a 16-bit result names no half of its register")
        w.write(w.v[row], bits.astype(np.uint32))
        if operand.count == 2:
            w.write(w.v[row + 1], bits >> 32)

    return write_mask if kind == "mask" else write_word if kind[1:] == "32" else write_bits


def subdword_writer(operand, kind, selection, unused):
    """Writes the low bits of a result into a byte or a word of a register."""
    (shift, ones), write = SELECTIONS[selection], writer(replace(operand, half=None), "u32")
    kept = {"UNUSED_PAD": 0, "UNUSED_SEXT": 0, "UNUSED_PRESERVE": ~(ones << shift) % 2**32}[unused]

    def write_subdword(w, values):
        bits = np.asarray(values).astype(TYPES[kind]).view(TYPES["u" + kind[1:]])
        bits = bits.astype(np.int64) & ones
        bits = signed(bits, ones.bit_length()) if unused == "UNUSED_SEXT" else bits
        write(w, (bits << shift).astype(np.uint32) | w.v[operand.row] & kept)

    return write_subdword


def pair_reader(operand, low, high, negate_low, negate_high):
    """`low` and `high` choose a register of the operand for each half of the result."""
    if operand.is_vector and low <= high and not negate_low and not negate_high:
        rows = slice(operand.row + low, operand.row + high + 1)
        return lambda w: w.views[np.float32][rows]
    if (low or high) and not operand.count:
        raise Fault("unknown operand: the upper half of a constant")
    reads = [
        reader(Operand(operand.first + half, operand.count // 2, operand.constant, negated), "f32")
        for half, negated in ((low, negate_low), (high, negate_high))
    ]
    return lambda w: np.array([read(w) for read in reads]).reshape(2, -1)
