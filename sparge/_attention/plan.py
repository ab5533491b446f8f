"""The plan for attention: the row queue, an architecture's main loop, and joining split rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from host_ref.geometry import count_blocks
from sparge._attention.fields import (
    MASK_FIELDS,
    Sent,
    means_pitch,
    set_geometry,
    set_output,
    value_fields,
)
from sparge._attention.kernels.features import Features
from sparge._attention.kernels.sm90 import Sm90Loop
from sparge._attention.kernels.triton import TritonLoop
from sparge._attention.kernels.warp import WarpLoop
from sparge._attention.problem import MAX_HIP_TOKEN_STRIDE, Problem
from sparge._attention.quantize import NO_POOLING, QUANTIZED, QuantizePlan
from sparge._core.shapes import Strides
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.support import SUPPORT

MainLoop = Callable[[Device, Problem, int, int], Sm90Loop | WarpLoop | TritonLoop]
TUNED_LOOPS: dict[str, MainLoop] = {"cuda": Sm90Loop, "hip": WarpLoop}
SCHEDULE_THREADS = constant("SCHEDULE_THREADS")
COMBINE_THREADS = constant("COMBINE_THREADS")
MIN_KEYS_IN_SPLIT, MAX_SPLITS = 1024, 256
# What a head's K and V can count on in Hopper, whose two halves of L2 hold copies. CDNA has less,
# but below this a window of rows would mix several heads.
L2_BYTES = 24 * 2**20


def uses_triton(device: Device, is_asked_for: bool) -> bool:
    return is_asked_for or device.arch.backend == "triton"


def choose_main_loop(device: Device, problem: Problem) -> MainLoop:
    if not uses_triton(device, problem.asks_for_triton):
        return TUNED_LOOPS[device.arch.backend]
    for is_given, what, cure in (
        (problem.is_fp8, "FP8 inputs", "Cast them to 16 bits"),
        (problem.precision, f'precision="{problem.precision}"', "Leave it out"),
        (problem.hook, "score_mod", 'Leave it out, or pass backend="host"'),
        (problem.skips, "pvthreshd", "Leave it out"),
    ):
        if is_given:
            why = f"{device.name} ({device.target}) has no other"
            if device.arch.backend != "triton":
                why = f'backend="{device.arch.backend}" has it on this GPU'
            raise ValueError(f"The Triton back end does not take {what}, and {why}. {cure}.")
    return TritonLoop


def combine_program(dtype: str, features: Features) -> Program:
    constants = ("masked", features.masked), ("block_means", features.block_means)
    return Program("attention/combine.hip", dtype, constants)


@lru_cache(maxsize=256)
def with_heads_as_queries(problem: Problem) -> Problem:
    """For dense attention of one query: the heads that share K and V become the queries of one
    row, where nothing tells them apart. The results lie in memory as they would have."""
    group, (q, *others) = problem.q_heads // problem.kv_heads, problem.strides
    apart = problem.keeps_order or problem.packed or problem.hook or problem.skips or problem.is_fp8
    if group == 1 or apart or q.head > MAX_HIP_TOKEN_STRIDE:
        return problem
    strides = Strides(q.batch, q.head * group, q.head), *others
    return replace(problem, q_heads=problem.kv_heads, sq=group, layout="BHSD", strides=strides)


def count_splits(problem: Problem, rows: int, workers: int) -> int:
    """Into how many parts to cut each row, so that few rows still keep all workers busy."""
    if rows > workers // 2 and rows > problem.batch * problem.q_heads:
        return 1  # With many queries, the partial results would cost more than they gain.

    def time(parts: int) -> float:
        rounds = count_blocks(rows * parts, workers) + problem.ragged  # Uneven rows end unevenly.
        return rounds * (problem.sk / parts + MIN_KEYS_IN_SPLIT / 2)

    best = min(range(1, max(min(problem.sk // MIN_KEYS_IN_SPLIT, MAX_SPLITS), 1) + 1), key=time)
    return best if time(best) < 0.9 * time(1) and rows < 8 * workers else 1


class AttentionPlan:
    """For a map with this batch and these heads, where 1 broadcasts, or for no map.

    Rows that are known to be `even` in length need no queue, which saves a launch. `loop` takes the
    place of the device's usual main loop, for tuning.
    """

    def __init__(
        self,
        device: Device,
        problem: Problem,
        map_batch: int,
        map_heads: int,
        blkq: int,
        blkk: int,
        even: bool,
        loop: MainLoop | None = None,
    ) -> None:
        batch, heads, nq, nk = problem.map_shape(blkq, blkk)
        rows = batch * heads * nq
        self.main_loop = main_loop = (loop or choose_main_loop(device, problem))(
            device, problem, blkq, blkk
        )
        self.parts = parts = count_splits(problem, rows, main_loop.workers)

        p = main_loop.params
        set_geometry(p.geometry, problem, blkq, blkk)
        set_output(p, problem)
        p.lse_head_stride = problem.lse_shape[2]
        p.lse_batch_stride = 0 if problem.packed else heads * problem.sq
        p.map_head_stride = nq if map_heads > 1 else 0
        p.map_batch_stride = map_heads * nq if map_batch > 1 else 0
        p.scale, p.softcap = problem.scale, problem.softcap
        p.split.count, p.split.queries = parts, min(blkq, problem.sq)
        p.block_means.pitch = means_pitch(nk)
        p.queue.workers = min(rows * parts, main_loop.workers)
        p.queue.sorts_windows = 2 * problem.sk * (problem.dim + problem.v_dim) > L2_BYTES
        for table, shape in zip(p.tables, problem.table_shapes, strict=False):
            table.sizes[: len(shape)] = shape

        sizes: dict[str, int] = {}
        if is_queued := not even and rows * parts > p.queue.workers:
            sizes |= {"queue.next_work_index": 4, "queue.order": 4 * rows}
        if parts > 1:
            partials = rows * parts * p.split.queries
            sizes |= {"split.out": 4 * partials * problem.v_dim, "split.lse": 4 * partials}
        space = Workspace(sizes)
        self.quantizer = None
        if problem.is_fp8 or problem.precision:
            self.quantizer = QuantizePlan(device, problem, blkq, blkk)
            p.quantized.spans = self.quantizer.spans
            self._quantized = start = space.reserve(self.quantizer.space.size)
            offsets = self.quantizer.space.offsets
            space.offsets |= {f"quantized.{x}": start + offsets[f"to.{x}"] for x in QUANTIZED}
        self.workspace_bytes = space.size

        given = (
            *MASK_FIELDS,
            *(value_fields("pvthreshd") if problem.skips else ()),
            *(f"tables.{i}.data" for i in range(len(problem.table_shapes))),
            *("lut", "valid_block_num", "out.data", "lse"),
            *("block_means.log_weights", "block_means.q_order"),
        )
        self._launcher = Launcher(p, given, space, None if self.quantizer else main_loop.point_at)

        # Two are bound even where they are not launched, so that no later length causes a compile.
        groups = 1 + p.queue.sorts_windows * count_blocks(rows, SCHEDULE_THREADS)
        schedule = device.bind(SUPPORT, "schedule_q_blocks", p, groups, SCHEDULE_THREADS)
        program = combine_program(problem.out_dtype, Features.of(problem))
        queries = rows * p.split.queries if parts > 1 else 1
        combine = device.bind(program, "combine_splits", p, queries, COMBINE_THREADS)
        attend = main_loop.bind(rows * parts)
        self._launches = [*[schedule] * is_queued, attend, *[combine] * (parts > 1)]

    def quantize(
        self,
        stream: int,
        operands: Sequence[int],
        sent: Sent,
        workspace: int,
        pooled: Sequence[int] = NO_POOLING,
    ) -> None:
        """Comes before `launch`. For 8 bits it rounds the inputs, and can pool Q and K too."""
        if self.quantizer:
            self.quantizer.launch(stream, operands, sent, workspace + self._quantized, pooled)

    def launch(
        self,
        stream: int,
        operands: Sequence[int],
        sent: Sent,
        lut_and_counts: tuple[int, int],
        out_and_lse: tuple[int, int],
        workspace: int,
        log_weights_and_q_order: tuple[int, int] = (0, 0),
    ) -> None:
        """A null LUT keeps every block, and a null LSE is not written."""
        values = sent.masks + sent.extras + lut_and_counts + out_and_lse + log_weights_and_q_order
        self._launcher.run(self._launches, stream, values, workspace, operands)


plan_attention = lru_cache(maxsize=256)(AttentionPlan)
