"""The plan for a block map: pool, score, select."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from host_ref.geometry import count_blocks
from sparge._attention.fields import (
    MASK_FIELDS,
    Sent,
    padded_dim,
    set_geometry,
    set_ranges,
    set_source,
    value_fields,
)
from sparge._attention.problem import Problem
from sparge._core.checks import DenseRanges
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher, Workspace, bind_all
from sparge._runtime.params import new_params

POOL_THREADS = constant("ROW_LANES") * constant("PARTIAL_SUMS")
MEAN_KEY_COLUMNS = constant("VEC_ELEMENTS")
SCORE_THREADS = constant("SCORE_THREADS")
SCORE_TILE_K = constant("SCORE_TILE_K")
LARGE_TILE_Q = constant("LARGE_TILE_Q")
SMALL_TILE_Q = constant("SMALL_TILE_Q")
WAVES_IN_STRIDE = constant("WAVES_IN_STRIDE")
# 8 bytes of shared memory each. Longer rows work too, and read the rest from memory.
MAX_CACHED_BLOCKS = 4096
# Up to these blocks in a row and products for a compute unit, scoring needs no launch of its own.
SHORT_ROW, FEW_PRODUCTS = 128, 2**16
POOLED = [f"pooled_{side}.{name}" for side in "qk" for name in ("rows", "similarity")]
MapAddresses = tuple[int, int, int]  # Of the map, the LUT and the counts


def blockmap_program(dtype: str, dim: int) -> Program:
    return Program("select/meansim/blockmap.hip", dtype, (("dim", padded_dim(dim)),), exact=True)


def _scoring(device: Device, batch: int, heads: int, nq: int, nk: int) -> tuple[str, int, int]:
    columns = batch * heads * count_blocks(nk, SCORE_TILE_K)
    if (tiles := columns * count_blocks(nq, LARGE_TILE_Q)) > device.compute_units:
        return "score_blocks", tiles, SCORE_THREADS
    return "score_few_blocks", columns * count_blocks(nq, SMALL_TILE_Q), SCORE_THREADS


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

        floats = {
            "pooled_q.rows": rows * dim,
            "pooled_q.similarity": rows,
            "pooled_k.rows": k_blocks * dim,
            "pooled_k.similarity": k_blocks,
            "mean_key": kv_heads * dim,
        }
        self._space = space = Workspace({path: 4 * count for path, count in floats.items()})
        self.workspace_bytes = space.size
        # A map that the caller never sees can lie right behind the workspace.
        self._map_offsets = [space.reserve(size) for size in (rows * nk, 4 * rows * nk, 4 * rows)]
        self.bytes_with_map = space.size

        p = new_params("BlockMapParams")
        set_geometry(p.geometry, problem, blkq, blkk)
        set_source(p.q, problem, 0)
        set_source(p.k, problem, 1)
        set_ranges(p.dense[0], dense_ranges, problem.sq)
        set_ranges(p.dense[1], dense_ranges, problem.sk)
        p.scale, p.dim, p.attention_sink = problem.scale, problem.dim, attention_sink
        p.softcap = problem.softcap
        stride = WAVES_IN_STRIDE * device.wave
        p.cached_blocks = min(count_blocks(nk, stride) * stride, MAX_CACHED_BLOCKS)
        given = (
            *("q.data", "k.data"),
            *MASK_FIELDS,
            *value_fields("scale_q", "scale_k", "simthreshd1", "cdfthreshd", "topk"),
            *("block_map", "lut", "valid_block_num"),
        )
        self._launcher = Launcher(p, given, space)

        smoothing = [
            ("pool_raw_keys", k_blocks, POOL_THREADS),
            ("find_mean_key", kv_heads * dim // MEAN_KEY_COLUMNS, POOL_THREADS),
            ("pool_smoothed", rows + k_blocks, POOL_THREADS),
        ]
        pooling = smoothing if smooth_k else [("pool_blocks", rows + k_blocks, POOL_THREADS)]
        selecting = rows, device.wave, 8 * p.cached_blocks
        is_small = nk <= SHORT_ROW and rows * nk * dim <= FEW_PRODUCTS * device.compute_units
        choosing: list[tuple[Any, ...]] = [("score_and_select", *selecting)]
        if as_spargeattn or not is_small:
            select = "select_as_spargeattn" if as_spargeattn else "select_blocks"
            choosing = [_scoring(device, *self.shape), (select, *selecting)]
        program = blockmap_program(problem.dtype, problem.dim)
        self._choosing = bind_all(device, program, p, choosing)
        self._all = bind_all(device, program, p, pooling) + self._choosing

    def map_within(self, workspace: int) -> MapAddresses:
        """In a workspace of `bytes_with_map`."""
        block_map, lut, counts = self._map_offsets
        return workspace + block_map, workspace + lut, workspace + counts

    def pooled(self, workspace: int) -> list[int]:
        """Where the pooled rows and similarities of Q and of K go."""
        return self._space.addresses(workspace, POOLED)

    def launch(
        self,
        stream: int,
        operands: Sequence[int],
        sent: Sent,
        thresholds: Sequence[float],
        outputs: MapAddresses,
        workspace: int,
        is_pooled: bool = False,
    ) -> None:
        """`thresholds` is three `DeviceValues`, joined."""
        values = operands[0], operands[1], *sent.masks, *sent.qk_scales, *thresholds, *outputs
        self._launcher.run(self._choosing if is_pooled else self._all, stream, values, workspace)


plan_blockmap = lru_cache(maxsize=256)(BlockMapPlan)
