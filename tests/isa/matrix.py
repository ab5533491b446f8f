"""The 32 x 32 x 8 and 16 x 16 x 16 MFMA instructions."""

import numpy as np

from tests.isa.code_object import Fault
from tests.isa.operands import reader
from tests.isa.wave import ALL_LANES, DECODERS, LANES

_EVERY_ITEM = np.arange(2**16, dtype=np.uint32)
VALUES = {
    "f16": _EVERY_ITEM.astype(np.uint16).view(np.float16).astype(np.float32),
    "bf16": (_EVERY_ITEM << 16).view(np.float32),
}


def define(side, kind):
    depth, registers = 4 * LANES // side, side * side // LANES
    # Element k of row i of A, or of column i of B, lies in lane i + side * (k // 4), as 16-bit item
    # k % 4 of a pair of registers. This is its index among the items, seen as [register, lane, 2].
    i, k = np.ogrid[:side, :depth]
    operand_index = (k % 4 // 2 * LANES + i + side * (k // 4)) * 2 + k % 2
    # Register r of a lane holds this row and column of the result.
    r, lane = np.ogrid[:registers, :LANES]
    result_index = (r // 4 * depth + lane // side * 4 + r % 4) * side + lane % side

    def matrix(w, operand):
        items = w.v[operand.row : operand.row + 2].view(np.uint16)
        return VALUES[kind].take(items.take(operand_index))

    def decode(operands, modifiers):
        to, a, b, c = operands
        constant = None if c.count else reader(c, "f32")(None)

        def execute(w):
            if w.exec != ALL_LANES:
                raise Fault("an MFMA ignores the mask of lanes, and some are off")
            floats = w.views[np.float32]
            product = (matrix(w, a) @ matrix(w, b).T).take(result_index)
            addend = floats[c.row : c.row + registers] if c.count else constant
            np.add(product, addend, out=floats[to.row : to.row + registers])

        return execute

    DECODERS[f"v_mfma_f32_{side}x{side}x{depth}_{kind}"] = decode


for kind in VALUES:
    define(32, kind)
    define(16, kind)
