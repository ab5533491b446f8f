"""The kernels that choose single keys: their parameters, their arrays and their grids."""

from typing import Any, NamedTuple

from host_ref.budget.blocks import BLKK, BLKQ
from host_ref.budget.estimate import COLUMNS
from host_ref.geometry import count_blocks
from host_ref.keys.draw import CAUSAL_SHRINKAGE
from host_ref.keys.sample import PAIRS
from host_ref.keys.scores import LSE_STRIDE, count_probes
from sparge._attention import fields
from sparge._attention.fields import POOL_THREADS, padded_dim
from sparge._attention.problem import Problem
from sparge._core.checks import DenseRanges
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Launch, Program, constant
from sparge._runtime.params import new_params
from sparge._select.chosen import Stats
from sparge._select.keys.slabs import Slab, segment_q_blocks, usual_segments

MMA_WAVES, GRID, LIST_TILE = constant("MMA_WAVES"), constant("GRID"), constant("LIST_TILE")
SCORED_VALUES, DRAWN_Q_BLOCKS = constant("SCORED_VALUES"), constant("DRAWN_Q_BLOCKS")
COUNT_THREADS, SEGMENT_THREADS = constant("COUNT_THREADS"), constant("SEGMENT_THREADS")
DRAW_THREADS, LIST_THREADS = constant("DRAW_THREADS"), constant("LIST_THREADS")
MAX_LSE_SPLITS, RING_BYTES = constant("MAX_LSE_SPLITS"), constant("RING_KIB") * 1024
SURVEY_GROUPS, ERROR_THREADS = constant("SURVEY_GROUPS"), constant("ERROR_THREADS")
SURVEY_BYTES, PAIR_BYTES = constant("SURVEY_BYTES"), constant("PAIR_BYTES")
PAIR_SUMS_BYTES, PAIR_ERRORS_BYTES = constant("PAIR_SUMS_BYTES"), constant("PAIR_ERRORS_BYTES")
GROUPS_PER_UNIT = 2  # Of the kernels that multiply
SPARE_ENTRIES = 256  # In a list: its padding, the least that it draws, and the draw's deviation


class Task(NamedTuple):
    """What a plan depends on, beside the problem."""

    aim: str  # "density", "rel_l1", or "block_map" for the chances of a `KeySelection`
    most_density: float
    dense_ranges: DenseRanges
    dense_last_queries: int
    finds_order: bool
    stats: Stats


def keys_program(
    file: str,
    dtype: str,
    dim: int,
    v_dim: int,
    is_positional: bool,
    token_mask: bool = False,
    paged: bool = False,
) -> Program:
    dims = ("dim", padded_dim(dim)), ("v_dim", padded_dim(v_dim))
    probes = count_probes(is_positional, dim)
    masks = ("probes", probes), ("positional", is_positional), ("token_mask", token_mask)
    return Program(f"select/keys/{file}.hip", dtype, (*dims, *masks, ("paged", paged)))


class KeyKernels:
    def __init__(self, device: Device, problem: Problem, task: Task) -> None:
        self._device, self._problem, self._task = device, problem, task
        self._probes = count_probes(problem.is_positional, problem.dim)
        self.segment_q_blocks = size = segment_q_blocks(problem)
        # The workgroups of a segment that share one split of the keys
        rows = MMA_WAVES * device.wave // 4
        self._scoring = count_blocks(size, rows * (4 if problem.dim <= 128 else 2) // self._probes)
        self._estimating, self._drawing = PAIRS // rows, count_blocks(size, DRAWN_Q_BLOCKS)
        self._params = self._new_params()

    def params_for(self, slab: Slab) -> Any:
        p = new_params("KeyParams")
        memoryview(p).cast("B")[:] = bytes(self._params)
        p.geometry.q_blocks, p.segments = slab.q_blocks, slab.segments
        p.score_splits = self._count_splits(slab.segments * self._scoring, p.geometry.nk)
        return p

    def _new_params(self) -> Any:
        problem, task, p = self._problem, self._task, new_params("KeyParams")
        fields.set_geometry(p.geometry, problem, BLKQ, BLKK)
        for name, strides in zip("qkv", problem.strides, strict=True):
            fields.set_strides(getattr(p, name), strides)
        fields.set_ranges(p.dense, task.dense_ranges, problem)
        p.scale, p.softcap = problem.scale, problem.options.get("softcap", 0)
        p.dim, p.v_dim, p.dense_last_queries = problem.dim, problem.v_dim, task.dense_last_queries
        p.weighs_values = task.aim == "rel_l1"
        p.shrinkage = CAUSAL_SHRINKAGE if problem.is_causal else 1
        p.segment_q_blocks = self.segment_q_blocks
        p.piece_spans = nk = p.geometry.nk
        if problem.backend == "hip" and not problem.kv.is_paged:  # A buffer load reaches 2 GiB.
            stride = max(problem.kv.k.token, problem.kv.v.token, 1)
            p.piece_spans = min(2**30 // (stride * BLKK), nk)

        segments = usual_segments(problem)
        lse_splits = self._count_splits(segments * self._scoring, count_blocks(nk, LSE_STRIDE))
        p.lse_splits = min(lse_splits, MAX_LSE_SPLITS)
        p.estimate_splits = self._count_splits(segments * self._estimating, nk)
        p.draw_splits = self._count_splits(segments * self._drawing, nk)
        return p

    def _count_splits(self, groups: int, spans: int) -> int:
        """So that the workgroups fill whole rounds. Starting one costs as much as six spans."""
        at_once = GROUPS_PER_UNIT * self._device.compute_units
        uneven_end = self._problem.is_positional or self._problem.has_lengths

        def time(splits: int) -> float:
            rounds = count_blocks(groups * splits, at_once) + uneven_end / 2
            return rounds * (count_blocks(spans, splits) + 6)

        return min(range(1, min(spans, at_once) + 1), key=time)

    def most_entries(self) -> int:
        """Of a Q block's list, on average over a segment."""
        p, sk = self._params, self._problem.sk
        ranges, pieces = p.dense[1], count_blocks(p.geometry.nk, p.piece_spans)
        dense_keys = sum(ranges.stops[: ranges.count]) - sum(ranges.starts[: ranges.count])
        likely = int(1.02 * self._task.most_density * sk) + dense_keys + SPARE_ENTRIES
        return (count_blocks(min(likely, sk), LIST_TILE) + pieces - 1) * LIST_TILE

    def q_block_bytes(self) -> dict[str, int]:
        """The arrays that have a row for each Q block."""
        p, v_dim = self._params, padded_dim(self._problem.v_dim)
        nk = p.geometry.nk
        return {
            "probes": 2 * self._probes * padded_dim(p.dim),
            "probe_lses": 4 * self._probes * p.lse_splits,
            "scores": nk * BLKK,
            "summaries": 16,
            "curves": 4 * GRID,
            "draws": 8,
            "drawn": 8 * nk,
            "residual_sums": 4 * p.draw_splits * (v_dim + 4),
            "key_lists.lists": 12,
            "key_lists.residuals": 4 * v_dim,
            "lut": 4 * nk,
            "valid_block_num": 4,
            "block_map": nk,
            "counts": 8,
        }

    def segment_bytes(self) -> dict[str, int]:
        """Those that have a row for each segment."""
        sizes = {
            "surveys": SURVEY_BYTES,
            "pairs": PAIR_BYTES * PAIRS,
            "pair_sums": PAIR_SUMS_BYTES * PAIRS * self._params.estimate_splits,
            "pair_errors": PAIR_ERRORS_BYTES * PAIRS,
        }
        return sizes if self._task.aim == "rel_l1" else {}

    def bind(self, p: Any, slab: Slab, is_first: bool) -> list[Launch]:
        """In launch order. The last writes the lists."""
        device, problem, (_, q_blocks, segments) = self._device, self._problem, slab
        ring = RING_BYTES if device.arch.mma == "wgmma" else 0
        multiplying = MMA_WAVES * device.wave, ring
        values = problem.batch * problem.kv_heads * count_blocks(problem.sk, SCORED_VALUES)
        scoring = [
            ("keys", "prepare_scores", q_blocks * self._probes + values * is_first, POOL_THREADS),
            ("keys", "sample_lses", segments * self._scoring * p.lse_splits, *multiplying),
            ("keys", "score_single_keys", segments * self._scoring * p.score_splits, *multiplying),
            ("keys", "count_keys", q_blocks, COUNT_THREADS),
        ]
        choosing: dict[str, list[Any]] = {
            "density": [*scoring, ("keys", "choose_for_density", segments, SEGMENT_THREADS)],
            "rel_l1": [
                *scoring,
                ("within", "survey_segments", segments * SURVEY_GROUPS, SEGMENT_THREADS),
                (
                    "within",
                    "estimate_errors",
                    segments * self._estimating * p.estimate_splits,
                    *multiplying,
                ),
                (
                    "within",
                    "sum_pair_errors",
                    segments * PAIRS * COLUMNS // ERROR_THREADS,
                    ERROR_THREADS,
                ),
                ("within", "choose_for_error", segments, SEGMENT_THREADS),
            ],
            "block_map": [],
        }
        drawing = [
            ("keys", "draw_keys", segments * self._drawing * p.draw_splits, DRAW_THREADS, ring),
            ("keys", "write_lists", q_blocks, LIST_THREADS),
        ]
        shape = problem.dtype, problem.dim, problem.v_dim, problem.is_positional
        forms = bool(problem.token_mask), problem.kv.is_paged
        return [
            device.bind(keys_program(file, *shape, *forms), kernel, p, *grid)
            for file, kernel, *grid in choosing[self._task.aim] + drawing
        ]
