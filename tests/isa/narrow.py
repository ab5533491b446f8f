"""Vector instructions that work on the bytes or the halves of a register."""

import operator
from dataclasses import replace

import ml_dtypes
import numpy as np

from tests.isa.code_object import Fault
from tests.isa.definitions import clamped, define, flags
from tests.isa.operands import TYPES, reader, subdword_writer, writer
from tests.isa.vector import fma16, fma32, saturating
from tests.isa.wave import DECODERS, decodes

FLOAT8 = {
    "fnuz": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "ocp": {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
}
_CODES = np.arange(256, dtype=np.uint8)
FLOAT8_VALUES = {
    formats: {name: _CODES.view(dtype).astype(np.float32) for name, dtype in dtypes.items()}
    for formats, dtypes in FLOAT8.items()
}


def pack(low, high):
    return high.view(np.uint16).astype(np.uint32) << 16 | low.view(np.uint16)


def to_half_toward_zero(x):
    nearest = x.astype(np.float16)
    return np.where(abs(nearest) > abs(x), np.nextafter(nearest, np.float16(0)), nearest)


def to_unorm(x):
    return np.rint(np.fmax(x, 0).clip(max=1).astype(np.float64) * 65535).astype(np.uint16)


def require_no_scale(scales):
    if any(x.constant != 1.0 for x in scales):
        raise Fault("unknown scale: only 1.0 is known")


def define_float8(name):
    @decodes(f"v_cvt_pk_{name}_f32", f"v_cvt_scalef32_pk_{name}_f32")
    def decode_narrowing(operands, modifiers):
        """Rounds to nearest even. What is too large is not finite, unless the wave saturates."""
        reads = [reader(x, "f32") for x in operands[1:3]]
        require_no_scale(operands[3:])
        half = flags(modifiers, "op_sel", 0)[-1]
        write = subdword_writer(operands[0], "u32", f"WORD_{half}", "UNUSED_PRESERVE")

        def execute(w):
            dtype = FLOAT8[w.target.fp8][name]
            limit = float(ml_dtypes.finfo(dtype).max) if w.saturates else np.inf
            low, high = (read(w).clip(-limit, limit).astype(dtype).view(np.uint8) for read in reads)
            write(w, high.astype(np.uint32) << 8 | low)

        return execute

    def table(w):
        return FLOAT8_VALUES[w.target.fp8][name]

    def widen_pair(pair, values):
        low, high = values[pair & 0xFF].view(np.uint32), values[pair >> 8].view(np.uint32)
        return high.astype(np.uint64) << 32 | low

    define(f"v_cvt_f32_{name}", "f32 < u32", lambda a, values: values[a & 0xFF], implicit=table)
    define(f"v_cvt_pk_f32_{name}", "u64 < u16", widen_pair, implicit=table)

    def define_scaled_widening(result, kind, widen):
        @decodes(f"v_cvt_scalef32_pk_{result}_{name}")
        def decode(operands, modifiers):
            require_no_scale(operands[2:])
            read = reader(operands[1], "u16", f"WORD_{flags(modifiers, 'op_sel', 0)[0]}")
            write = writer(operands[0], kind)
            return lambda w: write(w, widen(read(w), table(w)))

    def widen_to_halves(pair, values):
        return pack(values[pair & 0xFF].astype(np.float16), values[pair >> 8].astype(np.float16))

    define_scaled_widening("f32", "u64", widen_pair)
    define_scaled_widening("f16", "u32", widen_to_halves)


def define_packing(name, kind, convert):
    define(f"v_cvt_pk_{name}", f"u32 < {kind} {kind}", lambda a, b: pack(convert(a), convert(b)))


define_float8("fp8")
define_float8("bf8")
define_packing("f16_f32", "f32", np.float16)
define_packing("bf16_f32", "f32", lambda x: x.astype(ml_dtypes.bfloat16))
define_packing("rtz_f16_f32", "f32", to_half_toward_zero)
for name in ("v_cvt_pknorm_u16_f32", "v_cvt_pk_norm_u16_f32"):
    define(name, "u32 < f32 f32", lambda a, b: pack(to_unorm(a), to_unorm(b)))
for i in range(4):
    define(f"v_cvt_f32_ubyte{i}", "f32 < u32", lambda a, i=i: np.float32(a >> 8 * i & 0xFF))
for integer in ("u16", "i16"):
    define(f"v_cvt_f16_{integer}", f"f16 < {integer}", np.float16)
    define(f"v_cvt_{integer}_f16", f"{integer} < f16", saturating(TYPES[integer]))
    for source in ("f32", f"{integer[0]}32"):
        define_packing(f"{integer}_{source}", source, saturating(TYPES[integer]))


def define_mixed(name, half):
    """op_sel_hi marks the sources that are float16, and op_sel chooses their half."""

    @decodes(name)
    def decode(operands, modifiers):
        to, *sources = operands
        choices = zip(
            sources, flags(modifiers, "op_sel_hi", 0), flags(modifiers, "op_sel", 0), strict=False
        )
        reads = [
            reader(x, "f16", f"WORD_{word}") if short else reader(x, "f32")
            for x, short, word in choices
        ]
        write = writer(to, "f32")
        if half is not None:
            write = subdword_writer(to, "f16", f"WORD_{half}", "UNUSED_PRESERVE")
        compute = clamped(fma32, name, "f32", modifiers)
        return lambda w: write(w, compute(*[read(w) for read in reads]))


define_mixed("v_fma_mix_f32", None)
define_mixed("v_fma_mixlo_f16", 0)
define_mixed("v_fma_mixhi_f16", 1)


def define_halves(name, kind, compute):
    """op_sel and op_sel_hi choose the half of each source for the low and the high result."""

    def decode(operands, modifiers):
        to, *sources = operands
        halves = []
        for i, (choice, sign) in enumerate((("op_sel", "neg_lo"), ("op_sel_hi", "neg_hi"))):
            choices = zip(
                sources, flags(modifiers, choice, i), flags(modifiers, sign, 0), strict=False
            )
            reads = [half_reader(x, kind, half, negated) for x, half, negated in choices]
            halves.append((reads, subdword_writer(to, kind, f"WORD_{i}", "UNUSED_PRESERVE")))

        def execute(w):
            results = [compute(*[read(w) for read in reads]) for reads, _ in halves]
            for (_, write), result in zip(halves, results, strict=True):
                write(w, result)

        return execute

    DECODERS[f"v_pk_{name}_{kind.replace('u', 'b') if 'lsh' in name else kind}"] = decode


def half_reader(operand, kind, half, negated):
    if half and isinstance(operand.constant, float):
        raise Fault("unknown operand: the upper half of a constant")
    return reader(replace(operand, negated=bool(negated)), kind, f"WORD_{half}")


for kind in ("u16", "i16", "f16"):
    for name, compute in (("add", operator.add), ("min", np.fmin), ("max", np.fmax)):
        define_halves(name, kind, compute)
define_halves("sub", "u16", operator.sub)
define_halves("sub", "i16", operator.sub)
define_halves("mul_lo", "u16", operator.mul)
define_halves("mul", "f16", operator.mul)
define_halves("fma", "f16", fma16)
define_halves("mad", "u16", lambda a, b, c: a * b + c)
define_halves("lshlrev", "u16", lambda by, a: a << (by & 15))
define_halves("lshrrev", "u16", lambda by, a: a >> (by & 15))
define_halves("ashrrev", "i16", lambda by, a: a >> (by & 15))
