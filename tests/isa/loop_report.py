"""The steady state of the CDNA main loop, from the interpreter's trace. See scripts/loop-report."""

from collections import Counter
from dataclasses import dataclass
from unittest import mock

import click
import numpy as np

import sparge
from sparge._attention.kernels.warp import choose_config
from sparge._core.arrays import numpy_dtype
from sparge._runtime.device import open_device
from sparge._runtime.jit import hiprtc
from sparge.bench.command import plain_errors
from tests.compilers import COMPILERS
from tests.isa.code_object import read_notes
from tests.isa.runtime import RUNTIME

BANKS = 32  # Of 4 bytes
BARRIERS_IN_TILE = 2
SLOTS_UNDER_MFMA = 7  # It runs for 8 issue slots, of which it takes one.
_LANES = np.arange(64)
# LDS serves 128 bytes at a time to neighbouring lanes, save for ds_read_b128 on gfx942.
_READ_128_PHASES = np.repeat([0, 1, 2, 3, 1, 0, 3, 2], 4)[_LANES % 32] + _LANES // 32 * 4
CLASSES = {
    "v_mfma": "MFMA",
    "v_": "other vector ALU",
    "ds_read": "LDS reads",
    "ds_write": "LDS writes",
    "ds_": "lane exchanges",
    "buffer_load": "global loads",
    "s_barrier": "barriers",
    "s_waitcnt": "waits",
    "s_nop": "no-ops",
    "s_": "other scalar",
    "": "other memory",
}


def class_of(name):
    return next(label for prefix, label in CLASSES.items() if name.startswith(prefix))


def bank_conflicts(step):
    """The cycles that an LDS instruction loses. Lanes that want the same word share it."""
    lost = 0
    for addresses, size in step.lds_addresses:
        wide_read = step.instruction.name == "ds_read_b128"
        phases = _READ_128_PHASES if wide_read else _LANES // (4 * BANKS // max(size, 4))
        for phase in np.unique(phases[addresses >= 0]):
            first = addresses[(phases == phase) & (addresses >= 0)] // 4
            words = np.unique(first[:, None] + np.arange(-(-size // 4)))
            lost += int(np.bincount(words % BANKS).max()) - 1
    return lost


def exponentials_reach_lds(steps):
    """Follows the results of v_exp_f32 through the registers, and into any LDS instruction."""
    tainted = 0
    for instruction in (step.instruction for step in steps if step.instruction.operands):
        name, (first, *others) = instruction.name, instruction.operands
        sources = [*others, first] if "fmac" in name or "mix" in name else others
        dirty = name == "v_exp_f32" or any(x.mask & tainted for x in sources if x.is_vector)
        if name.startswith("ds_") and dirty:
            return True
        if name.startswith(("v_", "ds_read")) or "_load_" in name:
            tainted = tainted | first.mask if dirty else tainted & ~first.mask
    return False


def waves_per_simd(notes):
    """What registers and LDS together allow on gfx942."""
    waves = notes[".max_flat_workgroup_size"] // 64
    by_registers = 512 // (-(-notes[".vgpr_count"] // 8) * 8)
    return min(by_registers, 65536 // notes[".group_segment_fixed_size"] * waves // 4)


@dataclass
class Report:
    """Counts are for one wave and one tile."""

    notes: dict
    tile_keys: int
    opcodes: dict[str, float]
    unhidden: float  # Vector instructions past the slots under the wave's own last MFMA
    conflicts: float
    p_in_lds: bool
    lead_in_mfmas: int  # The least that any global load gets between its issue and its wait
    lead_in_barriers: int

    def count(self, label):
        return sum(n for name, n in self.opcodes.items() if class_of(name) == label)

    @property
    def vector_ops_per_mfma(self):
        return self.count("other vector ALU") / self.count("MFMA")

    def targets(self):
        """What the loop must reach at a head size of 128 with 128-row blocks."""
        mfmas = [name for name in self.opcodes if class_of(name) == "MFMA"]
        return {
            "32 x 32 MFMA": all("32x32" in name for name in mfmas),
            "P stays out of LDS": not self.p_in_lds,
            "loads are a tile ahead": self.lead_in_barriers >= BARRIERS_IN_TILE,
            "no bank conflicts": self.conflicts == 0,
            "at most 4.5 vector ALU for each MFMA": self.vector_ops_per_mfma <= 4.5,
            "two waves on a SIMD": waves_per_simd(self.notes) >= 2,
        }

    def __str__(self):
        lines = {
            "registers": self.notes[".vgpr_count"],
            "LDS bytes": self.notes[".group_segment_fixed_size"],
            "waves on a SIMD": waves_per_simd(self.notes),
            "keys in a tile": self.tile_keys,
        }
        for label in CLASSES.values():
            own = [f"{n:.3g} {x}" for x, n in self.opcodes.items() if class_of(x) == label]
            lines[label] = (
                f"{self.count(label):<7.4g}{', '.join(own[:6])}{', ...' * (len(own) > 6)}"
            )
        lines |= {
            "vector ALU / MFMA": f"{self.vector_ops_per_mfma:.2f}",
            "not under an MFMA": f"{self.unhidden:.4g} vector instructions",
            "bank conflicts": f"{self.conflicts:g} cycles",
            "P passes through LDS": "yes" if self.p_in_lds else "no",
            "lead of global loads": f"{self.lead_in_mfmas} MFMAs, {self.lead_in_barriers} barriers",
        }
        return "\n".join(f"{name:<22}{value}".rstrip() for name, value in lines.items())


def analyse(traces, notes, tile_keys):
    """Leaves out the first and the last two tiles of each wave."""
    opcodes, leads = Counter(), []
    tiles = unhidden = conflicts = in_lds = 0
    for trace in traces:
        classes = [class_of(step.instruction.name) for step in trace]
        barriers = [i for i, label in enumerate(classes) if label == "barriers"]
        starts = barriers[::BARRIERS_IN_TILE][2:-2]
        tiles += len(starts) - 1
        in_lds |= exponentials_reach_lds(trace[starts[0] : starts[-1]])
        since_mfma = 0
        for i in range(starts[0], starts[-1]):
            opcodes[trace[i].instruction.name] += 1
            conflicts += bank_conflicts(trace[i])
            if classes[i] in ("MFMA", "other vector ALU"):
                since_mfma = 0 if classes[i] == "MFMA" else since_mfma + 1
                unhidden += since_mfma > SLOTS_UNDER_MFMA
            if classes[i] == "global loads":
                between = classes[i : trace[i].awaited_at]
                leads.append((between.count("MFMA"), between.count("barriers")))
    each = {name: count / tiles for name, count in opcodes.most_common()}
    least = np.min(leads, axis=0).tolist()
    return Report(notes, tile_keys, each, unhidden / tiles, conflicts / tiles, in_lds, *least)


def measure(dim, blkq, dtype):
    """Runs one Q block that keeps every other K block. The mock HIP library must be loaded."""
    random = np.random.default_rng(0).standard_normal
    q, k, v = (random((1, 1, n, dim)).astype(numpy_dtype(dtype)) for n in (blkq, 1024, 1024))
    blocks = sparge.BlockMap.from_mask(np.arange(16)[None] % 2, blkq=blkq, blkk=64)
    with mock.patch.object(RUNTIME, "tracing", True):
        sparge.attention(q, k, v, blocks, backend="hip")
    config = choose_config(dim, dim, blkq)
    notes = read_notes(hiprtc.binary(config.program(dtype), "gfx942"))["attention"]
    return analyse(RUNTIME.launches[-1].traces, notes, config.tile_keys)


@click.command("scripts/loop-report", context_settings={"show_default": True})
@click.option("--head-dim", default=128)
@click.option("--blkq", default=128)
@click.option("--dtype", type=click.Choice(["bfloat16", "float16"]), default="bfloat16")
@click.option("--compiler", type=click.Choice(list(COMPILERS)), default="hipRTC")
def main(head_dim, blkq, dtype, compiler):
    """The main loop's instructions and LDS bank conflicts, for one wave and one tile.

    With the default sizes, the exit status is 1 if a target is missed.
    """
    with plain_errors(), mock.patch.object(hiprtc, "binary", COMPILERS[compiler]):
        name = open_device("hip", 0).name
        report = measure(head_dim, blkq, dtype)
    click.echo(f"{name}, {compiler}, {dtype}, head size {head_dim}, {blkq}-row blocks\n\n{report}")
    if (head_dim, blkq) == (128, 128):
        click.echo()
        for target, met in report.targets().items():
            click.echo(f"{'met' if met else 'MISSED':<8}{target}")
        raise SystemExit(not all(report.targets().values()))


if __name__ == "__main__":
    main(prog_name=main.name)
