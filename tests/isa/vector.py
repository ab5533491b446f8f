"""Vector ALU instructions."""

import ctypes
import operator

import numpy as np

from tests.isa.code_object import Fault
from tests.isa.operands import SELECTIONS, TYPES, pair_reader, reader, scalar_reader, writer
from tests.isa.scalar import COMPARISONS
from tests.isa.wave import DECODERS, LANES, decodes


def define(name, signature, compute, *, accumulates=False):
    """`signature` is such as "u32 mask < u32 u32": the kinds of results, then of sources."""
    results, sources = (side.split() for side in signature.split("<"))

    def decode(operands, modifiers):
        selection = modifiers.pop("dst_sel", "DWORD")
        unused = modifiers.pop("dst_unused", None)
        if selection != "DWORD" and (unused != "UNUSED_PAD" or results != ["u32"]):
            raise Fault("unknown modifier dst_sel")
        inputs = operands[len(results) :] + operands[:accumulates]
        reads = [
            reader(operand, kind, modifiers.pop(f"src{i}_sel", "DWORD"))
            for i, (operand, kind) in enumerate(zip(inputs, sources, strict=True))
        ]
        write, *more = map(writer, operands, results)
        if selection != "DWORD":
            shift, bits = SELECTIONS[selection]
            return lambda w: write(w, (compute(*[read(w) for read in reads]) & bits) << shift)

        def execute_both(w):
            first, second = compute(*[read(w) for read in reads])
            write(w, first)
            more[0](w, second)

        return execute_both if more else lambda w: write(w, compute(*[read(w) for read in reads]))

    DECODERS[name] = decode


def define_each(kinds, arity, **functions):
    """`v_{name}_{kind}`, where the result and all sources are of that kind."""
    for kind in kinds.split():
        own = kind.replace("b", "u")
        for name, compute in functions.items():
            define(f"v_{name}_{kind}", f"{own} < {f'{own} ' * arity}", compute)


def wide(x):
    return x.astype(np.int64 if x.dtype.kind == "i" else np.uint64)


def flushed(x):
    """The transcendental unit knows no denormals."""
    return np.where(abs(x) < 2.0**-126, x * 0, x)


def median(a, b, c):
    """With a NaN among them, the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle == middle, middle, np.fmin(np.fmin(a, b), c))


def fma32(a, b, c):
    return (a.astype(np.float64) * b + c).astype(np.float32)


_libm_fma = ctypes.CDLL("libm.so.6").fma
_libm_fma.restype, _libm_fma.argtypes = ctypes.c_double, [ctypes.c_double] * 3
fma64 = np.vectorize(_libm_fma, [np.float64])


def saturating(dtype):
    limits = np.iinfo(dtype)
    return lambda x: np.clip(np.nan_to_num(np.float64(x)), limits.min, limits.max).astype(dtype)


def bits_of(x):
    return x[..., None] >> np.arange(32, dtype=np.uint32) & 1


def bit_field(x, first, size):
    """Shifting up and back down extends the sign, where x has one."""
    spare = 64 - (size & 31).astype(np.int32)
    top = wide(x) >> (first & 31).astype(wide(x).dtype) << spare.astype(wide(x).dtype)
    return np.where(spare == 64, 0, top >> spare.astype(top.dtype)).astype(x.dtype)


def permute_bytes(high, low, selectors):
    if selectors.ndim or selectors & 0xF8F8F8F8:
        raise Fault("unknown selector: only one choice of plain bytes for all lanes is known")
    both = np.empty((LANES, 2), np.uint32)
    both[:, 0], both[:, 1] = low, high
    return both.view(np.uint8).take(list(selectors.tobytes()), 1).view(np.uint32)[:, 0]


def dot_bytes(a, b, c):
    a, b = (np.full(LANES, x, np.uint32).view(np.int8).reshape(LANES, 4) for x in (a, b))
    return (a.astype(np.int32) * b).sum(1, np.int32) + c


def with_carry(compute):
    def results(*sources):
        exact = compute(*(x.astype(np.int64) for x in sources))
        return exact.astype(np.uint32), exact >> 32 != 0

    return results


def multiply_add_wide(a, b, c):
    """The second result is bit 64 of the exact sum."""
    exact = a.astype(object) * b.astype(object) + c.astype(object)
    return wide(a) * b + c, np.array(exact >> 64 & 1, bool)


define_each("b32 b64", 1, mov=lambda a: a)
define_each("b32", 1, accvgpr_read=np.copy, accvgpr_write=np.copy, accvgpr_mov=np.copy)
define_each("b32", 1, bfrev=lambda a: (bits_of(a) << np.arange(31, -1, -1)).sum(-1))
define_each("b32", 1, **{"not": operator.invert})
define_each("b32", 2, xor=operator.xor, **{"and": operator.and_, "or": operator.or_})
define_each("b32", 3, and_or=lambda a, b, c: a & b | c, or3=lambda a, b, c: a | b | c)
define_each("b32", 3, lshl_or=lambda a, n, c: a << (n & 31) | c, perm=permute_bytes)
define_each("b32", 3, bfi=lambda mask, a, b: mask & a | ~mask & b)
define_each("b32", 3, alignbit=lambda a, b, n: (wide(a) << 32 | b) >> (n & 31) & 0xFFFFFFFF)
define_each("u32 f32 f64", 2, add=operator.add)
define_each("u32 f32", 2, sub=operator.sub, subrev=lambda a, b: b - a)
define_each("u32 i32 f32 f64", 2, min=np.fmin, max=np.fmax)
define_each("u32 i32 f32", 3, min3=lambda a, b, c: np.fmin(np.fmin(a, b), c))
define_each("u32 i32 f32", 3, max3=lambda a, b, c: np.fmax(np.fmax(a, b), c))
define_each("u32 i32", 3, bfe=bit_field)
define_each("u32", 1, ffbh=lambda a: np.where(a, 32 - np.frexp(a)[1], -1).astype(np.uint32))
define_each("u32", 2, mul_lo=operator.mul)
define_each("u32 i32", 2, mul_hi=lambda a, b: wide(a) * b >> 32)
define_each("u32", 3, add3=lambda a, b, c: a + b + c, xad=lambda a, b, c: (a ^ b) + c)
define_each("u32", 3, lshl_add=lambda a, n, c: (a << (n & 31)) + c)
define_each("u32", 3, add_lshl=lambda a, b, n: a + b << (n & 31))
define("v_lshl_add_u64", "u64 < u64 u32 u64", lambda a, n, c: (a << (n & 7)) + c)
define("v_mul_u32_u24", "u32 < u32 u32", lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF))
define("v_mad_u32_u24", "u32 < u32 u32 u32", lambda a, b, c: (a & 0xFFFFFF) * (b & 0xFFFFFF) + c)
define("v_mad_i32_i24", "i32 < i32 i32 i32", lambda a, b, c: (a << 8 >> 8) * (b << 8 >> 8) + c)
define("v_dot4c_i32_i8", "i32 < u32 u32 i32", dot_bytes, accumulates=True)
define("v_mad_u64_u32", "u64 mask < u32 u32 u64", multiply_add_wide)
define("v_mad_i64_i32", "i64 mask < i32 i32 i64", multiply_add_wide)
define("v_bcnt_u32_b32", "u32 < u32 u32", lambda a, b: bits_of(a).sum(-1, np.uint32) + b)
define("v_cndmask_b32", "u32 < u32 u32 mask", lambda a, b, second: np.where(second, b, a))
define("v_pack_b32_f16", "u32 < u16 u16", lambda low, high: high.astype(np.uint32) << 16 | low)
define("v_add_co_u32", "u32 mask < u32 u32", with_carry(operator.add))
define("v_sub_co_u32", "u32 mask < u32 u32", with_carry(operator.sub))
define("v_addc_co_u32", "u32 mask < u32 u32 mask", with_carry(lambda a, b, c: a + b + c))
define("v_subb_co_u32", "u32 mask < u32 u32 mask", with_carry(lambda a, b, c: a - b - c))
define("v_subbrev_co_u32", "u32 mask < u32 u32 mask", with_carry(lambda a, b, c: b - a - c))
for n in (32, 64):
    define(f"v_lshlrev_b{n}", f"u{n} < u32 u{n}", lambda by, a, n=n: a << (by & n - 1))
    define(f"v_lshrrev_b{n}", f"u{n} < u32 u{n}", lambda by, a, n=n: a >> (by & n - 1))
    define(f"v_ashrrev_i{n}", f"i{n} < i32 i{n}", lambda by, a, n=n: a >> (by & n - 1))

define_each("f32 f64", 1, floor=np.floor, ceil=np.ceil, trunc=np.trunc)
define_each("f32 f64", 2, mul=operator.mul)
define_each("f32", 1, exp=lambda x: flushed(np.exp2(x)), log=lambda x: np.log2(flushed(x)))
define_each("f32", 1, rcp=lambda x: flushed(1 / flushed(x)), rcp_iflag=np.reciprocal)
define_each("f32", 3, med3=median)
define("v_cvt_f32_ubyte0", "f32 < u32", lambda a: np.float32(a & 0xFF))
define_each("f64", 1, rcp=np.reciprocal)
define_each("f32", 3, fmamk=fma32, fmaak=fma32)
for f, fma in (("f32", fma32), ("f64", fma64)):
    define_each(f, 3, fma=fma)
    define(f"v_fmac_{f}", f"{f} < {f} {f} {f}", fma, accumulates=True)
    define(f"v_ldexp_{f}", f"{f} < {f} i32", np.ldexp)
    # The compiler's sequence for a division is taken on trust: its last step gives the quotient.
    define(f"v_div_scale_{f}", f"{f} mask < {f} {f} {f}", lambda a, b, c: (a, False))
    define_each(f, 3, div_fmas=lambda a, b, c: c, div_fixup=lambda _, below, above: above / below)
    for integer in ("u32", "i32"):
        define(f"v_cvt_{integer}_{f}", f"{integer} < {f}", saturating(TYPES[integer]))
    for other in {"u32", "i32", "f16", "f32", "f64"} - {f}:
        define(f"v_cvt_{f}_{other}", f"{f} < {other}", TYPES[f])
define("v_cvt_f16_f32", "f16 < f32", np.float16)

for kind in TYPES:
    tests = COMPARISONS | {"ne": operator.ne}
    if kind[0] == "f":  # With "n" in front, a test is also true of a NaN.
        tests = COMPARISONS | {"o": lambda a, b: (a == a) & (b == b)}
        tests |= {f"n{name}": lambda a, b, test=test: ~test(a, b) for name, test in tests.items()}
        tests["u"] = tests.pop("no")
    for name, test in tests.items():
        define(f"v_cmp_{name}_{kind}", f"mask < {kind} {kind}", test)


def define_mixed(name, shift):
    def compute(a, b, c, old):
        half = fma32(a, b, c).astype(np.float16).view(np.uint16)
        return old & (0xFFFF0000 >> shift) | half.astype(np.uint32) << shift

    define(name, "u32 < f32 f32 f32 u32", compute, accumulates=True)


define_mixed("v_fma_mixlo_f16", 0)
define_mixed("v_fma_mixhi_f16", 16)


def flags(modifiers, name, default):
    """A modifier with a flag for each source, such as op_sel:[1,0]."""
    given = modifiers.pop(name, None)
    return [int(x) for x in given[1:-1].split(",")] if given else [default] * 3


@decodes("v_fma_mix_f32")
def _mixed_sources(operands, modifiers):
    """op_sel_hi marks the sources that are float16, and op_sel chooses their half."""
    to, *sources = operands
    choices = zip(
        sources, flags(modifiers, "op_sel_hi", 0), flags(modifiers, "op_sel", 0), strict=False
    )
    reads = [
        reader(x, "f16", f"WORD_{half}") if short else reader(x, "f32")
        for x, short, half in choices
    ]
    write = writer(to, "f32")
    return lambda w: write(w, fma32(*[read(w) for read in reads]))


def define_packed(name, compute):
    def decode(operands, modifiers):
        to, *sources = operands
        defaults = {"op_sel": 0, "op_sel_hi": 1, "neg_lo": 0, "neg_hi": 0}
        reads = list(map(pair_reader, sources, *(flags(modifiers, *x) for x in defaults.items())))
        rows = slice(to.row, to.row + 2)
        return lambda w: w.write(w.views[np.float32][rows], compute(*[read(w) for read in reads]))

    DECODERS[name] = decode


define_packed("v_pk_add_f32", operator.add)
define_packed("v_pk_mul_f32", operator.mul)
define_packed("v_pk_fma_f32", fma32)
define_packed("v_pk_mov_b32", lambda a, b: np.stack(np.broadcast_arrays(a[0], b[0])))


@decodes("v_readlane_b32", "v_readfirstlane_b32")
def _read_lane(operands, modifiers):
    to, source, *named = operands
    lane = scalar_reader(named[0], "u32") if named else lambda w: w.lanes.argmax()
    return lambda w: w.set(to.first, 1, int(w.v[source.row, lane(w) % LANES]))
