"""Matrix instructions on items of 16 and of 8 bits: MFMA of 32 x 32 and 16 x 16, and WMMA.

The layouts are those of AMD's matrix instruction calculator.
"""

from itertools import product

import numpy as np

from tests.isa.code_object import Fault
from tests.isa.definitions import flags
from tests.isa.narrow import FLOAT8_VALUES
from tests.isa.operands import TYPES, reader
from tests.isa.wave import decodes

_EVERY_ITEM = np.arange(2**16, dtype=np.uint32)
VALUES = {
    "f16": _EVERY_ITEM.astype(np.uint16).view(np.float16).astype(np.float32),
    "bf16": (_EVERY_ITEM << 16).view(np.float32),
    "i8": _EVERY_ITEM[:256].astype(np.int8).astype(np.float32),  # 64 products sum exactly.
    "u8": _EVERY_ITEM[:256].astype(np.float32),
}


def item_size(kind):
    return 2 if "16" in kind else 1


def operand_layout(side, depth, size, wave, groups, run=8):
    """Where element k of row i of A, or of column i of B, lies among [register, lane, item].

    `groups` of `side` lanes take turns to hold `run` bytes of a row.
    """
    i, k = np.ogrid[:side, :depth]
    turn, byte = np.divmod(k * size, run)
    register, lane = turn // groups * (run // 4) + byte // 4, turn % groups * side + i
    return ((register * wave + lane) * 4 + byte % 4) // size


def result_layout(side, wave, run):
    """The element of D in each [register, lane]. The groups of lanes take `run` rows in turn."""
    r, lane = np.ogrid[: side * side // wave, :wave]
    row = (r // run * (wave // side) + lane // side) * run + r % run
    return row * side + lane % side


def multiplier(operands, result, kinds, operand_index, result_index):
    """`kinds` has the kind of A's items, and that of B's."""
    to, a, b, c = operands
    constant = None if c.count else reader(c, result)(None)
    item = np.uint8 if item_size(kinds[0]) == 1 else np.uint16

    def matrix(w, operand, kind):
        table = VALUES[kind] if kind in VALUES else FLOAT8_VALUES[w.target.fp8][kind]
        items = w.v[operand.row : operand.row + operand.count].view(item)
        return table.take(items.take(operand_index))

    def execute(w):
        if not w.is_full:
            raise Fault("a matrix instruction ignores the mask of lanes, and some are off")
        sums = w.views[TYPES[result]]
        product = (matrix(w, a, kinds[0]) @ matrix(w, b, kinds[1]).T).take(result_index)
        addend = sums[c.row : c.row + c.count] if c.count else constant
        np.add(product.astype(sums.dtype, copy=False), addend, out=sums[to.row :][: to.count])

    return execute


def mfma(operands, side, lane_bytes, kinds):
    size, groups, result = item_size(kinds[0]), 64 // side, "i32" if "i8" in kinds else "f32"
    layout = operand_layout(side, groups * lane_bytes // size, size, 64, groups, lane_bytes)
    return multiplier(operands, result, kinds, layout, result_layout(side, 64, 4))


def define_mfma(side, lane_bytes, *kinds):
    """`kinds` are those of A and of B, or one for both."""
    depth = 64 // side * lane_bytes // item_size(kinds[0])
    result = "i32" if "i8" in kinds else "f32"

    @decodes(f"v_mfma_{result}_{side}x{side}x{depth}_{'_'.join(kinds)}")
    def decode(operands, modifiers):
        return mfma(operands, side, lane_bytes, (kinds[0], kinds[-1]))


def define_f8f6f4(side):
    """gfx950's, for 8 bits alone. cbsz gives the format of A, and blgp that of B."""

    @decodes(f"v_mfma_f32_{side}x{side}x{64 // side * 32}_f8f6f4")
    def decode(operands, modifiers):
        formats = [int(modifiers.pop(name, 0)) for name in ("cbsz", "blgp")]
        if max(formats) > 1:
            raise Fault("unknown format: only those of 8 bits are known")
        return mfma(operands, side, 32, [("fp8", "bf8")[x] for x in formats])


def define_wmma(*kinds):
    size, result = item_size(kinds[0]), "i32" if kinds == ("iu8",) else "f32"

    @decodes(f"v_wmma_{result}_16x16x16_{'_'.join(kinds)}")
    def decode(operands, modifiers):
        """A lane holds a whole row on RDNA 3, and half of one on RDNA 4."""
        own = kinds[0], kinds[-1]
        if result == "i32":  # neg_lo marks the sources that are signed.
            own = ["i8" if x else "u8" for x in flags(modifiers, "neg_lo", 0)[:2]]
        is_rdna3 = operands[1].count == 4 * size
        groups, run = (1, 1) if is_rdna3 else (2, 8)
        layouts = operand_layout(16, 16, size, 32, groups), result_layout(16, 32, run)
        multiply = multiplier(operands, result, own, *layouts)

        def check_and_multiply(w):
            for operand in operands[1:3]:
                rows = w.v[operand.row : operand.row + operand.count]
                if rows[:, :16].tobytes() != rows[:, 16:].tobytes():
                    raise Fault("lanes 16 to 31 must repeat the A and B of lanes 0 to 15")
            multiply(w)

        return check_and_multiply if is_rdna3 else multiply


for side in (32, 16):
    for kinds in product(("fp8", "bf8"), repeat=2):
        define_mfma(side, 8, *kinds)
    for lane_bytes, kind in product((8, 16), ("f16", "bf16", "i8")):  # gfx950 adds 16.
        define_mfma(side, lane_bytes, kind)
    define_mfma(side, 4, "i8")  # gfx90a's
    define_f8f6f4(side)
for kinds in [("f16",), ("bf16",), ("iu8",), *product(("fp8", "bf8"), repeat=2)]:
    define_wmma(*kinds)
