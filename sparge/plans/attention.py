"""The plan for attention: the row queue, then an architecture's main loop."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache

from host_ref.geometry import count_blocks
from sparge.plans.cdna import UNITS_IN_CHIPLET, CdnaLoop
from sparge.plans.fields import DeviceSeries, Workspace, series_fields, set_geometry, set_strides
from sparge.plans.hopper import HopperLoop
from sparge.plans.support import SUPPORT
from sparge.problem import Problem, packed_strides
from sparge.runtime.device import Device
from sparge.runtime.params import field_writer

MainLoop = Callable[[Device, Problem, int, int], HopperLoop | CdnaLoop]
MAIN_LOOPS: dict[str, MainLoop] = {"sm_90a": HopperLoop} | dict.fromkeys(UNITS_IN_CHIPLET, CdnaLoop)
SCHEDULE_THREADS = 512  # As in schedule.h
# What a head's K and V can count on in Hopper, whose two halves of L2 hold copies. CDNA has less,
# but below this a window of rows would mix several heads.
L2_BYTES = 24 * 2**20


def require_main_loop(device: Device) -> MainLoop:
    if device.target not in MAIN_LOOPS:
        raise RuntimeError(
            f"sparge has no attention kernel for {device.name} ({device.target}), only for "
            f'{", ".join(MAIN_LOOPS)}. Pass backend="host" to compute on the CPU.'
        )
    return MAIN_LOOPS[device.target]


def stand_in_pitch(nk: int) -> int:
    """The weights of a row's stand-ins fill whole tiles of any main loop."""
    return count_blocks(nk, 128) * 128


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
        self.out_shape, self.lse_shape = problem.out_shape, (batch, heads, problem.sq)

        self._loop = (loop or require_main_loop(device))(device, problem, blkq, rows)
        p = self._loop.params
        set_geometry(p.geometry, problem, blkq, blkk)
        set_strides(p.out, packed_strides(self.out_shape, problem.layout))
        p.map_head_stride = nq if map_heads > 1 else 0
        p.map_batch_stride = map_heads * nq if map_batch > 1 else 0
        p.scale, p.v_dim = problem.scale, problem.v_dim
        p.stand_ins.pitch = stand_in_pitch(nk)
        p.queue.sorts_windows = 2 * problem.sk * (problem.dim + problem.v_dim) > L2_BYTES
        self._lock = threading.Lock()  # Held from writing the parameters until they are launched.
        self._write = field_writer(
            p,
            *series_fields("geometry.q_offset"),
            *("lut", "valid_block_num", "out.data", "lse", "queue.next_ticket", "queue.order"),
            *("stand_ins.log_weights", "stand_ins.q_order"),
        )

        # Bound even where it is not launched, so that no later length causes a compile.
        groups = 1 + p.queue.sorts_windows * count_blocks(rows, SCHEDULE_THREADS)
        self._schedule = device.bind(SUPPORT, "schedule_rows", p, groups, SCHEDULE_THREADS)
        self._queued = not even and rows > p.queue.workers
        space = Workspace()
        if self._queued:
            space.reserve(4)
            self._order_offset = space.reserve(4 * rows)
        self.workspace_bytes = space.size

    def launch(
        self,
        stream: int,
        operands: Sequence[int],
        q_offset: DeviceSeries,
        lut_and_counts: tuple[int, int],
        out_and_lse: tuple[int, int],
        workspace: int,
        log_weights_and_q_order: tuple[int, int] = (0, 0),
    ) -> None:
        """A null LUT keeps every block, and a null LSE is not written."""
        queue = (workspace, workspace + self._order_offset) if self._queued else (0, 0)
        with self._lock:
            self._write(*q_offset, *lut_and_counts, *out_and_lse, *queue, *log_weights_and_q_order)
            if self._queued:
                self._schedule(stream)
            self._loop.launch(stream, operands)


plan_attention = lru_cache(maxsize=256)(AttentionPlan)
