"""The 32 x 32 and 16 x 16 MFMA instructions, on items of 16 and of 8 bits."""

import numpy as np

from tests.isa.code_object import Fault
from tests.isa.narrow import FLOAT8_VALUES
from tests.isa.operands import TYPES, reader
from tests.isa.wave import ALL_LANES, DECODERS, LANES

_EVERY_ITEM = np.arange(2**16, dtype=np.uint32)
VALUES = FLOAT8_VALUES | {
    "f16": _EVERY_ITEM.astype(np.uint16).view(np.float16).astype(np.float32),
    "bf16": (_EVERY_ITEM << 16).view(np.float32),
    "i8": _EVERY_ITEM[:256].astype(np.int8).astype(np.float32),  # 32 products sum exactly.
}


def define(side, *kinds):
    """`kinds` are those of A and of B, or one for both."""
    size, result = 2 if "16" in kinds[0] else 1, "i32" if kinds == ("i8",) else "f32"
    in_word, in_lane = 4 // size, 8 // size
    depth, registers = in_lane * LANES // side, side * side // LANES
    # Element k of row i of A, or of column i of B, lies in lane i + side * (k // in_lane), as item
    # k % in_lane of a pair of registers. This is its index among them, as [register, lane, item].
    i, k = np.ogrid[:side, :depth]
    word = k % in_lane // in_word * LANES + i + side * (k // in_lane)
    operand_index = word * in_word + k % in_word
    # Register r of a lane holds this row and column of the result.
    r, lane = np.ogrid[:registers, :LANES]
    result_index = (r // 4 * (4 * LANES // side) + lane // side * 4 + r % 4) * side + lane % side

    def matrix(w, operand, kind):
        items = w.v[operand.row : operand.row + 2].view(f"u{size}")
        return VALUES[kind].take(items.take(operand_index))

    def decode(operands, modifiers):
        to, a, b, c = operands
        constant = None if c.count else reader(c, result)(None)

        def execute(w):
            if w.exec != ALL_LANES:
                raise Fault("an MFMA ignores the mask of lanes, and some are off")
            sums = w.views[TYPES[result]]
            product = (matrix(w, a, kinds[0]) @ matrix(w, b, kinds[-1]).T).take(result_index)
            addend = sums[c.row : c.row + registers] if c.count else constant
            np.add(product.astype(sums.dtype, copy=False), addend, out=sums[to.row :][:registers])

        return execute

    DECODERS[f"v_mfma_{result}_{side}x{side}x{depth}_{'_'.join(kinds)}"] = decode


for side in (32, 16):
    for kind in ("f16", "bf16", "i8"):
        define(side, kind)
    for left in FLOAT8_VALUES:
        for right in FLOAT8_VALUES:
            define(side, left, right)
