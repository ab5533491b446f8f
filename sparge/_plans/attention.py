"""The plan for attention: the row queue, an architecture's main loop, and joining split rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from host_ref.geometry import count_blocks
from sparge._arguments.problem import MAX_HIP_TOKEN_STRIDE, Problem, Strides
from sparge._plans.cdna import CdnaLoop
from sparge._plans.features import Features
from sparge._plans.fields import (
    MASK_FIELDS,
    Sent,
    series_fields,
    set_geometry,
    set_output,
    stand_in_pitch,
)
from sparge._plans.hopper import HopperLoop
from sparge._plans.launcher import Launcher, Workspace
from sparge._plans.quantise import NO_POOLING, QUANTISED, QuantisePlan
from sparge._plans.support import SUPPORT
from sparge._plans.triton import TritonLoop
from sparge._runtime.device import Device
from sparge._runtime.source import Program, constant

MainLoop = Callable[[Device, Problem, int, int], HopperLoop | CdnaLoop | TritonLoop]
TUNED_LOOPS: dict[str, MainLoop] = {"cuda": HopperLoop, "hip": CdnaLoop}
SCHEDULE_THREADS = constant("schedule.h", "SCHEDULE_THREADS")
COMBINE_THREADS = constant("combine.h", "COMBINE_THREADS")
FEWEST_KEYS_IN_PART, MOST_PARTS = 1024, 256
# What a head's K and V can count on in Hopper, whose two halves of L2 hold copies. CDNA has less,
# but below this a window of rows would mix several heads.
L2_BYTES = 24 * 2**20


def uses_triton(device: Device, is_asked_for: bool) -> bool:
    return is_asked_for or device.family.backend == "triton"


def choose_main_loop(device: Device, problem: Problem) -> MainLoop:
    if not uses_triton(device, problem.asks_for_triton):
        return TUNED_LOOPS[device.family.backend]
    for is_given, what, cure in (
        (problem.is_fp8, "FP8 inputs", "Cast them to 16 bits"),
        (problem.precision, f'precision="{problem.precision}"', "Leave it out"),
        (problem.hook, "score_mod", 'Leave it out, or pass backend="host"'),
        (problem.skips, "pvthreshd", "Leave it out"),
    ):
        if is_given:
            why = f"{device.name} ({device.target}) has no other"
            if device.family.backend != "triton":
                why = f'backend="{device.family.backend}" has it on this GPU'
            raise ValueError(f"The Triton back end does not take {what}, and {why}. {cure}.")
    return TritonLoop


def combine_program(dtype: str, features: Features) -> Program:
    constants = ("masked", features.masked), ("stand_ins", features.stand_ins)
    return Program("combine.hip", dtype, constants)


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


def count_parts(problem: Problem, rows: int, workers: int) -> int:
    """Into how many parts to cut each row, so that few rows still keep all workers busy."""
    if rows > workers // 2 and rows > problem.batch * problem.q_heads:
        return 1  # With many queries, the partial results would cost more than they gain.

    def time(parts: int) -> float:
        rounds = count_blocks(rows * parts, workers) + problem.ragged  # Uneven rows end unevenly.
        return rounds * (problem.sk / parts + FEWEST_KEYS_IN_PART / 2)

    best = min(range(1, max(min(problem.sk // FEWEST_KEYS_IN_PART, MOST_PARTS), 1) + 1), key=time)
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
        self.parts = parts = count_parts(problem, rows, main_loop.workers)

        p = main_loop.params
        set_geometry(p.geometry, problem, blkq, blkk)
        set_output(p, problem)
        p.lse_head_stride = problem.lse_shape[2]
        p.lse_batch_stride = 0 if problem.packed else heads * problem.sq
        p.map_head_stride = nq if map_heads > 1 else 0
        p.map_batch_stride = map_heads * nq if map_batch > 1 else 0
        p.scale, p.softcap = problem.scale, problem.softcap
        p.split.parts, p.split.queries = parts, min(blkq, problem.sq)
        p.stand_ins.pitch = stand_in_pitch(nk)
        p.queue.workers = min(rows * parts, main_loop.workers)
        p.queue.sorts_windows = 2 * problem.sk * (problem.dim + problem.v_dim) > L2_BYTES
        for table, shape in zip(p.tables, problem.table_shapes, strict=False):
            table.sizes[: len(shape)] = shape

        sizes: dict[str, int] = {}
        if is_queued := not even and rows * parts > p.queue.workers:
            sizes |= {"queue.next_ticket": 4, "queue.order": 4 * rows}
        if parts > 1:
            partials = rows * parts * p.split.queries
            sizes |= {"split.out": 4 * partials * problem.v_dim, "split.lse": 4 * partials}
        space = Workspace(sizes)
        self.quantiser = None
        if problem.is_fp8 or problem.precision:
            self.quantiser = QuantisePlan(device, problem, blkq, blkk)
            p.quantised.spans = self.quantiser.spans
            self._quantised = start = space.reserve(self.quantiser.space.size)
            offsets = self.quantiser.space.offsets
            space.offsets |= {f"quantised.{x}": start + offsets[f"to.{x}"] for x in QUANTISED}
        self.workspace_bytes = space.size

        given = (
            *MASK_FIELDS,
            *(series_fields("pvthreshd") if problem.skips else ()),
            *(f"tables.{i}.data" for i in range(len(problem.table_shapes))),
            *("lut", "valid_block_num", "out.data", "lse"),
            *("stand_ins.log_weights", "stand_ins.q_order"),
        )
        self._launcher = Launcher(p, given, space, None if self.quantiser else main_loop.point_at)

        # Two are bound even where they are not launched, so that no later length causes a compile.
        groups = 1 + p.queue.sorts_windows * count_blocks(rows, SCHEDULE_THREADS)
        schedule = device.bind(SUPPORT, "schedule_rows", p, groups, SCHEDULE_THREADS)
        program = combine_program(problem.out_dtype, Features.of(problem))
        queries = rows * p.split.queries if parts > 1 else 1
        combine = device.bind(program, "combine_parts", p, queries, COMBINE_THREADS)
        attend = main_loop.bind(rows * parts)
        self._launches = [*[schedule] * is_queued, attend, *[combine] * (parts > 1)]

    def quantise(
        self,
        stream: int,
        operands: Sequence[int],
        sent: Sent,
        workspace: int,
        pooled: Sequence[int] = NO_POOLING,
    ) -> None:
        """Comes before `launch`. For 8 bits it rounds the inputs, and can pool Q and K too."""
        if self.quantiser:
            self.quantiser.launch(stream, operands, sent, workspace + self._quantised, pooled)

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
