"""Vector ALU instructions."""

import ctypes
import operator

import numpy as np

from tests.isa.code_object import Fault, parse_operand
from tests.isa.definitions import define, define_each, flags
from tests.isa.operands import TYPES, pair_reader, reader, scalar_reader, writer
from tests.isa.scalar import COMPARISONS
from tests.isa.wave import DECODERS, decodes

ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rndne": np.rint}


def wide(x):
    return x.astype(np.int64 if x.dtype.kind == "i" else np.uint64)


def flushed(x):
    """The transcendental unit knows no denormals."""
    return np.where(abs(x) < 2.0**-126, x * 0, x)


def median(a, b, c):
    """With a NaN among them, the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle == middle, middle, np.fmin(np.fmin(a, b), c))


def in_turn(first, second):
    return lambda a, b, c: second(first(a, b), c)


def fma16(a, b, c):
    return (a.astype(np.float64) * b + c).astype(np.float16)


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
    """Selectors past 7 give the sign of a word, then 0x00, and then 0xFF."""
    lanes = max(high.size, low.size, selectors.size)
    both = np.empty((lanes, 2), np.uint32)
    both[:, 0], both[:, 1] = low, high
    choices = both.view(np.uint8)
    if not selectors.ndim and not selectors & 0xF8F8F8F8:
        return choices.take(list(selectors.tobytes()), 1).view(np.uint32)[:, 0]
    fills = np.full((lanes, 2), (0, 0xFF), np.uint8)
    choices = np.hstack([choices, (choices[:, 1::2] >> 7) * 0xFF, fills])
    chosen = np.full(lanes, selectors).view(np.uint8).reshape(lanes, 4).clip(0, 13)
    return np.take_along_axis(choices, chosen, 1).view(np.uint32)[:, 0]


def is_of_class(x, classes):
    """From bit 0: signalling and quiet NaN, then -inf, -normal, -denormal, -0, and back up."""
    limits = np.finfo(x.dtype)
    size = np.select([x == 0, abs(x) < limits.tiny, np.isfinite(x)], [0, 1, 2], 3)
    is_quiet = x.view(f"u{x.itemsize}") >> limits.nmant - 1 & 1
    bit = np.where(x != x, is_quiet.astype(int), np.where(np.signbit(x), 5 - size, 6 + size))
    return classes >> bit & 1 != 0


def leading_zeros(x):
    return np.where(x, 32 - np.frexp(x)[1], -1).astype(np.uint32)


def of_turns(function):
    return lambda x: function(2 * np.pi * (x.astype(np.float64) - np.rint(x)))


def fraction(x):
    return np.minimum(x - np.floor(x), np.nextafter(x.dtype.type(1), x.dtype.type(0)))


def define_mbcnt(name, half):
    """Counts the bits of one half of a mask that belong to lower lanes."""
    lower = np.array([(1 << lane) - 1 >> 32 * half & 0xFFFFFFFF for lane in range(64)], np.uint32)

    def count(mask, start, below):
        return bits_of(mask & below).sum(-1, np.uint32) + start

    define(name, "u32 < u32 u32", count, implicit=lambda w: lower[: w.size])


def with_carry(compute):
    def results(*sources):
        exact = compute(*(x.astype(np.int64) for x in sources))
        return exact.astype(np.uint32), exact >> 32 != 0

    return results


def multiply_add_wide(a, b, c):
    """The second result is bit 64 of the exact sum."""
    exact = a.astype(object) * b.astype(object) + c.astype(object)
    return wide(a) * b + c, np.array(exact >> 64 & 1, bool)


define_each("b16 b32 b64", 1, mov=lambda a: a)
define_each("b32", 1, accvgpr_read=np.copy, accvgpr_write=np.copy, accvgpr_mov=np.copy)
define_each("b32", 1, bfrev=lambda a: (bits_of(a) << np.arange(31, -1, -1)).sum(-1))
define_each("b16 b32", 1, **{"not": operator.invert})
define_each("b16 b32", 2, xor=operator.xor, **{"and": operator.and_, "or": operator.or_})
define_each("b32", 3, and_or=lambda a, b, c: a & b | c, or3=lambda a, b, c: a | b | c)
define_each("b32", 3, lshl_or=lambda a, n, c: a << (n & 31) | c, perm=permute_bytes)
define_each("b32", 3, xor3=lambda a, b, c: a ^ b ^ c)
define_each("b32", 3, bfi=lambda mask, a, b: mask & a | ~mask & b)
define_each("b32", 3, alignbit=lambda a, b, n: (wide(a) << 32 | b) >> (n & 31) & 0xFFFFFFFF)
define_each("u16 i16 u32 i32 f16 f32 f64", 2, add=operator.add)
define_each("u16 i16 u32 i32 f16 f32", 2, sub=operator.sub)
define_each("u16 u32 f16 f32", 2, subrev=lambda a, b: b - a)
define_each("u16 i16 u32 i32 f16 f32 f64", 2, min=np.fmin, max=np.fmax)
for kinds, low, high, least, most in (
    ("u16 i16 u32 i32 f16 f32", "min", "max", np.fmin, np.fmax),
    ("f16 f32", "minimum", "maximum", np.minimum, np.maximum),  # These pass a NaN on.
):
    define_each(kinds, 3, **{f"{low}3": in_turn(least, least), f"{high}3": in_turn(most, most)})
    define_each(kinds, 3, **{low + high: in_turn(least, most), high + low: in_turn(most, least)})
define_each("f16 f32 f64", 2, minimum=np.minimum, maximum=np.maximum)
define_each("u32 i32", 3, bfe=bit_field)
define_each("u32", 1, ffbh=leading_zeros)
define("v_ffbh_i32", "u32 < i32", lambda a: leading_zeros(a ^ a >> 31))
define_each("b32", 1, ffbl=lambda a: (np.frexp(a & ~a + 1)[1] - 1).astype(np.uint32))
define_each("b32", 2, bfm=lambda size, first: (1 << (size & 31)) - 1 << (first & 31))
define_each("b32", 2, xnor=lambda a, b: ~(a ^ b))
define_mbcnt("v_mbcnt_lo_u32_b32", 0)
define_mbcnt("v_mbcnt_hi_u32_b32", 1)
define_each("u16 u32", 2, mul_lo=operator.mul)
define_each("u32 i32", 2, mul_hi=lambda a, b: wide(a) * b >> 32)
define_each("u32", 3, add3=lambda a, b, c: a + b + c, xad=lambda a, b, c: (a ^ b) + c)
define_each("u32", 3, lshl_add=lambda a, n, c: (a << (n & 31)) + c)
define_each("u32", 3, add_lshl=lambda a, b, n: a + b << (n & 31))
define("v_lshl_add_u64", "u64 < u64 u32 u64", lambda a, n, c: (a << (n & 7)) + c)
define("v_mul_u32_u24", "u32 < u32 u32", lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF))
define("v_mul_i32_i24", "i32 < i32 i32", lambda a, b: (a << 8 >> 8) * (b << 8 >> 8))
define("v_mul_hi_i32_i24", "i32 < i32 i32", lambda a, b: wide(a << 8 >> 8) * (b << 8 >> 8) >> 32)
define("v_mul_hi_u32_u24", "u32 < u32 u32", lambda a, b: wide(a & 0xFFFFFF) * (b & 0xFFFFFF) >> 32)
define_each("u16 i16", 3, mad=lambda a, b, c: a * b + c, mad_legacy=lambda a, b, c: a * b + c)
for x in "ui":
    define(f"v_mad_{x}32_{x}16", f"{x}32 < {x}16 {x}16 {x}32", lambda a, b, c: wide(a) * b + c)
    define(f"v_cvt_{x}32_{x}16", f"{x}32 < {x}16", lambda a: a)
define("v_mad_u32_u24", "u32 < u32 u32 u32", lambda a, b, c: (a & 0xFFFFFF) * (b & 0xFFFFFF) + c)
define("v_mad_i32_i24", "i32 < i32 i32 i32", lambda a, b, c: (a << 8 >> 8) * (b << 8 >> 8) + c)
define("v_mad_u64_u32", "u64 mask < u32 u32 u64", multiply_add_wide)
define("v_mad_i64_i32", "i64 mask < i32 i32 i64", multiply_add_wide)
define("v_bcnt_u32_b32", "u32 < u32 u32", lambda a, b: bits_of(a).sum(-1, np.uint32) + b)
for n in (16, 32):
    define(f"v_cndmask_b{n}", f"u{n} < u{n} u{n} mask", lambda a, b, second: np.where(second, b, a))
define("v_pack_b32_f16", "u32 < u16 u16", lambda low, high: high.astype(np.uint32) << 16 | low)
define("v_add_co_u32", "u32 mask < u32 u32", with_carry(operator.add))
define("v_sub_co_u32", "u32 mask < u32 u32", with_carry(operator.sub))
define("v_subrev_co_u32", "u32 mask < u32 u32", with_carry(lambda a, b: b - a))
define("v_addc_co_u32", "u32 mask < u32 u32 mask", with_carry(lambda a, b, c: a + b + c))
define("v_subb_co_u32", "u32 mask < u32 u32 mask", with_carry(lambda a, b, c: a - b - c))
define("v_subbrev_co_u32", "u32 mask < u32 u32 mask", with_carry(lambda a, b, c: b - a - c))
for n, m in ((16, 16), (32, 32), (64, 32)):
    define(f"v_lshlrev_b{n}", f"u{n} < u{m} u{n}", lambda by, a, n=n: a << (by & n - 1))
    define(f"v_lshrrev_b{n}", f"u{n} < u{m} u{n}", lambda by, a, n=n: a >> (by & n - 1))
    define(f"v_ashrrev_i{n}", f"i{n} < i{m} i{n}", lambda by, a, n=n: a >> (by & n - 1))

TRANSCENDENTALS = {
    "sin": of_turns(np.sin),
    "cos": of_turns(np.cos),
    "sqrt": lambda x: np.sqrt(flushed(x)),
    "rsq": lambda x: 1 / np.sqrt(flushed(x)),
    "exp": lambda x: flushed(np.exp2(x)),
    "log": lambda x: np.log2(flushed(x)),
    "rcp": lambda x: flushed(1 / flushed(x)),
    "rcp_iflag": np.reciprocal,
}
define_each("f32", 1, **TRANSCENDENTALS)
define_each("f16 f32 f64", 1, **ROUNDINGS, fract=fraction)
define_each("f16 f32 f64", 2, mul=operator.mul)
define_each("u16 i16 u32 i32 f16 f32", 3, med3=median)
define_each("f16", 3, fma=fma16, fmamk=fma16, fmaak=fma16)
define("v_fmac_f16", "f16 < f16 f16 f16", fma16, accumulates=True)
define_each("f64", 1, rcp=np.reciprocal)
define_each("f32", 3, fmamk=fma32, fmaak=fma32)
# gfx90a divides 64-bit integers with these, which round twice. No denormal occurs there.
define_each("f32", 3, madmk=lambda a, b, c: a * b + c)
define("v_mac_f32", "f32 < f32 f32 f32", lambda a, b, c: a * b + c, accumulates=True)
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

# With "n" in front, a test is also true of a NaN.
FLOAT_TESTS = COMPARISONS | {"o": lambda a, b: (a == a) & (b == b)}
FLOAT_TESTS["lg"] = lambda a, b: (a < b) | (a > b)
FLOAT_TESTS |= {f"n{name}": lambda a, b, f=f: ~f(a, b) for name, f in FLOAT_TESTS.items()}
FLOAT_TESTS["u"] = FLOAT_TESTS.pop("no")


def define_comparison(name, kinds, test):
    """RDNA's v_cmpx has no operand for its result, which goes to EXEC."""
    define(f"v_cmp_{name}", f"mask < {kinds}", test)
    decode, result = DECODERS[f"v_cmp_{name}"], parse_operand("exec_lo")
    DECODERS[f"v_cmpx_{name}"] = lambda operands, modifiers: decode((result, *operands), modifiers)


for kind in TYPES:
    for name, test in (
        FLOAT_TESTS if kind[0] == "f" else COMPARISONS | {"ne": operator.ne}
    ).items():
        define_comparison(f"{name}_{kind}", f"{kind} {kind}", test)
    if kind[0] == "f":
        define_comparison(f"class_{kind}", f"{kind} u32", is_of_class)


def define_packed(name, compute):
    def decode(operands, modifiers):
        to, *sources = operands
        defaults = {"op_sel": 0, "op_sel_hi": 1, "neg_lo": 0, "neg_hi": 0}
        low, high, *signs = (flags(modifiers, *x) for x in defaults.items())
        high = low if name == "v_pk_mov_b32" else high  # It reads one word of each source.
        reads = list(map(pair_reader, sources, low, high, *signs))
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
    return lambda w: w.set(to.first, 1, int(w.v[source.row, lane(w) % w.size]))


@decodes("v_swap_b16", "v_swap_b32")
def _swap(operands, modifiers):
    kind = "u32" if operands[0].half is None else "u16"
    reads, writes = ([access(x, kind) for x in operands] for access in (reader, writer))

    def execute(w):
        first, second = (read(w).copy() for read in reads)
        writes[0](w, second)
        writes[1](w, first)

    return execute


def define_lane_swap(distance):
    @decodes(f"v_permlane{distance}_swap_b32")
    def decode(operands, modifiers):
        """Swaps the first register's odd runs of so many lanes with the second's even ones."""

        def execute(w):
            if not w.is_full:
                raise Fault("unknown use of a swap between lanes: some are off")
            first, second = (w.v[x.row].reshape(-1, 2, distance) for x in operands)
            first[:, 1], second[:, 0] = second[:, 0].copy(), first[:, 1].copy()

        return execute


define_lane_swap(16)
define_lane_swap(32)


def define_truth_table(bits):
    @decodes(f"v_bitop3_b{bits}")
    def decode(operands, modifiers):
        """Bit 4a + 2b + c of the table is the result for the bits a, b and c."""
        table = int(modifiers.pop("bitop3", "0"), 0)
        write, reads = (
            writer(operands[0], f"u{bits}"),
            [reader(x, f"u{bits}") for x in operands[1:]],
        )
        terms = [(i >> 2, i >> 1 & 1, i & 1) for i in range(8) if table >> i & 1]

        def execute(w):
            a, b, c = ((~x, x) for x in (read(w) for read in reads))
            write(w, sum(a[i] & b[j] & c[k] for i, j, k in terms))

        return execute


define_truth_table(16)
define_truth_table(32)


@decodes("v_writelane_b32")
def _write_lane(operands, modifiers):
    """Whether the lane is active or not."""
    to, *sources = operands
    value, lane = (scalar_reader(x, "u32") for x in sources)
    return lambda w: w.v[to.row].put(lane(w) % w.size, value(w))
