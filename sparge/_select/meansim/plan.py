"""The plan for a block map: pool, score, select."""

from functools import lru_cache
from typing import Any

from host_ref.geometry import count_blocks
from sparge._attention import fields
from sparge._attention.blocks import BlockLayout, SelectPlan, SparseBlocks
from sparge._attention.fields import MASK_FIELDS, POOL_THREADS, padded_dim
from sparge._attention.inputs import DeviceInputs
from sparge._attention.problem import Problem
from sparge._attention.quantize import plan_quantize
from sparge._core.checks import DenseRanges
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher, Workspace, bind_all
from sparge._runtime.params import new_params
from sparge._runtime.sending import value_fields
from sparge._runtime.session import Buffer, Session

MEAN_KEY_COLUMNS = constant("VEC_ELEMENTS")
SCORE_THREADS = constant("SCORE_THREADS")
LARGE_TILE = constant("LARGE_TILE_Q"), constant("LARGE_TILE_K")
SMALL_TILE = constant("SMALL_TILE_Q"), constant("SMALL_TILE_K")
LARGE_TILES_PER_UNIT = 1.5  # With no more for each compute unit, small tiles are quicker.
CACHE_PADDING = constant("CACHE_PADDING")
# 4 bytes of shared memory each. A longer row is read from memory in each pass.
MAX_CACHED_BLOCKS = 4096
# With no more K blocks, and no more multiplications for each compute unit, the kernel that selects
# also scores.
SHORT_ROW, FEW_PRODUCTS = 128, 2**16
POOLED_FIELDS = [f"pooled_{side}.{name}" for side in "qk" for name in ("rows", "similarity")]


def blockmap_program(
    dtype: str, dim: int, token_mask: bool = False, paged: bool = False
) -> Program:
    constants = ("dim", padded_dim(dim)), ("token_mask", token_mask), ("paged", paged)
    return Program("select/meansim/blockmap.hip", dtype, constants, exact=True)


def _scoring(device: Device, batch: int, heads: int, nq: int, nk: int) -> tuple[str, int, int]:
    large, small = (
        batch * heads * count_blocks(nq, rows) * count_blocks(nk, columns)
        for rows, columns in (LARGE_TILE, SMALL_TILE)
    )
    if large > LARGE_TILES_PER_UNIT * device.compute_units:
        return "score_blocks", large, SCORE_THREADS
    return "score_few_blocks", small, SCORE_THREADS


def _choosing(
    device: Device, batch: int, heads: int, nq: int, nk: int, dim: int
) -> list[tuple[Any, ...]]:
    q_blocks, padding = batch * heads * nq, CACHE_PADDING * device.wave
    cache = 4 * count_blocks(nk, padding) * padding
    if nk <= SHORT_ROW and q_blocks * nk * dim <= FEW_PRODUCTS * device.compute_units:
        return [("score_and_select", q_blocks, device.wave, cache)]
    select, cache = ("select_blocks", cache) if nk <= MAX_CACHED_BLOCKS else ("select_in_place", 0)
    return [_scoring(device, batch, heads, nq, nk), (select, q_blocks, device.wave, cache)]


class BlockMapPlan(SelectPlan):
    """`is_topk`: whether one `topk` alone decides, for all heads."""

    def __init__(
        self,
        device: Device,
        problem: Problem,
        blkq: int,
        blkk: int,
        dense_ranges: DenseRanges,
        attention_sink: bool,
        smooth_k: bool,
        as_spargeattn: bool,
        is_topk: bool,
        needs_similarity: bool,
        want_map: bool,
    ) -> None:
        self._shape = shape = batch, q_heads, nq, nk = problem.map_shape(blkq, blkk)
        kv_heads, dim = batch * problem.kv_heads, padded_dim(problem.dim)
        q_blocks, k_blocks = batch * q_heads * nq, kv_heads * nk

        floats = {
            "pooled_q.rows": q_blocks * dim,
            "pooled_q.similarity": q_blocks,
            "pooled_k.rows": k_blocks * dim,
            "pooled_k.similarity": k_blocks,
            "mean_key": kv_heads * dim,
        }
        self._space = space = Workspace({path: 4 * count for path, count in floats.items()})
        # A map that the caller never sees lies in the workspace.
        sizes = () if want_map else (q_blocks * nk, 4 * q_blocks * nk, 4 * q_blocks)
        self._map_offsets = [space.reserve(size) for size in sizes]
        is_uniform = problem.is_uniform and is_topk and not (dense_ranges or as_spargeattn)
        super().__init__(BlockLayout(problem, batch, q_heads, blkq, blkk, is_uniform), space.size)

        p = new_params("BlockMapParams")
        fields.set_geometry(p.geometry, problem, blkq, blkk)
        fields.set_source(p.q, problem, 0)
        fields.set_source(p.k, problem, 1)
        fields.set_ranges(p.dense, dense_ranges, problem)
        p.scale, p.dim, p.attention_sink = problem.scale, problem.dim, attention_sink
        p.softcap = problem.options.get("softcap", 0)
        p.as_spargeattn, p.needs_similarity = as_spargeattn, needs_similarity
        given = (
            *("q.data", "k.data", "block_map", "lut", "valid_block_num", *MASK_FIELDS),
            *value_fields("scale_q", "scale_k", "simthreshd1", "cdfthreshd", "topk"),
        )
        self._launcher = Launcher(p, given, space)

        smoothing = [
            ("pool_raw_keys", k_blocks, POOL_THREADS),
            ("find_mean_key", kv_heads * dim // MEAN_KEY_COLUMNS, POOL_THREADS),
            ("pool_smoothed", q_blocks + k_blocks, POOL_THREADS),
        ]
        pooling = smoothing if smooth_k else [("pool_blocks", q_blocks + k_blocks, POOL_THREADS)]
        choosing = _choosing(device, *shape, dim)
        program = blockmap_program(
            problem.dtype, problem.dim, bool(problem.token_mask), problem.kv.is_paged
        )
        # In 8 bits, the pass that quantizes Q and K also pools them.
        is_fused = problem.v_dim and not smooth_k
        self._quantizer = plan_quantize(device, problem, blkq, blkk) if is_fused else None
        steps = choosing if self._quantizer else [*pooling, *choosing]
        self._launches = bind_all(device, program, p, steps)

    def launch(
        self, session: Session, inputs: DeviceInputs, thresholds: tuple[float, ...], workspace: int
    ) -> SparseBlocks:
        """`thresholds` is three `DeviceValues`, joined."""
        chosen: tuple[Buffer, ...] = ()
        if at := self._map_offsets:
            block_map, lut, counts = workspace + at[0], workspace + at[1], workspace + at[2]
        else:
            shape, empty = self._shape, session.empty
            chosen = empty(shape, "uint8"), empty(shape, "int32"), empty(shape[:3], "int32")
            block_map, lut, counts = [x.data_ptr() for x in chosen]
        if self._quantizer:
            pooled = self._space.addresses(workspace, POOLED_FIELDS)
            inputs = self._quantizer.launch(session, inputs, pooled)
        arrays = inputs.operands[0], inputs.operands[1], block_map, lut, counts
        values = arrays + inputs.mask + inputs.scales[:4] + thresholds
        self._launcher.run(self._launches, session.stream, values, workspace)
        return SparseBlocks(self.layout, inputs, lut, counts, None, None, None, chosen)


plan_blockmap = lru_cache(maxsize=256)(BlockMapPlan)
