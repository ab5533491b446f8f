"""Vector instructions whose first source comes from another lane of a row of 16."""

import json
from dataclasses import replace

import numpy as np

from tests.isa.code_object import EXEC, FIRST_VECTOR, Fault
from tests.isa.wave import DECODERS, LANES, SPARE_ROW, mask_of

LANE = np.arange(LANES)
PATTERNS = {  # The lane that each reads, or -1
    "quad_perm": lambda picks: LANE // 4 * 4 + np.take(picks, LANE % 4),
    "row_shr": lambda by: np.where(by <= LANE % 16, LANE - by, -1),
    "row_shl": lambda by: np.where(LANE % 16 + by < 16, LANE + by, -1),
    "row_ror": lambda by: LANE // 16 * 16 + (LANE - by) % 16,
    "row_bcast": lambda last: LANE // (last + 1) * (last + 1) - 1,
}


def decode_dpp(name, operands, modifiers):
    """`name` is that of the plain instruction."""
    if name not in DECODERS or not (patterns := PATTERNS.keys() & modifiers):
        raise Fault("unknown opcode")
    (pattern,), (to, first, *others) = patterns, operands
    sources = PATTERNS[pattern](json.loads(modifiers.pop(pattern)))
    rows, banks = (int(modifiers.pop(f"{x}_mask"), 0) for x in ("row", "bank"))
    is_enabled = (rows >> LANE // 16 & banks >> LANE // 4 % 4 & 1).astype(bool)
    reads_zeros = modifiers.pop("bound_ctrl", None) is not None
    moved = replace(first, first=FIRST_VECTOR + SPARE_ROW)
    execute = DECODERS[name]((to, moved, *others), modifiers)

    def run(w):
        active, has_source = w.exec, (sources >= 0) & w.lanes[sources]
        w.v[SPARE_ROW] = np.where(has_source, w.v[first.row, sources], 0)
        w.set(EXEC, 2, active & mask_of(is_enabled & (has_source | reads_zeros)))
        execute(w)
        w.set(EXEC, 2, active)

    return run
