"""Instructions that reach global memory, scratch memory or LDS."""

from functools import partial

import numpy as np

from tests.isa.addressing import active, buffer_addressing, flat_addressing, scratch_addressing
from tests.isa.code_object import Fault
from tests.isa.memory import ATOMIC, READ, WRITE
from tests.isa.operands import TYPES, scalar_reader, signed
from tests.isa.wave import DECODERS, decodes

# gfx942's names for what an instruction moves, and RDNA's, from which the sizes are read
DATA = {"ubyte": "u8", "sbyte": "i8", "ushort": "u16", "sshort": "i16", "byte": "b8"}
DATA |= {"short": "b16", "byte_d16_hi": "d16_hi_b8", "short_d16_hi": "d16_hi_b16", "dword": "b32"}
DATA |= {f"dwordx{n}": f"b{32 * n}" for n in (2, 3, 4)}
HALF_LOADS = [f"d16_{half}{x}" for half in ("", "hi_") for x in ("u8", "i8", "b16")]
CACHE_POLICIES = "glc", "slc", "dlc", "th", "scope"  # RDNA's. There are no caches here.


def rows(w, operand):
    if operand.half is not None:
        return w.halves[operand.row : operand.row + 1, :, operand.half]
    return w.v[operand.row : operand.row + operand.count]


def kind_and_size(data):
    """Such as "u" and 2, for "d16_hi_u16"."""
    item = data.rpartition("_")[2]
    return item[0], int(item[1:]) // 8


def drop_cache_policy(modifiers):
    for name in CACHE_POLICIES:
        modifiers.pop(name, None)


def define_scalar_load(suffix, data):
    kind, size = kind_and_size(data)
    unit = min(size, 4)

    @decodes(f"s_load_{suffix}")
    def decode(operands, modifiers):
        to, base, offset = operands[0], scalar_reader(operands[1], "u64"), operands[2]
        read_offset = scalar_reader(offset, "u32" if offset.count else "i32")
        extra = int(modifiers.pop("offset", "0"), 0)

        def execute(w):
            address = base(w) + read_offset(w) + extra & -unit
            items = w.memory.span(address, address + size).view(f"{kind.replace('b', 'u')}{unit}")
            w.s[to.first : to.first + to.count] = items.astype(np.uint32).tolist()
            w.start("scalar", to.mask)

        return execute


for n in (1, 2, 3, 4, 8, 16):
    define_scalar_load(f"dwordx{n}".removesuffix("x1"), f"b{32 * n}")
for data in ("u8", "i8", "u16", "i16", "b32", "b64", "b96", "b128", "b256", "b512"):
    define_scalar_load(data, data)


def define_load(name, addressing, data):
    kind, size = kind_and_size(data)

    @decodes(name)
    def decode(operands, modifiers):
        to, locate = operands[0], addressing(operands[1:], modifiers, size)
        drop_cache_policy(modifiers)

        def execute(w):
            memory, lanes, addresses = locate(w)
            values = np.zeros((to.count, w.size), np.uint32)  # For lanes past a buffer's end
            if len(addresses):
                words = memory.load(addresses, size)
                values[:, lanes] = words.view(f"i{size}") if kind == "i" else words
            w.write(rows(w, to), values)
            w.start("memory", to.mask)

        return execute


def define_store(name, addressing, data, queue):
    size, shift = kind_and_size(data)[1], 16 * ("_hi" in data)

    @decodes(name)
    def decode(operands, modifiers):
        others = list(operands)
        source = others.pop(0 if addressing is buffer_addressing else 1)
        locate = addressing(others, modifiers, size)
        drop_cache_policy(modifiers)

        def execute(w):
            memory, lanes, addresses = locate(w)
            if len(addresses):
                words, index = memory.locate(addresses, size)
                words[index] = rows(w, source)[:, lanes] >> shift
            w.start(queue)

        return execute


ADDRESSING = {"global": flat_addressing, "flat": flat_addressing}
ADDRESSING |= {"buffer": buffer_addressing, "scratch": scratch_addressing}
for space, addressing in ADDRESSING.items():
    for old, data in DATA.items():
        define_store(f"{space}_store_{old}", addressing, data, "memory")
        define_store(f"{space}_store_{data}", addressing, data, "store")
        if "d16" not in data:
            define_load(f"{space}_load_{old}", addressing, data)
            define_load(f"{space}_load_{data}", addressing, data)
    for data in HALF_LOADS:
        define_load(f"{space}_load_{data}", addressing, data)


def claim(w, kind, place, offset, size, written=None):
    """The index into LDS of the active lanes' words, and each lane's address."""
    if w.has_signalled:
        raise Fault("missing barrier: an access to LDS comes before the s_barrier_wait")
    addresses = (w.v[place.row] + np.uint32(offset)).astype(np.int64)
    if w.trace:
        w.trace[-1].lds_addresses.append((np.where(w.lanes, addresses, -1), size))
    addresses = addresses[active(w)]
    return w.lds.claim(kind, addresses, size, written), addresses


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
                items = rows(w, source)[:, active(w)]
                items = items >> shift if shift else items
                index, addresses = claim(w, WRITE, place, offset, size, items)
                if size < 4:
                    w.lds.words.view(f"u{size}")[addresses // size] = items[0]
                else:
                    w.lds.words[index] = items
            w.start("lds", touches_lds=True)

        return execute

    DECODERS[f"ds_read{form}_{suffix}"] = decode_read
    DECODERS[f"ds_write{form}_b{8 * size}"] = decode_write
    if size < 4:
        DECODERS[f"ds_write_b{8 * size}_d16_hi"] = partial(decode_write, shift=16)
        DECODERS[f"ds_load_{suffix}_d16"] = DECODERS[f"ds_load_{suffix}_d16_hi"] = decode_read


for suffix in ("u8", "i8", "u16", "i16", "b32", "b64", "b96", "b128"):
    size = int(suffix[1:]) // 8
    define_lds("", suffix, size, 0)
    if size in (4, 8):
        define_lds("2", suffix, size, 1)
        define_lds("2st64", suffix, size, 64)


def define_transposed_read(bits):
    """Each lane reads 8 bytes. Those of 16 lanes form rows of 16 items. Each gets a column."""

    @decodes(f"ds_read_b64_tr_b{bits}")
    def decode(operands, modifiers):
        (to, place), offset = operands, int(modifiers.pop("offset", 0))

        def execute(w):
            if not w.is_full:
                raise Fault("a transposed read needs all lanes, and some are off")
            index, _ = claim(w, READ, place, offset, 8)
            items = w.lds.words[index.T.ravel()].view(f"u{bits // 8}").reshape(4, -1, 16)
            rows(w, to)[:] = items.swapaxes(1, 2).copy().view(np.uint32).reshape(w.size, 2).T
            w.start("lds", to.mask, touches_lds=True)

        return execute


define_transposed_read(16)
define_transposed_read(8)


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


def define_global_atomic(old, name, kind, combine):
    """`old` is gfx942's name for it."""

    def decode(operands, modifiers, queue_without_result):
        *results, place, operand, base = operands
        returns = modifiers.keys() & {"sc0", "glc"} or "RETURN" in modifiers.get("th", "")
        if bool(results) != bool(returns):
            raise Fault("unknown atomic: a modifier asks for the old value")
        drop_cache_policy(modifiers)
        modifiers.pop("sc0", None)
        modifiers.pop("sc1", None)  # The scope, which is all one here
        locate = flat_addressing((place, base), modifiers, 4)

        def execute(w):
            if w.exec:
                words, (index,) = w.memory.locate(locate(w)[2], 4)
                combine_in_turn(w, words, index, kind.replace("b", "u"), combine, operand, results)
            w.start("memory" if results else queue_without_result, sum(to.mask for to in results))

        return execute

    DECODERS[f"global_atomic_{old}"] = partial(decode, queue_without_result="memory")
    DECODERS[f"global_atomic_{name}_{kind}"] = partial(decode, queue_without_result="store")


for name, combine in (("add", np.add), ("sub", np.subtract)):
    define_lds_atomic(name, "u32", combine)
    define_global_atomic(name, name, "u32", combine)
for name, combine in (("and", np.bitwise_and), ("or", np.bitwise_or), ("xor", np.bitwise_xor)):
    define_lds_atomic(name, "b32", combine)
    define_global_atomic(name, name, "b32", combine)
for name, combine in (("min", np.fmin), ("max", np.fmax)):
    for kind in ("u32", "i32", "f32"):
        define_lds_atomic(name, kind, combine)
    define_global_atomic(f"u{name}", name, "u32", combine)
    define_global_atomic(f"s{name}", name, "i32", combine)


@decodes("ds_bpermute_b32")
def _permute(operands, modifiers):
    to, place, data = operands
    offset = int(modifiers.pop("offset", 0))

    def execute(w):
        sources = (w.v[place.row] + offset) // 4 % w.size
        w.write(w.v[to.row], (w.v[data.row] * w.lanes)[sources])  # A lane that is off gives 0.
        w.start("lds", to.mask)

    return execute
