"""The plan for MLA: the schedule, an architecture's main loop, and combining splits."""

from collections.abc import Sequence
from functools import lru_cache

from host_ref.geometry import count_blocks
from host_ref.mla_cache import V_DIM, CacheFormat
from sparge._mla.problem import MlaProblem, count_row_groups
from sparge._runtime.arch import Kernel, arch_of, first_supported, written_for
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.params import new_params, set_divisor

# The field for each of a problem's `Inputs`
INPUTS = (
    *("q.data", "caches.0.data", "caches.0.indices", "caches.0.topk_length"),
    *("block_table", "lengths", "sinks"),
    *("caches.1.data", "caches.1.indices", "caches.1.topk_length"),
    *("descale_q", "descale_k"),
)


class MlaKernel(Kernel):
    file: str
    threads: int
    shared_bytes = 0  # Dynamic


class Sm90Mla(MlaKernel):
    mma, file, threads, shared_bytes = ("wgmma",), "mla/sm90/mla.hip", 512, 223 * 1024


class WarpMla(MlaKernel):
    mma, file, threads = ("mfma",), "mla/warp/mla.hip", 256


KERNELS = Sm90Mla, WarpMla


def mla_program(target: str, dtype: str, form: CacheFormat) -> Program:
    kernel = written_for(arch_of(target), KERNELS)[0]
    constants = (
        *zip(form._fields, map(int, form), strict=True),
        ("shared_bytes", kernel.shared_bytes),
    )
    return Program(kernel.file, dtype, constants)


def count_partitions(device: Device, row_groups: int) -> int:
    """Enough for their workgroups to fill the chip, in several rounds only if that is quicker."""
    units = device.compute_units

    def use(partitions: int) -> float:
        rounds = count_blocks(partitions * row_groups, units)
        return partitions * row_groups / (rounds * units) - 0.05 * rounds

    return max((max(rounds * units // row_groups, 1) for rounds in range(1, 5)), key=use)


class MlaPlan:
    def __init__(self, device: Device, problem: MlaProblem) -> None:
        kernel = first_supported(device.arch, KERNELS, problem, "MLA")
        p = new_params("MlaParams")
        for name in ("batch", "sq", "heads", "table_width", "is_causal", "scale"):
            setattr(p, name, getattr(problem, name))
        for x, strides in ((p.q, problem.q_strides), (p.out, problem.out_strides)):
            x.batch_stride, x.token_stride, x.head_stride = (step // 2 for step in strides)
        for field, cache in zip(p.caches, problem.caches, strict=False):
            field.pages, field.topk = cache.pages if cache.page_size else 0, cache.topk
            field.page_stride, field.token_stride = cache.page_stride, cache.token_stride
            set_divisor(field.page_size, max(cache.page_size, 1))
        p.row_groups = count_row_groups(problem.sq, problem.heads, problem.caches[0].topk > 0)
        p.partitions = self.partitions = count_partitions(device, p.row_groups)
        p.split.queries = rows = problem.sq * problem.heads

        # Each border between partitions cuts one sequence at most, and adds one split to it.
        most_split = min(problem.batch, p.partitions - 1)
        partials = (most_split + p.partitions - 1) * rows
        space = Workspace({"split.out": 4 * partials * V_DIM, "split.lse": 4 * partials})
        self.workspace_bytes = space.size

        p.chiplets = device.arch.count_chiplets(device.compute_units)
        outputs = "out.data", "lse", "max_logits", "schedule", "num_splits"
        self._launcher = Launcher(p, (*INPUTS, *outputs), space)
        program = mla_program(device.target, problem.dtype, problem.form)
        self._schedule = device.bind(program, "schedule_splits", p, 1, device.wave)
        grid = p.partitions * p.row_groups, kernel.threads, kernel.shared_bytes
        self._attend = device.bind(program, "attend_to_latents", p, *grid)
        few = 4 * problem.batch >= p.partitions
        combine, threads = ("combine_few_splits", 64) if few else ("combine_many_splits", 512)
        self._combine = device.bind(program, combine, p, most_split * rows, threads)

    def schedule(self, stream: int, inputs: Sequence[int], schedule: int, num_splits: int) -> None:
        """Of the inputs, it reads only the lengths."""
        self._launcher.run([self._schedule], stream, (*inputs, 0, 0, 0, schedule, num_splits))

    def launch(
        self,
        stream: int,
        inputs: Sequence[int],
        results: Sequence[int],
        schedule: int,
        workspace: int,
    ) -> None:
        """With a null schedule no sequence is split, and there is no need of a workspace."""
        splits = schedule and self.partitions > 1
        launches = [self._attend, self._combine] if splits else [self._attend]
        self._launcher.run(launches, stream, (*inputs, *results, schedule, 0), workspace)


plan_mla = lru_cache(maxsize=256)(MlaPlan)
