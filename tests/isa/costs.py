"""What instructions and kernels cost on the hardware, by published figures. Nothing is timed."""

import re

import numpy as np

from tests.isa.targets import TARGETS
from tests.isa.wave import LANE

# The lanes that LDS serves together in a 128-bit read. With 32 banks they are AMD's measurements,
# in docs/empirical-lds of nod-ai/amd-shark-ai. With 64 see table 5 of the HipKittens paper.
_READ_128_PHASES = {
    32: np.repeat([0, 1, 2, 3, 1, 0, 3, 2], 4)[LANE % 32] + LANE // 32 * 4,
    64: np.repeat([0, 1, 1, 0, 1, 0, 0, 1], 4)[LANE % 32] + LANE // 32 * 2,
}
WMMA_CYCLES = {11: (32, 32), 12: (16, 8)}  # By generation, for items of 16 and of 8 bits
TRANSCENDENTAL = re.compile(r"v_(s_)?(exp|log|rcp|rsq|sqrt|sin|cos)_")
_INTEGER_MULTIPLY = re.compile(r"v_(mul_(lo|hi)_[ui]32$|mad_(co_)?[ui]64_)")


def count_banks(name, target):
    """Of 4 bytes each. On gfx950, only the reads of 64 and of 128 bits see all 64."""
    return 64 if target.name == "gfx950" and re.match("ds_read_b(64|128)", name) else 32


def bank_conflicts(step, target=TARGETS["gfx942"]):
    """The cycles that an LDS instruction loses. Lanes that want the same word share it.

    LDS serves as many neighbouring lanes at once as fill its banks, save in 128-bit reads before
    RDNA 4.
    """
    lost, banks = 0, count_banks(step.instruction.name, target)
    wide_read = step.instruction.name in ("ds_read_b128", "ds_load_b128") and target.generation < 12
    for addresses, size in step.lds_addresses:
        phases = _READ_128_PHASES[banks] if wide_read else LANE // (4 * banks // max(size, 4))
        phases = phases[: target.wave]
        for phase in np.unique(phases[addresses >= 0]):
            first = addresses[(phases == phase) & (addresses >= 0)] // 4
            words = np.unique(first[:, None] + np.arange(-(-size // 4)))
            lost += int(np.bincount(words % banks).max()) - 1
    return lost


def vector_cycles(name, target):
    """How long an instruction holds the vector ALU of an RDNA SIMD, in a wave of 32.

    - WMMA takes the cycles that AMD's matrix instruction calculator gives. By the same source, no
      other vector instruction runs under it.
    - A VOPD pair takes 1, as its operations run in parallel (the manuals' "Dual Issue VALU").
    - A transcendental takes 4, and so does a 32-bit integer multiply. The manuals give no rates,
      but LLVM's SISchedule.td has both at a quarter of the full one.
    - Any other vector instruction takes 1, and all else none. Stalls are left to other waves.

    Transcendentals have a unit of their own, so other instructions may hide 3 of their 4 cycles.
    """
    if name.startswith("v_wmma"):
        return WMMA_CYCLES[target.generation][name.endswith("8")]
    if TRANSCENDENTAL.match(name) or _INTEGER_MULTIPLY.match(name):
        return 4
    return int(name.startswith("v_"))


def waves_per_simd(notes, dynamic_lds_bytes=0, target=TARGETS["gfx942"]):
    """What registers and LDS together allow on CDNA, or on an RDNA with 1536 registers a lane."""
    wave, lds_bytes = notes[".wavefront_size"], notes[".group_segment_fixed_size"]
    registers, granule, units = (512, 8, 1) if wave == 64 else (1536, 24, 2)  # For four SIMDs
    groups = units * (target.lds_kib << 10) // (lds_bytes + dynamic_lds_bytes)
    by_registers = registers // (-(-notes[".vgpr_count"] // granule) * granule)
    return min(by_registers, groups * (notes[".max_flat_workgroup_size"] // wave) // 4, 16)
