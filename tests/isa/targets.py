"""What differs among the GPUs that the interpreter runs, besides their opcodes."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    machine: int  # In a code object's e_flags
    generation: int  # As in GFX9
    wave: int
    fp8: str | None  # The formats of its 8-bit floats
    features: str  # What HIP appends to its name
    processors: int  # HIP's count for its largest model: compute units, or on RDNA their pairs
    lds_kib: int = 64  # Of a compute unit, and the most for one workgroup

    @property
    def is_rdna(self):
        return self.generation >= 10


TARGETS = {
    target.name: target
    for target in (
        Target("gfx942", 0x4C, 9, 64, "fnuz", ":sramecc+:xnack-", 304),
        Target("gfx950", 0x4F, 9, 64, "ocp", ":sramecc+:xnack-", 256, lds_kib=160),
        Target("gfx90a", 0x3F, 9, 64, None, ":sramecc+:xnack-", 110),
        Target("gfx1100", 0x41, 11, 32, None, "", 48),
        Target("gfx1201", 0x4E, 12, 32, "ocp", "", 32),
    )
}
CDNA = [name for name, target in TARGETS.items() if not target.is_rdna]
RDNA = [name for name, target in TARGETS.items() if target.is_rdna]


def chosen_target():
    """The GPU that the mock runtime starts as."""
    name = os.environ.get("SPARGE_EMULATE_ARCH") or "gfx942"
    if name not in TARGETS:
        raise SystemExit(f"The interpreter cannot run {name}. Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name]
