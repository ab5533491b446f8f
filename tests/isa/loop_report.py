"""The steady state of an AMD main loop, from the interpreter's trace. See scripts/loop-report."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from unittest import mock

import click
import numpy as np

import sparge
from sparge._attention.kernels import uses_triton
from sparge._core.arrays import numpy_dtype
from sparge._runtime.arch import arch_of
from sparge._runtime.device import open_device
from sparge._runtime.jit import hiprtc
from sparge.bench.command import plain_errors
from tests.compilers import ALL_COMPILERS
from tests.isa.costs import TRANSCENDENTAL, bank_conflicts, vector_cycles, waves_per_simd
from tests.isa.runtime import RUNTIME
from tests.isa.targets import TARGETS, Target, chosen_target
from tests.isa.vopd import operations

KEYS = 1024  # Half of them are kept.
SLOTS_UNDER_MFMA = 7  # It runs for 8 issue slots, of which it takes one.
# Of AITER's leanest bfloat16 forward kernel, for 32 queries and 64 keys at a head size of 128:
# vector instructions beside the MFMAs, LDS instructions, and bytes read from LDS
AITER = {"gfx942": (278, 52, 32768), "gfx950": (182, 48, 32768)}
LEAST_WMMA_SHARE = {11: 0.8, 12: 0.7}  # By generation
CLASSES = {  # By the start of a name. The first that matches counts.
    "MFMA": "v_mfma",
    "WMMA": "v_wmma",
    "other vector ALU": "v_",
    "LDS reads": ("ds_read", "ds_load"),
    "LDS writes": ("ds_write", "ds_store"),
    "lane exchanges": "ds_",
    "global loads": ("buffer_load", "global_load"),
    "barriers": "s_barrier",
    "no-ops": ("s_nop", "s_delay_alu", "s_wait_alu", "s_waitcnt_depctr"),
    "waits": "s_wait",
    "other scalar": "s_",
    "other memory": "",
}


def class_of(name):
    if name == "s_barrier_signal":  # Its s_barrier_wait counts as the barrier.
        return "other scalar"
    return next(label for label, starts in CLASSES.items() if name.startswith(starts))


def exponentials_reach_lds(steps):
    """Follows the results of v_exp_f32 through the registers, and into any LDS instruction."""
    tainted = 0
    for x in (step.instruction for step in steps if step.instruction.operands):
        before = tainted
        parts = operations(x.text) if x.name == "v_dual" else [(x.name, x.operands)]
        for name, (first, *others) in parts:
            sources = [*others, first] if "fmac" in name or "mix" in name else others
            dirty = name == "v_exp_f32" or any(x.mask & before for x in sources if x.is_vector)
            if name.startswith("ds_") and dirty:
                return True
            has_result = name.startswith(("v_", "ds_read", "ds_bpermute")) and "cmpx" not in name
            if has_result or "_load_" in name:
                tainted = tainted | first.mask if dirty else tainted & ~first.mask
    return False


@dataclass
class Report:
    """Counts are for one wave and one tile."""

    target: Target
    notes: dict
    dynamic_lds_bytes: int
    tile_keys: int
    opcodes: dict[str, float]
    unhidden: float  # Vector instructions past the slots under the wave's own last MFMA
    conflicts: float
    p_in_lds: bool
    lead_in_mfmas: int  # Or WMMAs. The least that a global load gets between its issue and its wait
    lead_in_barriers: int
    bytes_read: float = 0  # From LDS

    def count(self, label):
        return sum(n for name, n in self.opcodes.items() if class_of(name) == label)

    @property
    def matrix_class(self):
        return "WMMA" if self.target.is_rdna else "MFMA"

    @property
    def vector_ops_per_mfma(self):
        return self.count("other vector ALU") / self.count(self.matrix_class)

    @property
    def waves_per_simd(self):
        return waves_per_simd(self.notes, self.dynamic_lds_bytes, self.target)

    def cycles(self, is_counted):
        """Of the vector ALU on RDNA. `vector_cycles` has the model."""
        opcodes = ((name, n) for name, n in self.opcodes.items() if is_counted(name))
        return sum(n * vector_cycles(name, self.target) for name, n in opcodes)

    def wmma_share(self, hides_transcendentals=False):
        wmma = self.cycles(lambda name: class_of(name) == "WMMA")
        others = self.cycles(lambda name: class_of(name) != "WMMA")
        if hides_transcendentals:
            transcendentals = self.cycles(TRANSCENDENTAL.match)
            others = max(others - 0.75 * transcendentals, transcendentals)
        return wmma / (wmma + others)

    def targets(self):
        """What the 16-bit loop must reach at a head size of 128 with 128-row blocks."""
        shared = {
            "no spills": self.notes[".private_segment_fixed_size"] == 0,
            "loads are a tile ahead": self.lead_in_barriers >= self.count("barriers"),
            "no bank conflicts": self.conflicts == 0,
        }
        if self.target.is_rdna:
            least = LEAST_WMMA_SHARE[self.target.generation]
            return shared | {
                f"WMMA in at least {least:.0%} of the vector cycles": self.wmma_share() >= least,
            }
        mfmas = [name for name in self.opcodes if class_of(name) == "MFMA"]
        if self.target.name in AITER:
            vector, lds, bytes_read = (x * self.tile_keys / 64 for x in AITER[self.target.name])
            shared["no more vector ALU than AITER"] = self.count("other vector ALU") <= vector
            own_lds = self.count("LDS reads") + self.count("LDS writes")
            shared["no more LDS instructions than AITER"] = own_lds <= lds
            shared["no more bytes read from LDS than AITER"] = self.bytes_read <= bytes_read
        return {
            "32 x 32 MFMA": all("32x32" in name for name in mfmas),
            "P stays out of LDS": not self.p_in_lds,
            **shared,
            "at most 4.5 vector ALU for each MFMA": self.vector_ops_per_mfma <= 4.5,
            "two waves on a SIMD": self.waves_per_simd >= 2,
        }

    def __str__(self):
        notes, matrix = self.notes, self.matrix_class
        lines = {
            "registers": notes[".vgpr_count"],
            "spilled registers": f"{notes['.vgpr_spill_count']} vector, "
            f"{notes['.sgpr_spill_count']} scalar",
            "LDS bytes": notes[".group_segment_fixed_size"] + self.dynamic_lds_bytes,
            "waves on a SIMD": self.waves_per_simd,
            "keys in a tile": self.tile_keys,
        }
        for label in (x for x in CLASSES if x == matrix or x not in ("MFMA", "WMMA")):
            own = [f"{n:.3g} {x}" for x, n in self.opcodes.items() if class_of(x) == label]
            lines[label] = (
                f"{self.count(label):<7.4g}{', '.join(own[:6])}{', ...' * (len(own) > 6)}"
            )
        lines[f"vector ALU / {matrix}"] = f"{self.vector_ops_per_mfma:.2f}"
        if self.target.is_rdna:
            lines["vector cycles"] = f"{self.cycles(bool):.5g}"
            lines["WMMA's share of them"] = (
                f"{self.wmma_share():.1%}, or {self.wmma_share(True):.1%} if other vector "
                "instructions run beside transcendentals"
            )
        else:
            lines["not under an MFMA"] = f"{self.unhidden:.4g} vector instructions"
        lead = f"{self.lead_in_mfmas} {matrix}s, {self.lead_in_barriers} barriers"
        lines |= {
            "bytes read from LDS": f"{self.bytes_read:g}",
            "bank conflicts": f"{self.conflicts:g} cycles",
            "P passes through LDS": "yes" if self.p_in_lds else "no",
            "lead of global loads": lead,
        }
        return "\n".join(f"{name:<22}{value}".rstrip() for name, value in lines.items())


def most_passed(trace, barriers):
    """The steps at a loop's last barrier. No other barrier is passed more often."""
    passes = defaultdict(list)
    for i in barriers:
        passes[trace[i].instruction.address].append(i)
    return max(passes.values(), key=lambda steps: (len(steps), steps))


def analyse(launch, target, is_ours):
    """Leaves out the first and the last two tiles of each wave."""
    opcodes, leads = Counter(), []
    tiles = unhidden = conflicts = in_lds = bytes_read = 0
    for trace in launch.traces:
        classes = [class_of(step.instruction.name) for step in trace]
        barriers = [i for i, label in enumerate(classes) if label == "barriers"]
        ends = barriers[2::2] if is_ours else most_passed(trace, barriers)  # Ours has two a tile.
        first, end = ends[1], ends[-3]
        tiles += len(ends) - 4
        in_lds |= exponentials_reach_lds(trace[first:end])
        since_mfma = 0
        for i in range(first, end):
            opcodes[trace[i].instruction.name] += 1
            conflicts += bank_conflicts(trace[i], target)
            if classes[i] in ("MFMA", "other vector ALU"):
                since_mfma = 0 if classes[i] == "MFMA" else since_mfma + 1
                unhidden += since_mfma > SLOTS_UNDER_MFMA
            if classes[i] == "LDS reads":
                bytes_read += sum((x >= 0).sum() * size for x, size in trace[i].lds_addresses)
            if classes[i] == "global loads":
                between = Counter(classes[i : trace[i].awaited_at])
                leads.append((between["MFMA"] + between["WMMA"], between["barriers"]))
    kernel = target, launch.notes, launch.dynamic_lds_bytes, KEYS // 2 // len(ends)
    each = {name: count / tiles for name, count in opcodes.most_common()}
    least = np.min(leads, axis=0).tolist()
    return Report(
        *kernel, each, unhidden / tiles, conflicts / tiles, in_lds, *least, bytes_read / tiles
    )


def measure(dim, blkq, dtype, backend="hip", precision=None, key_lists=False):
    """Runs one Q block that keeps half of the keys. The mock HIP library must be loaded."""
    random = np.random.default_rng(0).standard_normal
    q, k, v = (random((1, 1, n, dim)).astype(numpy_dtype(dtype)) for n in (blkq, KEYS, KEYS))
    blocks = sparge.BlockMap.from_mask(np.arange(KEYS // 64)[None] % 2, blkq=blkq, blkk=64)
    if key_lists:
        blocks = sparge.Budget(0.48, granularity="key")  # A list's padding fills the rest.
    with mock.patch.object(RUNTIME, "tracing", True):
        sparge.attention(q, k, v, blocks, backend=backend, precision=precision)
    return analyse(RUNTIME.launches[-1], TARGETS[RUNTIME.arch], backend == "hip")


@click.command("scripts/loop-report", context_settings={"show_default": True})
@click.option("--arch", type=click.Choice(list(TARGETS)), default=chosen_target().name)
@click.option("--head-dim", default=128)
@click.option("--blkq", default=128)
@click.option("--dtype", type=click.Choice(["bfloat16", "float16"]), default="bfloat16")
@click.option("--compiler", type=click.Choice(list(ALL_COMPILERS)), default="hipRTC")
@click.option("--backend", type=click.Choice(["hip", "triton"]), default="hip")
@click.option("--precision", help="As for sparge.attention.")
@click.option("--key-lists", is_flag=True, help="Single keys instead of blocks.")
def main(arch, head_dim, blkq, dtype, compiler, backend, precision, key_lists):
    """The main loop's instructions and LDS bank conflicts, for one wave and one tile.

    With the default sizes in 16 bits, the exit status is 1 if a target is missed.
    """
    RUNTIME.target = arch
    with plain_errors(), mock.patch.object(hiprtc, "binary", ALL_COMPILERS[compiler]):
        name = open_device("hip", 0).name
        report = measure(head_dim, blkq, dtype, backend, precision, key_lists)
    compiler = "Triton" if backend == "triton" or uses_triton(arch_of(arch)) else compiler
    title = f"{name}, {compiler}, {precision or dtype}, head size {head_dim}, {blkq}-row blocks"
    click.echo(f"{title}\n\n{report}")
    if (head_dim, blkq, precision, key_lists) == (128, 128, None, False):
        click.echo()
        for target, met in report.targets().items():
            click.echo(f"{'met' if met else 'MISSED':<8}{target}")
        raise SystemExit(not all(report.targets().values()))


if __name__ == "__main__":
    main(prog_name=main.name)
