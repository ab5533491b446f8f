"""Instructions that reach global memory or LDS."""

from functools import partial

import numpy as np

from tests.isa.code_object import Fault
from tests.isa.memory import ATOMIC, READ, WRITE
from tests.isa.operands import TYPES, reader, scalar_reader, signed
from tests.isa.wave import ALL_LANES, DECODERS, LANES, decodes

SIZES = {"ubyte": 1, "byte": 1, "ushort": 2, "short": 2, "sbyte": 1, "sshort": 2}
SIZES |= {"byte_d16_hi": 1, "short_d16_hi": 2}  # Of stores, from the upper half of a register
SIZES |= {"dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}


def active(w):
    """An index for the lanes that take part."""
    return slice(None) if w.exec == ALL_LANES else w.lanes


def rows(w, operand):
    return w.v[operand.row : operand.row + operand.count]


@decodes(*(f"s_load_dword{times}" for times in ("", "x2", "x4", "x8", "x16")))
def _load_scalars(operands, modifiers):
    to, base, offset = operands[0], scalar_reader(operands[1], "u64"), operands[2]
    read_offset = scalar_reader(offset, "u32" if offset.count else "i32")
    extra = int(modifiers.pop("offset", "0"), 0)

    def execute(w):
        address = base(w) + read_offset(w) + extra & ~3
        words = w.memory.span(address, address + 4 * to.count).view(np.uint32)
        w.s[to.first : to.first + to.count] = words.tolist()
        w.start("scalar", to.mask)

    return execute


def flat_addressing(operands, modifiers, size):
    """The result gives the lanes that reach memory, and their addresses."""
    place, *base = operands
    offset = int(modifiers.pop("offset", 0))
    read = reader(place, "i64" if place.count == 2 else "u32")
    read_base = scalar_reader(base[0], "u64") if base and base[0].count else lambda w: 0
    return lambda w: (active(w), read(w)[active(w)].astype(np.int64) + (read_base(w) + offset))


def buffer_addressing(operands, modifiers, size):
    place, descriptor, scalar_offset = operands
    if modifiers.pop("offen", None) is None or scalar_offset.constant != 0:
        raise Fault("unknown addressing: only a vector offset is known")
    offset = int(modifiers.pop("offset", 0))

    def locate(w):
        low, high, limit, flags = w.s[descriptor.first : descriptor.first + 4]
        # Bits 15 to 18 hold the data format, without which a buffer is unbound.
        if high >> 16 or flags & ~0x7FFF != 0x20000:
            raise Fault("unknown buffer descriptor: only raw buffers are known")
        offsets = w.v[place.row].astype(np.int64) + offset
        lanes = w.lanes & (offsets < limit)
        offsets = offsets[lanes]
        if np.count_nonzero(offsets > limit - size):
            raise Fault("an access lies across the end of its buffer")
        return lanes, offsets + (high << 32 | low)

    return locate


def define_memory(prefix, addressing, data_of_store, suffix, size):
    is_signed, shift = suffix in ("sbyte", "sshort"), 16 * suffix.endswith("_hi")

    def decode_load(operands, modifiers):
        to, locate = operands[0], addressing(operands[1:], modifiers, size)

        def execute(w):
            lanes, addresses = locate(w)
            values = np.zeros((to.count, LANES), np.uint32)  # For lanes past a buffer's end
            if len(addresses):
                words, index = w.memory.locate(addresses, size)
                values[:, lanes] = words[index].view(f"i{size}") if is_signed else words[index]
            w.write(rows(w, to), values)
            w.start("memory", to.mask)

        return execute

    def decode_store(operands, modifiers):
        others = list(operands)
        data, locate = others.pop(data_of_store), addressing(others, modifiers, size)

        def execute(w):
            lanes, addresses = locate(w)
            if len(addresses):
                words, index = w.memory.locate(addresses, size)
                words[index] = rows(w, data)[:, lanes] >> shift
            w.start("memory")

        return execute

    if not shift:
        DECODERS[f"{prefix}_load_{suffix}"] = decode_load
    DECODERS[f"{prefix}_store_{suffix}"] = decode_store


for suffix, size in SIZES.items():
    define_memory("global", flat_addressing, 1, suffix, size)
    define_memory("flat", flat_addressing, 1, suffix, size)
    define_memory("buffer", buffer_addressing, 0, suffix, size)


def claim(w, kind, place, offset, size):
    """The index into LDS of the active lanes' words, and each lane's address."""
    addresses = (w.v[place.row] + np.uint32(offset)).astype(np.int64)
    if w.trace:
        w.trace[-1].lds_addresses.append((np.where(w.lanes, addresses, -1), size))
    addresses = addresses[active(w)]
    return w.lds.claim(kind, addresses, size), addresses


def define_lds(form, suffix, size, stride):
    """With a `stride`, an instruction makes two accesses."""

    def offsets(modifiers):
        if not stride:
            return [int(modifiers.pop("offset", 0))]
        return [int(modifiers.pop(f"offset{i}", 0)) * stride * size for i in range(2)]

    def decode_read(operands, modifiers):
        (to, place), each = operands, offsets(modifiers)

        def execute(w):
            claims = [claim(w, READ, place, offset, size) for offset in each]
            values = np.concatenate([w.lds.words[index] for index, _ in claims])
            if size < 4:
                values = values >> 8 * (claims[0][1] & 3) & (1 << 8 * size) - 1
                values = signed(values, 8 * size) if suffix[0] == "i" else values
            rows(w, to)[:, active(w)] = values
            w.start("lds", to.mask, touches_lds=True)

        return execute

    def decode_write(operands, modifiers, shift=0):
        (place, *data), each = operands, offsets(modifiers)

        def execute(w):
            for offset, source in zip(each, data, strict=True):
                index, addresses = claim(w, WRITE, place, offset, size)
                if size < 4:
                    items = w.v[source.row, active(w)] >> shift
                    w.lds.words.view(f"u{size}")[addresses // size] = items
                else:
                    w.lds.words[index] = rows(w, source)[:, active(w)]
            w.start("lds", touches_lds=True)

        return execute

    DECODERS[f"ds_read{form}_{suffix}"] = decode_read
    DECODERS[f"ds_write{form}_b{8 * size}"] = decode_write
    if size < 4:
        DECODERS[f"ds_write_b{8 * size}_d16_hi"] = partial(decode_write, shift=16)


for suffix in ("u8", "i8", "u16", "i16", "b32", "b64", "b96", "b128"):
    size = int(suffix[1:]) // 8
    define_lds("", suffix, size, 0)
    if size in (4, 8):
        define_lds("2", suffix, size, 1)
        define_lds("2st64", suffix, size, 64)


def combine_in_turn(w, words, index, kind, combine, operand, results):
    """Lane by lane, since several may aim at one word."""
    words, values = words.view(TYPES[kind]), w.views[TYPES[kind]]
    for lane, word in zip(np.flatnonzero(w.lanes), index, strict=True):
        before = words[word]
        words[word] = combine(before, values[operand.row, lane])
        for to in results:
            values[to.row, lane] = before


def define_lds_atomic(name, kind, combine):
    @decodes(f"ds_{name}_{kind}", f"ds_{name}_rtn_{kind}")
    def decode(operands, modifiers):
        *results, place, operand = operands
        offset = int(modifiers.pop("offset", 0))

        def execute(w):
            (index,), _ = claim(w, ATOMIC, place, offset, 4)
            combine_in_turn(
                w, w.lds.words, index, kind.replace("b", "u"), combine, operand, results
            )
            w.start("lds", sum(to.mask for to in results), touches_lds=True)

        return execute


def define_global_atomic(name, kind, combine):
    @decodes(f"global_atomic_{name}")
    def decode(operands, modifiers):
        *results, place, operand, base = operands
        if bool(results) != (modifiers.pop("sc0", None) is not None):
            raise Fault("unknown atomic: sc0 asks for the old value")
        modifiers.pop("sc1", None)  # The scope, which is all one here
        locate = flat_addressing((place, base), modifiers, 4)

        def execute(w):
            if w.exec:
                words, (index,) = w.memory.locate(locate(w)[1], 4)
                combine_in_turn(w, words, index, kind, combine, operand, results)
            w.start("memory", sum(to.mask for to in results))

        return execute


for name, combine in (("add", np.add), ("sub", np.subtract)):
    define_lds_atomic(name, "u32", combine)
    define_global_atomic(name, "u32", combine)
for name, combine in (("and", np.bitwise_and), ("or", np.bitwise_or), ("xor", np.bitwise_xor)):
    define_lds_atomic(name, "b32", combine)
    define_global_atomic(name, "u32", combine)
for name, combine in (("min", np.fmin), ("max", np.fmax)):
    for kind in ("u32", "i32", "f32"):
        define_lds_atomic(name, kind, combine)
    define_global_atomic(f"u{name}", "u32", combine)
    define_global_atomic(f"s{name}", "i32", combine)


@decodes("ds_bpermute_b32")
def _permute(operands, modifiers):
    to, place, data = operands
    offset = int(modifiers.pop("offset", 0))

    def execute(w):
        sources = (w.v[place.row] + offset) // 4 % LANES
        w.write(w.v[to.row], (w.v[data.row] * w.lanes)[sources])  # A lane that is off gives 0.
        w.start("lds", to.mask)

    return execute
