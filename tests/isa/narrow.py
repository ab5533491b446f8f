"""Vector instructions that work on the bytes or the halves of a register."""

import operator
from dataclasses import replace

import ml_dtypes
import numpy as np

from tests.isa.code_object import Fault
from tests.isa.definitions import define, flags
from tests.isa.operands import reader, subdword_writer, writer
from tests.isa.vector import fma32
from tests.isa.wave import DECODERS, decodes

FLOAT8 = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}
FLOAT8_VALUES = {
    name: np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    for name, dtype in FLOAT8.items()
}


def define_float8(name):
    dtype, values = FLOAT8[name], FLOAT8_VALUES[name]

    @decodes(f"v_cvt_pk_{name}_f32")
    def decode_narrowing(operands, modifiers):
        """Rounds to nearest even. What is too large becomes NaN, unless the wave saturates."""
        reads = [reader(x, "f32") for x in operands[1:]]
        half = flags(modifiers, "op_sel", 0)[2]
        write = subdword_writer(operands[0], "u32", f"WORD_{half}", "UNUSED_PRESERVE")

        def execute(w):
            limit = values[0x7F] if w.saturates else np.inf
            low, high = (read(w).clip(-limit, limit).astype(dtype).view(np.uint8) for read in reads)
            write(w, high.astype(np.uint32) << 8 | low)

        return execute

    def widen_pair(pair):
        low, high = values[pair & 0xFF].view(np.uint32), values[pair >> 8].view(np.uint32)
        return high.astype(np.uint64) << 32 | low

    define(f"v_cvt_f32_{name}", "f32 < u32", lambda a: values[a & 0xFF])
    define(f"v_cvt_pk_f32_{name}", "u64 < u16", widen_pair)


for name in FLOAT8:
    define_float8(name)
for i in range(4):
    define(f"v_cvt_f32_ubyte{i}", "f32 < u32", lambda a, i=i: np.float32(a >> 8 * i & 0xFF))
for integer in ("u16", "i16"):
    define(f"v_cvt_f16_{integer}", f"f16 < {integer}", np.float16)


def define_mixed(name, shift):
    def compute(a, b, c, old):
        half = fma32(a, b, c).astype(np.float16).view(np.uint16)
        return old & (0xFFFF0000 >> shift) | half.astype(np.uint32) << shift

    define(name, "u32 < f32 f32 f32 u32", compute, accumulates=True)


define_mixed("v_fma_mixlo_f16", 0)
define_mixed("v_fma_mixhi_f16", 16)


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
define_halves("lshlrev", "u16", lambda by, a: a << (by & 15))
define_halves("lshrrev", "u16", lambda by, a: a >> (by & 15))
define_halves("ashrrev", "i16", lambda by, a: a >> (by & 15))
