"""The plan for a block map: pool, score, select."""

import threading
from collections.abc import Sequence
from functools import lru_cache

from host_ref.geometry import count_blocks
from sparge._arguments.problem import Problem
from sparge._base.options import DenseRanges
from sparge._plans.fields import (
    MASK_FIELDS,
    Sent,
    Workspace,
    padded_dim,
    series_fields,
    set_geometry,
    set_ranges,
    set_source,
)
from sparge._runtime.device import Device
from sparge._runtime.params import field_writer, new_params
from sparge._runtime.source import Program

# As in pool.h, score.h and select.h.
POOL_THREADS, SCORE_THREADS = 64, 128
MEAN_KEY_COLUMNS = 8
SCORE_TILE_Q, SCORE_TILE_K = 64, 64
WAVES_IN_CACHE_STRIDE = 4
# 8 bytes of shared memory each. Longer rows work too, and read the rest from memory.
MAX_CACHED_BLOCKS = 4096


def blockmap_program(dtype: str, dim: int) -> Program:
    return Program("blockmap.hip", dtype, (("dim", padded_dim(dim)),), exact=True)


class BlockMapPlan:
    def __init__(
        self,
        device: Device,
        problem: Problem,
        blkq: int,
        blkk: int,
        attention_sink: bool,
        smooth_k: bool,
        as_spargeattn: bool,
        dense_ranges: DenseRanges,
    ) -> None:
        self.shape = batch, q_heads, nq, nk = problem.map_shape(blkq, blkk)
        kv_heads, dim = batch * problem.kv_heads, padded_dim(problem.dim)
        rows, k_blocks = batch * q_heads * nq, kv_heads * nk

        space = Workspace()
        floats = {
            "pooled_q.rows": rows * dim,
            "pooled_q.similarity": rows,
            "pooled_k.rows": k_blocks * dim,
            "pooled_k.similarity": k_blocks,
            "mean_key": kv_heads * dim,
        }
        self._offsets = [space.reserve(4 * count) for count in floats.values()]
        self.workspace_bytes = space.size
        # A map that the caller never sees can lie right behind the workspace.
        self.map_offsets = [space.reserve(size) for size in (rows * nk, 4 * rows * nk, 4 * rows)]
        self.bytes_with_map = space.size

        p = new_params("BlockMapParams")
        set_geometry(p.geometry, problem, blkq, blkk)
        set_source(p.q, problem, 0)
        set_source(p.k, problem, 1)
        set_ranges(p.dense[0], dense_ranges, problem.sq)
        set_ranges(p.dense[1], dense_ranges, problem.sk)
        p.scale, p.dim, p.attention_sink = problem.scale, problem.dim, attention_sink
        p.softcap = problem.softcap
        stride = WAVES_IN_CACHE_STRIDE * device.wave
        p.cached_blocks = min(count_blocks(nk, stride) * stride, MAX_CACHED_BLOCKS)
        self._lock = threading.Lock()  # Held from writing the parameters until they are launched.
        self._write = field_writer(
            p,
            *("q.data", "k.data"),
            *MASK_FIELDS,
            *series_fields("scale_q", "scale_k", "simthreshd1", "cdfthreshd", "topk"),
            *("block_map", "lut", "valid_block_num"),
            *floats,
        )

        tiles = batch * q_heads * count_blocks(nq, SCORE_TILE_Q) * count_blocks(nk, SCORE_TILE_K)
        smoothing = [
            ("pool_raw_keys", k_blocks, POOL_THREADS, 0),
            ("find_mean_key", kv_heads * dim // MEAN_KEY_COLUMNS, POOL_THREADS, 0),
            ("pool_smoothed", rows + k_blocks, POOL_THREADS, 0),
        ]
        select = "select_as_spargeattn" if as_spargeattn else "select_blocks"
        steps = [
            *(smoothing if smooth_k else [("pool_blocks", rows + k_blocks, POOL_THREADS, 0)]),
            ("score_blocks", tiles, SCORE_THREADS, 0),
            (select, rows, device.wave, 8 * p.cached_blocks),
        ]
        program = blockmap_program(problem.dtype, problem.dim)
        self._launches = [device.bind(program, kernel, p, *grid) for kernel, *grid in steps]

    def pooled(self, workspace: int) -> list[int]:
        """Where the pooled rows and similarities of Q and of K go."""
        return [workspace + offset for offset in self._offsets[:4]]

    def launch(
        self,
        stream: int,
        operands: Sequence[int],
        sent: Sent,
        thresholds: Sequence[float],
        outputs: Sequence[int],
        workspace: int,
        is_pooled: bool = False,
    ) -> None:
        """`thresholds` is three `DeviceSeries`, joined. `outputs` is the map, LUT and counts."""
        scratch = [workspace + offset for offset in self._offsets]
        with self._lock:
            self._write(
                *operands[:2], *sent.masks, *sent.scales[:4], *thresholds, *outputs, *scratch
            )
            for launch in self._launches[-2:] if is_pooled else self._launches:
                launch(stream)


plan_blockmap = lru_cache(maxsize=256)(BlockMapPlan)
