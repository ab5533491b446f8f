"""The plan for the indexer: one launch for the logits, or two for each slab of the top-k."""

from collections.abc import Sequence
from functools import lru_cache

from host_ref.geometry import count_blocks
from sparge._indexer.problem import MAX_HEADS, IndexerProblem
from sparge._runtime.arch import (
    Arch,
    Kernel,
    Refusal,
    Support,
    arch_of,
    first_supported,
    supports_fp8,
    written_for,
)
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher
from sparge._runtime.params import new_params, set_divisor

INPUTS = ("q", "keys", "weights", "ends", "starts", "scales", "block_table")
_SIZES_AND_FLAGS = (
    *("batch", "sq", "heads", "dim", "tokens", "pages", "table_width", "width", "topk"),
    *("key_stride", "has_end_for_each", "starts_at_first_key", "cleans"),
)
SLAB_BYTES = 256 * 2**20  # The most logits that the top-k keeps at once
# The keys are split until there are so many times the workers that the chip holds at once. The last
# round, which fills it only in part, then takes little of the time.
ROUNDS = 48
SHORTEST_SPLIT, TOPK_THREADS, LANE_ITEMS = map(
    constant, ("SHORTEST_SPLIT", "TOPK_THREADS", "LANE_ITEMS")
)


def _padded(heads: int) -> int:
    """The heads that a kernel is compiled for."""
    return 32 if heads <= 32 else MAX_HEADS


class IndexerKernel(Kernel):
    file: str
    worker_threads: int
    workers: int  # In a workgroup
    resident_workers: int  # On a compute unit
    columns: tuple[int, int]  # The fewest and the most pairs of a query and a head in a worker

    @classmethod
    def supports(cls, arch: Arch, problem: IndexerProblem) -> Support:
        if arch.fp8 is None:
            return Refusal(f'The indexer needs FP8, which {arch} lacks. Pass backend="host".')
        return supports_fp8(arch, "q", problem.dtype)

    @classmethod
    def count_queries(cls, sq: int, heads: int) -> int:
        """Those of one worker, a power of two."""
        fewest, most = cls.columns[0] // _padded(heads), cls.columns[1] // MAX_HEADS
        return min(max(1 << (sq - 1).bit_length(), fewest), most)


class Sm90Indexer(IndexerKernel):
    mma, file, worker_threads = ("wgmma",), "indexer/sm90/indexer.hip", 128
    workers, resident_workers, columns = 1, 2, (64, 256)


class WarpIndexer(IndexerKernel):
    mma, file, worker_threads = ("mfma",), "indexer/warp/indexer.hip", 64
    workers, resident_workers, columns = 4, 8, (32, 128)


KERNELS = Sm90Indexer, WarpIndexer


def indexer_program(target: str, dtype: str, sq: int, heads: int, is_paged: bool) -> Program:
    kernel = written_for(arch_of(target), KERNELS)[0]
    queries = kernel.count_queries(sq, heads)
    constants: dict[str, int | str] = {"input": dtype, "heads": _padded(heads), "queries": queries}
    constants |= {"is_paged": is_paged, "workers": kernel.workers}
    return Program(kernel.file, constants=tuple(constants.items()))


class IndexerPlan:
    def __init__(self, device: Device, problem: IndexerProblem) -> None:
        kernel = first_supported(device.arch, KERNELS, problem, "The indexer")
        p = new_params("IndexerParams")
        for name in _SIZES_AND_FLAGS:
            setattr(p, name, getattr(problem, name))
        set_divisor(p.page_size, problem.page_size)
        p.q_strides[:] = problem.q_strides
        shape = problem.sq, problem.heads, problem.is_paged
        program = indexer_program(device.target, problem.dtype, *shape)
        queries = kernel.count_queries(problem.sq, problem.heads)

        groups = p.groups = problem.batch * count_blocks(problem.sq, queries)
        p.logits_stride, self.workspace_bytes = problem.width, 0
        if problem.topk:
            p.logits_stride = count_blocks(max(problem.width, 1), LANE_ITEMS) * LANE_ITEMS
            group_bytes = 4 * queries * p.logits_stride
            slabs = count_blocks(groups, max(SLAB_BYTES // group_bytes, 1))
            p.groups = count_blocks(groups, slabs)
            self.workspace_bytes = p.groups * group_bytes
        self._slabs = range(0, groups, p.groups)
        wanted = count_blocks(ROUNDS * device.compute_units * kernel.resident_workers, p.groups)
        p.splits = max(min(wanted, problem.tokens // SHORTEST_SPLIT), 1)

        self._launcher = Launcher(p, (*INPUTS, "logits", "indices", "first_group"))
        workgroups = count_blocks(p.groups * p.splits, kernel.workers)
        grid = workgroups, kernel.workers * kernel.worker_threads
        self._launches = [device.bind(program, "mqa_logits", p, *grid)]
        if problem.topk:
            grid = p.groups * queries, TOPK_THREADS
            self._launches.append(device.bind(program, "top_keys", p, *grid))

    def launch(self, stream: int, inputs: Sequence[int], logits: int, indices: int) -> None:
        """For the top-k, `logits` is the workspace."""
        for first_group in self._slabs:
            self._launcher.run(self._launches, stream, (*inputs, logits, indices, first_group))


plan_indexer = lru_cache(maxsize=256)(IndexerPlan)
